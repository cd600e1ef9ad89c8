"""Reading models, which are untrusted, and writing files whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from onnxseq.errors import Error
from onnxseq.files import PathLike
from onnxseq.model.protos import all_nodes, walk

ModelSource = onnx.ModelProto | PathLike

MAX_CALL_DEPTH = 64
MAX_NODES = 2_000_000  # once every function call is expanded


def read_model(source: ModelSource, *, external_data: bool = True) -> onnx.ModelProto:
    """A proto that is given is returned as it is, so callers must not change the result."""
    if isinstance(source, onnx.ModelProto):
        model, name = source, "the model"
    elif isinstance(source, str | os.PathLike):
        model, name = _load(Path(source), external_data), str(source)
    else:
        raise Error(f"expected an onnx.ModelProto or a path, got {type(source).__name__}")
    if not model.graph.output or not model.opset_import:
        raise Error(f"{name} is not an ONNX model: it has no outputs or no opset")
    _check_expansion(model, name)
    return model


def serialize(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise Error(f"the model exceeds the 2 GiB that fit in one ONNX file: {error}") from None


def model_files(path: PathLike, model: onnx.ModelProto) -> list[Path]:
    """The model's file, and those of the external data that has not been loaded."""
    tensors = [*model.graph.initializer]
    for node in all_nodes(model):
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.g.initializer]
    locations = {e.value for t in tensors for e in t.external_data if e.key == "location"}
    return [Path(path), *(Path(path).parent / location for location in sorted(locations))]


def _load(path: Path, external_data: bool) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=external_data)
    except OSError as error:
        raise Error(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    except DecodeError:
        raise Error(f"{path} is not an ONNX model, or is cut short") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise Error(f"cannot read the external data of {path}: {error}") from None


def _check_expansion(model: onnx.ModelProto, name: str) -> None:
    """A few kilobytes of functions that call each other can expand without end."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    known: dict[tuple[str, str, str], int] = {}

    def expanded(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_CALL_DEPTH:
            raise Error(
                f"{name} has functions that recurse, or nest more than {MAX_CALL_DEPTH} deep"
            )
        total = 0
        for node in walk(nodes):
            key = (node.domain, node.op_type, node.overload)
            if key in functions and key not in known:
                known[key] = expanded(functions[key].node, depth + 1)
            total += known.get(key, 0) + 1
        return total

    if functions and expanded(model.graph.node, 0) > MAX_NODES:
        raise Error(f"{name} has functions that expand to more than {MAX_NODES:,} nodes")
