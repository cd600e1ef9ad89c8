"""Weights that a model keeps in files beside its own."""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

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
        self.refer(math.inf)

    def refer(self, least_bytes: float) -> list[str]:
        """Reads the small ones. The others get the real paths of their files, which it returns."""
        small = [tensor for tensor, _ in self._tensors if size_of(tensor) < least_bytes]
        check_size(sum(ExternalDataInfo(t).length or size_of(t) for t in small), self._path)
        try:
            for tensor, file in self._tensors:
                _set_place(tensor, os.path.realpath(file), *_extent(tensor, file))
            folder = from_common_folder(small) if small else ""
            for tensor in small:
                load_external_data_for_tensor(tensor, folder)
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise self._unreadable(error) from None
        large = {ExternalDataInfo(t).location for t, _ in self._tensors if uses_external_data(t)}
        self._tensors = []  # They would keep the whole model in memory.
        return sorted(large)

    def relocate(self) -> str:
        """Rewrites the model's locations to lead through no link, from the folder it returns."""
        targets = {file: os.path.realpath(file) for file in self.files}
        for tensor, file in self._tensors:
            set_location(tensor, targets[file])
        return from_common_folder([tensor for tensor, _ in self._tensors])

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


def from_common_folder(tensors: Sequence[onnx.TensorProto]) -> str:
    """Makes absolute locations relative to the folder that it returns."""
    paths = [ExternalDataInfo(tensor).location for tensor in tensors]
    folder = os.path.commonpath([Path(path).parent for path in paths])
    for tensor, path in zip(tensors, paths, strict=True):
        set_location(tensor, os.path.relpath(path, folder))
    return folder


def set_location(tensor: onnx.TensorProto, location: str) -> None:
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = location


def append_tensor(
    tensor: ir.TensorProtocol, file: BinaryIO, location: PathLike
) -> ir.ExternalTensor:
    """Writes it at the end of `file`, which models know as `location`."""
    file.write(bytes(-file.tell() % _PAGE))
    offset = file.tell()
    tensor.tofile(file)  # type: ignore[attr-defined]
    return ir.ExternalTensor(
        location,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


def point_at(tensor: onnx.TensorProto, place: ir.ExternalTensor) -> None:
    tensor.ClearField("raw_data")
    _set_place(tensor, os.fspath(place.location), place.offset or 0, place.nbytes)


def size_of(tensor: onnx.TensorProto) -> int:
    """The bytes that its type and shape call for. 0 for text, and for a type that is unknown."""
    try:
        return math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth / 8)
    except (TypeError, ValueError, OverflowError):
        return 0


def _set_place(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = tensor.EXTERNAL
    del tensor.external_data[:]
    for key, value in ("location", location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


def _extent(tensor: onnx.TensorProto, file: Path) -> tuple[int, int]:
    """Its offset and length. Reading a mapped file past its end would kill the process."""
    place, status, needed = ExternalDataInfo(tensor), file.stat(), size_of(tensor)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:  # As onnx has it.
        raise ValueError(f"{file} is not a regular file, or has several hard links")
    offset, length = place.offset or 0, needed if place.length is None else place.length
    if offset + length > status.st_size:
        raise ValueError(
            f"{tensor.name} ends at byte {offset + length:,} of {file}, "
            f"which has {status.st_size:,}"
        )
    if length != needed or min(tensor.dims, default=0) < 0:
        shape = list(tensor.dims)
        raise ValueError(f"{tensor.name} has {length:,} bytes, and {shape} needs {needed:,}")
    return offset, length
