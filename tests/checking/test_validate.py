"""`validate` passes right models, ours and other people's, and finds the faults of the rest."""

import json
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from support import numbers, parse, sequences
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import onnxseq
from onnxseq import nn
from onnxseq.analysis import inputs

BATCH = sequences([30, 25], 3)


def backends(report, having):
    return {check["backend"] for check in report.to_dict()["checks"] if check[having] is not None}


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("layer", "args"),
    [
        (
            nn.VariableLength(nn.Sequential(nn.Conv1d(3, 2, 3, stride=4), nn.Narrow(0, 2, 3))),
            (BATCH,),
        ),
        (nn.VariableLength(nn.GRU(3, 2, return_state=True)), (BATCH, ones(2, 1, 2))),
        (nn.Sequential(nn.VariableLength(nn.Mean()), nn.Softmax(0)), (BATCH,)),
        (nn.NarrowTable(11, 2), (BATCH * 7,)),
        (nn.Sequential(nn.Narrow(1, 40, -3), nn.Narrow(1, 9, 2)), (ones(1, 60),)),
        (nn.Sequential(nn.Join(1), nn.Linear(7, 2)), (ones(2, 3), ones(2, 4))),
        (
            nn.Sequential(nn.Parallel(nn.Narrow(0, 1, -1), nn.Identity()), nn.Add()),
            (ones(3), ones(2)),
        ),
        (nn.NarrowTable(0, 0), ((ones(1), ones(2)),)),
    ],
)
def test_our_models_pass_on_generated_inputs(layer, args):
    report = onnxseq.validate(onnxseq.export(layer, args))
    assert report.ok, report
    assert backends(report, "difference") >= {"extensions", "portable", "native"}


def test_the_report_names_the_first_node_to_differ():
    body = nn.Sequential(nn.Linear(3, 3), nn.Narrow(1, 0, 2), nn.Tanh())
    model = onnxseq.export(nn.VariableLength(body), (BATCH,))
    node = next(node for node in model.graph.node if node.op_type == "Narrow")
    next(a for a in node.attribute if a.name == "start").i = 1  # The body still starts at 0.
    report = onnxseq.validate(model, (BATCH,))
    assert not report.ok
    assert backends(report, "problem") == {"portable", "native"}
    assert f"First node to differ: {node.name} (onnxseq.narrow::Narrow)" in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"] is False


def test_given_inputs_that_are_wrong_are_an_error():
    with pytest.raises(onnxseq.Error, match="at least 9 steps"):
        onnxseq.validate(
            onnxseq.export(nn.VariableLength(nn.Narrow(0, 8)), (BATCH,)), (sequences([2], 3),)
        )


@pytest.mark.parametrize(
    ("body", "weights", "message"),
    [
        ("y = Reshape(x, shape)", {"shape": [1, -1, 3]}, "declared as"),
        ("y = Reshape(x, shape)", {"shape": [0, 10, 3]}, "at Reshape node .* frozen in"),
        ("y = Slice(x, zero, ten, one)", {"zero": [0], "ten": [10], "one": [1]}, "frozen in"),
        ("mean = ReduceMean(x, zero) y = Sub(x, mean)", {"zero": [0]}, "depends on the batch"),
    ],
)
def test_faults_in_other_peoples_models(body, weights, message):
    report = onnxseq.validate(
        parse(f"g (float[N, T, 3] x) => (float[N, T, 3] y) {{ {body} }}", **weights)
    )
    assert not report.ok
    assert any(re.search(message, c["problem"] or "") for c in report.to_dict()["checks"]), report


class Tagger(torch.nn.Module):
    def __init__(self, masks_padding):
        super().__init__()
        self.masks_padding = masks_padding
        self.embed, self.lstm = torch.nn.Embedding(11, 4), torch.nn.LSTM(4, 3, bidirectional=True)

    def forward(self, ids, sizes):
        packed = pack_padded_sequence(self.embed(ids), sizes, True, enforce_sorted=False)
        y = pad_packed_sequence(self.lstm(packed)[0], True)[0].softmax(-1)
        return y if self.masks_padding else y.mean(1)


