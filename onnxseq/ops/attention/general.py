"""Attention as today's models have it, with its masks and biases as rules."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxseq.graph import checks
from onnxseq.graph.building import INT64, Op, constant, rank
from onnxseq.graph.definition import Operator, operator
from onnxseq.graph.emit import emit
from onnxseq.ops.attention import general_inputs as inputs
from onnxseq.ops.attention.body import DRAWS_PER_QUERY, Body, Operands, Settings
from onnxseq.ops.attention.general_gradient_body import Backward
from onnxseq.ops.dropout import RATIO, Draws, Dropping, dropped_array
from onnxseq.ops.sequences import split

Array = np.ndarray
WEAKEST_FILL = -1e4
_FORMS = {"dy": "float32", "seed": "int64"} | {
    name: form[0] for name, form in zip(Operands._fields, inputs.FORMS, strict=True)
}
_SEED, _DY = "a seed of rank 0", "dy shaped like q"


class _Head(NamedTuple):
    """One head of one sequence, in the reference."""

    number: int
    queries: Any  # its part of q
    keys: Any  # its part of k and v
    capped: Array  # the scores before any bias
    is_open: Array
    in_bias: Any
    in_distance_bias: Any
    weights: Array


@dataclasses.dataclass(frozen=True)
class GeneralAttending(Operator):
    heads: int
    key_heads: int
    scale: float = 1.0
    cap: float = 0.0
    fill: float = -math.inf
    replaces: bool = False

    dtypes = ("float32",)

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
        for name, dtype in zip(self.inputs, dtypes, strict=False):
            self.expect(dtype in (None, _FORMS[name]), f"{name} of type {_FORMS[name]}", dtype)

    @property
    def settings(self) -> tuple[int, int, float, float, float, bool]:
        return self.heads, self.key_heads, self.scale, self.cap, self.fill, self.replaces

    def _heads(self, given: Any) -> Iterator[_Head]:
        inputs.check_ranks(self, [x if x is None else x.ndim for x in given])
        sequences = split(self, np.arange(len(given.k)), given.lengths)
        inputs.check_arrays(self, given)
        for owner, keys in enumerate(sequences):
            queries = np.flatnonzero(given.owners == owner)
            for head in range(self.heads if len(queries) and len(keys) else 0):
                yield self._head(given, owner, head, queries, keys)

    def _head(self, given: Any, owner: int, head: int, queries: Array, keys: Array) -> _Head:
        size, key_head = given.q.shape[1] // self.heads, head * self.key_heads // self.heads
        own, shared = (slice(n * size, (n + 1) * size) for n in (head, key_head))
        q, k = given.q[queries, own].astype(np.float64), given.k[keys, shared].astype(np.float64)
        rows, columns = given.query_positions[queries, np.newaxis], given.key_positions[keys]

        def by_distance(table: Array) -> Array:
            return np.clip(rows - columns + table.shape[1] // 2, 0, table.shape[1] - 1)

        products = q @ k.T
        if given.relative_keys is not None:
            buckets = given.buckets[0, by_distance(given.buckets)]
            products += np.take_along_axis(q @ given.relative_keys[:, own].T, buckets, 1)
        if given.relative_queries is not None:
            buckets = given.buckets[1, by_distance(given.buckets)]
            products += np.take_along_axis(given.relative_queries[:, own] @ k.T, buckets, 0)
        products *= self.scale
        capped = self.cap * np.tanh(products / self.cap) if self.cap else products
        scores, in_bias, in_table = capped.astype(given.q.dtype), None, None
        if (table := given.distance_bias) is not None:
            scores += table[in_table := (head % len(table), by_distance(table))]
        if (bias := given.bias) is not None:
            in_bias = (owner % len(bias), head % bias.shape[1], rows % bias.shape[2], columns)
            scores += bias[in_bias]
        is_open = np.ones(scores.shape, bool)
        if given.open_keys is not None:
            is_open &= given.open_keys[keys]
        if given.ranges is not None:
            numbers, ranges = np.arange(len(keys)), given.ranges[queries]
            is_open &= (numbers >= ranges[:, :1]) & (numbers < ranges[:, 1:])
        fill = np.float32(self.fill)
        scores = np.where(is_open, scores, fill if self.replaces else scores + fill)
        top = scores.max(1, keepdims=True)
        weights = np.exp(scores.astype(np.float64) - top)
        weights = np.where(top == -np.inf, 0, weights / weights.sum(1, keepdims=True))
        parts = (queries, own), (keys, shared)
        return _Head(head, *parts, capped, is_open, in_bias, in_table, weights)

    def _body(self, op: Op, given: Operands[Any], draws: Draws | None = None) -> Body:
        inputs.check_ranks(self, [x and rank(x) for x in given])
        self.expect(all(given[: inputs.REQUIRED]), f"inputs {self.required_inputs}")
        return Body(op, Settings(*self.settings), inputs.Guards(op, self).applied(given), draws)

    def _gradients(
        self, op: Op, dy: ir.Value, draws: Draws, given: Operands[Any], wanted: Sequence[bool]
    ) -> list[ir.Value | None]:
        asked = Operands(*wanted)
        flags = bool(asked.bias), bool(asked.distance_bias)
        backward = GeneralAttentionGrad(*self.settings, draws.ratio, *flags)
        results = iter(emit(op, backward, dy, draws.seed, *given))
        has_one = Operands[Any](True, True, True, None, None, bias=flags[0], distance_bias=flags[1])
        return [next(results) if flag else None for flag in has_one]


@operator("onnxseq.attention")
class GeneralAttention(GeneralAttending, Dropping):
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
    with no score above `-inf` gives zeros. `dropout` is as for Attention.
    """

    dropout: float | None = None

    trains_by_body = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_ratios()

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
        y = np.zeros_like(q)
        for head in self._heads(Operands(q, k, v, *places, *masks, bias, distance_bias, *relative)):
            y[head.queries] = head.weights @ v[head.keys]
        return y

    def lower(self, op: Op, *values: Any) -> ir.Value:
        return self._body(op, Operands(*values)).in_chunks()

    def for_training(self, op: Op, *values: Any) -> ir.Value | None:
        """Relative terms take their gradients from the body."""
        given = Operands(*values)
        return given.buckets and self._body(op, given).in_one_piece()

    def with_dropout(self, op: Op, next_seed: Callable[[], ir.Value], *values: Any) -> ir.Value:
        given, draws = Operands(*values), Draws(self.dropout or 0.0, next_seed())
        if given.buckets is not None:
            return self._body(op, given, draws).in_one_piece()
        return emit(op, DroppingAttention(*self.settings, draws.ratio), draws.seed, *given)

    def vjp(self, op: Op, dy: ir.Value, *values: Any, wanted: Sequence[bool]) -> Any:
        none = Draws(0.0, constant(op, 0, INT64))
        return self._gradients(op, dy, none, Operands(*values), wanted)


