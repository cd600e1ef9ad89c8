"""Dropout."""

from __future__ import annotations

from onnxseq.errors import Error
from onnxseq.nn.flow import Flows
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import Scope


class Dropout(Layer):
    """Does nothing when served. `Trainer` drops each element with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p)
        if not (isinstance(p, int | float) and 0 <= p < 1):
            raise Error(f"{self._label()}: expected a probability from 0 up to, but not, 1")
        self._p = float(p)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        x = scope.floats(x, keep_double=True)
        return x.holding(scope.op.Dropout(x.value, self._p))
