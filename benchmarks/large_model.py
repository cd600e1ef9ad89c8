"""The time and peak memory of `onnxseq pack` on a 2.5 GB encoder with random weights.

It needs 6 GB of memory, and 6 GB in the temporary folder. An argument sets the number of layers.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from results import markdown

LAYERS, WIDTH, HEADS, WORDS = 38, 1024, 16, 152_000
OPTIONS = ([], ["--int8", "--ragged"])

GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
encoder (int64[batch, steps] input_ids, int64[batch, steps] attention_mask)
    => (float[batch, steps, {width}] x{layers})
<int64[4] apart = {{0, 0, {heads}, -1}}, int64[3] together = {{0, 0, -1}}, int64[2] axes = {{1, 2}},
 float open = {{0}}, float shut = {{-10000}}, float scale = {{{scale}}}>
{{
    x0 = Gather(words, input_ids)
    keys = Unsqueeze(attention_mask, axes)
    is_real = Cast<to = 9>(keys)
    bias = Where(is_real, open, shut)
    {nodes}
}}
"""
HEAD = """
    {p}{n} = MatMul(x{n}, W{p}{n})
    {p}_apart{n} = Reshape({p}{n}, apart)
    {p}_heads{n} = Transpose<perm = {perm}>({p}_apart{n})
"""
LAYER = """
    products{n} = MatMul(q_heads{n}, k_heads{n})
    scaled{n} = Mul(products{n}, scale)
    scores{n} = Add(scaled{n}, bias)
    weights{n} = Softmax<axis = -1>(scores{n})
    mixed{n} = MatMul(weights{n}, v_heads{n})
    by_step{n} = Transpose<perm = [0, 2, 1, 3]>(mixed{n})
    joined{n} = Reshape(by_step{n}, together)
    o{n} = MatMul(joined{n}, Wo{n})
    attended{n} = Add(o{n}, x{n})
    h{n} = LayerNormalization(attended{n}, first_norm{n})
    up{n} = MatMul(h{n}, Wup{n})
    hidden{n} = Gelu(up{n})
    down{n} = MatMul(hidden{n}, Wdown{n})
    fed{n} = Add(down{n}, h{n})
    x{next} = LayerNormalization(fed{n}, second_norm{n})
"""


def weights(layers):
    rng = np.random.default_rng(0)
    shapes = {f"W{p}": (WIDTH, WIDTH) for p in "qkvo"}
    shapes |= {"Wup": (WIDTH, 4 * WIDTH), "Wdown": (4 * WIDTH, WIDTH)}
    yield "words", rng.standard_normal((WORDS, WIDTH), np.float32)
    for n in range(layers):
        for name, shape in shapes.items():
            yield f"{name}{n}", 0.01 * rng.standard_normal(shape, np.float32)
        for name in ("first_norm", "second_norm"):
            yield f"{name}{n}", rng.uniform(0.9, 1.1, WIDTH).astype(np.float32)


def write_encoder(path, layers):
    """A tensor at a time. Returns the size of its weights."""
    nodes, orders = "", {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}
    for n in range(layers):
        nodes += "".join(HEAD.format(p=p, n=n, perm=perm) for p, perm in orders.items())
        nodes += LAYER.format(n=n, next=n + 1)
    scale = (WIDTH // HEADS) ** -0.5
    text = GRAPH.format(width=WIDTH, heads=HEADS, layers=layers, scale=scale, nodes=nodes)
    model = onnx.parser.parse_model(text)
    with Path(f"{path}.data").open("wb") as file:
        for name, array in weights(layers):
            tensor = model.graph.initializer.add(name=name, dims=array.shape)
            tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
            place = {"location": f"{path.name}.data", "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            array.tofile(file)
        onnx.save(model, path)
        return file.tell()


def seconds_and_peak(source, options):
    command = [sys.executable, "-m", "onnxseq", "pack", source, "-o", source.with_name("fast.onnx")]
    began = time.perf_counter()
    process = subprocess.Popen([*command, *options], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"pack failed with status {process.returncode}")
    return time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(layers=LAYERS):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        size = write_encoder(source := Path(folder, "encoder.onnx"), layers)
        for options in OPTIONS:
            seconds, peak = seconds_and_peak(source, options)
            memory = f"{peak / 1e9:.2f} GB, {peak / size:.2f}x the source's {size / 1e9:.2f} GB"
            rows.append([" ".join(["pack", *options]), f"{seconds:.0f}", memory])
    return ["Command", "Seconds", "Peak memory"], rows


if __name__ == "__main__":
    print(markdown(*measure(*map(int, sys.argv[1:]))))
