"""Reading models, which are untrusted."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxseq.errors import Error
from onnxseq.files import PathLike
from onnxseq.model.external_data import ExternalData
from onnxseq.model.protos import check_size, walk
from onnxseq.model.spelling import respelled

ModelSource = onnx.ModelProto | PathLike

MAX_CALL_DEPTH = 64
MAX_NODES = 2_000_000  # once every function call is expanded


def read_model(source: ModelSource, *, external_data: bool = True) -> onnx.ModelProto:
    """A proto that is given is mostly returned as it is, so callers must not change the result."""
    if isinstance(source, onnx.ModelProto):
        model, name = source, "the model"
    elif isinstance(source, str | os.PathLike):
        model, name = _parse(Path(source)), str(source)
    else:
        raise Error(f"expected an onnx.ModelProto or a path, got {type(source).__name__}")
    if not model.graph.output or not model.opset_import:
        raise Error(f"{name} is not an ONNX model: it has no outputs or no opset")
    _check_expansion(model, name)
    model = respelled(model)
    if external_data and not isinstance(source, onnx.ModelProto):
        ExternalData(model, source).load()
    return model


def external_data_of(source: object) -> ExternalData:
    """Empty unless `source` names a file: a pipe cannot be read again."""
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        return ExternalData(_parse(Path(source)), source)
    return ExternalData(onnx.ModelProto(), "")


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.is_char_device():  # It may never end.
            raise Error(f"{path} is not an ONNX model: it is a device")
        check_size(path.stat().st_size, f"{path} is not an ONNX model, since it")
        return onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except DecodeError:
        raise Error(f"{path} is not an ONNX model, or is cut short") from None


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

    count = expanded(model.graph.node, 0) if functions else 0
    functions.clear()  # `expanded` refers to itself, and would keep the whole model alive.
    if count > MAX_NODES:
        raise Error(f"{name} has functions that expand to more than {MAX_NODES:,} nodes")
