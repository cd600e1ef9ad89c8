"""Puts an attention that has been found on one of our operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxseq.analysis.algebra import Size, fixed
from onnxseq.analysis.layout import BATCH, Axis, Layout, features
from onnxseq.graph.building import FLOAT, INT64, Op, constant, shaped, size, typed
from onnxseq.graph.emit import emit
from onnxseq.model.editor import hand_out
from onnxseq.model.nodes import operands
from onnxseq.ops.attention import Attention, GeneralAttention
from onnxseq.ops.attention.body import Operands
from onnxseq.packing.frame import Frame, arranged
from onnxseq.packing.masks import counts_before
from onnxseq.packing.match.attention import Cache, FoundAttention, Relative
from onnxseq.packing.match.formulas import Formula, Grid
from onnxseq.packing.match.gates import Gate
from onnxseq.packing.match.masking import Masking
from onnxseq.packing.match.operands import Scale
from onnxseq.packing.positions import Positions


class Keys(NamedTuple):
    """An attention's keys and values, as a ragged batch."""

    k: ir.Value
    v: ir.Value
    lengths: ir.Value
    positions: ir.Value
    owners: ir.Value
    kept: ir.Value  # `bool[batch, steps]`

    @classmethod
    def of(cls, frame: Frame, found: FoundAttention, packed: Sequence[ir.Value]) -> Keys:
        k, v = (_rows(frame, x, found.key_heads * found.head_size) for x in packed)
        return cls(k, v, frame.lengths, frame.positions, frame.owners, frame.kept)


