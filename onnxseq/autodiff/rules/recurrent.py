"""A standard recurrent node is still in the graph only if ours could not replace it."""

from __future__ import annotations

from typing import Any

from onnxseq.autodiff.registry import Gradients, NoGradient, vjp
from onnxseq.autodiff.standard_rnn import obstacle
from onnxseq.graph.building import Op
from onnxseq.ops.rnn.standard import ATTRIBUTES


@vjp("LSTM", "GRU", "RNN", several_outputs=True, knows=(*ATTRIBUTES, "clip"))
def refuse(op: Op, dy: Any, *inputs: Any, y: Any) -> Gradients:
    raise NoGradient(obstacle(y[0].producer()))
