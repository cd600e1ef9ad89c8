"""Weights that a model keeps in files beside its own."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx.external_data_helper import (
    ExternalDataInfo,
    load_external_data_for_tensor,
    uses_external_data,
)

from onnxseq.errors import Error
from onnxseq.files import PathLike
from onnxseq.model.protos import all_tensors, check_size

_PAGE = 4096  # Weights that start on a page can be mapped into memory.


class ExternalData:
    """Those of a model that was read from `path` without them.

    A location must stay in the model's folder. The file there may be a symbolic link, as in the
    Hugging Face cache. onnx and onnxruntime refuse most links, so they are given its target.
    """

    def __init__(self, model: onnx.ModelProto, path: PathLike) -> None:
        self._path = Path(path)
        self._tensors = [(t, self._file_of(t)) for t in all_tensors(model) if uses_external_data(t)]
        self.names = {tensor.name for tensor, _ in self._tensors}
        self.files = sorted({file for _, file in self._tensors})

    def load(self) -> None:
        """Reads them into the model."""
        if not self.files:
            return
        try:
            check_size(sum(_bytes_of(tensor, file) for tensor, file in self._tensors), self._path)
            folder = self.relocate()
            for tensor, _ in self._tensors:
                load_external_data_for_tensor(tensor, folder)
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise self._unreadable(error) from None

    def relocate(self) -> str:
        """Rewrites the model's locations to lead through no link, from the folder it returns."""
        targets = {file: os.path.realpath(file) for file in self.files}
        folder = os.path.commonpath([Path(target).parent for target in targets.values()])
        for tensor, file in self._tensors:
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = os.path.relpath(targets[file], folder)
        return folder

    def _file_of(self, tensor: onnx.TensorProto) -> Path:
        try:
            location = Path(os.path.normpath(ExternalDataInfo(tensor).location))
        except ValueError as error:
            raise self._unreadable(error) from None
        if location.anchor or ".." in location.parts or "\0" in str(location):
            raise self._unreadable(f"{tensor.name} is in {location}, outside the model's folder")
        return self._path.absolute().parent / location

    def _unreadable(self, cause: object) -> Error:
        return Error(f"cannot read the external data of {self._path}: {cause}")


def move_out(model: onnx.ModelProto, names: Collection[str], file: Path) -> None:
    """Writes these initializers to `file`, and leaves references to it in the model."""
    tensors = [t for t in model.graph.initializer if t.name in names and t.raw_data]
    references = ir.external_data.convert_tensors_to_external(
        [ir.serde.deserialize_tensor(tensor) for tensor in tensors],
        file.parent,
        file.name,
        alignment=_PAGE,
        align_threshold=0,
    )
    for tensor, reference in zip(tensors, references, strict=True):
        tensor.CopyFrom(ir.serde.serialize_tensor(reference))


def _bytes_of(tensor: onnx.TensorProto, file: Path) -> int:
    place = ExternalDataInfo(tensor)
    if place.length is not None:
        return place.length
    return max(file.stat().st_size - (place.offset or 0), 0)
