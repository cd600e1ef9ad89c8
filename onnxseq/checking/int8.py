"""Holds an int8 model to its reference, and measures how far it is from its float32 source."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxseq.analysis.cases import Case, Cases
from onnxseq.analysis.rounding import quantises_by_batch
from onnxseq.checking.compare import Results
from onnxseq.checking.loop import Comparison, truth_of
from onnxseq.checking.report import require
from onnxseq.errors import CheckFailed
from onnxseq.runtime.feeds import Feeds

# Rounding leaves an output within a few percent. Unrelated results are about 140% apart.
_BROKEN = 0.5


def check_int8(
    model: onnx.ModelProto,
    truth: onnx.ModelProto,
    source: onnx.ModelProto,
    samples: Sequence[Feeds],
) -> float:
    """The root mean square error of the worst output, as a share of that output's own.

    For labels it is the share that changed. `model` is `truth`, or is that inlined.
    """
    original, exact = truth_of(source, "auto"), {}
    # onnxruntime's own quantised products can saturate, which the reference's never do.
    reference = truth_of(truth, "portable" if quantises_by_batch(source) else "reference")

    def expected(case: Case) -> Results:
        exact[case] = original(case)
        return reference(case)

    comparison = Comparison(model, expected)
    # The source was checked by itself, and may refuse a sample that was made up for it.
    given = [Case(f"sample {index}", feeds, True) for index, feeds in enumerate(samples)]
    require(comparison.run([*given, *Cases(source).usual()]), "the int8 model")

    def errors(cases: Sequence[Case], kinds: str) -> list[float]:
        pairs = [(comparison.expected[case], exact[case]) for case in cases]
        return [_relative_error(y.name, pairs, kinds) for y in source.graph.output]

    # Generated inputs have no outliers, so only a fault moves their results this far.
    generated = [case for case in comparison.expected if case not in given]
    if (error := max(errors(generated, "f"))) > _BROKEN:
        raise CheckFailed(f"the int8 model failed its check: it is {error:.0%} from its source")
    return max(errors(list(comparison.expected), "biufOU"))


def _relative_error(name: str, runs: Sequence[tuple[Results, Results]], kinds: str) -> float:
    pairs = ((got[name], exact[name]) for got, exact in runs)
    alike = [
        (a, b)
        for a, b in pairs
        if isinstance(b, np.ndarray) and b.size and a.shape == b.shape and b.dtype.kind in kinds
    ]
    if not alike:
        return 0.0
    a, b = (np.concatenate(arrays, axis=None) for arrays in zip(*alike, strict=True))
    if b.dtype.kind != "f":
        return float(np.mean(a != b))
    a, b = (x[np.isfinite(b)].astype(np.float64) for x in (a, b))
    return float(np.linalg.norm(a - b) / size) if (size := np.linalg.norm(b)) else 0.0
