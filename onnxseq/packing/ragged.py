"""Gives a packed model ragged inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence

import onnx
import onnx_ir as ir

from onnxseq.analysis.layout import BATCH, STEPS
from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import FLOAT, INT64, constant, dims, dtype_of, rank, shaped, size
from onnxseq.graph.emit import emit, tidy
from onnxseq.model.editor import editing, hand_out
from onnxseq.model.signature import LENGTHS_SUFFIX, METADATA_KEY
from onnxseq.ops.variable_length import FromPadded, ToPadded
from onnxseq.packing.masks import from_lengths
from onnxseq.packing.packer import Packed


def make_ragged(packed: Packed) -> onnx.ModelProto:
    """Each input and output with steps becomes `x` and `x_lengths`. The mask or lengths go."""
    marker = packed.markers[0] if len(set(packed.markers)) == 1 else None
    inputs = {name: at for name, at in packed.inputs.items() if marker and name != marker.name}
    if marker and marker.kind == "ids":
        inputs[marker.name] = packed.inputs[marker.name]
    if marker is None or not inputs:
        raise Error("ragged inputs need a model that packs, by one mask or one input of lengths")
    model = ir.from_proto(packed.model)
    graph, ports = model.graph, []
    with editing(model, "pack") as op:
        lengths = None
        for old in [x for x in graph.inputs if x.name in inputs]:
            order = _order(inputs[str(old.name)], rank(old))
            if isinstance(dims(old)[order[1]], int):
                raise Error(f"ragged inputs need a free number of steps, and {old.name} fixes it")
            shape = ir.Shape(["total_steps", *(dims(old)[axis] for axis in order[2:])])
            x = ir.Value(name=old.name, type=old.type, shape=shape)
            own = ir.val(f"{old.name}{LENGTHS_SUFFIX}", INT64, ["batch"])
            if lengths is not None:
                wrong = checks.differs(op, lengths, own)
                lengths = checks.guard(
                    op, lengths, wrong, str(old.name), "the other inputs' lengths"
                )
            lengths = lengths or own
            padded = emit(op, ToPadded(), x, own)
            steps = size(op, padded, 1)
            if old.name == marker.name:
                filler = constant(op, marker.padding, dtype_of(old))
                padded = op.Where(from_lengths(op, own, steps), padded, filler)
            old.replace_all_uses_with(op.Transpose(padded, perm=[*map(order.index, sorted(order))]))
            ports.append((old, [x, own]))
        assert lengths is not None
        if marker.kind != "ids":
            old = next(x for x in graph.inputs if x.name == marker.name)
            given = lengths
            if marker.kind == "mask":
                values = (constant(op, n, FLOAT) for n in (not marker.padding, marker.padding))
                given = op.Where(from_lengths(op, lengths, steps), *values)
            given = op.Transpose(given) if marker.time_major else given
            given = op.Unsqueeze(given, list(marker.spare)) if marker.spare else given
            old.replace_all_uses_with(op.Cast(given, to=dtype_of(old)))
            ports.append((old, []))
        counts = []
        for old in [y for y in graph.outputs if y.name in packed.outputs]:
            layout = packed.outputs[str(old.name)]
            order = _order((layout.index(BATCH), layout.index(STEPS)), len(layout))
            sizes = [layout[axis].size for axis in order[2:]]
            rows = shaped(op.Transpose(old, perm=order), [None, None, *sizes])
            rows.type = old.type
            hand_out(op, old, emit(op, FromPadded(), rows, lengths))
            counts.append((str(old.name), sizes, op.Identity(lengths)))
    for old, new in ports:
        _splice(graph.inputs, {old: new})
    for name, sizes, count in counts:
        y = next(y for y in graph.outputs if y.name == name)
        y.shape, count.name = ir.Shape(["total_steps", *sizes]), name + LENGTHS_SUFFIX
        _splice(graph.outputs, {y: [y, count]})
    model.metadata_props.pop(METADATA_KEY, None)  # The names now say which tensors pair up.
    tidy(model)
    return ir.to_proto(model)


def _order(axes: tuple[int, int], count: int) -> list[int]:
    return [*axes, *(axis for axis in range(count) if axis not in axes)]


def _splice(values: MutableSequence[ir.Value], changes: Mapping[ir.Value, list[ir.Value]]) -> None:
    spliced = [new for value in values for new in changes.get(value, [value])]
    values.clear()
    values.extend(spliced)
