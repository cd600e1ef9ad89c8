"""Holds an int8 model to its reference, and measures how far it is from its float32 source."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxseq.analysis.cases import Case, Cases, with_generated
from onnxseq.analysis.rounding import quantises_by_batch
from onnxseq.checking.compare import Results
from onnxseq.checking.loop import Comparison, truth_of
from onnxseq.checking.progress import QUIET, Progress
from onnxseq.checking.report import require
from onnxseq.errors import CheckFailed
from onnxseq.runtime.feeds import Feeds

_SUSPECT = 0.1  # Rounding usually moves an output by about 1%.


def check_int8(
    model: onnx.ModelProto,
    truth: onnx.ModelProto,
    source: onnx.ModelProto,
    samples: Sequence[Feeds],
    progress: Progress = QUIET,
) -> tuple[Comparison, float]:
    """Also gives the root mean square error of the worst output, as a share of that output's own.

    For labels it is the share that changed. `model` is `truth`, or is that inlined.
    """
    # The source was checked by itself, and may refuse a sample that was made up for it.
    given = [Case(f"sample {index}", feeds, True) for index, feeds in enumerate(samples)]
    exact = _results_of(source, with_generated(given, Cases(source).usual), progress)
    # onnxruntime's own quantised products can saturate, which the reference's never do.
    backend = "portable" if quantises_by_batch(source) else "reference"
    comparison = Comparison(model, truth_of(truth, backend))
    require(comparison.run(list(exact), progress), "the int8 model")

    errors, both = [], [pair for pair in comparison.expected.items() if pair[0] in exact]
    for name in (output.name for output in source.graph.output):
        pairs = [(got[name], exact[case][name]) for case, got in both]
        error, distance = _error(pairs)
        if error > _SUSPECT and distance > comparison.tolerance.rounding_spread:
            raise CheckFailed(
                f"the int8 model failed its check: {name} is {error:.0%} from its source, "
                "which is more than rounding explains"
            )
        errors.append(error)
    return comparison, max(errors)


def _results_of(
    source: onnx.ModelProto, cases: Sequence[Case], progress: Progress
) -> dict[Case, Results]:
    """Of the cases that it takes."""
    alone = Comparison(source, truth_of(source, "auto"), backends=())
    alone.truth_name, alone.tolerance.is_settled = "the float32 model", True
    require(alone.run(cases, progress), "the int8 model")
    return alone.expected


def _error(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[float, float]:
    """The root mean square error, as a share and as it is. Labels have only the first."""
    alike = [
        (a, b) for a, b in pairs if isinstance(b, np.ndarray) and b.size and a.shape == b.shape
    ]
    if not alike:
        return 0.0, 0.0
    a, b = (np.concatenate(arrays, axis=None) for arrays in zip(*alike, strict=True))
    if b.dtype.kind != "f":
        return float(np.mean(a != b)), 0.0
    a, b = (x[np.isfinite(b)].astype(np.float64) for x in (a, b))
    distance, size = float(np.linalg.norm(a - b)), float(np.linalg.norm(b))
    return (distance / size, distance / b.size**0.5) if size else (0.0, 0.0)
