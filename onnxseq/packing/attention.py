"""Puts an attention that has been found on one of our operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxseq.analysis.layout import Axis, Layout, features
from onnxseq.graph.building import FLOAT, INT64, Op, constant, shaped, vector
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
            masks.table(masking.by_distance),
            *self._relative(masking.grid, found.relative),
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
        ranges.dtype = INT64
        return shaped(ranges, [frame.symbol, 2])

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

    def _relative(self, grid: Grid, terms: Sequence[Relative | None]) -> list[ir.Value | None]:
        """The buckets, and the two tables."""
        if (either := next(filter(None, terms), None)) is None:
            return []
        tables = [term and self._table(term) for term in terms]
        formulas = ((term or either).buckets for term in terms)
        return [self._buckets(grid, either.rows, *formulas), *tables]

    def _table(self, term: Relative) -> ir.Value:
        x, layout = term.table
        rows = arranged(self.op, self.facts.view(self.op, x), layout, {"N": term.rows}, ("N", ""))
        return _like(self._scaled(rows, term.scale), rows)

    def _scaled(self, x: ir.Value, scale: Scale) -> ir.Value:
        op = self.op
        for factor, power in scale.factors:
            number = op.Squeeze(self.facts.view(op, factor))
            x = op.Mul(x, number) if power > 0 else op.Div(x, number)
        is_one = math.isclose(scale.number, 1, rel_tol=1e-6)
        return x if is_one else op.Mul(x, constant(op, scale.number, FLOAT))

    def _new_buckets(self, grid: Grid, count: int, *formulas: Formula) -> ir.Value:
        op, masks = self.op, self.positions.masks(grid)
        rows = op.Concat(*(op.Cast(masks.value(formula), to=INT64) for formula in formulas), axis=0)
        rows = op.Reshape(rows, vector(op, 2, -1))
        buckets = op.Where(op.Less(rows, 0), op.Add(rows, count), rows)
        buckets.dtype = INT64
        return shaped(buckets, [2, None])


def keys_of(op: Op, frame: Frame, found: FoundAttention, packed: Sequence[ir.Value]) -> Keys:
    """Of another batch than the queries."""
    return Keys.of(frame, found, [_with_bias(op, found, i, x) for i, x in enumerate(packed, 1)])


def _is_plain(found: FoundAttention) -> bool:
    """Whether Attention will do, which has a quicker gradient."""
    masking, is_own = found.masking, not found.crossed and not found.grid.past
    has_rules = masking.gate != Gate() or masking.by_distance or found.cap or any(found.relative)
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
