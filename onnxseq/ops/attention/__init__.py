"""The domain `onnxseq.attention`."""

from onnxseq.ops.attention.at_steps import AttentionAt
from onnxseq.ops.attention.operators import Attention, AttentionGrad

__all__ = ["Attention", "AttentionAt", "AttentionGrad"]
