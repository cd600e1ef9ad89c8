"""Keeps large weights in files while a model is worked on.

Inside a `WeightStore`, a model refers to them by absolute path. It is then cheap to copy, never
reaches protobuf's 2 GiB, and onnxruntime and numpy map the weights in place of copying them. Such a
model is of no use outside the store: `whole` or `saving.Destination` is its way out.
"""

from __future__ import annotations

import copy
import gc
import tempfile
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.errors import Error
from onnxseq.files import ON_WINDOWS, stamp
from onnxseq.model.external_data import ExternalData, append_tensor, point_at, size_of
from onnxseq.model.protos import all_tensors, copied
from onnxseq.model.reading import ModelSource, read_model

LEAST_BYTES = 2**16  # Smaller tensors stay in the model, where shape inference can read them.
LARGE_MODEL = 2**28  # bytes of weights. From here on, sessions are opened one at a time.

_current: ContextVar[WeightStore | None] = ContextVar("weight store", default=None)


class WeightStore:
    """The source's own external data, and a temporary file for all other large weights."""

    def __init__(self) -> None:
        self._exits = ExitStack()
        #: The only files that a reference is followed to, since a model may name any path.
        self.files: set[str] = set()
        self._stamps: list[tuple[str, int, int]] = []
        #: The names and files of what the source kept outside itself.
        self.external = ExternalData(onnx.ModelProto(), "")

    def __enter__(self) -> WeightStore:
        self._exits.callback(_current.reset, _current.set(self))
        return self

    def __exit__(self, *failure: object) -> None:
        if ON_WINDOWS and self.files:
            gc.collect()  # Sessions linger in cycles. One in an error's traceback keeps its file.
        self._exits.close()

    def read(self, source: ModelSource) -> onnx.ModelProto:
        """As `read_model`, with references in place of the large weights."""
        model = read_model(source, external_data=False)
        if not isinstance(source, onnx.ModelProto):
            self.admit(ExternalData(model, source))
        elif any(map(uses_external_data, all_tensors(model))):
            # A proto has no folder, and onnx then looks in the working one.
            self.admit(ExternalData(model := copied(model), "the model"))
        return self.lightened(model, in_place=model is not source)

    def admit(self, external: ExternalData) -> None:
        self.external, files = external, external.refer(LEAST_BYTES)
        self.files.update(files)
        self._stamps += map(stamp, files)

    def lightened(self, model: onnx.ModelProto, in_place: bool = False) -> onnx.ModelProto:
        if not any(map(_is_large_and_inline, all_tensors(model))):
            return model
        model = model if in_place else copied(model)
        for tensor in filter(_is_large_and_inline, all_tensors(model)):
            point_at(tensor, self.add(ir.serde.deserialize_tensor(tensor)))
        return copied(model)  # protobuf frees a message only as a whole.

    def add(self, tensor: ir.TensorProtocol) -> ir.ExternalTensor:
        try:
            with self._scratch.open("ab") as file:
                return append_tensor(tensor, file, self._scratch)
        except OSError as error:
            raise Error(
                f"cannot write weights to a temporary file: {error.strerror or error}. "
                "Set TMPDIR to a folder with room for them"
            ) from None

    def expect_unchanged(self) -> None:
        for read in self._stamps:
            if stamp(read[0]) != read:
                raise Error(f"{read[0]} has changed since it was read")

    @cached_property
    def _scratch(self) -> Path:
        # onnxruntime needs all of a model's files under one folder, and so on one drive.
        drive = Path(tempfile.gettempdir()).drive
        parent = next((file.parent for file in map(Path, self.files) if file.drive != drive), None)
        folder = tempfile.TemporaryDirectory("", "onnxseq-", parent, ignore_cleanup_errors=True)
        path = Path(self._exits.enter_context(folder)).resolve() / "weights"
        self.files.add(str(path))
        return path


def stored(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A reference to it, if it is large and a store is open."""
    store = _current.get()
    if store is None or isinstance(tensor, ir.ExternalTensor) or tensor.dtype.is_string():
        return tensor
    return store.add(tensor) if tensor.nbytes >= LEAST_BYTES else tensor


def store_weights(model: ir.Model) -> None:
    """For before `ir.to_proto`, since a pass may have made large tensors."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = stored(value.const_value)
    for node in RecursiveGraphIterator(model.graph):
        entry = node.attributes.get("value") if node.op_type == "Constant" else None
        if entry is not None and entry.type == ir.AttributeType.TENSOR:
            node.attributes["value"] = ir.AttrTensor("value", stored(entry.value), entry.doc_string)


def lightened(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a copy with references if it holds large weights and a store is open."""
    store = _current.get()
    return model if store is None else store.lightened(model)


def is_reference(tensor: onnx.TensorProto) -> bool:
    store = _current.get()
    if store is None or not uses_external_data(tensor):
        return False
    return ExternalDataInfo(tensor).location in store.files


def references(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [] if _current.get() is None else list(filter(is_reference, all_tensors(model)))


def is_large(model: onnx.ModelProto) -> bool:
    return sum(map(size_of, references(model))) >= LARGE_MODEL


def array_of(tensor: ir.TensorProtocol | onnx.TensorProto) -> np.ndarray:
    """A file's pages count as the process's memory until this array goes, and no longer."""
    if isinstance(tensor, onnx.TensorProto):
        if not is_reference(tensor):
            return onnx.numpy_helper.to_array(tensor)
        tensor = ir.serde.deserialize_tensor(tensor)
    return (copy.copy(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor).numpy()


def take_in(tensor: onnx.TensorProto) -> None:
    """Puts the weights in place of the reference."""
    tensor.raw_data = ir.serde.deserialize_tensor(tensor).tobytes()
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def whole(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a copy with the weights that it refers to."""
    if not references(model):
        return model
    for tensor in references(model := copied(model)):
        take_in(tensor)
    return model


def _is_large_and_inline(tensor: onnx.TensorProto) -> bool:
    """One with the wrong number of bytes stays, for the backends to refuse."""
    is_inline = tensor.HasField("raw_data") and not uses_external_data(tensor)
    return is_inline and LEAST_BYTES <= size_of(tensor) == len(tensor.raw_data)
