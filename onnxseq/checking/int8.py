"""Holds an int8 model to its reference, and measures how far it is from its float32 source."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxseq.checking.compare import worst
from onnxseq.checking.inputs import generate_cases
from onnxseq.checking.roles import roles_of
from onnxseq.checking.rounding import RoundingSpread
from onnxseq.checking.validate import CheckFailed
from onnxseq.errors import Error
from onnxseq.runtime import native
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.session import Session
from onnxseq.runtime.signature import Signature


def check_int8(
    model: onnx.ModelProto,
    truth: onnx.ModelProto,
    source: onnx.ModelProto,
    samples: Sequence[Feeds],
) -> float:
    """The root mean square error of the worst float output, as a share of that output's own.

    `model` is `truth`, or is that inlined.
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
    reference = Session(truth, "reference")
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
    error = size = 0.0
    for a, b in zip(got, exact, strict=True):
        if isinstance(b, np.ndarray) and b.dtype.kind == "f" and a.shape == b.shape:
            a, b = (x[np.isfinite(b)].astype(np.float64) for x in (a, b))
            error, size = error + np.square(a - b).sum(), size + np.square(b).sum()
    return float(np.sqrt(error / size)) if size else 0.0
