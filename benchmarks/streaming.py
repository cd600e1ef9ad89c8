"""One step of one stream, with its state passed in and out, against the same three peers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import peers
import torch
from results import Result, show

import onnxseq
from onnxseq import nn
from onnxseq.checking.timing import time_interleaved

STEPS = 100


def standard_step(cell: str, weights: dict[str, np.ndarray], states: list[str]) -> onnx.ModelProto:
    """The new `h` is the step's output too, so the peer is spared `Y`."""
    hidden, results = weights["R_l0"].shape[2], [f"new_{name}" for name in states]
    node = peers.standard_node(
        cell, hidden, ["x", *weights, "", *states], ["", *results], "forward"
    )
    inputs = dict.fromkeys(["x", *states], (onnx.TensorProto.FLOAT, [1, 1, hidden]))
    return peers.model_of([node], inputs, weights, results)


def measure_case(cell: str, hidden: int) -> Result:
    layer = getattr(nn, cell)(hidden, hidden, return_state=True, seed=0)
    names = ["h", "c"] if cell == "LSTM" else ["h"]
    stream = np.random.default_rng(0).standard_normal((STEPS, 1, 1, hidden), np.float32)
    zeros = tuple(np.zeros((1, 1, hidden), np.float32) for _ in names)
    start = (zeros[0][0], zeros[1][0]) if cell == "LSTM" else zeros[0][0]
    model = onnxseq.export(layer, (stream[0, 0], start))
    standard = standard_step(cell, layer.weights(), names)
    module = peers.torch_layer(cell, layer.weights())
    torch_cell = getattr(torch.nn, f"{cell}Cell")(hidden, hidden)
    torch_cell.load_state_dict({k.removesuffix("_l0"): v for k, v in module.state_dict().items()})

    def ours(backend: str) -> Callable[[np.ndarray], Any]:
        session = onnxseq.Session(model, backend, 1)

        def run(steps: np.ndarray) -> Any:
            state = start
            for x in steps[:, 0]:
                y, state = session(x, state)
            return y

        return run

    def with_feeds(step: Callable[[dict[str, Any]], Any]) -> Callable[[np.ndarray], Any]:
        def run(steps: np.ndarray) -> Any:
            state = zeros
            for x in steps:
                state = step(
                    {"x": x, "h": state[0], "c": state[1]} if state[1:] else {"x": x, "h": state[0]}
                )
            return state[0]

        return run

    @torch.inference_mode()
    def with_torch(steps: np.ndarray) -> Any:
        state = None
        for x in torch.from_numpy(steps[:, 0]):
            state = torch_cell(x, state)
        return state[0]

    session, request = peers.plain_session(standard, 1), peers.openvino_request(standard, 1)
    runs = {
        "native": ours("native"),
        "portable": ours("portable"),
        "onnxruntime": with_feeds(lambda feeds: session.run(None, feeds)),
        "PyTorch": with_torch,
        "OpenVINO": with_feeds(lambda feeds: request.infer(feeds, share_inputs=True).to_tuple()),
    }
    for name, run in runs.items():
        got, expected = np.asarray(run(stream)).ravel(), np.asarray(with_torch(stream)).ravel()
        np.testing.assert_allclose(got, expected, atol=1e-5, err_msg=name)
    seconds = time_interleaved({name: (run, [stream]) for name, run in runs.items()}, 4)
    return Result(
        f"{cell} H {hidden}, one streaming step", {k: t / STEPS for k, t in seconds.items()}
    )


def measure() -> Iterator[Result]:
    torch.set_num_threads(1)
    return (measure_case(cell, hidden) for cell in ("LSTM", "GRU") for hidden in (128, 256, 512))


if __name__ == "__main__":
    show(measure())
