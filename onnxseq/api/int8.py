"""The `int8` option of `export` and `pack`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import onnx

from onnxseq.checking.int8 import check_int8
from onnxseq.model.constants import inlined
from onnxseq.quantise.recurrent import to_int8
from onnxseq.runtime.feeds import Feeds

USUAL_ERROR = 0.05  # About 1% is typical.


class Quantised(NamedTuple):
    model: onnx.ModelProto
    left: list[tuple[str, str]]
    error: float  # relative to the float32 outputs


def quantise(
    source: onnx.ModelProto,
    samples: Sequence[Feeds],
    inline: bool = False,
    unpacked: Sequence[tuple[str, str]] = (),
) -> Quantised:
    truth, left = to_int8(source, unpacked)
    model = inlined(truth) if inline else truth
    return Quantised(model, left, check_int8(model, truth, source, samples))


def quantise_export(
    source: onnx.ModelProto, samples: Sequence[Feeds], inline: bool
) -> onnx.ModelProto:
    """`export` has no report, so it warns of what `pack` would print."""
    model, left, error = quantise(source, samples, inline)
    messages = [f"{node} is {why}" for node, why in left]
    if not error <= USUAL_ERROR:
        messages.append(f"int8 changes an output by {error:.0%}, so check the model's accuracy")
    for message in messages:
        warnings.warn(message, stacklevel=3)
    return model
