"""`export` of a PyTorch module."""

from __future__ import annotations

from typing import Any

import onnx

from onnxseq.api.writing import write_model
from onnxseq.checking.validate import CheckFailed
from onnxseq.convert.torch.comparing import first_failure
from onnxseq.convert.torch.conversion import convert
from onnxseq.ops.emit import inline_bodies
from onnxseq.runtime.files import PathLike


def export_module(
    module: Any, args: Any, path: PathLike | None, kwargs: Any, inline: bool
) -> onnx.ModelProto:
    model, cases = convert(module, args, kwargs)
    if inline:
        model = inline_bodies(model)
        if failure := first_failure(model, cases):
            raise CheckFailed(f"the inlined model failed its check: for {failure[0]}, {failure[1]}")
    if path is not None:
        write_model(model, path)
    return model
