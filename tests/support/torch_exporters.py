"""Rewrites the table in docs/export.md: three exporters on the same modules."""

import logging
import multiprocessing
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves, tree_map

import onnxseq
from support.torch_models import MODELS, WithLoop

PAGE = Path(__file__).parents[2] / "docs" / "export.md"
EXAMPLE, OTHERS = [7, 13, 5, 11, 9], ([3, 17, 1, 8, 17, 2], [2, 6])
ROWS = {**MODELS, "Python loop over time": WithLoop}


def varying_axes(kind):
    """PyTorch's exporters are told which axes vary, and get an example of several rows."""
    a, b = kind.inputs(EXAMPLE), kind.inputs([1] * len(EXAMPLE))
    c = a if isinstance(a[0], list) else kind.inputs([1])

    def axes(*tensors):
        return [
            i
            for i, sizes in enumerate(zip(*(x.shape for x in tensors), strict=True))
            if len({*sizes}) > 1
        ]

    return [axes(*tensors) for tensors in zip(*map(tree_leaves, (a, b, c)), strict=True)]


def plain_session(path, names):
    session = onnxruntime.InferenceSession(path)
    used = {x.name for x in session.get_inputs()}

    def run(*args):
        pairs = zip(names, tree_leaves(args), strict=True)
        return session.run(None, {n: x.contiguous().numpy() for n, x in pairs if n in used})

    return run


def with_onnxseq(module, args, path):
    session = onnxseq.Session(onnxseq.export(module, args, path))
    return lambda *args: list(y) if isinstance(y := session(*args), onnxseq.Ragged) else y


def with_default(module, args, path):
    axes = iter(varying_axes(type(module)))
    shapes = tree_map(lambda _: dict.fromkeys(next(axes), torch.export.Dim.DYNAMIC), args)
    names = [f"input{i}" for i in range(len(tree_leaves(args)))]
    torch.onnx.export(module, args, path, input_names=names, dynamic_shapes=shapes)
    return plain_session(path, names)


def with_torchscript(module, args, path):
    axes = {f"input{i}": own for i, own in enumerate(varying_axes(type(module)))}
    torch.onnx.export(module, args, path, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    return plain_session(path, list(axes))


def verdict(exporter, kind):
    for stream in (1, 2):  # Both exporters print much, from C++ too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    torch.manual_seed(0)
    module = kind().eval()
    with tempfile.TemporaryDirectory() as folder:
        try:
            run = exporter(module, kind.inputs(EXAMPLE), f"{folder}/model.onnx")
        except Exception:
            return "error"
    for lengths in OTHERS:
        args = kind.inputs(lengths)
        try:
            got = tree_leaves(run(*args))
        except Exception:
            return "fails on other sizes"
        expected = [y.detach().numpy() for y in tree_leaves(module(*args))]
        if len(got) != len(expected) or not all(
            a.shape == b.shape and np.allclose(a, b, 1e-5, 1e-5)
            for a, b in zip(got, expected, strict=True)
        ):
            return "**silently wrong**"
    return "right"


def main():
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    # This loads the exporter once. Each verdict then has its own process, so none spoils the next.
    torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(1),), verbose=False)
    lines = [
        "| Module | onnxseq | `torch.onnx.export` | The same, `dynamo=False` |",
        "|---|---|---|---|",
    ]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, kind in ROWS.items():
            exporters = (with_onnxseq, with_default, with_torchscript)
            cells = [pool.apply(verdict, (exporter, kind)) for exporter in exporters]
            lines.append(f"| {name} | {' | '.join(cells)} |")
            print(lines[-1], flush=True)
    table = "\n".join(lines) + "\n"
    PAGE.write_text(re.sub(r"^\| Module \|.*\n(\|.*\n)*", table, PAGE.read_text(), flags=re.M))


if __name__ == "__main__":
    main()
