"""The gradients of Attention in standard operators.

The batch is cut into its long and its short sequences, at the place that leaves the fewest scores
to compute, and each group is padded by itself. That takes no Loop or If, so onnxruntime sees that
the layers of an encoder compute the same indices and masks, and does it once.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxseq.graph import segments
from onnxseq.graph.building import (
    FLOAT,
    Op,
    constant,
    count_to,
    dims,
    full,
    reshape,
    size,
    vector,
)
from onnxseq.ops.attention.body import LOWEST, bias_indices, flipped, head_size_of, scale_of


class Group:
    """Sequences padded to one length, as `[sequences, heads, steps, head size]`."""

    def __init__(self, grouping: Grouping, members: ir.Value, steps: ir.Value) -> None:
        op = self.op = grouping.op
        self.grouping, self.members = grouping, members
        lengths = op.Unsqueeze(op.Gather(grouping.lengths, members), [1, 2])
        starts = op.Unsqueeze(op.Gather(grouping.starts, members), [1, 2])
        times = count_to(op, steps)
        self.real = op.Less(times, lengths)
        # Padding repeats the sequence's own last step, so that no neighbour's NaN can enter.
        self.steps = op.Add(starts, op.Min(times, op.Sub(lengths, 1)))
        self.rows = op.Add(
            op.Mul(self.steps, grouping.heads), op.Unsqueeze(grouping.each_head, [1])
        )

    def take(self, x: ir.Value) -> ir.Value:
        return self.op.Gather(x, self.rows)

    def bias_indices(self, bias: ir.Value, positions: ir.Value) -> ir.Value:
        op = self.op
        keys = op.Gather(positions, self.steps)
        return bias_indices(
            op,
            bias,
            op.Unsqueeze(self.members, [1, 2, 3]),
            op.Unsqueeze(self.grouping.each_head, [1, 2]),
            op.Unsqueeze(keys, [3]),
            op.Unsqueeze(keys, [2]),
        )

    def weights(
        self, q: ir.Value, k: ir.Value, bias: ir.Value | None, positions: ir.Value | None
    ) -> tuple[ir.Value, ir.Value | None]:
        """The softmax, and a factor that is 0 for a query whose every key is shut out."""
        op = self.op
        shut, added, sees = constant(op, -np.inf, FLOAT), constant(op, 0, FLOAT), None
        if bias is not None and positions is not None:
            added = op.Gather(op.Reshape(bias, [-1]), self.bias_indices(bias, positions))
            sees = op.Cast(op.Greater(op.ReduceMax(added, [3]), shut), to=FLOAT)
            added = op.Where(op.Greater(sees, 0.0), added, constant(op, LOWEST, FLOAT))
        added = op.Where(op.Unsqueeze(self.real, [2]), added, shut)
        scores = op.Mul(op.MatMul(q, flipped(op, k)), self.grouping.scale)
        return op.Softmax(op.Add(scores, added), axis=-1), sees


class Grouping:
    """A ragged batch as two groups, its longer sequences and its shorter ones."""

    def __init__(self, op: Op, like: ir.Value, lengths: ir.Value, heads: int) -> None:
        self.op, self.like, self.lengths, self.heads = op, like, lengths, heads
        self.starts = segments.starts_of(op, lengths)
        self.each_head = count_to(op, vector(op, heads))
        self.head_size = head_size_of(op, like, heads)
        self.scale = scale_of(op, self.head_size)

        padded = vector(op, lengths, 0)
        ranked, order = op.TopK(padded, size(op, padded), _outputs=2)
        count = op.ReduceSum(op.Min(padded, 1), keepdims=1)
        longest, cuts = op.Gather(ranked, [0]), count_to(op, size(op, padded))
        after = op.Mul(op.Max(op.Sub(count, cuts), 0), op.Mul(ranked, ranked))
        cut = op.ArgMin(op.Add(op.Mul(cuts, op.Mul(longest, longest)), after), keepdims=1)
        shorter = op.Gather(ranked, cut)
        self.groups = (
            Group(self, op.Slice(order, [0], cut), op.Max(longest, 1)),
            Group(self, op.Slice(order, cut, count), op.Max(shorter, 1)),
        )

        widths = op.Where(op.Less(cuts, cut), longest, shorter)
        firsts = op.Mul(op.CumSum(widths, 0, exclusive=1), heads)
        owners = segments.owners_of(op, lengths)
        ranks = op.Gather(segments.invert(op, order, size(op, padded)), owners)
        times = op.Sub(count_to(op, size(op, owners)), op.Gather(self.starts, owners))
        self._slots = op.Add(
            op.Unsqueeze(op.Add(op.Gather(firsts, ranks), times), [1]),
            op.Mul(op.Unsqueeze(op.Gather(widths, ranks), [1]), self.each_head),
        )

    def by_head(self, x: ir.Value) -> ir.Value:
        """`[anything, head size]`. OpenVINO's Flatten goes wrong on an empty tensor."""
        return self.op.Reshape(x, vector(self.op, -1, self.head_size))

    def join(self, parts: Sequence[ir.Value]) -> ir.Value:
        """The groups' results as a ragged batch."""
        op = self.op
        rows = op.Gather(op.Concat(*map(self.by_head, parts), axis=0), self._slots)
        return reshape(op, rows, op.Shape(self.like), dims(self.like))


def backward(
    grouping: Grouping,
    dy: ir.Value,
    qkv: Sequence[ir.Value],
    bias: ir.Value | None,
    positions: ir.Value | None,
    of_bias: bool,
) -> ir.Value | tuple[ir.Value, ...]:
    op, parts, rows = grouping.op, [], [grouping.by_head(x) for x in (dy, *qkv)]
    d_bias = None if bias is None else full(op, op.Unsqueeze(op.Size(bias), [0]), 0, FLOAT)
    for group in grouping.groups:
        d_mixed, q, k, v = map(group.take, rows)
        weights, sees = group.weights(q, k, bias, positions)
        counts = op.Unsqueeze(op.Cast(group.real, to=FLOAT), [3])
        d_mixed = op.Mul(d_mixed, counts if sees is None else op.Mul(counts, sees))
        shares = op.Mul(op.MatMul(d_mixed, flipped(op, v)), weights)
        d_scores = op.Sub(shares, op.Mul(weights, op.ReduceSum(shares, [3])))
        if of_bias and bias is not None and positions is not None:
            indices = op.Expand(group.bias_indices(bias, positions), op.Shape(d_scores))
            flat = [op.Reshape(x, [-1]) for x in (indices, d_scores)]
            d_bias = op.ScatterElements(d_bias, *flat, reduction="add")
        scaled = op.Mul(d_scores, grouping.scale)
        parts.append(
            (
                op.MatMul(scaled, k),
                op.MatMul(flipped(op, scaled), q),
                op.MatMul(flipped(op, weights), d_mixed),
            )
        )
    if of_bias and bias is not None and d_bias is not None:
        return reshape(op, d_bias, op.Shape(bias), dims(bias))
    return tuple(map(grouping.join, zip(*parts, strict=True)))
