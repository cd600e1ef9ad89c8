"""What people use in place of our recurrent layers, with the same weights."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

Sequences = Sequence[np.ndarray]
_WEIGHTS = ["W_l0", "R_l0", "B_l0"]
_TORCH_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}  # ONNX's block for each of PyTorch's


def plain_session(model: onnx.ModelProto, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def model_of(
    nodes: list[onnx.NodeProto],
    inputs: dict[str, tuple[int, list[Any]]],
    weights: dict[str, Any],
    outputs: Sequence[str] = ("y",),
) -> onnx.ModelProto:
    graph = helper.make_graph(
        nodes,
        "peer",
        [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def standard_node(
    cell: str, hidden: int, inputs: list[str], outputs: list[str], direction: str = "bidirectional"
) -> onnx.NodeProto:
    options = {"linear_before_reset": 1} if cell == "GRU" else {}
    return helper.make_node(
        cell, inputs, outputs, hidden_size=hidden, direction=direction, **options
    )


def standard_layer(cell: str, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """One bare node, time-major, which is onnxruntime's fastest form."""
    inputs = {
        "x": (onnx.TensorProto.FLOAT, ["steps", "batch", weights["W_l0"].shape[2]]),
        "lengths": (onnx.TensorProto.INT32, ["batch"]),
    }
    node = standard_node(cell, weights["R_l0"].shape[2], ["x", *_WEIGHTS, "lengths"], ["y"])
    return model_of([node], inputs, weights)


def dynamically_quantised(model: onnx.ModelProto) -> onnx.ModelProto:
    """`reduce_range` keeps its products from saturating on processors without VNNI."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(model, Path(folder, "int8.onnx"), reduce_range=True)
        quantised = onnx.load(Path(folder, "int8.onnx"))
    assert "DynamicQuantizeLSTM" in [node.op_type for node in quantised.graph.node]
    return quantised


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

    directions, _, hidden = weights["R_l0"].shape
    layer = getattr(torch.nn, cell)(weights["W_l0"].shape[2], hidden, bidirectional=directions > 1)
    state = {}
    for d, suffix in enumerate(("l0", "l0_reverse")[:directions]):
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


def torch_plain(layer: Any) -> Callable[[Sequences], Any]:
    """For sequences of one length. PyTorch gives a plain tensor to oneDNN."""
    import torch

    def run(batch: Sequences) -> Any:
        with torch.inference_mode():
            return layer(torch.from_numpy(np.stack(batch, 1)))[0].transpose(0, 1)

    return run


def openvino_request(model: onnx.ModelProto, threads: int) -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that all contenders share.
    }
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)
    return compiled.create_infer_request()


def _steps_of(weights: dict[str, np.ndarray]) -> tuple[int, list[Any]]:
    return onnx.TensorProto.FLOAT, ["steps", "batch", weights["W_l0"].shape[2]]


def openvino_plain(
    cell: str, weights: dict[str, np.ndarray], threads: int
) -> Callable[[Sequences], Any]:
    """For sequences of one length."""
    node = standard_node(cell, weights["R_l0"].shape[2], ["x", *_WEIGHTS], ["y"])
    request = openvino_request(model_of([node], {"x": _steps_of(weights)}, weights), threads)

    def run(batch: Sequences) -> Any:
        y = request.infer(np.stack(batch, 1), share_inputs=True, share_outputs=True)[0]
        return y.transpose(2, 0, 1, 3)

    return run


def openvino_two_passes(
    cell: str, weights: dict[str, np.ndarray], threads: int
) -> Callable[[Sequences], Any]:
    """OpenVINO ignores `sequence_lens`, so the reverse direction runs forward on reversed steps."""
    hidden = weights["R_l0"].shape[2]
    halves = {f"{name}{d}": array[d : d + 1] for name, array in weights.items() for d in (0, 1)}
    nodes = [
        standard_node(cell, hidden, [f"{n}{d}" for n in ("x", *_WEIGHTS)], [f"y{d}"], "forward")
        for d in (0, 1)
    ]
    inputs = dict.fromkeys(["x0", "x1"], _steps_of(weights))
    request = openvino_request(model_of(nodes, inputs, halves, ["y0", "y1"]), threads)

    def run(batch: Sequences) -> Any:
        feeds = [pad(batch)["x"], pad([sequence[::-1] for sequence in batch])["x"]]
        ahead, back = request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()
        ends = enumerate(map(len, batch))
        return [(ahead[:end, 0, row], back[end - 1 :: -1, 0, row]) for row, end in ends]

    return run
