"""The last step of every function that writes a model."""

from __future__ import annotations

import onnx

from onnxseq.checking.validate import CheckFailed
from onnxseq.runtime.files import PathLike, atomic_write, serialize


def write_model(model: onnx.ModelProto, path: PathLike) -> None:
    content = serialize(model)
    run_checker(content, path)
    with atomic_write(path) as file:
        file.write(content)


def run_checker(model: onnx.ModelProto | bytes, path: PathLike) -> None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CheckFailed(
            f"{path} was not written, because onnx's checker fails: {error}"
        ) from None
