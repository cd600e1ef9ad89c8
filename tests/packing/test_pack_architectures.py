"""Today's transformers, against PyTorch. `benchmarks/architectures_packed.py` tries many more."""

from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from support import assert_close, need, run_python
from support.architectures import exported, feeds_for, module_of
from support.pack_checks import assert_like_module, count, unseen_masks
from support.product_rows import nodes_run, rows_of, squares_of

import onnxseq
from onnxseq.api.pack import pack_and_report
from onnxseq.graph.emit import inline_bodies

slow = pytest.mark.slow
SOURCES, TARGETS = (np.arange(n) < np.array([[n], [2], [4]]) for n in (41, 37))
IDS_AND_MASK = ("input_ids", "attention_mask")
OPENVINO = """
import sys; sys.modules['openvino_telemetry'] = None
import numpy, openvino
model = openvino.compile_model(sys.argv[1] + '/m.onnx', 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'})
numpy.save(sys.argv[1] + '/y.npy', model(dict(numpy.load(sys.argv[1] + '/feeds.npz')))[0])
"""
POSITIONS = 32  # DeBERTa projects a table of so many.


@pytest.mark.parametrize(
    ("name", "exporter", "attention", "rotations"),
    [
        ("ModernBERT", "torchscript", "eager", 4),
        ("DeBERTa-v3", "torchscript", "eager", 0),
        ("Gemma 3 embedder", "torchscript", "sdpa", 4),
        ("GPT-2 scorer", "torchscript", "eager", 0),
        ("Qwen3 with a cache", "torchscript", "eager", 4),
        ("T5 scoring targets", "torchscript", "sdpa", 0),
        pytest.param("GPT-J", "torchscript", "eager", 4, marks=slow),
        pytest.param("DeBERTa-v3", "dynamo", "eager", 0, marks=slow),
    ],
)
def test_only_real_tokens_are_computed(name, exporter, attention, rotations):
    module = module_of(name, attention)
    packed, report = pack_and_report(exported(name, exporter, attention))
    assert (report.left, count(packed, "Rotary")) == ([], rotations)
    assert_like_module(module, packed, unseen_masks())
    mask = SOURCES[:, ::-1] if "embedder" in name else SOURCES
    nodes = nodes_run(packed, feeds_for(module.inputs, mask, TARGETS))
    assert set(rows_of(nodes)) - {POSITIONS, len(mask)} <= {SOURCES.sum(), TARGETS.sum()}
    assert not squares_of(nodes, 41, 37)


@slow
def test_a_packed_decoder_quantises_and_has_its_sources_gradients():
    source = exported("Qwen3 embedder", "torchscript")
    feeds = feeds_for(IDS_AND_MASK, SOURCES[:, ::-1])
    feeds_back = feeds | {"output_grad": np.ones((3, 24), np.float32)}
    packed, names = onnxseq.pack(source), [t.name for t in source.graph.initializer]
    got, expected = (
        onnxseq.Session(onnxseq.grad(m, names)).run(None, feeds_back) for m in (packed, source)
    )
    assert_close(got, expected, 1e-4)
    quantised = onnxseq.pack(packed, int8=True)
    assert count(quantised, "FeedForwardInt8") + count(quantised, "FeedForward") == 2
    assert (onnxseq.Session(quantised)(**feeds) * expected[0]).sum(1).min() > 0.99


@pytest.mark.outside
def test_openvino_runs_a_packed_model_whose_mask_has_no_window(tmp_path):
    """It adds in 32 bits, where a bound that stands for no window would overflow."""
    need(find_spec("openvino"), "the openvino package")
    source, feeds = exported("DeBERTa-v3", "torchscript"), feeds_for(IDS_AND_MASK, SOURCES)
    onnx.save(inline_bodies(onnxseq.pack(source)), tmp_path / "m.onnx")
    np.savez(tmp_path / "feeds.npz", **feeds)
    run_python(OPENVINO, tmp_path)
    expected = onnxseq.Session(source)(**feeds)
    assert_close(np.load(tmp_path / "y.npy")[SOURCES], expected[SOURCES], 1e-4)
