"""Narrow, Replicate and PaddingReshape against the standard operators that they stand for."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx
import peers
from onnx.helper import make_node
from results import Result, show

import onnxseq
from onnxseq import nn
from onnxseq.checking.timing import time_interleaved

CASES = [
    (
        nn.Narrow(1, 2, -2),
        [make_node("Slice", ["x", "start", "end", "axis"], ["y"])],
        {"start": [2], "end": [-1], "axis": [1]},
    ),
    (
        nn.Replicate(4, 1),
        [make_node("Unsqueeze", ["x", "axis"], ["u"]), make_node("Expand", ["u", "to"], ["y"])],
        {"axis": [1], "to": [1, 4, 1, 1]},
    ),
    (nn.PaddingReshape(), [make_node("Unsqueeze", ["x", "axis"], ["y"])], {"axis": [0]}),
]


def measure() -> Iterator[Result]:
    for layer, nodes, constants in CASES:
        for shape in (1, 12, 128), (32, 44, 256):
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            standard = peers.model_of(nodes, {"x": (onnx.TensorProto.FLOAT, [None] * 3)}, constants)
            models = {"native": onnxseq.export(layer, (x,)), "onnxruntime": standard}
            runs = {n: partial(peers.plain_session(m, 1).run, None) for n, m in models.items()}
            np.testing.assert_array_equal(*(run({"x": x})[0] for run in runs.values()))
            times = time_interleaved({name: (run, [{"x": x}]) for name, run in runs.items()})
            yield Result(f"`{layer}` of {list(shape)}", times)


if __name__ == "__main__":
    show(measure())
