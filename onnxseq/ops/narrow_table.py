"""The domain `onnxseq.narrow_table`."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import Op, dims, shaped, size, vector
from onnxseq.graph.checks import checked_lengths
from onnxseq.graph.definition import operator
from onnxseq.graph.segments import total_of
from onnxseq.ops.sequences import join, split
from onnxseq.ops.window import Windowed


@operator("onnxseq.narrow_table")
class NarrowTable(Windowed):
    """A window over the sequences of a ragged batch. The outputs are their steps and lengths.

    `start` and `length` count as in Narrow. On a table whose size is known when the graph is
    built, the layer only rewires, and leaves no node.
    """

    start: int
    length: int = 1

    def reference(self, x: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sequences = split(self, x, lengths)
        return join(sequences[self.bounds(len(sequences), "entries")], like=x)

    def lower(self, op: Op, x: ir.Value, lengths: ir.Value) -> tuple[ir.Value, ir.Value]:
        first, kept = self._window(op, x, lengths)
        y = op.Slice(x, first, op.Add(first, total_of(op, kept)), [0])
        return shaped(y, [None, *dims(x)[1:]]), kept

    def vjp(self, op: Op, dy: tuple, x: ir.Value, lengths: ir.Value) -> tuple:
        before, _ = self._window(op, x, lengths)
        after = op.Sub(op.Sub(size(op, x), before), size(op, dy[0]))
        return (op.Pad(dy[0], vector(op, before, after), None, [0]),)

    def _window(self, op: Op, x: ir.Value, lengths: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The first step that is kept, and the lengths that are."""
        lengths = checked_lengths(op, x, lengths, self.label())
        start = self.checked_start(op, lengths, 0, "entries")
        kept = shaped(op.Slice(lengths, start, [self.slice_end]), [self.width(dims(lengths)[0])])
        return total_of(op, op.Slice(lengths, [0], start)), kept