class AttentionBuilder:
    def __init__(self, positions: Positions, frame: Frame) -> None:
        self.op, self.facts, self.positions, self.frame = (
            positions.op,
            positions.facts,
            positions,
            frame,
        )
        #: The outputs that are a cache, and now hold zeros at the padding.
        self.zeroed: dict[str, Layout] = {}
        self._table = functools.cache(self._new_table)
        # Layers share these.
        self._key_frame, self._ranges = (
            functools.cache(self._new_key_frame),
            functools.cache(self._new_ranges),
        )
        self._open_keys, self._buckets = (
            functools.cache(self._new_open_keys),
            functools.cache(self._new_buckets),
        )

    def build(
        self, found: FoundAttention, packed: Sequence[ir.Value], keys: Keys | None
    ) -> ir.Value:
        """`keys` are given if they are of another batch, and that has been packed."""
        op, frame, masking = self.op, self.frame, found.masking
        q, *kv = (
            _projected(op, found.node, packed) if len(packed) == 1 and not found.crossed else packed
        )
        keys = keys or self._keys(found, kv)
        q = _with_bias(op, found, 0, q)
        q = self._scaled(q, Scale(factors=found.scale.factors))
        masks = self.positions.masks(masking.grid)
        bias, width = masks.bias(masking.bias), found.heads * found.head_size
        term, table = found.relative[0], masks.table(masking.by_distance)
        if term and term.buckets is None:
            rows = self._table(found, 0)
            keys = keys._replace(k=_like(op.Add(keys.k, op.Gather(rows, keys.positions)), keys.k))
            if (by_key := self._of_biases(found, term)) is not None:
                bias = _sum(op, op.Unsqueeze(by_key, [0, 2]), bias)
                bias = shaped(bias, [None, found.heads, None if masking.is_square else 1, None])
        elif term and (by_row := self._of_biases(found, term)) is not None:
            rows = op.Gather(self._relative(found)[0], 0)
            # The operator refuses a row that is not there by name, which a Gather would not.
            rows = op.Max(op.Min(rows, op.Sub(size(op, by_row, 1), 1)), 0)
            table = shaped(_sum(op, op.Gather(by_row, rows, axis=1), table), [None, None])
        if _is_plain(found):
            q = self._scaled(q, Scale(found.scale.number * found.head_size**0.5))
            inputs = (_rows(frame, q, width), *keys[:3], bias, bias and keys.positions)
            return emit(op, Attention(found.heads, found.dropout), *inputs)
        positions = frame.positions
        if masking.by_distance and masking.grid.past:
            positions = _like(
                op.Add(positions, self.positions.measure(masking.grid.past)), positions
            )
        given = Operands(
            _rows(frame, q, width),
            *keys[:3],
            frame.owners,
            positions,
            keys.positions,
            self._ranges(masking.grid, masking.gate, keys.kept),
            self._open_keys(masking.grid, masking.gate, keys.owners, keys.positions),
            bias,
            table,
            *self._relative(found),
        )
        settings = (found.scale.number, found.cap, masking.fill, masking.replaces)
        operator = GeneralAttention(found.heads, found.key_heads, *settings, found.dropout)
        return emit(op, operator, *given)

    def _keys(self, found: FoundAttention, packed: Sequence[ir.Value]) -> Keys:
        op, frame = self.op, self.frame
        packed = [_with_bias(op, found, place, x) for place, x in enumerate(packed, 1)]
        pairs = zip(found.caches, packed, strict=False)
        padded = [(self._joined(cache, x), cache.layout) for cache, x in pairs]
        if not found.crossed and not found.grid.past:
            return Keys.of(frame, found, packed)
        frame = self._key_frame(found.masking)
        padded = padded or [(self.facts.view(op, x), layout) for x, layout in found.crossed]
        packed = [frame.enter(*pair) for pair in padded]
        return keys_of(op, frame, found, packed) if found.crossed else Keys.of(frame, found, packed)

    def _joined(self, cache: Cache, new: ir.Value) -> ir.Value:
        op, layout = self.op, cache.layout
        new.dtype = FLOAT
        y = self.frame.leave(self.frame.reshape(new, features(layout)), layout, self.frame.kept)
        if cache.past is not None:
            y = op.Concat(self.facts.view(op, cache.past), y, axis=layout.index(Axis("T")))
        if cache.present is not None and cache.present.is_graph_output():
            hand_out(op, cache.present, y)
            self.zeroed[str(cache.present.name)] = layout
        y.dtype = FLOAT
        return y

    def _new_key_frame(self, masking: Masking) -> Frame:
        frame, kept = self.frame, self.positions.keys_for(masking, self.frame.kept)
        sizes = {"B": frame.sizes["B"], "T": self.positions.measure(masking.grid.keys)}
        symbol = f"{frame.symbol}_keys_{self._key_frame.cache_info().misses}"
        return Frame(self.op, sizes, kept, kept, None, symbol)

    def _new_ranges(self, grid: Grid, gate: Gate, kept: ir.Value) -> ir.Value | None:
        """A window of positions, as one of the keys that are `kept`."""
        op, frame, masks = self.op, self.frame, self.positions.masks(grid)
        if not gate.has_window and not gate.along("Q").flags:
            return None
        first, end = masks.window(gate, frame.positions)
        if (asks := masks.by_step(gate, "Q")) is not None:
            end = op.Where(frame.at_kept(asks), end, first)
        rows = op.Mul(frame.owners, op.Add(masks.sizes["K"], 1))
        places = op.Concat(*(op.Unsqueeze(op.Add(rows, x), [1]) for x in (first, end)), axis=1)
        ranges = op.Gather(op.Reshape(counts_before(op, op.Cast(kept, to=INT64)), [-1]), places)
        return typed(ranges, INT64, frame.symbol, 2)

    def _new_open_keys(
        self, grid: Grid, gate: Gate, owners: ir.Value, positions: ir.Value
    ) -> ir.Value | None:
        op, masks = self.op, self.positions.masks(grid)
        if (flags := masks.by_step(gate, "K")) is None:
            return None
        own = op.Gather(
            op.Reshape(flags, [-1]), op.Add(op.Mul(owners, masks.sizes["K"]), positions)
        )
        own.dtype = flags.dtype
        return shaped(own, [None])

    def _relative(self, found: FoundAttention) -> list[ir.Value | None]:
        """The buckets, and the two tables."""
        terms = [term if term and term.buckets else None for term in found.relative]
        if (either := next(filter(None, terms), None)) is None:
            return []
        tables = [term and self._table(found, place) for place, term in enumerate(terms)]
        rules = ((own.buckets, own.offset) for own in (term or either for term in terms))
        count = fixed(either.rows) or next(filter(None, tables))
        return [self._buckets(found.grid, count, *rules), *tables]

    def _new_table(self, found: FoundAttention, place: int) -> ir.Value:
        """`float32[rows, heads * head size]`"""
        op, term = self.op, found.relative[place]
        assert term is not None
        (x, layout), width = term.table, found.heads * found.head_size
        x, own = self.facts.view(op, x), math.prod(features(layout))
        if BATCH in layout:  # Every row of the batch has the same one.
            axis = layout.index(BATCH)
            x = op.Slice(op.Pad(x, [0, 1], None, [axis]), [0], [1], [axis])
        count = fixed(term.rows) or op.Div(op.Reshape(op.Size(x), [1]), own)
        rows = arranged(op, x, layout, {"B": 1, "N": count}, ("N", ""))
        rows = self._scaled(rows, term.scale)
        rows = rows if own == width else op.Tile(rows, [1, found.heads])
        return typed(rows, FLOAT, fixed(term.rows), width)

    def _of_biases(self, found: FoundAttention, term: Relative) -> ir.Value | None:
        """`float32[heads, rows]`: what the biases of the queries add to a score, for each row."""
        if not term.biases:
            return None
        op, shape = self.op, [found.heads, found.head_size]
        parts = (op.Reshape(x if sign > 0 else op.Neg(x), shape) for x, sign in term.biases)
        bias = self._scaled(functools.reduce(op.Add, parts), found.scale)
        rows = op.Reshape(self._table(found, 0), [-1, *shape])
        return op.Transpose(op.ReduceSum(op.Mul(rows, bias), [2], keepdims=0), perm=[1, 0])

    def _scaled(self, x: ir.Value, scale: Scale) -> ir.Value:
        op = self.op
        for factor, power in scale.factors:
            number = op.Squeeze(self.facts.view(op, factor))
            x = op.Mul(x, number) if power > 0 else op.Div(x, number)
        is_one = math.isclose(scale.number, 1, rel_tol=1e-6)
        return x if is_one else op.Mul(x, constant(op, scale.number, FLOAT))

    def _new_buckets(
        self, grid: Grid, table: ir.Value | int, *rules: tuple[Formula, Size | None]
    ) -> ir.Value:
        """`table` may be just the number of its rows."""
        op, masks, sides = self.op, self.positions.masks(grid), []
        count = table if isinstance(table, int) else size(op, table)
        for formula, offset in rules:
            rows = op.Reshape(op.Cast(masks.value(formula), to=INT64), [1, -1])
            if offset is None:
                sides.append(op.Where(op.Less(rows, 0), op.Add(rows, count), rows))
            else:
                sides.append(op.Add(rows, self.positions.measure(offset)))
        buckets = op.Concat(*sides, axis=0)
        return typed(buckets, INT64, 2, None)


