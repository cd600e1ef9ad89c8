"""Reads the tree of layers from a BigDL file."""

from __future__ import annotations

import re
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from onnxseq.convert.bigdl.storages import Storages
from onnxseq.convert.bigdl.wire import Message
from onnxseq.convert.saved.module import GRAPH_INPUT, Budget, Damaged, Module, Node, Saved, Wire

# The fields of BigDLModule, of AttrValue, and of the ArrayValue and NameAttrList within that.
_NAME, _CHILDREN, _BEFORE, _TYPE, _ATTRIBUTES, _VERSION, _POSTFIX = 1, 2, 5, 7, 8, 9, 11
_WEIGHT, _BIAS, _HAS_PARAMETERS, _PARAMETERS = 3, 4, 15, 16
_INT32, _INT64, _FLOAT, _DOUBLE, _STRING, _BOOL, _TENSOR = 3, 4, 5, 6, 7, 8, 10
_MODULE, _NAMED, _ARRAY, _DATA_FORMAT = 13, 14, 15, 16
_ENTRIES = 2

_PACKAGE = re.compile(r"com\.intel\.analytics\.bigdl\.(dllib\.)?nn\.")
_TORCH7_NAMES = {
    "kernelW": "kW",
    "kernelH": "kH",
    "strideW": "dW",
    "strideH": "dH",
    "nGroup": "groups",
    "nFeatures": "nfeatures",
    "nDim": "ndim",
    "numInputDims": "nInputDims",
    "initP": "p",
}
_RENAMED_IN = {
    "Narrow": {"offset": "index"},
    "Max": {"dim": "dimension"},
    "Dropout": {"scale": "v2"},
    "MulConstant": {"scalar": "constant_scalar"},
}
_HELD_AS_ATTRIBUTES = {"TimeDistributed": ("layer",), "Recurrent": ("preTopology", "topology")}
_CELL_WEIGHTS = {"LSTM": ("weight",), "GRU": ("weight", "candidate_weight")}


def recognises(head: bytes) -> bool:
    """An ONNX file starts with a number, and a BigDL module with a name, a child or its class."""
    return head[:1] in (b"\x0a", b"\x12", b"\x3a") and b"com.intel.analytics." in head


def load(content: bytes, weight_file: bytes | None) -> Saved:
    root, storages = Message(memoryview(content)), Storages()
    attributes = root.mapping(_ATTRIBUTES)
    if weight_file is not None:
        storages.add_weight_file(weight_file)
    if "global_storage" in attributes:
        for entry in attributes["global_storage"].message(_NAMED).mapping(_ENTRIES).values():
            storages.add(entry.message(_TENSOR))
    # Fields are written in order, so a file that was cut between two lacks the later ones.
    if _VERSION not in root:
        raise Damaged("it is cut short")
    size = len(content) + len(weight_file or b"")
    model = _Tree(storages).module(root, 1)
    saved = Saved("BigDL", f"version {root.string(_VERSION)[:40]}", size, model)
    if storages.incomplete and weight_file is not None:
        saved.problem = "the weight file belongs to another model"
    elif storages.incomplete and "global_storage" in attributes:
        saved.problem = "it is damaged: some of its weights are missing"
    elif storages.incomplete:
        saved.problem = "its weights are in a separate file: name it with weights= or --weights"
    return saved


