"""Attention for a few steps, as when a classifier reads one position of each sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph import checks, segments
from onnxseq.graph.building import (
    FLOAT,
    Op,
    count_to,
    dims,
    rank,
    reshape,
    scatter_add,
    shaped,
    size,
    vector,
    zeros_like,
)
from onnxseq.graph.definition import operator
from onnxseq.ops.attention.body import LOWEST, bias_indices
from onnxseq.ops.attention.operators import Attending, Attention
from onnxseq.ops.variable_length import Pool

Array = np.ndarray
_QKV = "k and v of one shape, [total steps, heads * head size], and q as wide"
_STEPS = "one step per query, within the batch"


@operator("onnxseq.attention")
class AttentionAt(Attending):
    """Rows `steps` of Attention's result, given only those rows of `q`.

    `steps` is `int64[queries]`, and a negative one counts from the end of the batch.
    """

    heads: int

    shapes = _QKV

    def reference(
        self,
        q: Array,
        k: Array,
        v: Array,
        lengths: Array,
        steps: Array,
        bias: Array | None = None,
        positions: Array | None = None,
    ) -> Array:
        self.expect(q.ndim == 2 and q.shape[1:] == k.shape[1:], _QKV)
        self.expect(
            steps.shape == (len(q),) and np.all((steps >= -len(k)) & (steps < len(k))), _STEPS
        )
        steps, y = np.arange(len(k))[steps], np.zeros_like(q)
        for part, keys, weights, _ in self._heads(q, k, v, lengths, bias, positions, steps):
            y[part] = weights @ v[keys]
        return y

    def lower(
        self,
        op: Op,
        q: Any,
        k: Any,
        v: Any,
        lengths: Any,
        steps: Any,
        bias: Any = None,
        positions: Any = None,
    ) -> ir.Value:
        """Pairs each query with the keys of its sequence, which is linear for one query in each."""
        self.expect(rank(q) == 2, _QKV)
        self.expect(rank(steps) == 1, _STEPS)
        k, lengths = self._checked(op, (k, k, v), lengths, bias, positions)
        q, steps = self._checked_queries(op, q, k, steps)
        head_size = op.Div(size(op, k, 1), self.heads)

        def by_head(x: ir.Value, rows: ir.Value) -> ir.Value:
            shape = vector(op, size(op, rows), self.heads, head_size)
            return reshape(op, op.Gather(x, rows), shape, [None, self.heads, None])

        owners = op.Gather(segments.owners_of(op, lengths), steps)
        counts = shaped(op.Gather(lengths, owners), [None])
        keys = segments.runs(op, op.Gather(segments.starts_of(op, lengths), owners), counts)
        queries = segments.owners_of(op, counts)
        scores = op.ReduceSum(op.Mul(by_head(q, queries), by_head(k, keys)), [2], keepdims=0)
        scores = op.Div(scores, op.Sqrt(op.Cast(head_size, to=FLOAT)))
        if bias is not None:
            along = (owners, op.Gather(positions, steps))
            sequence, query = (op.Unsqueeze(op.Gather(x, queries), [1]) for x in along)
            key, head = (
                op.Unsqueeze(op.Gather(positions, keys), [1]),
                count_to(op, vector(op, self.heads)),
            )
            indices = bias_indices(op, bias, sequence, head, query, key)
            scores = op.Add(scores, op.Gather(op.Reshape(bias, [-1]), indices))

        def pooled(mode: str, x: ir.Value, *sizes: int | None) -> ir.Value:
            return Pool(mode).lower(op, shaped(x, [None, self.heads, *sizes]), counts)

        tops = op.Max(pooled("max", scores), LOWEST)  # Not -inf, which less itself is NaN.
        weights = op.Unsqueeze(op.Exp(op.Sub(scores, op.Gather(tops, queries))), [2])
        mixed = pooled("sum", op.Mul(weights, by_head(v, keys)), None)
        # The top key weighs 1, unless every key is shut out.
        return reshape(
            op, op.Div(mixed, op.Max(pooled("sum", weights, 1), 1.0)), op.Shape(q), dims(q)
        )

    def vjp(self, op: Op, dy: ir.Value, *inputs: Any) -> Sequence[ir.Value | None]:
        """That of Attention on the queries' own sequences, each with that one query."""
        q, k, v, lengths, steps, *biased = inputs
        owners = op.Gather(segments.owners_of(op, lengths), steps)
        counts = shaped(op.Gather(lengths, owners), [None])
        firsts = op.Gather(segments.starts_of(op, lengths), owners)
        keys = segments.runs(op, firsts, counts)
        within = op.Sub(op.Mod(steps, op.Max(size(op, k), 1)), firsts)
        slots = shaped(op.Add(segments.starts_of(op, counts), within), [None])
        own_k, own_v = (shaped(op.Gather(x, keys), [None, dims(x)[1]]) for x in (k, v))
        own_dy, own_q = (
            shaped(scatter_add(op, x, slots, zeros_like(op, own_k)), dims(own_k)) for x in (dy, q)
        )
        if biased:
            bias, positions = biased
            rows = shaped(op.Min(owners, op.Sub(size(op, bias), 1)), [None])
            own_bias = shaped(op.Gather(bias, rows), [None, *dims(bias)[1:]])
            biased = [own_bias, shaped(op.Gather(positions, keys), [None])]
        dq, dk, dv, _, *rest = Attention(self.heads).vjp(
            op, own_dy, own_q, own_k, own_v, counts, *biased
        )
        shares = [
            scatter_add(op, dx, keys, zeros_like(op, x)) for dx, x in ((dk, k), (dv, v)) if dx
        ]
        d_bias = [scatter_add(op, dx, rows, zeros_like(op, bias)) for dx in rest if dx]
        return [op.Gather(dq, slots), *shares, None, None, *d_bias]

    def _checked_queries(
        self, op: Op, q: ir.Value, k: ir.Value, steps: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        label, total = self.label(), size(op, k)
        q = checks.guard_tensor(
            op, q, checks.differs(op, size(op, q, 1), size(op, k, 1)), label, _QKV
        )
        outside = op.Or(op.Less(steps, op.Neg(total)), op.GreaterOrEqual(steps, total))
        wrong = op.Or(outside, checks.differs(op, size(op, q), size(op, steps)))
        return q, checks.guard(op, steps, wrong, label, _STEPS)