@dataclasses.dataclass(frozen=True)
class _Dropping(GeneralAttending):
    ratio: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect(isinstance(self.ratio, float | np.floating) and 0 <= self.ratio <= 1, RATIO)

    def _dropped(self, head: _Head, seed: Array, x: Array) -> Array:
        firsts = (head.queries[0] * self.heads + head.number) * DRAWS_PER_QUERY
        return dropped_array(x, firsts[:, np.newaxis] + head.keys[0], seed, self.ratio)

    def _dropping_body(self, op: Op, seed: ir.Value, values: Sequence[Any]) -> Body:
        self.expect(rank(seed) == 0, _SEED)
        return self._body(op, Operands(*values), Draws(self.ratio, seed))


@operator("onnxseq.attention")
class DroppingAttention(_Dropping):
    """GeneralAttention without relative terms, with SeededDropout on its weights.

    A weight's number is `(query * heads + head) * 2**32 + key`, by their rows in `q` and `k`.
    """

    def reference(
        self,
        seed: Array,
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
    ) -> Array:
        self.expect(seed.ndim == 0, _SEED)
        places, masks = (lengths, owners, query_positions, key_positions), (ranges, open_keys)
        y = np.zeros_like(q)
        for head in self._heads(Operands(q, k, v, *places, *masks, bias, distance_bias)):
            y[head.queries] = self._dropped(head, seed, head.weights) @ v[head.keys]
        return y

    def lower(self, op: Op, seed: ir.Value, *values: Any) -> ir.Value:
        return self._dropping_body(op, seed, values).in_chunks()

    def vjp(self, op: Op, dy: ir.Value, seed: ir.Value, *rest: Any, wanted: Sequence[bool]) -> Any:
        return None, *self._gradients(op, dy, Draws(self.ratio, seed), Operands(*rest), wanted[1:])


@operator("onnxseq.attention")
class GeneralAttentionGrad(_Dropping):
    """The gradients of DroppingAttention for `q`, `k` and `v`, then for the biases asked for."""

    of_bias: bool = False
    of_distance_bias: bool = False

    trains_by_body = True

    def reference(
        self,
        dy: Array,
        seed: Array,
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
    ) -> tuple[Array, ...]:
        self.expect(seed.ndim == 0, _SEED)
        self.expect(dy.shape == q.shape, _DY)
        places, masks = (lengths, owners, query_positions, key_positions), (ranges, open_keys)
        given = Operands(q, k, v, *places, *masks, bias, distance_bias)
        sums = dq, dk, dv, *d_biases = [np.zeros(x.shape) for x in self._sources(given)]
        for head in self._heads(given):
            weights, slopes = head.weights, dy[head.queries].astype(np.float64)
            dv[head.keys] += self._dropped(head, seed, weights).T @ slopes
            d_weights = self._dropped(head, seed, slopes @ v[head.keys].T)
            d_scores = weights * (d_weights - (d_weights * weights).sum(1, keepdims=True))
            d_scores = np.where(head.is_open | (not self.replaces), d_scores, 0)
            if self.of_bias:
                np.add.at(d_biases[0], head.in_bias, d_scores)
            if self.of_distance_bias:
                np.add.at(d_biases[-1], head.in_distance_bias, d_scores)
            d_scores *= self.scale * (1 - (head.capped / self.cap) ** 2 if self.cap else 1)
            dq[head.queries] = d_scores @ k[head.keys]
            dk[head.keys] += d_scores.T @ q[head.queries]
        return tuple(x.astype(q.dtype) for x in sums)

    def lower(self, op: Op, dy: ir.Value, seed: ir.Value, *values: Any) -> tuple[ir.Value, ...]:
        body = self._dropping_body(op, seed, values)
        self._sources(body.given)
        self.expect(rank(dy) == 2, _DY)
        wrong = checks.differs(op, op.Shape(dy), op.Shape(body.given.q))
        dy = checks.guard_tensor(op, dy, wrong, self.label(), _DY)
        return tuple(Backward(body).gradients(dy, self.of_bias, self.of_distance_bias))

    def _sources(self, given: Operands[Any]) -> list[Any]:
        biases = [given.bias] * self.of_bias + [given.distance_bias] * self.of_distance_bias
        self.expect(all(x is not None for x in biases), "each bias whose gradient is asked for")
        return [*given[:3], *biases]
