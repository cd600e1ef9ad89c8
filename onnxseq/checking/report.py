"""What a comparison found."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from math import isfinite
from typing import Any

from onnxseq.errors import CannotCheck, CheckFailed, printable


@dataclass(frozen=True)
class Check:
    """One backend on one case, or that case's sequences alone."""

    case: str
    backend: str
    difference: float | None = None  # None where nothing ran to the end
    problem: str | None = None
    node: str | None = None  # the first to differ
    refused: bool = False  # and rightly so, by the reference too
    unchecked: bool = False  # since the case was generated, and does not suit the model


class Report:
    """`ok` says whether every check passed. Printed, it is a table of the largest differences."""

    def __init__(self, checks: Sequence[Check], notes: Sequence[str]) -> None:
        self._checks, self._notes = list(checks), list(notes)

    @property
    def ok(self) -> bool:
        return not any(check.problem for check in self._checks)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        checks = [asdict(check) for check in self._checks]
        for check in checks:
            if not isfinite(check["difference"] or 0):
                check["difference"] = None  # JSON has no infinity.
        return {"ok": self.ok, "checks": checks, "notes": list(self._notes)}

    def __str__(self) -> str:
        cells = {(check.case, check.backend): _cell(check) for check in self._checks}
        cases, columns = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))
        columns.sort(key=lambda column: column in ("alone", "finite differences"))
        rows = [[case, *(cells.get((case, column), "-") for column in columns)] for case in cases]
        # One fault fails many checks. Each backend's first says it all.
        firsts = {check.backend: check for check in reversed(self._checks) if check.problem}
        lines = [
            f"{check.case}, {check.backend}: {check.problem}"
            + (f". First node to differ: {check.node}" if check.node else "")
            for check in reversed(firsts.values())
        ]
        lines += [f"Note: {note}" for note in self._notes]
        verdict = "OK" if self.ok else "NOT CHECKED"
        if failed := failures(self):
            verdict = f"FAILED: {len(failed)} of {len(self._checks)} checks"
        return "\n".join([table(["case", *columns], rows), "", *map(printable, lines), verdict])

    __repr__ = __str__


def failures(report: Report) -> list[Check]:
    return [check for check in report._checks if check.problem and not check.unchecked]


def require(report: Report, subject: str) -> None:
    """Raises unless the report is ok."""
    if failures(report):
        raise CheckFailed(f"{subject} failed its check:", *str(report).splitlines())
    if not report.ok:
        raise CannotCheck(f"{subject}: {report._checks[-1].problem}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from tabulate import tabulate  # Slow to import, and serving does not need it.

    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    return tabulate(cells, headers="firstrow", disable_numparse=True)


def _cell(check: Check) -> str:
    if check.unchecked:
        return "not checked"
    if check.difference is None:
        return "FAILED" if check.problem else "refused" if check.refused else "ran"
    return f"{check.difference:.1e}" + (" FAILED" if check.problem else "")
