"""The domain `onnxseq.attention`."""

from onnxseq.ops.attention.general import GeneralAttention
from onnxseq.ops.attention.operators import Attention, AttentionGrad
from onnxseq.ops.attention.rotary import Rotary

__all__ = ["Attention", "AttentionGrad", "GeneralAttention", "Rotary"]