@pytest.mark.parametrize("right", [True, False])
def test_a_pytorch_export_with_lengths(right, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Tagger(right).eval(),
            (torch.ones(2, 5, dtype=int), torch.tensor([5, 3])),
            tmp_path / "m.onnx",
            input_names=["ids", "sizes"],
            dynamic_axes={"ids": {0: "a", 1: "b"}, "sizes": {0: "a"}},
            opset_version=12,
            dynamo=False,
        )
    report = onnxseq.validate(tmp_path / "m.onnx")
    assert report.ok == right, report
    assert right or "depends on the batch" in str(report)


@pytest.mark.parametrize(
    ("cell", "gates", "attributes"),
    [
        ("LSTM", 4, 'direction = "bidirectional"'),
        ("LSTM", 4, 'direction = "reverse", clip = 0.5, input_forget = 1'),
        ("GRU", 3, 'direction = "bidirectional", linear_before_reset = 1'),
        (
            "GRU",
            3,
            'activations = ["HardSigmoid", "Softsign"], '
            "activation_alpha = [0.3], activation_beta = [0.4]",
        ),
        ("RNN", 1, 'direction = "reverse"'),
    ],
)
def test_our_reference_for_standard_recurrences_agrees_with_onnxruntime(
    cell, gates, attributes, rng
):
    count = 1 + ("bidirectional" in attributes)
    shapes = {"W": (2 * gates, 3), "R": (2 * gates, 2), "B": (4 * gates,), "P": (6,)}
    extra = ", state, P" if cell == "LSTM" else ""
    text = f"""g (float[u, v, 3] x, int32[v] n, float[{count}, v, 2] state)
        => (float[u, {count}, v, 2] y, float[{count}, v, 2] h) {{
        y, h = {cell}<hidden_size = 2, {attributes}>(x, W, R, B, n, state{extra}) }}"""
    model = parse(text, **{name: numbers(rng, (count, *shape)) for name, shape in shapes.items()})
    report = onnxseq.validate(model)
    assert report.ok, report
    assert "alone" in backends(report, "difference")


def test_operators_that_onnxs_reference_gets_wrong(rng):
    text = """g (float[N, 2, 3] x) => (float[N, 2, 3] y, float[3, N, 2, 3] scan) {
        normal = BatchNormalization<momentum = 0.9>(x, p, p, p, p)
        soft = Softmax(normal)
        y, scan = Loop(three, "", soft) <body = b (int64 i, bool go, float[N, 2, 3] a)
            => (bool on, float[N, 2, 3] next, float[N, 2, 3] item) {
            on = Identity(go) next = Add(a, x) item = LogSoftmax<axis = 1>(a) }> }"""
    report = onnxseq.validate(parse(text, opset=11, p=np.float32([0.5, 2]), three=3))
    assert report.ok, report


def test_nodes_without_a_reference_run_on_onnxruntime():
    text = "g (float[N, 2] x) => (float[N, 2] y) { y = com.microsoft.BiasGelu(x, b) }"
    report = onnxseq.validate(parse(text, imports=', "com.microsoft": 1', b=ones(2)))
    assert report.ok
    assert "no reference exists for com.microsoft::BiasGelu" in str(report)


def test_sizes_that_are_declared_fixed_are_noted():
    report = onnxseq.validate(parse("g (float[1, 8] x) => (float[1, 8] y) { y = Neg(x) }"))
    assert report.ok
    assert "float32[1, 8], is frozen in" in str(report)


def test_a_huge_declared_input_is_refused_at_once():
    model = parse("g (float[99999, 99999] x) => (float[99999, 99999] y) { y = Neg(x) }")
    with pytest.raises(onnxseq.Error, match="too large"):
        onnxseq.validate(model)


def test_long_cases_that_would_be_too_large_are_left_out(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_ELEMENTS", 10**5)
    text = "g (float[b, h, w] x) => (float[b, h, ?] y) { m = ReduceMax(x, last) y = MatMul(m, W) }"
    model = parse(text, last=[-1], W=ones(1, 2))
    assert onnxseq.validate(model).ok
    assert onnxseq.pack(model).graph.node[-1].op_type == "Dense"


def test_a_model_that_onnxruntime_cannot_load_fails():
    text = "g (double[T, N, 1] x) => (double[T, 1, N, 1] y) { y = GRU<hidden_size = 1>(x, W, W) }"
    model = parse(text, W=np.ones((1, 3, 1)))
    onnx.checker.check_model(model)
    assert not onnxseq.validate(model).ok
