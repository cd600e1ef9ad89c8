"""How far apart two results are."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxseq.ragged import describe

TOLERANCE = 1e-4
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
    a, b = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
        gaps = np.where(np.isnan(gaps), np.inf, gaps)
        if got.dtype.kind in "biu":
            wrong = got != expected
        else:
            wrong = np.isinf(gaps) | (gaps > tolerance * (1 + np.abs(b)))
    largest = float(gaps.max(initial=0))
    return Difference(largest, f"{name} differs by {largest:.2g}" if wrong.any() else None)


def worst(differences: Iterable[Difference]) -> Difference:
    """The largest difference, and the first problem."""
    found = list(differences)
    problem = next((d.problem for d in found if d.problem), None)
    return Difference(max((d.largest for d in found), default=0.0), problem)
