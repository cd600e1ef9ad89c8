"""Greedy decoding and prefix beam search in standard operators."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from onnxseq.graph import segments
from onnxseq.graph.building import (
    INT64,
    Op,
    constant,
    count_to,
    dims,
    dtype_of,
    full,
    shaped,
    size,
    vector,
)
from onnxseq.ops.scored import NOTHING
from onnxseq.ops.trellis import NEVER, Trellis, column, double, is_possible, log_add, widened

_UINT64 = ir.DataType.UINT64


def greedy(op: Op, x: Value, lengths: Value, blank: Value) -> tuple[Value, ...]:
    # The first row comes before the first frame, and also spares ArgMax an empty input.
    best = op.ArgMax(op.Pad(op.Where(op.IsNaN(x), np.inf, x), [1, 0, 0, 0]), axis=1, keepdims=0)
    previous, best = op.Slice(best, [0], [-1]), op.Slice(best, [1], op.Shape(best))
    repeats = op.And(op.Equal(best, previous), op.Greater(segments.positions_of(op, lengths), 0))
    return _tokens(op, op.Where(op.Or(repeats, op.Equal(best, blank)), NOTHING, best), lengths)


def _tokens(op: Op, emitted: Value, lengths: Value) -> tuple[Value, ...]:
    """From what each frame emits, to the tokens, their frames, and how many each sequence has."""
    kept = op.Squeeze(op.NonZero(op.GreaterOrEqual(emitted, 0)), [0])
    owners = op.Gather(segments.owners_of(op, lengths), kept)
    zeros, ones = full(op, op.Shape(lengths), 0, INT64), full(op, op.Shape(kept), 1, INT64)
    return (
        shaped(op.Gather(emitted, kept), [None]),
        shaped(op.Gather(segments.positions_of(op, lengths), kept), [None]),
        shaped(op.ScatterElements(zeros, owners, ones, reduction="add"), dims(lengths)),
    )


class _Beam(NamedTuple):
    """Each is `[rows, width]`, best first. A prefix is known by a hash of 64 bits."""

    blank: Value  # the log probability of the paths that end in a blank
    label: Value  # and of those that end in the last token
    last: Value
    prefix: Value
    parent: Value  # the prefix without its last token


def beam_search(op: Op, x: Value, lengths: Value, blank: Value, width: int) -> tuple[Value, ...]:
    trellis, count, never = Trellis(op, lengths), size(op, x, 1), double(op, NEVER)
    classes, places = count_to(op, count), constant(op, np.arange(width), INT64)
    one, zero = vector(op, 1), vector(op, 0)
    start = _Beam(op.Where(op.Equal(places, 0), 0.0, never), never, blank, one, zero)

    def one_round(op: Op, *values: Value) -> list[Value]:
        *before, follows, frame = values
        old = _Beam(*(op.Where(follows, *pair) for pair in zip(before, start, strict=True)))

        def take(table: Value, indices: Value) -> Value:
            return op.GatherElements(table, indices, axis=1)

        total = log_add(op, old.blank, old.label)
        in_blank = op.Add(total, op.Gather(frame, blank, axis=1))
        in_label = op.Add(old.label, take(frame, old.last))
        repeats = op.Equal(column(op, old.last), classes)
        longer = op.Where(repeats, column(op, old.blank), column(op, total))
        emits = op.Where(op.Equal(classes, blank), never, frame)
        longer = op.Flatten(op.Add(longer, op.Unsqueeze(emits, [1])), axis=1)

        # A longer prefix that is in the beam already joins it. The others join a blank, in vain.
        is_alive = is_possible(op, total)
        is_parent = op.Equal(column(op, old.parent), op.Unsqueeze(old.prefix, [1]))
        is_parent = op.Cast(op.And(is_parent, op.Unsqueeze(is_alive, [1])), to=INT64)
        parents = op.ArgMax(is_parent, axis=2, keepdims=0)
        joins = op.And(is_alive, op.Greater(op.ReduceSum(is_parent, [2], keepdims=0), 0))
        twins = op.Where(joins, op.Add(op.Mul(parents, count), old.last), blank)
        joining = take(longer, twins)
        longer = op.ScatterElements(longer, twins, op.Expand(never, op.Shape(twins)), axis=1)
        starts_here = op.Greater(joining, log_add(op, in_blank, in_label))
        in_label = log_add(op, in_label, joining)

        candidates = op.Concat(log_add(op, in_blank, in_label), longer, axis=1)
        scores, chosen = op.TopK(candidates, [width], axis=1, _outputs=2)
        is_new, kept = op.GreaterOrEqual(chosen, width), op.Min(chosen, width - 1)
        chosen = op.Max(op.Sub(chosen, width), 0)
        source, token = op.Div(chosen, count), op.Mod(chosen, count)
        parent = take(old.prefix, source)
        added = _Beam(never, scores, token, _hash(op, parent, token), parent)
        stayed = old._replace(blank=in_blank, label=in_label)
        new = _Beam(
            *(op.Where(is_new, a, take(b, kept)) for a, b in zip(added, stayed, strict=True))
        )
        pointers = op.Where(is_new, source, take(op.Where(starts_here, parents, places), kept))
        emitted = op.Where(op.Or(is_new, take(starts_here, kept)), new.last, NOTHING)
        return [*new, pointers, emitted, op.Gather(scores, 0, axis=1)]

    frames = trellis.spread(widened(op, x))
    states = [trellis.state(width, dtype_of(value)) for value in start]
    grids = [trellis.follows, op.Where(op.IsNaN(frames), 0.0, frames)]  # TopK cannot sort NaN.
    *_, pointers, emitted, best = trellis.scan(one_round, states, grids)
    path = trellis.backtrack(pointers, shaped(full(op, op.Shape(lengths), 0, INT64), [None]))
    emitted = trellis.collect(op.Squeeze(op.GatherElements(emitted, path, axis=2), [2]))
    has_nan = op.IsNaN(op.ReduceSum(frames, [2], keepdims=0))
    is_sound = trellis.collect(op.And(is_possible(op, best), op.Not(has_nan)))
    is_sound = trellis.by_step(trellis.holds_throughout(is_sound))
    return _tokens(op, op.Where(is_sound, emitted, NOTHING), lengths)


def _hash(op: Op, prefix: Value, token: Value) -> Value:
    bits = op.Cast(prefix, to=_UINT64)
    bits = op.BitwiseXor(bits, op.BitShift(bits, constant(op, 29, _UINT64), direction="RIGHT"))
    bits = op.Add(bits, op.Cast(op.Add(token, 1), to=_UINT64))
    return op.Cast(op.Mul(bits, constant(op, 0x9E3779B97F4A7C15, _UINT64)), to=INT64)
