"""The int8 recurrences, and the `int8` option of `export` and `pack`."""

import json
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from onnxruntime.quantization import quantize_dynamic
from support import (
    BACKENDS,
    ROOT,
    assert_close,
    need,
    node_model,
    numbers,
    run_node,
    run_python,
    sequences,
)
from support.kernel_checks import int8_inputs
from support.pack_sources import Tagger, export_tagger
from support.torch_twins import run_packed, to_numpy, twin

import onnxseq
from onnxseq import nn
from onnxseq.api.pack import pack_and_report
from onnxseq.checking.tolerance import Tolerance
from onnxseq.cli import main
from onnxseq.ops.rnn import GRUInt8, LSTMInt8
from onnxseq.ops.rnn.int8 import quantise_weights

LENGTHS = [3, 1, 9, 0, 2, 14, 1, 5]
OPERATORS = [
    LSTMInt8("bidirectional", final_state=True),
    GRUInt8("bidirectional", linear_before_reset=True, final_state=True),
    GRUInt8("reverse"),
]


def error_of(got, exact):
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


def kinds(model):
    return [node.op_type for node in model.graph.node if node.domain == "onnxseq.rnn"]


@pytest.fixture(scope="module")
def bilstm():
    layer = nn.VariableLength(nn.LSTM(20, 24, bidirectional=True, seed=0))
    return onnxseq.export(layer, (sequences(LENGTHS, 20),), int8=True)


def test_one_step_by_hand(backend):
    """x has scale 2, so it counts as [254, -4, 4]: -1.5 and 2.5 round to even."""
    x, W = np.float32([[254, -3, 5]]), np.int8([[[0, 0, 0], [0, 0, 0], [1, 100, 50]]])
    scales = np.float32([[1, 1, 0.01]])
    (y,) = run_node(GRUInt8(), x, [1], W, np.int8([[[0]] * 3]), scales, scales, backend=backend)
    assert_close(y, np.float32([[0.5 * np.tanh(0.01 * (254 - 400 + 200))]]), 1e-6)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("operator", OPERATORS, ids=repr)
def test_backends_agree_where_no_step_is_near_a_tie(operator, full_range, rng):
    inputs = int8_inputs(operator, 5, [3, 0, 2, 1], rng, full_range=full_range)
    model, feeds = node_model(operator, *inputs)
    onnx.checker.check_model(model, full_check=True)
    expected, *others = (onnxseq.Session(model, b).run(None, feeds) for b in BACKENDS)
    for results in others:
        assert_close(results, expected)


@pytest.mark.parametrize(
    ("cell", "options"), [("LSTM", {}), ("LSTM", {"proj_size": 9}), ("GRU", {"bias": False})]
)
def test_stays_near_pytorchs_floats(cell, options):
    options = options | {"bidirectional": True, "num_layers": 2}
    layer, batch = getattr(nn, cell)(20, 24, **options), sequences([3, 40, 1, 7], 20)
    model = onnxseq.export(nn.VariableLength(layer), (batch,), int8=True)
    assert kinds(model) == [f"{cell}Int8"] * 2
    exact = np.concatenate(to_numpy(run_packed(twin(cell, layer, 20, 24, **options), batch))[0])
    for backend in ("portable", "native"):
        assert 1e-3 < error_of(onnxseq.Session(model, backend)(batch).values, exact) < 0.03


def test_bits_do_not_depend_on_the_batch(bilstm, backend):
    batch = [s * np.float32(10.0**i) for i, s in enumerate(sequences(LENGTHS, 20), -4)]
    session = onnxseq.Session(bilstm, backend)
    alone = [session([sequence])[0] for sequence in batch]
    spoilers = [np.full((4, 20), value, np.float32) for value in (np.inf, 1e30, 1)]
    spoilers[-1][:, 7] = np.nan
    together = session([*batch, *spoilers])
    assert_close(together[: len(batch)], alone, 0)
    assert np.isnan(together[-1]).all()


def test_empty_and_all_zero_steps_are_right_input(bilstm, backend):
    session, zeros = onnxseq.Session(bilstm, backend), np.zeros((2, 20), np.float32)
    assert session([]).values.shape == session([zeros[:0]]).values.shape == (0, 48)
    assert np.isfinite(session([zeros, zeros + 1e-42]).values).all()


@pytest.mark.parametrize("backend", ["portable", "native"])
@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_a_stream_equals_the_whole_to_the_bit(cell, backend, rng):
    batch, state = sequences([30, 11], 20), numbers(rng, (2, 1, 40))
    state = (state, state) if cell is nn.LSTM else state
    layer = nn.VariableLength(cell(20, 40, return_state=True))
    session = onnxseq.Session(onnxseq.export(layer, (batch, state), int8=True), backend)
    whole, chunks = session(batch, state)[0], []
    for start in range(30):
        y, state = session([s[start : start + 1] for s in batch], state)
        chunks.append(y)
    assert_close([np.concatenate(parts) for parts in zip(*chunks, strict=True)], whole, 0)


