"""Which inputs mark the padding that a part of a model ignores, and reading them in a graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Sizes
from onnxseq.analysis.roles import DATA, LENGTHS, MASK, Role, markers_among
from onnxseq.graph.building import (
    BOOL,
    FLOAT,
    INT64,
    Op,
    cast,
    constant,
    count_to,
    dtype_of,
    rank,
    typed,
)

Markers = dict[ir.Value, Role]


def find_markers(
    roles: Mapping[ir.Value, Role],
    facts: Facts,
    sizes: Sizes,
    sources: frozenset[ir.Value],
    ignored: np.ndarray | None,
) -> Markers:
    """The inputs that speak of these steps.

    `ignored` are the positions that the model ignored in the run, going by the inputs `sources`.
    """
    grid = [sizes["B"], sizes["T"]]
    has_own_steps = any(sizes["T"] in (facts.shape(x) or ()) for x in roles)

    def fits(x: ir.Value, role: Role) -> bool:
        if role.kind == LENGTHS:  # After a stride, they count other steps.
            return x in sources and has_own_steps and _seen(facts, x)[:1] == [facts.seen(grid[0])]
        if role.padding is None or facts.shape(x) is None:
            return False
        own = [facts.dims(x)[axis] for axis in role.grid]
        alike = list(map(facts.seen, own)) == list(map(facts.seen, grid))
        return own == grid or (alike and x in sources)

    known = {x: role for x, role in roles.items() if fits(x, role)}
    chosen = {x: role for x, role in known.items() if role in markers_among([*known.values()])}
    if chosen or ignored is None:
        return chosen
    # The graph did not show that an input is a mask, and so it got zeros and ones at random.
    for x, role in _possible_masks({x: role for x, role in roles.items() if x in sources}):
        if fits(x, role) and np.array_equal(~role.real(facts.observed(x)), ignored):  # type: ignore[arg-type]
            return {x: role}
    return {}


def real_in_run(markers: Markers, facts: Facts, sizes: Sizes) -> np.ndarray:
    """A position is padding only if every marker says so."""
    arrays = ((role, facts.observed(x)) for x, role in markers.items())
    steps = facts.seen(sizes["T"])
    return np.any([role.real(array, steps) for role, array in arrays if array is not None], axis=0)


def within(op: Op, lengths: ir.Value, steps: ir.Value) -> ir.Value:
    """`bool[batch, steps]`."""
    column = op.Reshape(cast(op, lengths, INT64), [-1, 1])
    return as_flags(op.Less(count_to(op, steps), column))


def real_in_graph(op: Op, role: Role, x: ir.Value, steps: ir.Value) -> ir.Value:
    """`Role.real`, as nodes."""
    if role.kind == LENGTHS:
        return within(op, x, steps)
    test, value = role.padding_test
    if dtype_of(x) == BOOL:
        real = op.Not(x) if value else x
    else:
        wide = x if dtype_of(x) in (FLOAT, INT64) else op.Cast(x, to=ir.DataType.DOUBLE)
        real = op.Not(getattr(op, test)(wide, constant(op, value, dtype_of(wide))))
    if spare := [axis for axis in range(rank(x)) if axis not in role.grid]:
        real = op.Squeeze(real, spare)
    return as_flags(op.Transpose(real) if role.grid[0] > role.grid[1] else real)


def marking_in_graph(op: Op, role: Role, lengths: ir.Value, steps: ir.Value) -> ir.Value:
    """The mask or lengths for a batch that is padded on the right, as the model takes it."""
    marking, axes = lengths, [0]
    if role.kind == MASK:
        values = (constant(op, value, FLOAT) for value in (role.real_value, role.padding))
        marking, axes = op.Where(within(op, lengths, steps), *values), list(role.grid)
        marking = op.Transpose(marking) if axes[0] > axes[1] else marking
    if spare := [axis for axis in range(len(role.port.shape or ())) if axis not in axes]:
        marking = op.Unsqueeze(marking, spare)
    return op.Cast(marking, to=ir.DataType.from_numpy(role.port.dtype))  # type: ignore[arg-type]


def as_flags(x: ir.Value) -> ir.Value:
    return typed(x, BOOL, None, None)


def _seen(facts: Facts, x: ir.Value) -> list[int]:
    return list(map(facts.seen, facts.shape(x) or ()))


def _possible_masks(roles: Mapping[ir.Value, Role]) -> Iterator[tuple[ir.Value, Role]]:
    for x, role in roles.items():
        if role.kind == DATA and role.id_limit is None and len(role.port.shape or ()) == 2:
            yield from ((x, replace(role, kind=MASK, padding=value)) for value in (0, 1))
