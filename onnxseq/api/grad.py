"""`grad`."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from onnxseq.autodiff.gradient_model import gradient_model
from onnxseq.checking.report import require
from onnxseq.checking.validate import Validator
from onnxseq.errors import CannotCheck
from onnxseq.files import PathLike
from onnxseq.model.reading import ModelSource, external_data_of, read_model
from onnxseq.model.saving import spare_weights, write_model


def grad(
    model: ModelSource, wrt: Iterable[str] | str | None = None, path: PathLike | None = None
) -> onnx.ModelProto:
    """A model that also computes gradients, in reverse mode.

    It has an input `<output>_grad` for each float output, and an output `<name>_grad` for each name
    in `wrt`: inputs or initializers, by default the weights. Given a `path`, it is checked against
    finite differences and on every backend, and written only if it passes.
    """
    source = read_model(model)
    result = gradient_model(source, wrt)
    if path is not None:
        spare_weights(path, external_data_of(model).files)
        validator = Validator(result, forward=source)
        try:
            require(validator.run(validator.generated()), "the gradient model")
        except CannotCheck as error:
            advice = (
                "`validate(model, args, gradients=True)` takes samples, and `grad` needs no path"
            )
            raise CannotCheck(f"{error}. {advice}") from None
        write_model(result, path)
    return result
