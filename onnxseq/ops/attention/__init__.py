"""The domain `onnxseq.attention`."""

from onnxseq.ops.attention.operators import Attention, AttentionGrad

__all__ = ["Attention", "AttentionGrad"]
