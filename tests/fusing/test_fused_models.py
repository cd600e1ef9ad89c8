"""Whole models: what they become, what they skip, and that they still train."""

import numpy as np
import onnx
import pytest
import torch
from support import assert_close, sequences
from support.pack_checks import assert_same, count, fused_kinds
from support.pack_sources import tiny_encoder, token_feeds

import onnxseq
from onnxseq import nn
from onnxseq.analysis.cases import Cases
from onnxseq.api.pack import pack_and_report
from onnxseq.model.editor import exposing
from onnxseq.packing.packer import pack_model

REAL = np.arange(9) < np.array([[9], [2], [5], [1]])
LAYER = ["Projections", "Dense", "FeedForward"]


def rows_of(model, kind, feeds):
    """How many each node of this kind computes."""
    names = [node.output[0] for node in model.graph.node if node.op_type == kind]
    results = onnxseq.Session(exposing(model, names)).run(names, feeds)
    return [y.size // y.shape[-1] for y in results]


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_an_encoder_is_three_nodes_and_attention_to_a_layer(exporter):
    source = tiny_encoder("Bert", exporter, "sdpa" if exporter == "torchscript" else "eager")
    packed = onnxseq.pack(source)
    assert fused_kinds(packed) == ["Norm", *LAYER * 2, "Dense"]
    assert rows_of(packed, "FeedForward", token_feeds(REAL)) == [17, 17]
    assert onnxseq.pack(packed) == packed


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_a_classifier_computes_its_last_layer_for_one_position(family):
    source = tiny_encoder(family, "torchscript", "sdpa", "ForSequenceClassification")
    packed, report = pack_and_report(source)
    assert (count(packed, "GeneralAttention"), report.pruned) == (1, 3)
    assert rows_of(packed, "FeedForward", token_feeds(REAL))[:2] == [17, 4]
    for real in (REAL, REAL[:, ::-1], REAL & [[True], [False], [True], [True]]):
        assert_same(source, packed, token_feeds(real), real)


def test_the_last_step_of_our_layers():
    layers = [nn.SelfAttention(6, 2), nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 6), nn.Last()]
    net = nn.VariableLength(nn.Sequential(*layers))
    model, plain = (onnxseq.export(net, (sequences([3, 2], 6),), inline=on) for on in (False, True))
    assert count(model, "GeneralAttention") == 1
    for lengths in ([4, 0, 7, 1], [0, 0], []):
        feeds = {"x": np.concatenate(sequences([0, *lengths], 6)), "x_lengths": np.int64(lengths)}
        assert rows_of(model, "FeedForward", feeds) == [np.count_nonzero(lengths)]
        for backend in ("portable", "native"):
            got = onnxseq.Session(model, backend).run(None, feeds)
            assert_close(got, onnxseq.Session(plain).run(None, feeds))


def test_a_fused_classifier_trains_like_an_unfused_one(tmp_path):
    source = tiny_encoder("Bert", "torchscript", "sdpa", "ForSequenceClassification")
    models = pack_model(source, Cases(source)).model, onnxseq.pack(source)
    plain, fused = (onnxseq.Trainer(model, learning_rate=1e-3) for model in models)
    for seed in range(3):
        batch = (*token_feeds(REAL, seed).values(), np.array([0, 1, 1, 0]))
        assert fused.step(*batch) == pytest.approx(plain.step(*batch), abs=1e-4)
    paths = tmp_path / "plain.onnx", tmp_path / "fused.onnx"
    plain.export(paths[0])
    fused.export(paths[1])
    assert fused_kinds(onnx.load(paths[1])) == fused_kinds(models[1])
    assert_close(*(onnxseq.Session(path).run(None, token_feeds(REAL)) for path in paths), 1e-4)


class Decoder(torch.nn.Module):
    """No attention and no padding, and one block applied twice."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(8, eps=1e-6)
        self.up, self.down = torch.nn.Linear(8, 24, bias=False), torch.nn.Linear(12, 8)

    def forward(self, x):
        for _ in range(2):
            gate, up = self.up(self.norm(x)).chunk(2, -1)
            x = x + self.down(torch.nn.functional.silu(gate) * up)
        return x


def test_a_module_is_fused_as_it_is_exported():
    torch.manual_seed(0)
    module, x = Decoder().eval(), torch.randn(3, 5, 8)
    model = onnxseq.export(module, (torch.randn(2, 4, 8),))
    assert fused_kinds(model) == ["Norm", "FeedForward"] * 2
    stored = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    assert all(stored[name] == list(w.shape) for name, w in module.named_parameters())
    assert_close(onnxseq.Session(model)(x.numpy()), module(x).detach().numpy())
