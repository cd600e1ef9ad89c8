"""Working out the values that a model computes from its weights alone."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.errors import Left
from onnxseq.graph.emit import inline_bodies, tidy
from onnxseq.model.nodes import attribute, describe, kind, needed
from onnxseq.model.protos import walk
from onnxseq.model.weight_store import array_of


def computed_weights(value: ir.Value) -> np.ndarray:
    """Exporters often leave the slicing and joining of weights in the graph."""
    from onnx.reference import ReferenceEvaluator

    graph = value.graph
    assert graph is not None
    wanted, nodes = {value}, []
    for node in reversed(graph):
        if wanted.intersection(node.outputs) and stored_tensor(node.outputs[0]) is None:
            nodes.append(node)
            wanted.update(needed(node))
    if fed := next((x for x in graph.inputs if x in wanted), None):
        raise Left(f"its weights are not constant: they depend on the input {fed.name!r}")
    if any(node.domain for node in nodes):
        raise Left("its weights are not constant")
    known = {x.name: array_of(t) for x in wanted if (t := stored_tensor(x)) is not None}
    for node in reversed(nodes):
        try:
            evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=dict(graph.opset_imports))
            results: Any = evaluator.run(None, known)  # type: ignore[arg-type]
        except Exception:  # Its errors share no base.
            raise Left(f"its weights cannot be worked out past {describe(node)}") from None
        known.update(zip((y.name for y in node.outputs), results, strict=False))
    return np.asarray(known[value.name])


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """That of an initializer or of a Constant node."""
    node = value.producer()
    return attribute(node, "value") if node and kind(node) == "Constant" else value.const_value


def inlined(source: onnx.ModelProto) -> onnx.ModelProto:
    """`inline_bodies`, with int8 weights stored as their Scan reads them.

    OpenVINO refuses such a Scan if it reads a computed value from outside.
    """
    result = inline_bodies(source)
    if not any(node.op_type == "MatMulInteger" for node in walk(result.graph.node)):
        return result
    model = ir.from_proto(result)
    for scan in [node for node in model.graph if kind(node) == "Scan"]:
        is_int8 = "MatMulInteger" in map(kind, attribute(scan, "body"))
        for value in dict.fromkeys(needed(scan)[len(scan.inputs) :] * is_int8):
            if value.graph is model.graph and kind(value.producer()) not in ("", "Constant"):
                with suppress(Left):
                    tensor = ir.tensor(computed_weights(value))
                    stored = ir.val(f"{value.name}/stored", const_value=tensor)
                    model.graph.register_initializer(stored)
                    value.replace_all_uses_with(stored)
    tidy(model)
    return ir.to_proto(model)
