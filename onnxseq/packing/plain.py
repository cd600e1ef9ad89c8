"""Brings a file as it was published into the float32 and the spelling that the passes read."""

from __future__ import annotations

from typing import NamedTuple

import onnx

from onnxseq.analysis.cases import Cases
from onnxseq.analysis.facts import Facts
from onnxseq.errors import Error
from onnxseq.model.finishing import finished
from onnxseq.model.half import can_widen, computes_in_half, widen
from onnxseq.model.normalise import normalised_for_later
from onnxseq.packing.contrib import has_contrib, spell_out
from onnxseq.runtime.feeds import Feeds


class Plain(NamedTuple):
    model: onnx.ModelProto  # the source itself, if it was plain
    widened: bool = False  # from float16


def made_plain(source: onnx.ModelProto, cases: Cases, sample: Feeds | None) -> Plain:
    is_half = computes_in_half(source)
    if not is_half and not has_contrib(source):
        return Plain(source)
    try:
        model = normalised_for_later(source)
        if is_half and not can_widen(model):
            return Plain(source)
        if is_half:
            widen(model)
        spell_out(model, lambda: Facts(model, cases.probes(sample), strict=True))
    except Error:  # The passes meet the same obstacle, and report it.
        return Plain(source)
    return Plain(finished(model, source, [None] * len(source.graph.output)), is_half)
