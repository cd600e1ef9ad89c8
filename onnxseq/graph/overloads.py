"""Keeps a runtime that ignores a function's `overload` from silently running the wrong body.

onnxruntime before 1.27 gives every call of an operator the last function of that name. Where there
are several, the last is therefore one that nothing calls, and that fails to load with a message.
"""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir
from onnx import helper

MESSAGE = "onnxseq: this model needs onnxruntime 1.27 or later, or to be exported with --inline"


def add_tripwires(model: ir.Model) -> None:
    namesakes = defaultdict(list)
    for function in model.functions.values():
        namesakes[function.domain, function.name].append(function)
    for bodies in namesakes.values():
        if len(bodies) > 1 and all(body.overload for body in bodies):
            tripwire = _tripwire(bodies)
            model.functions[tripwire.identifier()] = tripwire


def _tripwire(bodies: list[ir.Function]) -> ir.Function:
    first = bodies[0]
    inputs = [f"input{i}" for i in range(max(len(body.inputs) for body in bodies))]
    outputs = [f"output{i}" for i in range(max(len(body.outputs) for body in bodies))]
    nodes = [
        helper.make_node("Constant", [], ["vector"], value_ints=[0]),
        # Shape inference refuses the axis, and prints the node's name.
        helper.make_node("Concat", ["vector"], ["refused"], name=MESSAGE, axis=1),
        *(helper.make_node("Identity", ["refused"], [name]) for name in outputs),
    ]
    opsets = [helper.make_opsetid("", first.opset_imports[""])]
    attributes = sorted({name for body in bodies for name in body.attributes})
    return ir.serde.deserialize_function(
        helper.make_function(first.domain, first.name, inputs, outputs, nodes, opsets, attributes)
    )
