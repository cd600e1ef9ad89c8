"""The domain `onnxseq.padding_reshape`."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import Op
from onnxseq.graph.definition import Operator, operator


@operator("onnxseq.padding_reshape")
class PaddingReshape(Operator):
    """Prepends an axis of 1, without a copy. Despite its name in Torch7, it pads nothing."""

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x[np.newaxis]

    def lower(self, op: Op, x: ir.Value) -> ir.Value:
        return op.Unsqueeze(x, [0])

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value) -> tuple:
        return (op.Squeeze(dy, [0]),)
