"""The last step of every function that writes a model."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxseq.errors import CheckFailed, Error
from onnxseq.files import PathLike, atomic_write, is_device, refuse_to_overwrite
from onnxseq.model import protos
from onnxseq.model.external_data import ExternalData, append_tensor, point_at, set_location, size_of
from onnxseq.model.protos import copied, serialize
from onnxseq.model.reading import ModelSource
from onnxseq.model.weight_store import references, whole


def write_model(model: onnx.ModelProto, path: PathLike) -> None:
    content = serialize(model)
    run_checker(content, path)
    with atomic_write(path) as file:
        file.write(content)


class Destination:
    """Where a rewritten model goes, with its large weights in `<path>.data` if it needs that.

    It does if one file cannot hold it, or with `apart`, which by default follows the source.
    """

    def __init__(
        self, path: PathLike, source: ModelSource, external: ExternalData, apart: bool | None = None
    ) -> None:
        """Refuses at once what is sure to fail, since the work may take minutes."""
        self._path, self._data_path, self._external = path, Path(f"{path}.data"), external
        self._source_file = None if isinstance(source, onnx.ModelProto) else source
        self._is_apart = bool(external.files) if apart is None else apart
        if not Path(os.path.realpath(path)).parent.is_dir():
            raise Error(f"cannot write {path}: {os.strerror(errno.ENOENT)}")
        spare_weights(path, external.files)
        if self._is_apart:
            self._expect_paths_are_free()

    def write(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Returns what the file at the path holds."""
        run_checker(serialize(_with_references_unresolved(model)), self._path)
        if self._is_apart or not fits_one_file(model):
            self._write_apart(model := copied(model))
        else:
            with atomic_write(self._path) as file:
                file.write(serialize(model := whole(model)))
        return model

    def _write_apart(self, model: onnx.ModelProto) -> None:
        self._expect_paths_are_free()
        names = self._external.names
        small = [t for t in model.graph.initializer if t.name in names and t.raw_data]
        # Both are on the disk before either replaces a file.
        with atomic_write(self._path) as file, atomic_write(self._data_path) as data:
            for tensor in (*references(model), *small):
                weights = ir.serde.deserialize_tensor(tensor)
                point_at(tensor, append_tensor(weights, data, self._data_path.name))
            file.write(serialize(model))
            file.flush()
            os.fsync(file.fileno())

    def _expect_paths_are_free(self) -> None:
        if is_device(self._path):
            raise Error(f"cannot write {self._path}: a model with external data needs a file")
        spare_weights(self._data_path, self._external.files)
        refuse_to_overwrite(self._data_path, self._source_file)


def fits_one_file(model: onnx.ModelProto) -> bool:
    """A reference is longer than the header of the weights that would take its place."""
    return len(serialize(model)) + sum(map(size_of, references(model))) <= protos.MOST_BYTES


def spare_weights(path: PathLike | None, files: Iterable[PathLike | None]) -> None:
    """Refuses to write to one of the `files` that a source's weights are in."""
    refuse_to_overwrite(path, *files, weights_of="the source")


def run_checker(model: onnx.ModelProto | bytes, path: PathLike) -> None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CheckFailed(
            f"{path} was not written, because onnx's checker fails: {error}"
        ) from None


def _with_references_unresolved(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's checker takes a location that starts with # on trust, and reads no weights."""
    if references(model):
        for tensor in references(model := copied(model)):
            set_location(tensor, "#")
    return model