class _Tree:
    def __init__(self, storages: Storages) -> None:
        self._storages, self._budget = storages, Budget()

    def module(self, message: Message, depth: int) -> Module:
        self._budget.spend(depth)
        if not (kind := _PACKAGE.sub("", message.string(_TYPE), 1)):
            raise Damaged("a layer has no class")
        attributes = message.mapping(_ATTRIBUTES)
        names = _TORCH7_NAMES | _RENAMED_IN.get(kind, {})
        module = Module(kind, {names.get(k, k): _value(v) for k, v in attributes.items()})
        if kind in ("Sum", "Mean", "Max", "JoinTable", "SplitTable"):
            _drop_unless(module, "nInputDims", range(1, 2**31 - 1))
        _drop_unless(module, "ndim", range(2**31 - 1))
        if kind == "Reshape":
            module.options["batchMode"] = _batch_mode(module.options.get("batchMode"))

        children = list(message.messages(_CHILDREN))
        for name in _HELD_AS_ATTRIBUTES.get(kind, ()):
            children = children if name != _HELD_AS_ATTRIBUTES[kind][0] else []
            if name in attributes and _MODULE in attributes[name]:
                children.append(attributes[name].message(_MODULE))
        if kind == "StaticGraph":
            children, module.nodes = _graph(children, attributes)
        if kind in _CELL_WEIGHTS:
            children = []
        module.children = [self.module(child, depth + 1) for child in children]
        if not children:
            module.weights = self._weights(message, kind)
        return module

    def _weights(self, message: Message, kind: str) -> dict[str, np.ndarray]:
        tensors = list(message.messages(_PARAMETERS))
        if message.integer(_HAS_PARAMETERS) and not tensors:
            raise Damaged("it is cut short")
        tensors = tensors or [message.message(n) for n in (_WEIGHT, _BIAS) if n in message]
        names = _CELL_WEIGHTS.get(kind, ("weight", "bias"))
        if len(tensors) > len(names):
            names = tuple(f"parameter{i}" for i in range(len(tensors)))
        arrays = zip(names, map(self._storages.tensor, tensors), strict=False)
        return {name: array for name, array in arrays if array.size}


def _value(attribute: Message) -> Any:
    for number in (_INT32, _INT64, _DATA_FORMAT):
        if number in attribute:
            return attribute.integer(number)
    for number, dtype in ((_FLOAT, "<f4"), (_DOUBLE, "<f8")):
        if len(values := attribute.array(number, dtype)):
            return float(values[-1])
    if _BOOL in attribute:
        return bool(attribute.integer(_BOOL))
    if _ARRAY in attribute:
        return np.array(attribute.message(_ARRAY).integers(_INT32), np.int64)
    if _MODULE in attribute:  # Such as a cell's activation, of which only the class matters.
        return _PACKAGE.sub("", attribute.message(_MODULE).string(_TYPE), 1)
    return None


def _drop_unless(module: Module, name: str, meaningful: range) -> None:
    """Scala has no nil for a number, so BigDL uses an impossible one."""
    if isinstance(value := module.options.get(name), int) and value not in meaningful:
        del module.options[name]


def _batch_mode(stored: Any) -> bool | None:
    return {1: False, 2: True}.get(stored) if isinstance(stored, int) else None


def _graph(
    layers: list[Message], attributes: dict[str, Message]
) -> tuple[list[Message], list[Node]]:
    """The layers in running order, and their nodes, the last of which gathers the outputs."""

    def names(key: str) -> list[str]:
        return attributes[key].message(_ARRAY).strings(_STRING) if key in attributes else []

    def wire(source: str, edges: dict[str, Message]) -> Wire:
        entry = edges[source].integer(_INT32) if source in edges else -1
        return Wire(positions[source], entry - 1 if entry > 0 else None)

    by_name = {
        layer.string(_NAME)
        or layer.string(_TYPE).rpartition(".")[2] + layer.string(_POSTFIX): layer
        for layer in layers
    }
    before = {name: layer.strings(_BEFORE) for name, layer in by_name.items()}
    inputs, outputs = {name: i for i, name in enumerate(names("inputNames"))}, names("outputNames")
    try:
        order = list(TopologicalSorter(before).static_order())
    except CycleError:
        raise Damaged("a graph has a cycle") from None
    if len(by_name) != len(layers) or not outputs or {*order, *inputs, *outputs} != set(by_name):
        raise Damaged("a graph names a node that it lacks, or has two of one name")
    positions = {name: position for position, name in enumerate(order)}
    nodes = []
    for position, name in enumerate(order):
        stored = attributes.get(f"{name}_edges")
        edges = stored.message(_NAMED).mapping(_ENTRIES) if stored else {}
        wires = [wire(source, edges) for source in before[name]]
        if name in inputs:
            wires = [Wire(GRAPH_INPUT, inputs[name] if len(inputs) > 1 else None)]
        nodes.append(Node(position, wires))
    nodes.append(Node(None, [Wire(positions[name]) for name in outputs]))
    return [by_name[name] for name in order], nodes
