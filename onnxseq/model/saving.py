"""The last step of every function that writes a model."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, set_external_data, uses_external_data

from onnxseq.errors import CheckFailed, Error
from onnxseq.files import PathLike, atomic_write
from onnxseq.model.reading import ModelSource, read_model, serialize

_PAGE = 4096  # Weights that start on a page can be mapped into memory.


def write_model(model: onnx.ModelProto, path: PathLike) -> None:
    content = serialize(model)
    run_checker(content, path)
    with atomic_write(path) as file:
        file.write(content)


def write_like(source: ModelSource, model: onnx.ModelProto, path: PathLike) -> None:
    """Weights that the source kept in a file of their own go to `<path>.data`."""
    if not (external := _external_weights(source)):
        write_model(model, path)
        return
    data_path = Path(f"{path}.data")
    for target in (Path(path), data_path):
        if target.exists() and any(map(target.samefile, set(external.values()))):
            raise Error(f"{target} holds the weights of {source}, so name the output otherwise")
    run_checker(serialize(model), path)
    light = onnx.ModelProto()
    light.CopyFrom(model)
    with atomic_write(path) as file, atomic_write(data_path) as data:
        for tensor in (t for t in light.graph.initializer if t.name in external and t.raw_data):
            data.write(bytes(-data.tell() % _PAGE))
            set_external_data(tensor, data_path.name, data.tell(), len(tensor.raw_data))
            data.write(tensor.raw_data)
            tensor.ClearField("raw_data")
        file.write(serialize(light))


def _external_weights(source: ModelSource) -> dict[str, Path]:
    """The file of each weight that is not in the model's own."""
    if isinstance(source, onnx.ModelProto):
        return {}
    return {
        tensor.name: Path(source).parent / ExternalDataInfo(tensor).location
        for tensor in read_model(source, external_data=False).graph.initializer
        if uses_external_data(tensor)
    }


def run_checker(model: onnx.ModelProto | bytes, path: PathLike) -> None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CheckFailed(
            f"{path} was not written, because onnx's checker fails: {error}"
        ) from None
