"""Checks and writes a trained model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx

from onnxseq.analysis.cases import Case, Cases
from onnxseq.checking.compare import Results
from onnxseq.checking.loop import Comparison
from onnxseq.checking.report import failures, require
from onnxseq.errors import CheckFailed, Error
from onnxseq.files import PathLike, atomic_write
from onnxseq.model.protos import all_nodes, copied, serialize
from onnxseq.model.saving import run_checker
from onnxseq.model.signature import Signature
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.runner import Runner


def write_trained(
    model: onnx.ModelProto,
    path: PathLike,
    original: onnx.ModelProto,
    weights: Mapping[str, np.ndarray],
    last_batch: Feeds | None,
    backend: str,
) -> None:
    """`model` must do what `original` does when it is fed the `weights`, as it was in training."""
    if spoiled := [name for name, weight in weights.items() if not np.isfinite(weight).all()]:
        raise CheckFailed(f"{path} was not written: {', '.join(spoiled)} is not finite")
    content, fed = serialize(model), _taking(original, weights)
    try:
        run_checker(content, path)
    except CheckFailed:
        if _passes_checker(fed):
            raise
        warnings.warn(f"{path} fails onnx's checker, as its source does", stacklevel=3)

    trained, is_random = Runner(fed, backend), _is_random(model)

    def truth(case: Case) -> Results:
        results = trained.results({**case.feeds, **weights})
        return {} if is_random else results

    comparison = Comparison(model, truth, [backend])
    comparison.forgives_nan = True
    # Where no input can be found, the training is still not to be lost.
    if failures(report := comparison.run(_cases(model, last_batch))):
        require(report, "the trained model")
    with atomic_write(path) as file:
        file.write(content)


def _taking(original: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """A copy in which these weights are inputs."""
    fed = copied(original)
    graph, listed = fed.graph, {x.name for x in fed.graph.input}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in weights]:
        if tensor.name not in listed:
            info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            graph.input.append(info)
        graph.initializer.remove(tensor)
    return fed


def _cases(model: onnx.ModelProto, last_batch: Feeds | None) -> list[Case]:
    cases = []
    with suppress(Error):  # It takes what cannot be generated.
        cases += Cases(model).usual()[:2]
    if last_batch is not None:
        inputs = {port.name: last_batch[port.name] for port in Signature.of(model).input_tensors}
        cases.append(Case("the last batch", inputs))
    return cases


def _passes_checker(model: onnx.ModelProto) -> bool:
    with suppress(CheckFailed):
        run_checker(model, "")
        return True
    return False


def _is_random(model: onnx.ModelProto) -> bool:
    """Whether two runs may differ. Then all that can be asked is that it runs."""
    values = {tensor.name: tensor for tensor in model.graph.initializer}
    values |= {n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"}
    for node in all_nodes(model):
        if node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            return True
        if node.op_type == "Dropout" and any(node.input[2:]):
            mode = values.get(node.input[2])
            if mode is None or onnx.numpy_helper.to_array(mode).any():
                return True
    return False
