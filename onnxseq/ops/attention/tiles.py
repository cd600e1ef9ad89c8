"""Cuts the queries of a ragged batch into chunks that need little padding and little memory.

A tile is some queries of one sequence, with the keys that they need. A chunk is tiles of about one
size, padded to the largest. A model's layers have the same plan, and onnxruntime makes it once,
unless it is inside an If.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnxseq.graph import segments
from onnxseq.graph.building import (
    FLOAT,
    INT64,
    Op,
    constant,
    count_to,
    full,
    largest,
    shaped,
    size,
    vector,
)

_ROWS = 128  # queries of a chunk, padding included
_SORTED_KEYS = 2**16  # Tiles with more count as alike, since OpenVINO sorts in 32 bits.
_FEWEST_ROWS, _FEWEST_KEYS = 16, 16  # Smaller tiles do not repay a chunk of their own.


class Tiles(NamedTuple):
    """`int64[tiles]` each."""

    first_queries: ir.Value
    query_counts: ir.Value
    first_keys: ir.Value
    key_counts: ir.Value


class Chunks(NamedTuple):
    tiles: Tiles  # in the chunks' order
    ends: ir.Value  # `int64[chunks + 1]`: 0, and where each chunk ends among the tiles
    rows: ir.Value  # `int64[1]`: the most queries, with padding, that a chunk has
    slots: ir.Value  # each query's row in `[chunks * rows, ...]`


def tiles_of(op: Op, owners: ir.Value, first_keys: ir.Value, key_ends: ir.Value) -> Tiles:
    """Of one query or more, each with its sequence and the rows of the keys that it needs."""
    is_first = op.Equal(op.Mod(_ranks_in_runs(op, owners), _ROWS), 0)
    firsts, tiles = _starts(op, is_first)
    lowest = op.ScatterElements(op.Gather(first_keys, firsts), tiles, first_keys, reduction="min")
    highest = op.ScatterElements(op.Gather(key_ends, firsts), tiles, key_ends, reduction="max")
    ends = vector(op, op.Slice(firsts, [1], op.Shape(firsts)), size(op, owners))
    columns = (firsts, op.Sub(ends, firsts), lowest, op.Sub(highest, lowest))
    return Tiles(*(shaped(column, [None]) for column in columns))


def chunks_of(op: Op, tiles: Tiles) -> Chunks:
    # Powers of two. Layers share no constant of more than 8 entries, nor what follows from it.
    heights = [1 << n.bit_length() for n in range(_FEWEST_ROWS - 1, _ROWS, _FEWEST_ROWS)]
    blocks = op.Div(op.Sub(tiles.query_counts, 1), _FEWEST_ROWS)
    height = op.Gather(constant(op, heights, INT64), blocks)
    keys = op.Cast(op.Max(tiles.key_counts, _FEWEST_KEYS), to=FLOAT)
    doublings = op.Cast(op.Mul(op.Log(op.Sub(keys, 0.5)), 1.442695), to=INT64)
    kinds = op.Add(op.Mul(doublings, 2 * _ROWS), height)
    rank = op.Add(op.Mul(kinds, _SORTED_KEYS), op.Min(tiles.key_counts, _SORTED_KEYS - 1))
    _, order = op.TopK(rank, size(op, kinds), _outputs=2)
    ranks = _ranks_in_runs(op, shaped(op.Gather(kinds, order), [None]))
    places = op.Mod(ranks, op.Div(_ROWS, op.Gather(height, order)))
    firsts, chunks = _starts(op, op.Equal(places, 0))
    ranked = Tiles(*(shaped(op.Gather(column, order), [None]) for column in tiles))
    zeros = full(op, op.Shape(firsts), 0, INT64)
    tallest = op.ScatterElements(zeros, chunks, ranked.query_counts, reduction="max")
    strides = op.Gather(tallest, chunks)
    rows = largest(op, op.Mul(op.Add(places, 1), strides))
    bases = op.Add(op.Mul(chunks, rows), op.Mul(places, strides))
    slots = segments.runs(op, op.ScatterElements(bases, order, bases), tiles.query_counts)
    return Chunks(ranked, vector(op, firsts, size(op, order)), rows, slots)


def _ranks_in_runs(op: Op, numbers: ir.Value) -> ir.Value:
    """How many entries right before each one are equal to it. None is negative."""
    before = op.Slice(vector(op, -1, numbers), [0], [-1])
    firsts, runs = _starts(op, op.Not(op.Equal(numbers, before)))
    return op.Sub(count_to(op, size(op, numbers)), op.Gather(firsts, runs))


def _starts(op: Op, is_first: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Where each run starts, and for each entry the number of its run."""
    firsts = shaped(op.Squeeze(op.NonZero(is_first), [0]), [None])
    firsts.dtype = INT64
    return firsts, shaped(op.Sub(op.CumSum(op.Cast(is_first, to=INT64), 0), 1), [None])
