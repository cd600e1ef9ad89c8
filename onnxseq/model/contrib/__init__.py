"""onnxruntime's own operators, spelled out in standard ones."""

from onnxseq.model.contrib import attention, layers, quantised  # noqa: F401  (registers them)
from onnxseq.model.contrib.table import SPELLINGS, can_spell, spelled

__all__ = ["SPELLINGS", "can_spell", "spelled"]