def test_wrong_input_names_the_layer(bilstm, backend):
    feeds = {"x": np.zeros((3, 20), np.float32), "x_lengths": np.array([2, 2])}
    with pytest.raises(onnxseq.Error, match="LSTMInt8: expected lengths that add up"):
        onnxseq.Session(bilstm, backend).run(None, feeds)


@given(arrays(np.float32, array_shapes(min_dims=2, max_side=19), elements=st.integers(-999, 999)))
def test_quantised_weights_are_near_and_leave_headroom(weights):
    whole, scales = quantise_weights(weights)
    assert (np.abs(whole * scales[..., None] - weights) <= 0.5001 * scales[..., None]).all()
    for row in whole.reshape(-1, whole.shape[-1]).astype(int):
        for first in (k for k in range(len(row)) if k % 8 in (0, 2)):
            four = np.concatenate([row[first : first + 2], row[first + 4 : first + 6]])
            assert max(four.clip(0).sum(), -four.clip(None, 0).sum()) <= 128


@pytest.mark.parametrize("inline", [False, True])
def test_validate_allows_for_rounding_and_no_more(inline, tmp_path):
    layer, path = nn.VariableLength(nn.GRU(64, 64, seed=0)), tmp_path / "model.onnx"
    args = (sequences([150, 3, 90], 64),)
    model = onnxseq.export(layer, args, path, inline=inline, int8=True)
    report = onnxseq.validate(path, args)
    assert report.ok, report
    assert "round either way" in str(report)
    if not inline:
        nodes = (n for a in model.functions[0].node for g in a.attribute for n in g.g.node)
        next(node for node in nodes if node.op_type == "Tanh").op_type = "Softsign"
        checks = onnxseq.validate(model, args).to_dict()["checks"]
        assert [check["backend"] for check in checks if check["problem"]] == ["portable"]


def test_pack_and_the_export_of_a_module(tmp_path, capsys):
    torch.manual_seed(0)
    tagger = Tagger("LSTM", width=32, bidirectional=True).eval()
    args = (torch.randint(50, (3, 9)), torch.tensor([9, 9, 9]))
    onnx.save(export_tagger(tagger), source := tmp_path / "source.onnx")
    assert main(["pack", str(source), "-o", str(tmp_path / "fast.onnx"), "--int8", "--json"]) == 0
    assert 0 < json.loads(capsys.readouterr().out)["int8_error"] < 0.03
    assert main(["bench", str(tmp_path / "fast.onnx"), "--seconds", "1"]) == 0
    for model in (onnx.load(tmp_path / "fast.onnx"), onnxseq.export(tagger, args, int8=True)):
        assert kinds(model) == ["LSTMInt8"]
        assert sum(t.ByteSize() for t in model.graph.initializer) < 0.5 * source.stat().st_size
        got = onnxseq.Session(model)(*(x.numpy() for x in args))[0]
        assert error_of(got, tagger(*args)[0].detach().numpy()) < 0.03


def test_a_torch7_file():
    source = ROOT / "tests/oracle/torch7/varlen_seqblstm_all"
    with np.load(source / "case.npz") as case:
        batch = [case[name] for name in sorted(case) if name.startswith("input")]
    exact, quick = (onnxseq.export(source / "model.t7", (batch,), int8=on) for on in (False, True))
    assert set(kinds(quick)) == {"LSTMInt8"}
    assert error_of(*(onnxseq.Session(m)(batch).values for m in (quick, exact))) < 0.05


def test_what_cannot_be_quantised_is_said(bilstm):
    batch = sequences([3, 2], 4)
    with pytest.raises(onnxseq.Error, match="int8: expected a model with a ragged LSTM or GRU"):
        onnxseq.export(nn.VariableLength(nn.RNN(4, 5)), (batch,), int8=True)
    model = onnxseq.export(nn.VariableLength(nn.GRU(4, 5, num_layers=2)), (batch,))
    model.graph.input.append(onnx.helper.make_tensor_value_info("W_l0", 1, [1, 15, 4]))
    with pytest.warns(UserWarning, match="not int8, since its weights are not constant"):
        assert kinds(onnxseq.export(model, int8=True)) == ["GRU", "GRUInt8"]
    with pytest.raises(onnxseq.Error, match="LSTMInt8"):
        onnxseq.grad(bilstm, ["x"])


def test_a_large_error_is_a_warning():
    """One huge feature that the weights ignore takes every step's whole range."""
    layer, batch = nn.LSTM(8, 8, bias=False), sequences([400, 300], 8)
    layer.set_weights({"W_l0": layer.weights()["W_l0"] * (np.arange(8) > 0)})
    for sequence in batch:
        sequence[:, 0] = 1000
    with pytest.warns(UserWarning, match="int8 changes an output by"):
        onnxseq.export(nn.VariableLength(layer), (batch,), int8=True)


