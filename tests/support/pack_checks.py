"""Holding a packed model to onnxruntime on its source."""

import numpy as np
import onnx
import torch

import onnxseq
from support import assert_close
from support.architectures import feeds_for


def count(model, name):
    return sum(n.op_type == name and n.domain.startswith("onnxseq") for n in model.graph.node)


def fused_kinds(model):
    return [node.op_type for node in model.graph.node if node.domain == "onnxseq.dense"]


def assert_same(source, packed, feeds, real, truth="portable"):
    """An output with steps must be the source's where `real`, and elsewhere that or zero."""
    onnx.checker.check_model(packed, full_check=True)
    assert (packed.graph.input, packed.graph.output) == (source.graph.input, source.graph.output)
    expected = onnxseq.Session(source, truth, 1).run(None, feeds)
    for backend in ("portable", "native"):
        results = onnxseq.Session(packed, backend, 1).run(None, feeds)
        for got, want in zip(results, expected, strict=True):
            if want.shape[:2] == real.shape and not got[~real].any():
                got, want = got[real], want[real]
            assert_close(got, want, 1e-4)


def unseen_masks():
    """Short, long, left-padded, with holes, and empty."""
    rng = np.random.default_rng(0)
    for steps in (9, 150):
        right = np.arange(steps) < np.array([[steps], [1], [0], [steps // 2]])
        yield np.vstack([right, right[:, ::-1], rng.random((2, steps)) < 0.3]).astype(np.int64)
    yield np.ones((1, 2), np.int64)
    yield np.zeros((2, 3), np.int64)


def assert_like_module(module, packed, masks, backends=("portable", "native")):
    """Where PyTorch gives NaN, as for a query with every key at -inf, anything will do."""
    sessions = [onnxseq.Session(packed, backend, 1) for backend in backends]
    for seed, mask in enumerate(masks):
        targets = mask[::-1, : 2 + mask.shape[1] // 2]
        feeds = feeds_for(
            module.inputs, mask, targets, 3 * (seed % 2) * ("position_ids" in module.inputs)
        )
        with torch.no_grad():
            expected = module(*map(torch.from_numpy, feeds.values()))
        expected = (expected[0] if isinstance(expected, tuple) else expected).numpy()
        for got in (session.run(None, feeds)[0] for session in sessions):
            is_excused = np.isnan(expected)
            if expected.ndim == 3:
                own = targets if "decoder_input_ids" in feeds else mask
                is_excused |= (own == 0)[..., None] & (got == 0)
            assert_close(got[~is_excused], expected[~is_excused], 1e-4)
