"""How far apart two results are."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxseq.ragged import describe

TOLERANCE = 1e-4
_AT_A_TIME = 2**16  # entries. A long batch of logits is too large for several float64 copies.
Results = dict[str, Any]  # by output


@dataclass(frozen=True)
class Difference:
    largest: float = 0.0
    problem: str | None = None


def compare(name: str, got: Any, expected: Any, tolerance: float = TOLERANCE) -> Difference:
    """Floats may differ by `tolerance`, absolute plus relative. All else must be equal."""
    if isinstance(expected, list | dict) and type(got) is type(expected):
        if len(got) != len(expected):
            return Difference(np.inf, f"{name} has {len(got)} entries, not {len(expected)}")
        keys = expected if isinstance(expected, dict) else range(len(expected))
        return worst(compare(name, got[key], expected[key], tolerance) for key in keys)
    got, expected = np.asarray(got), np.asarray(expected)
    is_text = got.dtype.kind in "OU" and expected.dtype.kind in "OU"
    if got.shape != expected.shape or not (is_text or got.dtype == expected.dtype):
        return Difference(np.inf, f"{name} is {describe(got)}, not {describe(expected)}")
    if is_text:
        return Difference() if (got == expected).all() else Difference(np.inf, f"{name} differs")
    parts = (np.array_split(x.ravel(), 1 + x.size // _AT_A_TIME) for x in (got, expected))
    gaps, wrongs = zip(*(_gap(a, b, tolerance) for a, b in zip(*parts, strict=True)), strict=True)
    return Difference(max(gaps), f"{name} differs by {max(gaps):.2g}" if any(wrongs) else None)


def _gap(got: np.ndarray, expected: np.ndarray, tolerance: float) -> tuple[float, bool]:
    """The largest, and whether any is too large."""
    a, b = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
        gaps = np.where(np.isnan(gaps), np.inf, gaps)
        if got.dtype.kind in "biu":
            wrong = got != expected
        else:
            wrong = np.isinf(gaps) | (gaps > tolerance * (1 + np.abs(b)))
    return float(gaps.max(initial=0)), bool(wrong.any())


def worst(differences: Iterable[Difference]) -> Difference:
    """The largest difference, and the first problem."""
    found = list(differences)
    problem = next((d.problem for d in found if d.problem), None)
    return Difference(max((d.largest for d in found), default=0.0), problem)
