"""Reading models, which are untrusted, and writing files whole or not at all."""

from __future__ import annotations

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, EncodeError

from onnxseq.errors import Error

PathLike = str | os.PathLike[str]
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


@contextmanager
def atomic_write(path: PathLike, *, locked: bool = False) -> Iterator[BinaryIO]:
    """A file that replaces `path` if the block succeeds, and leaves no trace otherwise.

    A caller that has `locked` other writers out takes over the draft of one that was killed.
    """
    try:
        if Path(path).exists() and not Path(path).is_file():
            with Path(path).open("wb") as stream:  # A pipe or device cannot be replaced.
                yield stream
            return
        target = Path(path).resolve()
        draft = hidden_beside(target, "part" if locked else f"{secrets.token_hex(4)}.part")
        try:
            if locked:
                draft.unlink(missing_ok=True)
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def hidden_beside(path: Path, suffix: str) -> Path:
    name = os.fsencode(path.name)
    stem = path.name if len(name) <= 200 else hashlib.sha256(name).hexdigest()
    return path.with_name(f".{stem}.{suffix}")


def stamp(path: PathLike) -> tuple[str, int, int]:
    """What changes when a file does."""
    try:
        status = Path(path).stat()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    return str(Path(path).absolute()), status.st_size, status.st_mtime_ns


def model_files(path: PathLike, model: onnx.ModelProto) -> list[Path]:
    """The model's file, and those of the external data that has not been loaded."""
    tensors = [*model.graph.initializer]
    for node in all_nodes(model):
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.g.initializer]
    locations = {e.value for t in tensors for e in t.external_data if e.key == "location"}
    return [Path(path), *(Path(path).parent / location for location in sorted(locations))]


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from walk(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from walk(model.graph.node)
    for function in model.functions:
        yield from walk(function.node)


def quantises_by_batch(model: onnx.ModelProto) -> bool:
    kinds = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
    return any(node.op_type in kinds for node in all_nodes(model))


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}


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
