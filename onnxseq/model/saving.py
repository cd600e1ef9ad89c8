"""The last step of every function that writes a model."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import onnx

from onnxseq.errors import CheckFailed
from onnxseq.files import PathLike, atomic_write, refuse_to_overwrite
from onnxseq.model.external_data import move_out
from onnxseq.model.protos import copied, serialize
from onnxseq.model.reading import ModelSource, external_data_of


def write_model(model: onnx.ModelProto, path: PathLike) -> None:
    content = serialize(model)
    run_checker(content, path)
    with atomic_write(path) as file:
        file.write(content)


def write_like(source: ModelSource, model: onnx.ModelProto, path: PathLike) -> None:
    """Weights that the source kept in a file of their own go to `<path>.data`."""
    if not (external := external_data_of(source)).files:
        write_model(model, path)
        return
    data_path = Path(f"{path}.data")
    for target in (path, data_path):
        spare_weights(target, external.files)
    run_checker(serialize(model), path)
    with atomic_write(path) as file:
        move_out(light := copied(model), external.names, data_path)
        file.write(serialize(light))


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
