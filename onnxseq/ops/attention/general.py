"""Attention as today's models have it, with its masks and biases as rules."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import Op, rank
from onnxseq.graph.definition import Operator, operator
from onnxseq.ops.attention import general_inputs as inputs
from onnxseq.ops.attention.body import Body, Operands, Settings
from onnxseq.ops.sequences import split

Array = np.ndarray
WEAKEST_FILL = -1e4


@operator("onnxseq.attention")
class GeneralAttention(Operator):
    """Each query attends to the keys of one sequence, which `owners` names.

    `q` and the result are `[queries, heads * head size]`. `k` and `v` are a ragged batch with
    `lengths`, and have `key_heads` heads, each of which serves the next `heads / key_heads`. The
    score of a query and a key is made in this order:

    1. `scale * (q . k + q . relative_keys[buckets[0, d]] + k . relative_queries[buckets[1, d]])`.
    2. Unless `cap` is 0, that becomes `cap * tanh(score / cap)`.
    3. `distance_bias[head, d]` and `bias[owner, head, query position, key position]` are added. An
       axis of 1, other than the last, broadcasts.
    4. If the key is shut, `fill` is added or, with `replaces`, takes the score's place.

    `d` is the query's position less the key's, counted from the middle of the table, whose
    outermost entries stand for those beyond. A key is shut if `open_keys` is false for it, or if
    its number in its sequence is outside the query's `ranges`, `[first, end)`. `fill` is -10,000 or
    less, and a query with a score above `fill / 2` need not look at keys outside its range. A query
    with no score above `-inf` gives zeros.
    """

    heads: int
    key_heads: int
    scale: float = 1.0
    cap: float = 0.0
    fill: float = -math.inf
    replaces: bool = False

    dtypes = ("float32",)
    trains_by_body = True

    def __post_init__(self) -> None:
        self.expect_integers("heads", "key_heads", least=1)
        self.expect(self.heads % self.key_heads == 0, "heads that are a multiple of key_heads")
        numbers = (self.scale, self.cap, self.fill)
        self.expect(all(isinstance(x, float | np.floating) for x in numbers), "float attributes")
        is_finite = math.isfinite(self.scale) and 0 <= self.cap < math.inf
        self.expect(is_finite, "a finite scale, and a cap that is not negative")
        self.expect(self.fill <= WEAKEST_FILL, "a fill of -10000 or less")

    def label(self) -> str:
        return "Attention"

    def check_types(self, dtypes: Sequence[str | None]) -> None:
        self.expect(len(dtypes) <= len(self.inputs), f"inputs {self.inputs}", len(dtypes))
        for name, dtype, (wanted, _, _) in zip(self.inputs, dtypes, inputs.FORMS, strict=False):
            self.expect(dtype in (None, wanted), f"{name} of type {wanted}", dtype)

    def reference(
        self,
        q: Array,
        k: Array,
        v: Array,
        lengths: Array,
        owners: Array,
        query_positions: Array,
        key_positions: Array,
        ranges: Array | None = None,
        open_keys: Array | None = None,
        bias: Array | None = None,
        distance_bias: Array | None = None,
        buckets: Array | None = None,
        relative_keys: Array | None = None,
        relative_queries: Array | None = None,
    ) -> Array:
        places, masks = (lengths, owners, query_positions, key_positions), (ranges, open_keys)
        relative = (buckets, relative_keys, relative_queries)
        given = Operands(q, k, v, *places, *masks, bias, distance_bias, *relative)
        inputs.check_ranks(self, [x if x is None else x.ndim for x in given])
        sequences, y = split(self, np.arange(len(k)), lengths), np.zeros_like(q)
        inputs.check_arrays(self, given)
        for owner, keys in enumerate(sequences):
            queries = np.flatnonzero(owners == owner)
            for head in range(self.heads if len(queries) and len(keys) else 0):
                own, shared = self._columns(q, head)
                scores = self._scores(given, owner, head, queries, keys)
                top = scores.max(1, keepdims=True)
                weights = np.exp(scores.astype(np.float64) - top)
                weights = np.where(top == -np.inf, 0, weights / weights.sum(1, keepdims=True))
                y[queries, own] = weights @ v[keys, shared]
        return y

    def lower(self, op: Op, *values: Any) -> ir.Value:
        return self._body(op, Operands(*values)).in_chunks()

    def for_backward(self) -> Operator:
        return _WithoutLoop(**self.attributes())

    def _columns(self, q: Array, head: int) -> list[slice]:
        """Of the head, and of its key head."""
        size, shared = q.shape[1] // self.heads, head * self.key_heads // self.heads
        return [slice(n * size, (n + 1) * size) for n in (head, shared)]

    def _scores(self, given: Any, owner: int, head: int, queries: Array, keys: Array) -> Array:
        own, shared = self._columns(given.q, head)
        q, k = given.q[queries, own].astype(np.float64), given.k[keys, shared].astype(np.float64)
        rows, columns = given.query_positions[queries, np.newaxis], given.key_positions[keys]

        def by_distance(table: Array) -> Array:
            return np.take(table, rows - columns + len(table) // 2, mode="clip")

        scores = q @ k.T
        if given.relative_keys is not None:
            products = q @ given.relative_keys[:, own].T
            scores += np.take_along_axis(products, by_distance(given.buckets[0]), 1)
        if given.relative_queries is not None:
            products = given.relative_queries[:, own] @ k.T
            scores += np.take_along_axis(products, by_distance(given.buckets[1]), 0)
        scores *= self.scale
        scores = (self.cap * np.tanh(scores / self.cap) if self.cap else scores).astype(np.float32)
        if (table := given.distance_bias) is not None:
            scores += by_distance(table[head % len(table)])
        if (bias := given.bias) is not None:
            scores += bias[owner % len(bias), head % bias.shape[1], rows % bias.shape[2], columns]
        is_open = np.ones(scores.shape, bool)
        if given.open_keys is not None:
            is_open &= given.open_keys[keys]
        if given.ranges is not None:
            numbers, ranges = np.arange(len(keys)), given.ranges[queries]
            is_open &= (numbers >= ranges[:, :1]) & (numbers < ranges[:, 1:])
        fill = np.float32(self.fill)
        return np.where(is_open, scores, fill if self.replaces else scores + fill)

    def _body(self, op: Op, given: Operands[Any]) -> Body:
        inputs.check_ranks(self, [x and rank(x) for x in given])
        self.expect(all(given[: len(self.required_inputs)]), f"inputs {self.required_inputs}")
        return Body(
            op, Settings(*dataclasses.astuple(self)), inputs.Guards(op, self).applied(given)
        )


class _WithoutLoop(GeneralAttention):
    """A Loop has no gradient."""

    def lower(self, op: Op, *values: Any) -> ir.Value:
        return self._body(op, Operands(*values)).in_one_piece()
