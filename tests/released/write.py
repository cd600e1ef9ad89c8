"""Records a release: its files, their results and its public names. Later ones are held to them.

Run it once, with that release installed: `PYTHONPATH=tests/support python tests/released/write.py`.
"""

import contextlib
import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import public_surface
import torch

import onnxseq
from onnxseq import nn

FOLDER = Path(__file__).parent / onnxseq.__version__
RNG = np.random.default_rng(0)
LENGTHS = np.array([3, 0, 5, 1])
WORDS = [[1, 2, 3], [4], [5, 6, 0, 1], [2, 2], [3, 1, 4], [6]]
TAGS = [[word % 3 for word in words] for words in WORDS]
FIT = {"epochs": 3, "batch_size": 2, "checkpoint_every": 2}


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def steps(width):
    return {"x": floats(LENGTHS.sum(), width), "x_lengths": LENGTHS}


def exported(layer, width, **options):
    return onnxseq.export(layer, ([floats(2, width), floats(3, width)],), **options)


def record(name, model, feeds):
    onnx.save(model, FOLDER / f"{name}.onnx")
    results = onnxseq.Session(model, "portable").run(None, feeds)
    outputs = {f"out/{y.name}": a for y, a in zip(model.graph.output, results, strict=True)}
    np.savez_compressed(FOLDER / f"{name}.npz", **feeds, **outputs)


class Scorer(torch.nn.Module):
    """Takes a flag, which is built in, and returns a dict."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 3)

    def forward(self, x, squash):
        scores = self.linear(x)
        return {"scores": scores.tanh() if squash else scores, "best": scores.argmax(-1)}


def write_models():
    encoder = nn.Sequential(
        nn.Conv1d(2, 4, 3, padding=1), nn.SelfAttention(4, 2), nn.RNN(4, 2), nn.Mean()
    )
    shapes = nn.Narrow(1, 1, 1), nn.Replicate(2), nn.PaddingReshape()
    whole = nn.Sequential(nn.NarrowTable(0, -1), nn.VariableLength(encoder), *shapes)
    record("encoder", exported(whole, 2), steps(2))

    header = '<ir_version: 10, opset_import: ["": 21]>'
    rows = onnx.parser.parse_model(
        header + "g (float[T, R, 2] x) => (float[T, R, 2] y) { y = Tanh(x) }"
    )
    record("wrapped", exported(nn.VariableLength(rows), 2), steps(2))
    record("int8", exported(nn.VariableLength(nn.GRU(2, 4)), 2, int8=True), steps(2))

    padded = onnx.parser.parse_model(
        header
        + """g (float[T, B, 2] x, int32[B] lengths) => (float[T, 1, B, 2] y) {
        y = LSTM<hidden_size = 2>(x, W, R, , lengths) }"""
    )
    padded.graph.initializer.extend(onnx.numpy_helper.from_array(floats(1, 8, 2), n) for n in "WR")
    feeds = {"x": floats(5, 4, 2), "lengths": LENGTHS.astype(np.int32)}
    record("packed", onnxseq.pack(padded), feeds)

    forward = exported(nn.VariableLength(nn.GRU(2, 2), last_only=True), 2)
    record("gradient", onnxseq.grad(forward, ["x", "R_l0"]), steps(2) | {"y_grad": floats(4, 2)})
    record("pytorch", onnxseq.export(Scorer(), (torch.randn(3, 2), True)), {"x": floats(4, 2)})


def write_training():
    layers = nn.Sequential(nn.Embedding(7, 2), nn.Dropout(0.2), nn.Linear(2, 3))
    model = onnxseq.export(nn.VariableLength(layers), (WORDS,))
    feeds = {"x": np.arange(9) % 7, "x_lengths": LENGTHS}
    record("tagger", model, feeds)
    feeds |= {"target": np.arange(9) % 3, "target_lengths": LENGTHS}
    record("step", onnxseq.Trainer(model, learning_rate=0.1).step_graph(), feeds)

    # It runs out of rates in the second epoch, one step after a checkpoint.
    stopped = onnxseq.Trainer(model, learning_rate=lambda step: [0.1, 0.1, 0.1, 0.1, 0.1][step])
    (checkpoint := FOLDER / "tagger.checkpoint.npz").unlink(missing_ok=True)
    with contextlib.suppress(IndexError):
        stopped.fit(WORDS, TAGS, checkpoint=checkpoint, **FIT)
    whole = onnxseq.Trainer(model, learning_rate=0.1)
    history = whole.fit(WORDS, TAGS, **FIT)
    weights = {name: weight.tolist() for name, weight in whole.weights().items()}
    run = {"data": [WORDS, TAGS], "options": FIT, "history": history, "weights": weights}
    (FOLDER / "fit.json").write_text(json.dumps(run) + "\n")

    session = onnxseq.Session(model, "portable", threads=1)
    (FOLDER / "session.pickle").write_bytes(pickle.dumps((session, WORDS, session(WORDS))))


if __name__ == "__main__":
    nn.seed(0)
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    write_models()
    write_training()
    surface = {"names": public_surface.names(), "flags": public_surface.flags()}
    (FOLDER / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")
