"""Holds an int8 model to its reference, and measures how far it is from its float32 source."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxseq.analysis.inputs import generate_cases
from onnxseq.analysis.roles import roles_of
from onnxseq.checking.compare import worst
from onnxseq.checking.rounding import RoundingSpread
from onnxseq.errors import CheckFailed, Error
from onnxseq.model.protos import quantises_by_batch
from onnxseq.model.signature import Signature
from onnxseq.runtime.backends import native
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.session import Session


def check_int8(
    model: onnx.ModelProto,
    truth: onnx.ModelProto,
    source: onnx.ModelProto,
    samples: Sequence[Feeds],
) -> float:
    """The root mean square error of the worst output, as a share of that output's own.

    For labels it is the share that changed. `model` is `truth`, or is that inlined.
    """
    signature, original = Signature.of(source), Session(source)
    generated = [case.feeds for case in generate_cases(signature, roles_of(source, signature))]
    runs = []
    for feeds in (*samples, *generated):
        try:
            runs.append((feeds, original.run(None, feeds)))
        except Error:
            continue  # The source was checked by itself, and may refuse made-up inputs.
    if not runs:
        raise CheckFailed("the model refuses every generated input, so give it sample inputs")

    names = [output.name for output in source.graph.output]
    # onnxruntime's own quantised products can saturate, which the reference's never do.
    reference = Session(truth, "portable" if quantises_by_batch(source) else "reference")
    expected = [reference.run(names, feeds) for feeds, _ in runs]
    spread = RoundingSpread(model, (feeds for feeds, _ in runs))
    for backend in ["portable", *["native"] * native.is_built()]:
        session = Session(model, backend)
        for (feeds, _), results in zip(runs, expected, strict=True):
            found = worst(map(spread.compare, names, session.run(names, feeds), results))
            if found.problem:
                raise CheckFailed(
                    f"the int8 model failed its check on the {backend} backend: {found.problem}"
                )
    by_output = zip(
        zip(*expected, strict=True), zip(*(r for _, r in runs), strict=True), strict=True
    )
    return max(_relative_error(got, exact) for got, exact in by_output)


def _relative_error(got: Sequence[np.ndarray], exact: Sequence[np.ndarray]) -> float:
    pairs = zip(got, exact, strict=True)
    alike = [
        (a, b) for a, b in pairs if isinstance(b, np.ndarray) and b.size and a.shape == b.shape
    ]
    if not alike:
        return 0.0
    a, b = (np.concatenate(arrays, axis=None) for arrays in zip(*alike, strict=True))
    if b.dtype.kind != "f":
        return float(np.mean(a != b))
    a, b = (x[np.isfinite(b)].astype(np.float64) for x in (a, b))
    return float(np.linalg.norm(a - b) / size) if (size := np.linalg.norm(b)) else 0.0
