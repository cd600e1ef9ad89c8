"""Gives a packed model ragged inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, MutableSequence, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.analysis.cases import Cases
from onnxseq.analysis.inputs import remasked
from onnxseq.analysis.padding import marking_in_graph, within
from onnxseq.analysis.roles import LENGTHS, MASK, Role
from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import (
    FLOAT,
    INT64,
    Op,
    cast,
    constant,
    dims,
    dtype_of,
    rank,
    shaped,
    size,
    vector,
)
from onnxseq.graph.emit import emit, tidy
from onnxseq.model.editor import editing, hand_out
from onnxseq.model.signature import LENGTHS_SUFFIX, METADATA_KEY
from onnxseq.ops.variable_length import FromPadded, ToPadded
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.runner import Runner

Grid = tuple[int, int]  # the axes of the batch and the steps


class RaggedPorts(NamedTuple):
    marker: Role
    inputs: dict[str, Grid]
    outputs: dict[str, tuple[Grid, list[int | None]]]  # with the sizes of a step

    @property
    def drops_marker(self) -> bool:
        return self.marker.kind in (MASK, LENGTHS)


def ragged_ports(
    model: onnx.ModelProto, cases: Cases, markers: Sequence[Role], with_steps: Collection[str]
) -> RaggedPorts:
    """`with_steps` names inputs that are known to have the steps which the markers speak of."""
    if any(role.cache_axis is not None for role in cases.roles):
        raise Error("ragged inputs need a model without a cache of keys and values")
    if len(markers) != 1:
        raise Error(
            "ragged inputs need a model that packs, by one mask or one input of lengths, and whose "
            "steps no convolution shortens"
        )
    (marker,), batched = markers, [role for role in cases.roles if role.batch_axis is not None]
    data = [role for role in batched if role.kind not in (MASK, LENGTHS) and role.time_axes()]
    if not data:
        raise Error("ragged inputs need a free number of steps, and the model fixes it")

    def symbol(role: Role) -> object:
        return (role.port.shape or ())[role.time_axes()[0]]

    lead = marker if marker.time_axes() else data[0]
    alike = [r for r in data if r.port.name in with_steps or symbol(r) == symbol(lead)] or data
    inputs = {role.port.name: (role.batch_axis or 0, role.time_axes()[0]) for role in alike}
    runner = Runner(model, "portable")
    ports = RaggedPorts(marker, inputs, _outputs_with_steps(runner, cases))
    if marker.kind == MASK and _needs_left_padding(runner, cases, ports):
        raise Error("ragged inputs are padded on the right, and this model reads its last position")
    return ports


def make_ragged(source: onnx.ModelProto, ports: RaggedPorts) -> onnx.ModelProto:
    """Each input and output with steps becomes `x` and `x_lengths`. The mask or lengths go."""
    model, marker = ir.from_proto(source), ports.marker
    graph, changes, counts = model.graph, {}, {}
    with editing(model, "ragged") as op:
        lengths = None
        for old in [x for x in graph.inputs if x.name in ports.inputs]:
            order = _order(ports.inputs[str(old.name)], rank(old))
            shape = ir.Shape(["total_steps", *(dims(old)[axis] for axis in order[2:])])
            x = ir.Value(name=old.name, type=old.type, shape=shape)
            own = ir.val(f"{old.name}{LENGTHS_SUFFIX}", INT64, ["batch"])
            if lengths is not None:
                wrong, expected = checks.differs(op, lengths, own), "the other inputs' lengths"
                lengths = checks.guard(op, lengths, wrong, str(old.name), expected)
            lengths = lengths or own
            padded = _moved(op, ToPadded(), x, own)
            # A pooler reads the first step even if every sequence is empty.
            steps = op.Max(longest := size(op, padded, 1), 1)
            padded = op.Pad(padded, vector(op, 0, op.Sub(steps, longest)), None, [1])
            if old.name == marker.port.name:
                filler = constant(op, marker.padding, dtype_of(old))
                padded = op.Where(within(op, own, steps), padded, filler)
            old.replace_all_uses_with(op.Transpose(padded, perm=[*map(order.index, sorted(order))]))
            changes[old] = [x, own]
        assert lengths is not None
        for old in (x for x in graph.inputs if ports.drops_marker and x.name == marker.port.name):
            old.replace_all_uses_with(marking_in_graph(op, marker, lengths, steps))
            changes[old] = []
        for old in [y for y in graph.outputs if y.name in ports.outputs]:
            grid, sizes = ports.outputs[str(old.name)]
            rows = shaped(
                op.Transpose(old, perm=_order(grid, 2 + len(sizes))), [None, None, *sizes]
            )
            rows.type = old.type
            hand_out(op, old, _moved(op, FromPadded(), rows, lengths))
            counts[old.name] = op.Identity(lengths)
    _splice(graph.inputs, changes)
    for y in [y for y in graph.outputs if y.name in counts]:
        y.shape = ir.Shape(["total_steps", *ports.outputs[str(y.name)][1]])
        counts[y.name].name = f"{y.name}{LENGTHS_SUFFIX}"
        _splice(graph.outputs, {y: [y, counts[y.name]]})
    model.metadata_props.pop(METADATA_KEY, None)  # The names now say which tensors pair up.
    tidy(model)
    return ir.to_proto(model)


def _moved(op: Op, operator: ToPadded | FromPadded, x: ir.Value, lengths: ir.Value) -> ir.Value:
    """The operators take no float16, which float32 holds exactly."""
    wide = shaped(op.Cast(x, to=FLOAT), dims(x)) if x.dtype == ir.DataType.FLOAT16 else x
    return cast(op, emit(op, operator, wide, lengths), dtype_of(x))


def _needs_left_padding(runner: Runner, cases: Cases, ports: RaggedPorts) -> bool:
    """Whether what it pools depends on the ids of padding on the right, and not on the left."""

    def pooled(feeds: Feeds) -> list[np.ndarray]:
        return [y for name, y in runner.results(feeds).items() if name not in ports.outputs]

    def reads_padding(feeds: Feeds) -> bool:
        is_padding, changed = ~ports.marker.real(feeds[ports.marker.port.name]), dict(feeds)
        for name, grid in ports.inputs.items():
            changed[name] = feeds[name].copy()
            rows, others = (np.moveaxis(x[name], grid, (0, 1)) for x in (changed, other))
            rows[is_padding] = others[is_padding]
        pairs = zip(pooled(feeds), pooled(changed), strict=True)
        return not all(np.allclose(a, b, 1e-4, 1e-4, equal_nan=True) for a, b in pairs)

    right, other = cases.batch([2, 9, 3, 4]), cases.batch([9] * 4, 1)
    try:
        return reads_padding(right) and not reads_padding(
            remasked(cases.roles, right, "left padding") or right
        )
    except Error:  # It needs more steps.
        return False


def _outputs_with_steps(runner: Runner, cases: Cases) -> dict[str, tuple[Grid, list[int | None]]]:
    """By two runs. Should one lack steps in another, FromPadded refuses it by name."""
    runs = []
    for batches in (([5, 53, 18], [33, 9]), ([5, 13, 8], [11, 4]), ([211, 480, 300], [640, 320])):
        try:
            runs = [runner.results(cases.batch(lengths)) for lengths in batches]
        except Error:
            continue
        break
    grid, found = [tuple(map(measure, batches)) for measure in (len, max)], {}
    for name in runner.output_names:
        sizes = list(zip(*(np.shape(run[name]) for run in runs), strict=False))
        if all(sizes.count(wanted) == 1 for wanted in grid):
            others = [a if a == b else None for a, b in sizes if (a, b) not in grid]
            found[name] = ((sizes.index(grid[0]), sizes.index(grid[1])), others)
    return found


def _order(axes: Grid, count: int) -> list[int]:
    return [*axes, *(axis for axis in range(count) if axis not in axes)]


def _splice(values: MutableSequence[ir.Value], changes: Mapping[ir.Value, list[ir.Value]]) -> None:
    spliced = [new for value in values for new in changes.get(value, [value])]
    values.clear()
    values.extend(spliced)
