"""The domain `onnxseq.attention`."""

from onnxseq.ops.attention.general import DroppingAttention, GeneralAttention, GeneralAttentionGrad
from onnxseq.ops.attention.operators import Attention, AttentionGrad
from onnxseq.ops.attention.rotary import Rotary

__all__ = [
    "Attention",
    "AttentionGrad",
    "DroppingAttention",
    "GeneralAttention",
    "GeneralAttentionGrad",
    "Rotary",
]
