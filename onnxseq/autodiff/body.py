"""A subgraph as a model of its own, so that it is differentiated as any other model is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx
import onnx_ir as ir
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.autodiff.prepare import for_backward, prepare
from onnxseq.autodiff.registry import Functions, NoGradient, constant_of
from onnxseq.autodiff.sweep import backward
from onnxseq.errors import Error
from onnxseq.graph.building import IR_VERSION, OPSET, Op
from onnxseq.model.editor import drop_unused, splice
from onnxseq.model.nodes import captured, describe, operands
from onnxseq.model.protos import walk

_LARGEST_SETTING = 64  # Rules and shape inference read axes and shapes, and no larger constant.
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform")


class Body:
    def __init__(
        self, graph: ir.Graph, functions: Functions, given: Sequence[ir.Value] = ()
    ) -> None:
        """`given` have the types and shapes that the subgraph's own inputs are to have."""
        if drawing := next(filter(_draws, RecursiveGraphIterator(graph)), None):
            raise NoGradient(f"its {describe(drawing)} would draw other numbers when run again")
        read = [x for x in captured(graph) if not _is_setting(x)]
        try:
            self.model = prepare(_as_model(graph, functions, given, read))
        except Error as error:
            raise NoGradient(*error.args) from error
        inputs = list(self.model.graph.inputs)
        self.inputs = inputs[: len(given)]
        #: For each value from outside, the input that stands for it.
        self.outer = dict(zip(read, inputs[len(given) :], strict=True))

    @property
    def outputs(self) -> Sequence[ir.Value]:
        return self.model.graph.outputs

    def forward(self, op: Op) -> list[ir.Value]:
        """Moves the nodes into the builder's graph, which uses this body up."""
        op.functions.update(self.model.functions)
        return splice(op, self.model.graph, {})

    def backward(
        self, op: Op, sources: Iterable[ir.Value], seeds: Mapping[int, ir.Value]
    ) -> dict[ir.Value, ir.Value]:
        """`forward`, and then the gradients, given those of the outputs at these places."""
        path = for_backward(self.model, sources, (str(self.outputs[i].name) for i in seeds))
        outputs = self.forward(op)
        for place, dy in seeds.items():
            if dy.shape is None:
                dy.type, dy.shape = outputs[place].type, outputs[place].shape
        try:
            return backward(op, path, {outputs[place]: dy for place, dy in seeds.items()})
        except Error as error:
            raise NoGradient(*error.args) from error

    def closed(self, graph: ir.Graph, like: Sequence[ir.Value]) -> ir.Graph:
        """Finishes the subgraph that this body went into. Its outputs are `like` these."""
        for place, model in enumerate(like):
            result = ir.Value(type=model.type, shape=any_sizes(model))
            graph.append(ir.node("Identity", [graph.outputs[place]], outputs=[result]))
            graph.outputs[place] = result
        for actual, formal in self.outer.items():
            formal.replace_all_uses_with(actual)
        drop_unused(graph)
        # The symbols in these shapes mean other sizes in the graph around.
        for value in (y for node in graph for y in node.outputs if not y.is_graph_output()):
            value.shape = value.type = None
        return graph


def any_sizes(value: ir.Value) -> ir.Shape | None:
    """Its shape, less the names of sizes."""
    if value.shape is None:
        return None
    return ir.Shape(size if isinstance(size, int) else None for size in value.shape)


def _draws(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and (training := operands(node, 3)[2]) is not None:
        return (flag := constant_of(training)) is None or bool(flag)
    return node.op_type.removesuffix("Like") in _RANDOM


def _is_setting(value: ir.Value) -> bool:
    return (array := constant_of(value)) is not None and array.size <= _LARGEST_SETTING


def _as_model(
    graph: ir.Graph, functions: Functions, given: Sequence[ir.Value], read: Sequence[ir.Value]
) -> onnx.ModelProto:
    formals = zip((*graph.inputs, *read), (*given, *read), strict=True)
    inputs = {x: ir.Value(name=x.name, type=like.type, shape=like.shape) for x, like in formals}
    settings = [x for x in captured(graph) if x not in inputs]
    holder = ir.Graph(list(inputs.values()), [], nodes=[], name="body")
    proto, source = ir.to_proto(holder), ir.to_proto(graph)
    for value in settings:
        tensor = onnx.numpy_helper.from_array(constant_of(value))  # type: ignore[arg-type]
        proto.node.append(onnx.helper.make_node("Constant", [], [str(value.name)], value=tensor))
    proto.node.extend(source.node)
    # What an exporter declares in a branch is often true of the other one only.
    for entry in (a for node in walk(proto.node) if node.op_type == "If" for a in node.attribute):
        del entry.g.value_info[:]
        for output in (y for y in entry.g.output if y.type.HasField("tensor_type")):
            output.type.tensor_type.ClearField("shape")
    proto.initializer.extend(source.initializer)
    for place, y in enumerate(graph.outputs):
        proto.node.append(onnx.helper.make_node("Identity", [str(y.name)], [f"output~{place}"]))
        proto.output.add(name=f"output~{place}")
    # Domains other than the standard one have had one version only.
    domains = {"": OPSET} | {n.domain: 1 for n in RecursiveGraphIterator(graph) if n.domain}
    return onnx.helper.make_model(
        proto,
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid(*pair) for pair in domains.items()],
        functions=[ir.to_proto(f) for f in functions if f.domain in domains],
    )
