"""Fusing, for the verbs that have no comparison with their source to cover it."""

from __future__ import annotations

import onnx

from onnxseq.analysis.cases import Cases, as_given
from onnxseq.checking.packed import PackedComparison
from onnxseq.checking.report import require
from onnxseq.fusing.fuser import fuse_model
from onnxseq.packing.packer import Packed
from onnxseq.runtime.feeds import Feeds


def fused_and_checked(
    source: onnx.ModelProto, cases: Cases, sample: Feeds | None
) -> onnx.ModelProto:
    model = fuse_model(source, cases, sample).model
    if model is not source:
        batches = cases.for_rewrites(as_given(sample, generated=True))
        comparison = PackedComparison(source, Packed(model))
        require(comparison.run(batches), "the fused model")
    return model
