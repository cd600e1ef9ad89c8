"""Finds the first node at which a backend leaves the reference."""

from __future__ import annotations

import onnx

from onnxseq.checking.compare import compare
from onnxseq.errors import Error
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.session import Session


def first_node_to_differ(
    model: onnx.ModelProto, backend: str, feeds: Feeds, tolerance: float
) -> str | None:
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    graph = exposed.graph
    declared = {info.name: info for info in graph.value_info}
    outputs = {info.name for info in graph.output}
    producers = {name: node for node in graph.node for name in node.output if name}
    for name in producers:
        if name not in outputs:
            graph.output.append(declared.get(name, onnx.ValueInfoProto(name=name)))
    try:
        expected, got = (
            Session(exposed, b).run(list(producers), feeds) for b in ("reference", backend)
        )
    except Error:
        return None
    for (name, node), a, b in zip(producers.items(), got, expected, strict=True):
        if compare(name, a, b, tolerance).problem:
            kind = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
            return f"{node.name or name} ({kind})"
    return "none, once every value is an output, so onnxruntime's graph optimisations are the cause"