def standard_gru(steps):
    """A GRU of one sequence, as other exporters write it."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        gru (float[{steps}, 1, 4] x) => (float[{steps}, 1, 1, 4] y) {{
            y = GRU <hidden_size = 4> (x, W, W)
        }}""")
    weights = numbers(np.random.default_rng(0), (1, 12, 4))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "W"))
    return model


def test_a_refusal_gives_the_reason(bilstm):
    with pytest.raises(onnxseq.Error, match="but it is quantised already"):
        onnxseq.pack(bilstm, int8=True)
    with pytest.raises(onnxseq.Error, match="GRU 'y' is not int8, since it runs one step at a"):
        onnxseq.pack(standard_gru(1), int8=True)
    with pytest.raises(onnxseq.Error, match="a standard node, which `pack` has to convert"):
        onnxseq.export(standard_gru("steps"), int8=True)


def test_a_source_whose_other_layers_are_quantised(tmp_path):
    torch.manual_seed(0)
    tagger = export_tagger(Tagger("LSTM", width=32, bidirectional=True).eval())
    quantize_dynamic(tagger, source := tmp_path / "source.onnx", op_types_to_quantize=["MatMul"])
    model, report = pack_and_report(source, int8=True)
    assert kinds(model) == ["LSTMInt8"]
    assert report.int8_error < 0.03


def with_output(model, nodes, dtype):
    """`nodes` lead from the model's first output, now called `inner`, to a new one, `result`."""
    output = model.graph.output[0]
    for node in model.graph.node:
        node.output[:] = ["inner" if name == output.name else name for name in node.output]
    for text in nodes:
        model.graph.node.append(onnx.parser.parse_node(text.replace("result", output.name, 1)))
    output.type.tensor_type.elem_type = dtype
    return model


def test_a_source_that_depends_on_its_batch_is_not_written(tmp_path):
    model = onnxseq.export(nn.VariableLength(nn.GRU(4, 5)), (sequences([3, 2], 4),))
    model = with_output(model, ["result = Softmax <axis = 0> (inner)"], onnx.TensorProto.FLOAT)
    with pytest.raises(onnxseq.Error, match="depends on the batch"):
        onnxseq.export(model, path=tmp_path / "model.onnx", int8=True)


def test_changed_labels_count_as_error():
    layer, batch = nn.LSTM(8, 8, bias=False, seed=0), sequences([400, 300], 8)
    layer.set_weights({"W_l0": layer.weights()["W_l0"] * (np.arange(8) > 0)})
    for sequence in batch:
        sequence[:, 0] = 1000
    nodes = ["top = Hardmax (inner)", "result = Cast <to = 9> (top)"]
    model = onnxseq.export(nn.VariableLength(layer), (batch,))
    with pytest.warns(UserWarning, match="int8 changes an output by"):
        onnxseq.export(with_output(model, nodes, onnx.TensorProto.BOOL), (batch,), int8=True)


@pytest.mark.parametrize("step", [2.4, 2.6])
def test_a_label_may_tip_either_way(step):
    """The second feature rounds to 2 or 3, and the label says which."""
    layer = nn.GRU(2, 1, bias=False)
    layer.set_weights({"W_l0": np.float32([[[0, 0], [0, 0], [0, 0.1]]])})
    x = np.float32([[127, step]])
    nodes = [
        f"limit = Constant <value_float = {0.5 * np.tanh(0.25)}> ()",
        "result = Greater (inner, limit)",
    ]
    model = onnxseq.export(nn.VariableLength(layer), ([x],), int8=True)
    model, name = with_output(model, nodes, onnx.TensorProto.BOOL), model.graph.output[0].name
    spread = Tolerance(model)
    spread.measure([{"x": x, "x_lengths": np.array([1])}])
    assert not spread.compare(name, np.array([[True]]), np.array([[False]])).problem
    assert spread.compare(name, np.ones((2, 1), bool), np.zeros((2, 1), bool)).problem


ON_OPENVINO = """
import sys, numpy as np
sys.modules["openvino_telemetry"] = None
import openvino
model = openvino.compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
np.save(sys.argv[3], model(dict(np.load(sys.argv[2])))[0])
"""


@pytest.mark.outside
@pytest.mark.parametrize("at_once", [False, True])
def test_on_openvino_once_inlined(at_once, tmp_path):
    need(find_spec("openvino"), "the openvino package")
    model, inputs, result = (tmp_path / name for name in ("model.onnx", "feeds.npz", "y.npy"))
    layers = nn.LSTM(6, 8, bidirectional=True, proj_size=3, seed=0), nn.GRU(6, 5, seed=0)
    layer, batch = nn.VariableLength(nn.Sequential(*layers)), sequences([3, 0, 2, 1], 6)
    quick = onnxseq.export(layer, (batch,), int8=True)
    onnxseq.export(layer if at_once else quick, (batch,), model, inline=True, int8=at_once)
    np.savez(inputs, x=np.concatenate(batch), x_lengths=[3, 0, 2, 1])
    run_python(ON_OPENVINO, model, inputs, result)
    assert_close(np.load(result), onnxseq.Session(quick)(batch).values)
