"""Holding a packed model to onnxruntime on its source."""

import onnx

import onnxseq
from support import assert_close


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
