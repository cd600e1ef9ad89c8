"""`int8=True` on models without a recurrence."""

import functools
import json

import numpy as np
import onnx
import pytest
from support import assert_close, numbers, parse, sequences
from support.pack_checks import fused_kinds
from support.pack_sources import tiny_encoder, token_feeds

import onnxseq
from onnxseq import nn
from onnxseq.api.pack import pack_and_report
from onnxseq.cli import main
from onnxseq.quantise import dense

REAL = np.arange(9) < np.array([[9], [2], [5], [1]])


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def network(width):
    layers = [nn.Embedding(300, width), nn.LayerNorm(width), nn.SelfAttention(width, 1)]
    layers += [nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)]
    return nn.VariableLength(nn.Sequential(*layers))


@functools.cache
def encoder():
    source = tiny_encoder("Bert", "torchscript", "sdpa", "ForTokenClassification")
    return source, *pack_and_report(source, int8=True)


@pytest.mark.parametrize(("width", "block"), [(5, 16), (96, 32), (250, 128)])
def test_any_width(width, block, tmp_path):
    net, batch, path = network(width), [[4, 8, 15, 299], [], [23]], tmp_path / "model.onnx"
    exact, quick = onnxseq.export(net, (batch,)), onnxseq.export(net, (batch,), path, int8=True)
    assert fused_kinds(quick) == ["Norm", "ProjectionsInt8", "DenseInt8", "FeedForwardInt8"]
    assert {a.i for node in quick.graph.node for a in node.attribute if a.name == "block"} == {
        block
    }
    assert width < 250 or path.stat().st_size < 0.29 * exact.ByteSize()
    assert cosine(*(onnxseq.Session(m)(batch).values for m in (exact, path))) > 0.999
    assert width > 5 or onnxseq.validate(path).ok
    with pytest.raises(onnxseq.Error, match="expected ids from 0 to 299"):
        onnxseq.Session(path)([[300]])


def test_a_sequence_has_the_same_bits_alone_and_on_any_threads():
    _, model, _ = encoder()
    assert "FeedForwardInt8" in fused_kinds(model)
    real = np.arange(40) < np.random.default_rng(0).integers(1, 41, (30, 1))
    one, two = (onnxseq.Session(model, "native", threads) for threads in (1, 2))
    [together] = two.run(None, feeds := token_feeds(real))
    for row, length in enumerate(real.sum(1)):
        [alone] = one.run(None, {name: x[[row], :length] for name, x in feeds.items()})
        assert_close(alone[0], together[row, :length], 0)


