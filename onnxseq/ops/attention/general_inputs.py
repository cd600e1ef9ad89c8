"""What GeneralAttention expects of its inputs: checked on arrays, and by nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph import checks
from onnxseq.graph.building import Op, size, vector
from onnxseq.graph.definition import LARGEST
from onnxseq.ops.attention.body import Operands

if TYPE_CHECKING:
    from onnxseq.ops.attention.general import GeneralAttending

_QKV = "q of shape [queries, heads * head size], and k and v of [keys, key_heads * head size]"
_OWNERS = "one owner per query, within the batch"
_POSITIONS = "one position per query and per key, from 0 and within the bias"
_RANGES = "one range per query, within its sequence"
_OPEN = "open_keys with one flag per key"
_BIAS = "bias of shape [batch or 1, heads or 1, query positions or 1, key positions]"
_DISTANCES = "distance_bias of shape [heads or 1, an odd number]"
_RELATIVE = "buckets of shape [2, an odd number], within relative tables of one shape, as wide as q"
REQUIRED = 7  # The first so many.
#: The type and the rank of each input, and what an error asks for.
FORMS = (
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


def check_ranks(attention: GeneralAttending, ranks: Sequence[int | None]) -> None:
    for found, (_, wanted, expected) in zip(ranks, FORMS, strict=True):
        attention.expect(found in (None, wanted), expected)
    attention.expect((ranks[-3] is None) == (ranks[-2] is ranks[-1] is None), _RELATIVE)


def check_arrays(attention: GeneralAttending, given: Any) -> None:
    (queries, width), keys, batch = given.q.shape, len(given.k), len(given.lengths)
    shared = (keys, width // attention.heads * attention.key_heads)
    attention.expect(
        width and not width % attention.heads and given.k.shape == given.v.shape == shared, _QKV
    )

    def below(x: np.ndarray, end: Any) -> bool:
        return bool(((x >= 0) & (x < end)).all())

    attention.expect(len(given.owners) == queries and below(given.owners, batch), _OWNERS)
    ends = [LARGEST, LARGEST]
    if (bias := given.bias) is not None:
        attention.expect(len(bias) in (1, batch) and bias.shape[1] in (1, attention.heads), _BIAS)
        ends = [LARGEST if bias.shape[2] == 1 else bias.shape[2], bias.shape[3]]
    for x, count, end in zip(given[5:7], (queries, keys), ends, strict=True):
        attention.expect(len(x) == count and below(x, end), _POSITIONS)
    if (ranges := given.ranges) is not None:
        attention.expect(ranges.shape == (queries, 2), _RANGES)
        is_within = below(ranges, given.lengths[given.owners, np.newaxis] + 1)
        attention.expect(is_within and (ranges[:, 0] <= ranges[:, 1]).all(), _RANGES)
    attention.expect(given.open_keys is None or len(given.open_keys) == keys, _OPEN)
    if (table := given.distance_bias) is not None:
        attention.expect(len(table) in (1, attention.heads) and table.shape[1] % 2, _DISTANCES)
    if (buckets := given.buckets) is not None:
        (count, columns), *others = {x.shape for x in given[-2:] if x is not None}
        is_fit = not others and columns == width and len(buckets) == 2 and buckets.shape[1] % 2
        attention.expect(is_fit and below(buckets, count), _RELATIVE)


class Guards:
    """The same checks, as nodes. Those that layers share come before the plan that they share."""

    def __init__(self, op: Op, attention: GeneralAttending) -> None:
        self.op, self.attention = op, attention

    def applied(self, given: Any) -> Operands[ir.Value]:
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
        return Operands(**given._asdict() | changes | self._of_one_layer(given))

    def _of_one_layer(self, given: Any) -> dict[str, ir.Value]:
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
            wrong = op.Or(wrong, self._not_shaped(buckets, 2, size(op, buckets, 1)))
            for x in tables:
                wrong = op.Or(wrong, self._not_shaped(x, count, width))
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
