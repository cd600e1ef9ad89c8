"""What a job tells while it runs, and when it is done."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from onnxseq.datasets.read.chunks import BadRow

MOST_LISTED = 1000  # bad rows in a summary; the listener hears of all


@dataclass
class Summary:
    output: str | None
    backend: str
    rows: int = 0
    resumed_rows: int = 0
    cut_texts: int = 0
    blank_lines: int = 0
    bad_row_count: int = 0
    bad_rows: list[BadRow] = field(default_factory=list)
    read: dict[str, str] = field(default_factory=dict)  # the column of each input that has one
    made_up: dict[str, str] = field(default_factory=dict)  # what each other input was given
    warnings: list[str] = field(default_factory=list)

    def inputs_in_words(self) -> str:
        read = (c if c == name else f"{c} as {name}" for name, c in self.read.items())
        made_up = ", ".join(f"{name} ({how})" for name, how in self.made_up.items())
        return f"read {', '.join(read)}" + (f"; made up {made_up}" if made_up else "")


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None:
        """The results may not be what the user meant."""

    def start(self, summary: Summary, total: int | None) -> None:
        """`summary` already says what is read, made up and resumed."""

    def advance(self, rows: int) -> None: ...