def test_the_report_measures_the_samples(tmp_path, capsys):
    source, _, report = encoder()
    assert "on random ids" in str(report)
    onnx.save(source, tmp_path / "in.onnx")
    np.savez(tmp_path / "samples.npz", **(feeds := token_feeds(REAL)))
    files = [tmp_path / name for name in ("in.onnx", "samples.npz", "out.onnx")]
    assert main(["pack", *map(str, files[:2]), "-o", str(files[2]), "--int8", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)["int8_accuracy"]
    exact, quick = (onnxseq.Session(file).run(None, feeds)[0][REAL] for file in files[::2])
    assert figures["measured_on"] == "the given inputs"
    assert figures["mean_cosine"] == pytest.approx(cosine(exact, quick), abs=1e-6)
    assert figures["changed_labels"] == np.mean(exact.argmax(1) != quick.argmax(1))


def test_ragged_inputs():
    source, padded, _ = encoder()
    feeds = token_feeds(REAL)
    rows = [ids[real] for ids, real in zip(feeds["input_ids"], REAL, strict=True)]
    ragged = onnxseq.Session(onnxseq.pack(source, ragged=True, int8=True))(rows)
    assert_close(ragged.values, onnxseq.Session(padded).run(None, feeds)[0][REAL], 0)


def three_layers():
    """The second gets one huge feature, which it ignores."""
    rng = np.random.default_rng(0)
    weights = {name: numbers(rng, (96, 96)) / 10 for name in "ABC"}
    weights["B"][0] = 0
    text = """g (float[batch, 96] x) => (float[batch, 96] y) {
        [first] a = MatMul(x, A) s = Tanh(a) o = Add(s, offset)
        [second] b = MatMul(o, B) t = Tanh(b) [third] y = MatMul(t, C) }"""
    return parse(text, offset=np.float32([500] + [0] * 95), **weights)


def test_the_layer_that_hurts_stays_float32_and_is_named():
    model, report = pack_and_report(source := three_layers(), int8=True)
    assert fused_kinds(model) == ["DenseInt8", "Dense", "DenseInt8"]
    assert report.left == [("Dense 'second'", "not int8, to keep the cosine at 0.999")]
    x = numbers(np.random.default_rng(5), (20, 96))
    assert 0.999 < cosine(*(onnxseq.Session(m)(x) for m in (source, model))) < 1
    with pytest.warns(UserWarning, match="Dense 'second' is not int8"):
        assert fused_kinds(onnxseq.export(source, int8=True)) == fused_kinds(model)


def test_tied_weights_are_stored_once():
    layer = nn.Linear(64, 64)
    net = nn.Sequential(layer, nn.Tanh(), layer)
    model = onnxseq.export(net, (np.ones((2, 64), np.float32),), int8=True)
    assert [t.data_type for t in model.graph.initializer].count(onnx.TensorProto.INT8) == 1


def test_a_recurrence_leaves_the_products_in_float32():
    net = nn.VariableLength(nn.Sequential(nn.GRU(4, 8), nn.Linear(8, 3)))
    assert fused_kinds(onnxseq.export(net, (sequences([3, 2], 4),), int8=True)) == ["Dense"]


def test_a_refusal_gives_the_reason():
    with pytest.raises(onnxseq.Error, match="but it is quantised already"):
        onnxseq.pack(encoder()[1], int8=True)
    text = "g (float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, W) }"
    with pytest.raises(onnxseq.Error, match="its weights are not finite"):
        onnxseq.pack(parse(text, W=np.float32([[1, np.inf], [2, 3]])), int8=True)
    with pytest.raises(onnxseq.Error, match="Int8"):
        onnxseq.Trainer(encoder()[1])


def test_weights_that_only_onnxruntime_can_work_out_stay_float32():
    text = """g (float[n, 2] x) => (float[n, 2] y) {
        w = SimplifiedLayerNormalization(W, gain) y = MatMul(x, w) }"""
    source = parse(text, W=np.float32([[1, 4], [2, 3]]), gain=np.float32([1, 2]))
    with pytest.raises(onnxseq.Error, match="cannot be worked out past SimplifiedLayerNorm"):
        onnxseq.pack(source, int8=True)


def test_broken_quantising_is_not_written(monkeypatch, tmp_path):
    def wrong(*arguments, right=dense.quantise_weights):
        whole, scales = right(*arguments)
        return whole, scales * np.float32(0.8)

    monkeypatch.setattr(dense, "quantise_weights", wrong)
    with pytest.raises(onnxseq.Error, match="the int8 model failed its check"):
        onnxseq.pack(three_layers(), tmp_path / "model.onnx", int8=True)
    assert not list(tmp_path.iterdir())


def test_inlined():
    net, batch = network(20), [[4, 8, 15], [], [23]]
    models = [onnxseq.export(net, (batch,), inline=on, int8=True) for on in (False, True)]
    assert not models[1].functions
    assert_close(*(onnxseq.Session(model, "portable")(batch) for model in models), 1e-3)


def test_the_export_of_a_module():
    import torch

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(70, 90), torch.nn.GELU(), torch.nn.Linear(90, 70))
    model, x = onnxseq.export(module, (torch.randn(2, 3, 70),), int8=True), torch.randn(4, 5, 70)
    assert fused_kinds(model) == ["FeedForwardInt8"]
    assert cosine(onnxseq.Session(model)(x.numpy()), module(x).detach().numpy()) > 0.999
