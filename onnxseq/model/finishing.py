"""Makes a rewritten model look from outside as its source does."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence, Sized

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass

from onnxseq.graph.emit import tidy
from onnxseq.model.protos import walk
from onnxseq.model.signature import FORMAT_VERSION, LENGTHS_SUFFIX, METADATA_KEY
from onnxseq.model.weight_store import store_weights

STEPS_SYMBOL = "packed_steps_"


def output_ranks(model: ir.Model, shape_of: Callable[[ir.Value], Sized | None]) -> list[int | None]:
    return [None if (shape := shape_of(y)) is None else len(shape) for y in model.graph.outputs]


def finished(
    model: ir.Model, source: onnx.ModelProto, ranks: Sequence[int | None]
) -> onnx.ModelProto:
    IdentityEliminationPass()(model)
    tidy_keeping_inputs(model)
    for value in (value for node in model.graph for value in node.outputs):
        if value.shape is not None and not value.is_graph_output():
            # Told that two tensors have as many steps, onnxruntime fuses their sum into the
            # layer norm after it, and on a CPU that kernel is slower than the two apart.
            sizes = (None if str(n).startswith(STEPS_SYMBOL) else n for n in value.shape)
            value.shape = ir.Shape(sizes) if value.type else None
    if not any(node.domain.startswith("onnxseq.") for node in walk(source.graph.node)):
        _keep_padded(model)
    store_weights(model)
    result = ir.to_proto(model)
    for output, declared, rank in zip(result.graph.output, source.graph.output, ranks, strict=True):
        output.CopyFrom(declared)  # The passes above may have refined its shape.
        shape = output.type.tensor_type.shape if rank is not None else None
        if shape is not None and len(shape.dim) != rank:  # onnx's checker would refuse it.
            del shape.dim[:]
            shape.dim.extend([onnx.TensorShapeProto.Dimension()] * (rank or 0))
    return result


def tidy_keeping_inputs(model: ir.Model) -> None:
    """`tidy` would rename an input that is also an output."""
    outputs = model.graph.outputs
    given = {place: y for place, y in enumerate(outputs) if y.is_graph_input()}
    for place in reversed(given):
        outputs.pop(place)
    tidy(model)
    for place, y in given.items():
        outputs.insert(place, y)


def _keep_padded(model: ir.Model) -> None:
    """Beside our operators, `x` and `x_lengths` would be taken for a ragged batch."""
    stored: dict[str, object] = {}
    for key, values in (("inputs", model.graph.inputs), ("outputs", model.graph.outputs)):
        names = [str(value.name) for value in values if not value.is_initializer()]
        if any(name + LENGTHS_SUFFIX in names for name in names):
            stored[key] = names
    if stored:
        text = json.dumps({"version": FORMAT_VERSION, **stored})
        model.metadata_props.setdefault(METADATA_KEY, text)
