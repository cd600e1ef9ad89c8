"""Exported Torch7 and BigDL files against what those frameworks computed."""

import functools
import sys

import numpy as np
import onnx
import pytest
from support import BACKENDS, ROOT, assert_close, run_program, shared_data
from support.oracle_cases import BIGDL, TORCH7, recorded
from support.saved_cases import CASES, ERRORS, assert_recorded_gradients, example, export, files

import onnxseq
from onnxseq.api import from_saved
from onnxseq.convert.saved.files import load

LEAKS = [name for name, case in TORCH7.items() if "varlen" in name and "upstream_wrong" in case]
WARNINGS = {
    **dict.fromkeys([*LEAKS, "varlen_seqbrnn_equal_lengths_all"], "leak into each other"),
    **{name: "maskZero" for name, case in BIGDL.items() if case["mask_lost_on_save"]},
    **{name: "negative length" for name in BIGDL if "table" in name and "neg" in name},
    **dict.fromkeys(["narrowtable_empty", "narrowtable_neg_length"], "negative length"),
}
WHOLE_MODELS = [
    ("torch7", "model_bilstm_tagger"),
    ("torch7", "model_convnet"),
    ("torch7", "model_language_model_tied"),
    ("bigdl", "text_cnn"),
]


def right_output(framework, name):
    if name == "narrowtable_neg_length":
        return recorded(framework, name, "input")[1:]
    return recorded(framework, name, "alone" if name in LEAKS else "output")


exported = functools.cache(export)


def has_a_twin(name):
    return name.endswith("_last") and name.replace("_last", "_all") in TORCH7


@pytest.mark.parametrize(
    ("framework", "name"),
    [pytest.param(*case, marks=[pytest.mark.slow] * has_a_twin(case[1])) for case in CASES],
)
def test_recorded_output_and_warnings(framework, name):
    model, messages = exported(framework, name)
    y = onnxseq.Session(model)(example(framework, name))
    assert_close(y, right_output(framework, name), 1e-4)
    assert len(messages) == (name in WARNINGS)
    assert all(WARNINGS[name] in message for message in messages)


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        pytest.param(*case, marks=[] if case in WHOLE_MODELS else [pytest.mark.slow])
        for case in CASES
        if case[1] not in (*LEAKS, "narrowtable_neg_length", "narrowtable_empty")
    ],
)
def test_recorded_gradients(framework, name):
    assert_recorded_gradients(exported(framework, name)[0], framework, name)


@pytest.mark.parametrize(("framework", "name"), ERRORS)
def test_what_upstream_refuses_is_not_written(framework, name, tmp_path):
    with pytest.raises(onnxseq.Error, match="expected"):
        export(framework, name, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("framework", "name"), WHOLE_MODELS)
def test_written_files_run_on_every_backend(framework, name, tmp_path):
    export(framework, name, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    for backend in BACKENDS:
        y = onnxseq.Session(path, backend)(example(framework, name))
        assert_close(y, right_output(framework, name), 1e-4)


@pytest.mark.parametrize("inline", [False, True])
def test_a_large_model_is_written_the_same(inline, tmp_path, monkeypatch):
    case = "torch7", "model_text_classifier"
    usual, _ = export(*case, inline=inline)
    monkeypatch.setattr(from_saved, "LARGE", 0)
    monkeypatch.setattr(from_saved, "HOLD_BACK", 64)
    returned, _ = export(*case, tmp_path / "model.onnx", inline=inline)
    assert returned == onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(returned, full_check=True)
    assert returned.graph.node == usual.graph.node
    weights = [{t.name: t.raw_data for t in m.graph.initializer} for m in (returned, usual)]
    assert weights[0] == weights[1]
    assert_close(onnxseq.Session(returned)(example(*case)), right_output(*case), 1e-4)


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("narrow_dim2", "Narrow"),
        ("replicate_dim2", "Replicate"),
        ("paddingreshape_rank2", "PaddingReshape"),
        ("model_varlen_pooled", "NarrowTable"),
        ("varlen_reclstm_last", "LSTM"),
    ],
)
def test_our_layers_come_out_as_our_operators(name, operator):
    nodes = exported("torch7", name)[0].graph.node
    assert operator in [node.op_type for node in nodes if node.domain.startswith("onnxseq.")]


@pytest.mark.parametrize(
    ("framework", "name", "fewer", "fewer_results"),
    [
        ("torch7", "model_text_classifier", lambda x: x[1:], lambda y: y[1:]),
        ("torch7", "model_convnet", lambda x: x[1:], lambda y: y[1:]),
        ("torch7", "model_language_model_stepwise", lambda x: x[:2, 1:], lambda y: y[:2, 1:]),
        ("torch7", "model_language_model_tied", lambda x: x[:2], lambda y: y[:4]),
        ("torch7", "graph_split", lambda x: x[1:], lambda y: y[1:]),
        ("bigdl", "table_split_window", lambda x: x[1:, :3], lambda y: y[1:]),
        ("bigdl", "text_gru_masked_tagger", lambda x: x[1:, :2], lambda y: y[1:, :2]),
    ],
)
def test_sizes_stay_dynamic(framework, name, fewer, fewer_results):
    y = onnxseq.Session(exported(framework, name)[0])(fewer(example(framework, name)))
    assert_close(y, fewer_results(right_output(framework, name)), 1e-4)


@pytest.mark.parametrize("wrong", [0, -1, 8, 1.5, np.nan])
def test_ids_count_from_one(wrong, backend):
    session = onnxseq.Session(exported("bigdl", "text_lstm_classifier")[0], backend)
    with pytest.raises(onnxseq.Error, match=r"LookupTable.* at 0: expected whole ids from 1 to 7"):
        session(np.array([[1, wrong]], np.float32))


def test_float64_weights_are_announced(caplog):
    onnxseq.export(files("bigdl", "linear")[0], (np.ones((2, 3)),))
    assert not caplog.messages
    export("bigdl", "mlp_double_weightfile")
    assert caplog.messages == ["the float64 weights are exported as float32"]


def test_a_checkpoint_reproduces_its_validation_loss():
    checkpoint = shared_data("placenames/checkpoint.t7")
    text = shared_data("placenames/towns.txt").read_bytes().decode()
    ids = load(checkpoint).model.options["token_to_idx"]
    count = int(0.1 * len(text))
    held_out = np.array([ids[c] for c in text[len(text) - 2 * count : len(text) - count]])
    kept = count // 2500 * 2500
    x, targets = held_out[:kept].reshape(50, -1), held_out[1 : kept + 1].reshape(50, -1)
    scores = onnxseq.Session(onnxseq.export(checkpoint, (x[:2, :3],)))(x).astype(np.float64)
    logs = scores - np.log(np.exp(scores).sum(-1, keepdims=True))
    loss = -np.take_along_axis(logs, targets[..., None] - 1, -1).mean()
    assert loss == pytest.approx(2.005585, abs=1e-4)


@pytest.mark.slow
def test_the_script_samples_text(tmp_path):
    script, checkpoint = ROOT / "export" / "torch_rnn.py", shared_data("placenames/checkpoint.t7")
    options = "--start", "Upper ", "--length", 80, "--temperature", 0.5
    text = run_program(sys.executable, script, checkpoint, tmp_path / "model.onnx", *options)
    assert text.startswith("Upper ")
    assert len(names := text.splitlines()) > 3
    assert all(name[0].isupper() for name in names if name)
