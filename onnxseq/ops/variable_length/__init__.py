"""The domain `onnxseq.variable_length`: ragged batches to and from other layouts."""

from onnxseq.ops.variable_length.padded import FromPadded, ToPadded
from onnxseq.ops.variable_length.plan import Plan
from onnxseq.ops.variable_length.pool import Pool
from onnxseq.ops.variable_length.rows import FromFinal, FromSamples, ToFinal, ToSamples, ZeroMask
from onnxseq.ops.variable_length.unfold import Unfold

__all__ = [
    "FromFinal",
    "FromPadded",
    "FromSamples",
    "Plan",
    "Pool",
    "ToFinal",
    "ToPadded",
    "ToSamples",
    "Unfold",
    "ZeroMask",
]
