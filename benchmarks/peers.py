"""What people use in place of our recurrent layers, with the same weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

Sequences = Sequence[np.ndarray]
_TORCH_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}  # ONNX's block for each of PyTorch's


def plain_session(model: onnx.ModelProto, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def model_of(
    nodes: list[onnx.NodeProto], inputs: dict[str, tuple[int, list[Any]]], weights: dict[str, Any]
) -> onnx.ModelProto:
    graph = helper.make_graph(
        nodes,
        "peer",
        [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def standard_node(cell: str, hidden: int, x: str, y: str) -> onnx.NodeProto:
    options = {"linear_before_reset": 1} if cell == "GRU" else {}
    inputs = [x, "W_l0", "R_l0", "B_l0", "lengths"]
    return helper.make_node(
        cell, inputs, [y], hidden_size=hidden, direction="bidirectional", **options
    )


def standard_layer(cell: str, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """One bare node, time-major, which is onnxruntime's fastest form."""
    inputs = {
        "x": (onnx.TensorProto.FLOAT, ["steps", "batch", weights["W_l0"].shape[2]]),
        "lengths": (onnx.TensorProto.INT32, ["batch"]),
    }
    return model_of([standard_node(cell, weights["R_l0"].shape[2], "x", "y")], inputs, weights)


def standard_tagger(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """Sequential(Embedding, bidirectional LSTM, Linear) on padded, time-major ids."""
    constants = {name[2:]: array for name, array in weights.items() if name.startswith("1.")}
    constants |= {"table": weights["0.weight"], "head": weights["2.weight"].T}
    constants |= {"bias": weights["2.bias"], "shape": [0, 0, -1]}
    nodes = [
        helper.make_node("Gather", ["table", "x"], ["embedded"]),
        standard_node("LSTM", constants["R_l0"].shape[2], "embedded", "by_direction"),
        helper.make_node("Transpose", ["by_direction"], ["by_row"], perm=[0, 2, 1, 3]),
        helper.make_node("Reshape", ["by_row", "shape"], ["encoded"]),
        helper.make_node("MatMul", ["encoded", "head"], ["scores"]),
        helper.make_node("Add", ["scores", "bias"], ["y"]),
    ]
    inputs = {
        "x": (onnx.TensorProto.INT64, ["steps", "batch"]),
        "lengths": (onnx.TensorProto.INT32, ["batch"]),
    }
    return model_of(nodes, inputs, constants)


def pad(batch: Sequences) -> dict[str, np.ndarray]:
    lengths = np.array([len(sequence) for sequence in batch], np.int32)
    if len(batch) == 1:
        return {"x": batch[0][:, np.newaxis], "lengths": lengths}
    x = np.zeros((lengths.max(), len(batch), *batch[0].shape[1:]), batch[0].dtype)
    for row, sequence in enumerate(batch):
        x[: len(sequence), row] = sequence
    return {"x": x, "lengths": lengths}


def padded(session: onnxruntime.InferenceSession) -> Callable[[Sequences], list[np.ndarray]]:
    """Returns views into the padded result, so the peer pays nothing for unpadding."""

    def run(batch: Sequences) -> list[np.ndarray]:
        (y,) = session.run(None, pad(batch))
        return [y[: len(sequence), ..., row, :] for row, sequence in enumerate(batch)]

    return run


def bucketed(run: Callable[[Sequences], list[np.ndarray]]) -> Callable[[Sequences], list[Any]]:
    """Cuts each batch into four buckets by length."""

    def run_buckets(batch: Sequences) -> list[Any]:
        results: list[Any] = [None] * len(batch)
        for bucket in np.array_split(np.argsort([len(sequence) for sequence in batch]), 4):
            for index, y in zip(bucket, run([batch[i] for i in bucket]), strict=True):
                results[index] = y
        return results

    return run_buckets


def torch_layer(cell: str, weights: dict[str, np.ndarray]) -> Any:
    import torch

    hidden = weights["R_l0"].shape[2]
    layer = getattr(torch.nn, cell)(weights["W_l0"].shape[2], hidden, bidirectional=True)
    state = {}
    for d, suffix in enumerate(("l0", "l0_reverse")):
        parts = (weights["W_l0"][d], weights["R_l0"][d], *np.split(weights["B_l0"][d], 2))
        for name, part in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), parts, strict=True):
            blocks = part.reshape(-1, hidden, *part.shape[1:])[_TORCH_GATES[cell]]
            state[f"{name}_{suffix}"] = torch.from_numpy(blocks.reshape(part.shape))
    layer.load_state_dict(state)
    return layer


def torch_packed(layer: Any) -> Callable[[Sequences], Any]:
    """Returns the PackedSequence as it is, so the peer pays nothing for unpacking."""
    import torch

    def run(batch: Sequences) -> Any:
        with torch.inference_mode():
            tensors = [torch.from_numpy(sequence) for sequence in batch]
            return layer(torch.nn.utils.rnn.pack_sequence(tensors, enforce_sorted=False))[0]

    return run
