"""The attention operator alone, with 12 heads of 64."""

import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from peak import multiply_adds
from results import Result, show

import onnxseq
from onnxseq.checking.timing import time_interleaved
from onnxseq.ops.attention import Attention
from onnxseq.runtime.backends import native

sys.path.append(str(Path(__file__).parent.parent / "tests"))

HEADS, HEAD_SIZE = 12, 64
CASES = ((32, 16), (4, 256), (1, 8192))  # sequences, and their steps
STOCK = f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    stock (float[b, t, w] q, float[b, t, w] k, float[b, t, w] v) => (float[b, t, w] y) {{
        y = com.microsoft.MultiHeadAttention <num_heads = {HEADS}> (q, k, v)
    }}"""


def time_case(batch, steps):
    from support import node_model

    qkv = np.random.default_rng(0).standard_normal((3, batch, steps, HEADS * HEAD_SIZE), np.float32)
    rows = qkv.reshape(3, batch * steps, -1)
    model, feeds = node_model(Attention(HEADS), *rows, np.full(batch, steps))
    ours = onnxseq.Session(model, "native", 1)
    stock = onnxseq.Session(onnx.parser.parse_model(STOCK), "portable", 1)
    heads = torch.from_numpy(qkv).unflatten(3, (HEADS, -1)).transpose(2, 3)
    runs = {
        "native": lambda _: ours.run(None, feeds)[0],
        "onnxruntime": lambda _: stock.run(None, dict(zip("qkv", qkv, strict=True)))[0],
        "PyTorch": lambda _: torch.nn.functional.scaled_dot_product_attention(*heads).transpose(
            1, 2
        ),
    }
    first, *others = (np.asarray(run(None)).ravel() for run in runs.values())
    for other in others:
        np.testing.assert_allclose(first, other, atol=1e-4)
    contenders = {name: (run, [None]) for name, run in runs.items()}
    peak = multiply_adds(native.kernels().instruction_set), [2 * qkv[0].size * steps]
    return time_interleaved(contenders | {"peak": peak})


def measure():
    torch.set_num_threads(1)
    for batch, steps in CASES:
        yield Result(f"Attention, {batch} x {steps:,} steps", time_case(batch, steps))


if __name__ == "__main__":
    show(measure())
