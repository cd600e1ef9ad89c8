"""Attention as today's models have it, with its masks and biases as rules."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph import checks
from onnxseq.graph.building import Op, rank, size, vector
from onnxseq.graph.definition import LARGEST, Operator, operator
from onnxseq.ops.attention.body import Body, Operands, Settings
from onnxseq.ops.sequences import split

Array = np.ndarray
WEAKEST_FILL = -1e4

_QKV = "q of shape [queries, heads * head size], and k and v of [keys, key_heads * head size]"
_OWNERS = "one owner per query, within the batch"
_POSITIONS = "one position per query and per key, from 0 and within the bias"
_RANGES = "one range per query, within its sequence"
_OPEN = "open_keys with one flag per key"
_BIAS = "bias of shape [batch or 1, heads or 1, query positions or 1, key positions]"
_DISTANCES = "distance_bias of shape [heads or 1, an odd number]"
_RELATIVE = "buckets of shape [2, an odd number], within relative tables of one shape, as wide as q"
# The type and the rank of each input, and what an error asks for.
_FORMS = Operands(
    *[("float32", 2, _QKV)] * 3,
    ("int64", 1, "int64 lengths of rank 1"),
    ("int64", 1, _OWNERS),
    *[("int64", 1, _POSITIONS)] * 2,
    ("int64", 2, _RANGES),
    ("bool", 1, _OPEN),
    ("float32", 4, _BIAS),
    ("float32", 2, _DISTANCES),
    ("int64", 2, _RELATIVE),
    *[("float32", 2, _RELATIVE)] * 2,
)


@operator("onnxseq.attention")
class GeneralAttention(Operator):
    """Each query attends to the keys of one sequence, which `owners` names.

    `q` and the result are `[queries, heads * head size]`. `k` and `v` are a ragged batch with
    `lengths`, and have `key_heads` heads, each of which serves the next `heads / key_heads`. The
    score of a query and a key is made in this order:

    1. `scale * (q . k + q . relative_keys[buckets[0, d]] + k . relative_queries[buckets[1, d]])`.
    2. Unless `cap` is 0, that becomes `cap * tanh(score / cap)`.
    3. `bias[owner, head, query position, key position]` and `distance_bias[head, d]` are added. An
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
        for name, dtype, form in zip(self.inputs, dtypes, _FORMS, strict=False):
            self.expect(
                form and dtype in (None, form[0]), f"{name} of type {form and form[0]}", dtype
            )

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
        self._check_ranks([x if x is None else x.ndim for x in given])
        sequences, y = split(self, np.arange(len(k)), lengths), np.zeros_like(q)
        self._check_arrays(given)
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
        if (bias := given.bias) is not None:
            scores += bias[owner % len(bias), head % bias.shape[1], rows % bias.shape[2], columns]
        if (table := given.distance_bias) is not None:
            scores += by_distance(table[head % len(table)])
        is_open = np.ones(scores.shape, bool)
        if given.open_keys is not None:
            is_open &= given.open_keys[keys]
        if given.ranges is not None:
            numbers, ranges = np.arange(len(keys)), given.ranges[queries]
            is_open &= (numbers >= ranges[:, :1]) & (numbers < ranges[:, 1:])
        fill = np.float32(self.fill)
        return np.where(is_open, scores, fill if self.replaces else scores + fill)

    def _check_ranks(self, ranks: Sequence[int | None]) -> None:
        for found, form in zip(ranks, _FORMS, strict=True):
            self.expect(form and found in (None, form[1]), form[2] if form else "")
        self.expect((ranks[-3] is None) == (ranks[-2] is ranks[-1] is None), _RELATIVE)

    def _check_arrays(self, given: Any) -> None:
        (queries, width), keys, batch = given.q.shape, len(given.k), len(given.lengths)
        shared = (keys, width // self.heads * self.key_heads)
        self.expect(
            width and not width % self.heads and given.k.shape == given.v.shape == shared, _QKV
        )

        def below(x: Array, end: Any) -> bool:
            return bool(((x >= 0) & (x < end)).all())

        self.expect(len(given.owners) == queries and below(given.owners, batch), _OWNERS)
        ends = [LARGEST, LARGEST]
        if (bias := given.bias) is not None:
            self.expect(len(bias) in (1, batch) and bias.shape[1] in (1, self.heads), _BIAS)
            ends = [LARGEST if bias.shape[2] == 1 else bias.shape[2], bias.shape[3]]
        for x, count, end in zip(given[5:7], (queries, keys), ends, strict=True):
            self.expect(len(x) == count and below(x, end), _POSITIONS)
        if (ranges := given.ranges) is not None:
            self.expect(ranges.shape == (queries, 2), _RANGES)
            is_within = below(ranges, given.lengths[given.owners, np.newaxis] + 1)
            self.expect(is_within and (ranges[:, 0] <= ranges[:, 1]).all(), _RANGES)
        self.expect(given.open_keys is None or len(given.open_keys) == keys, _OPEN)
        if (table := given.distance_bias) is not None:
            self.expect(len(table) in (1, self.heads) and table.shape[1] % 2, _DISTANCES)
        if (buckets := given.buckets) is not None:
            (count, columns), *others = {x.shape for x in given[-2:] if x is not None}
            is_fit = not others and columns == width and len(buckets) == 2 and buckets.shape[1] % 2
            self.expect(is_fit and below(buckets, count), _RELATIVE)

    def _body(self, op: Op, given: Operands[Any]) -> Body:
        self._check_ranks([x and rank(x) for x in given])
        self.expect(all(given[: len(self.required_inputs)]), f"inputs {self.required_inputs}")
        return Body(op, Settings(*dataclasses.astuple(self)), _Guards(op, self).applied(given))


class _WithoutLoop(GeneralAttention):
    """A Loop has no gradient."""

    def lower(self, op: Op, *values: Any) -> ir.Value:
        return self._body(op, Operands(*values)).in_one_piece()


class _Guards:
    """The same checks, as nodes. Those that layers share come before the plan that they share."""

    def __init__(self, op: Op, attention: GeneralAttention) -> None:
        self.op, self.attention = op, attention

    def applied(self, given: Operands[Any]) -> Operands[ir.Value]:
        op, heads = self.op, self.attention.heads
        queries, keys = size(op, given.query_positions), size(op, given.key_positions)
        lengths = checks.checked_lengths(op, given.key_positions, given.lengths, "Attention")
        owners = self._after(given.owners, self._not_shaped(given.owners, queries), _OWNERS)
        owners = self._after(owners, self._outside(owners, size(op, lengths)), _OWNERS)
        ends = [vector(op, LARGEST)] * 2
        if (bias := given.bias) is not None:
            wrong = self._unfit(op.Shape(bias, end=2), vector(op, size(op, lengths), heads))
            owners = self._after(owners, wrong, _BIAS)
            ends = [
                op.Where(op.Equal(size(op, bias, 2), 1), LARGEST, size(op, bias, 2)),
                size(op, bias, 3),
            ]
        for x, end in zip(given[5:7], ends, strict=True):
            owners = self._after(owners, self._outside(x, end), _POSITIONS)
        if given.open_keys is not None:
            owners = self._after(owners, self._not_shaped(given.open_keys, keys), _OPEN)
        ranges = given.ranges
        if ranges is not None:
            ranges = self._after(ranges, self._not_shaped(ranges, queries, 2), _RANGES)
            first, end = (op.Gather(ranges, side, axis=1) for side in (0, 1))
            beyond = self._outside(end, op.Add(op.Gather(lengths, owners), 1))
            ranges = self._after(
                ranges, op.Or(beyond, self._outside(first, op.Add(end, 1))), _RANGES
            )
        changes = {"lengths": lengths, "owners": owners, "ranges": ranges}
        return given._replace(**changes)._replace(**self._of_one_layer(given))

    def _of_one_layer(self, given: Operands[Any]) -> dict[str, ir.Value]:
        op, q, heads, key_heads = self.op, given.q, self.attention.heads, self.attention.key_heads
        head_size = op.Max(op.Div(size(op, q, 1), heads), 1)
        width, keys = op.Mul(head_size, heads), (size(op, given.k), op.Mul(head_size, key_heads))
        wrong = op.Or(self._not_shaped(q, size(op, q), width), self._not_shaped(given.k, *keys))
        wrong = op.Or(wrong, self._not_shaped(given.v, *keys))
        q, k, v = (self._after(x, wrong, _QKV) for x in given[:3])
        counts = vector(op, size(op, q), size(op, given.k))
        q = self._after(
            q, checks.differs(op, counts, op.Concat(*map(op.Shape, given[5:7]), axis=0)), _POSITIONS
        )
        changes = {"q": q, "k": k, "v": v}
        if (table := given.distance_bias) is not None:
            wrong = op.Or(self._unfit(size(op, table), vector(op, heads)), self._is_even(table))
            changes["distance_bias"] = self._after(table, wrong, _DISTANCES)
        if (buckets := given.buckets) is not None:
            tables = [x for x in given[-2:] if x is not None]
            count = size(op, tables[0])
            wrong = op.Or(self._is_even(buckets), self._outside(buckets, count))
            for x, *shape in [
                (buckets, 2, size(op, buckets, 1)),
                *((x, count, width) for x in tables),
            ]:
                wrong = op.Or(wrong, self._not_shaped(x, *shape))
            changes["buckets"] = self._after(buckets, wrong, _RELATIVE)
        return changes

    def _after(self, x: ir.Value, wrong: ir.Value, expected: str) -> ir.Value:
        return checks.guard_tensor(self.op, x, wrong, "Attention", expected)

    def _not_shaped(self, x: ir.Value, *shape: ir.Value | int) -> ir.Value:
        return checks.differs(self.op, self.op.Shape(x), vector(self.op, *shape))

    def _unfit(self, sizes: ir.Value, whole: ir.Value) -> ir.Value:
        """Whether `sizes` do not broadcast to `whole`."""
        return checks.differs(self.op, self.op.Where(self.op.Equal(sizes, 1), whole, sizes), whole)

    def _is_even(self, table: ir.Value) -> ir.Value:
        return checks.differs(self.op, self.op.Mod(size(self.op, table, 1), 2), vector(self.op, 1))

    def _outside(self, x: ir.Value, end: ir.Value) -> ir.Value:
        op = self.op
        return checks.any_of(op, op.Or(op.Less(x, 0), op.GreaterOrEqual(x, end)))