def _sum(op: Op, x: ir.Value, other: ir.Value | None) -> ir.Value:
    y = x if other is None else op.Add(x, other)
    y.dtype = FLOAT
    return y


def keys_of(op: Op, frame: Frame, found: FoundAttention, packed: Sequence[ir.Value]) -> Keys:
    """Of another batch than the queries."""
    return Keys.of(frame, found, [_with_bias(op, found, i, x) for i, x in enumerate(packed, 1)])


def _is_plain(found: FoundAttention) -> bool:
    """Whether Attention will do, which has a quicker gradient."""
    masking, is_own = found.masking, not found.crossed and not found.grid.past
    has_rules = masking.gate != Gate() or masking.by_distance or found.cap
    has_rules = has_rules or any(term and term.buckets for term in found.relative)
    return is_own and not has_rules and found.heads == found.key_heads


def _rows(frame: Frame, x: ir.Value, width: int) -> ir.Value:
    y = frame.reshape(x, [width], ())
    y.dtype = FLOAT
    return y


def _like(x: ir.Value, other: ir.Value) -> ir.Value:
    x.type, x.shape = other.type, other.shape
    return x


def _with_bias(op: Op, found: FoundAttention, place: int, x: ir.Value) -> ir.Value:
    """MultiHeadAttention has one vector with the biases of q, k and v."""
    if found.node.op_type != "MultiHeadAttention" or found.weights[0] is None:
        return x
    width = found.heads * found.head_size
    return op.Add(x, op.Slice(found.weights[0], [place * width], [(place + 1) * width]))


def _projected(op: Op, node: ir.Node, packed: Sequence[ir.Value]) -> Any:
    """q, k and v, which onnxruntime's Attention and QAttention make themselves."""
    inputs = operands(node, 8)
    if node.op_type == "Attention":
        qkv = op.MatMul(packed[0], inputs[1])
    else:
        counts = op.Cast(op.MatMulInteger(packed[0], inputs[1], *inputs[6:8]), to=FLOAT)
        qkv = op.Mul(counts, op.Mul(inputs[3], inputs[4]))
    qkv = qkv if inputs[2] is None else op.Add(qkv, inputs[2])
    return op.Split(qkv, axis=2, num_outputs=3, _outputs=3)
