"""The C++ kernels."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support import node_model, run_python, sequences
from support.kernel_checks import check_kernels, open_with, recurrent_inputs

import onnxseq
from onnxseq import nn
from onnxseq.ops.optimizer import AdamW
from onnxseq.ops.rnn import LSTM, gradient
from onnxseq.runtime.backends import native

ORDER = ["baseline", "avx2", "avxvnni", "avx512", "avx512vnni"]


@pytest.mark.parametrize("limit", ORDER)
def test_each_instruction_set(limit, monkeypatch):
    monkeypatch.setenv("ONNXSEQ_MAX_ISA", limit)
    if native.kernels().instruction_set != limit:
        pytest.skip(f"this processor lacks {limit}; `make test-outside` emulates its tiling")
    check_kernels(onnxseq.library_path(), only_int8="vnni" in limit)


def test_an_unknown_instruction_set_is_an_error(monkeypatch):
    monkeypatch.setenv("ONNXSEQ_MAX_ISA", "avx9")
    with pytest.raises(onnxseq.Error, match=r"ONNXSEQ_MAX_ISA must be avx512vnni, .* or baseline"):
        onnxseq.Session(onnxseq.export(nn.Tanh(), (np.ones(1),)))


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU, nn.RNN])
def test_bits_depend_on_neither_batch_nor_threads(cell, rng):
    batch = sequences(rng.integers(0, 40, 50), 48)
    model = onnxseq.export(nn.VariableLength(cell(48, 80, bidirectional=True)), (batch,))
    single = onnxseq.Session(model, "native", threads=1)
    alone = np.concatenate([single([sequence])[0] for sequence in batch])
    shared = onnxseq.Session(model, "native", threads=4)
    with ThreadPoolExecutor(8) as pool:
        results = [single(batch), *pool.map(shared, [batch] * 16)]
    for result in results:
        np.testing.assert_array_equal(result.values, alone)


def test_activations_are_accurate_and_saturate_exactly():
    layer = nn.RNN(1, 1, bias=False)
    layer.set_weights({"W_l0": [[[1]]], "R_l0": [[[0]]]})
    x = np.concatenate([np.linspace(-12, 12, 200_001), np.geomspace(1e-30, 1e30, 1000)]).astype("f")
    y = layer(x.reshape(-1, 1, 1)).ravel()
    np.testing.assert_allclose(y, np.tanh(x.astype(float)), rtol=4e-7)
    assert (np.abs(y) <= 1).all()
    assert (np.abs(y[np.abs(x) > 11]) == 1).all()


def test_the_callers_floating_point_mode_is_restored():
    nn.LSTM(2, 2)(np.ones((3, 2), np.float32))
    assert np.float32(1e-38) / np.float32(100) > 0


@pytest.mark.parametrize("position", range(8))
def test_any_wrong_shape_is_an_error(position, rng):
    operator = LSTM("bidirectional", final_state=True)
    inputs = recurrent_inputs(operator, 4, [2, 3], rng, projection=3)
    assert_shape_is_checked(operator, inputs, position)


def assert_shape_is_checked(operator, inputs, position):
    model, feeds = node_model(operator, *inputs)
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.ClearField("shape")
    session, name, good = (
        open_with(onnxseq.library_path(), model),
        operator.inputs[position],
        inputs[position],
    )
    wrong = [good[None], good[0], good.reshape(1, 1, 1, 1, -1)]
    wrong += [good.take(kept, axis) for axis in range(good.ndim) for kept in ([], [0])]
    for array in wrong:
        with pytest.raises(Exception, match=f"{operator.label()}: expected"):
            session.run(None, feeds | {name: np.asarray(array)})


def test_weights_that_can_be_overridden_are_not_cached(rng):
    batch = sequences([3, 2], 4)
    model = onnxseq.export(nn.VariableLength(nn.GRU(4, 5, bias=False)), (batch,))
    model.graph.input.append(onnx.helper.make_tensor_value_info("W_l0", 1, [1, 15, 4]))
    feeds = {"x": np.concatenate(batch), "x_lengths": np.array([3, 2])}
    session = onnxseq.Session(model, "native")
    assert session.run(["y"], feeds)[0].any()
    assert not session.run(["y"], feeds | {"W_l0": np.zeros((1, 15, 4), np.float32)})[0].any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_real_steps():
    """Padded, this batch's input alone would take 2.5 GB."""
    code = """
import re, numpy as np, onnxseq
from onnxseq import nn
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
batch = [np.ones((n, 64), np.float32) for n in [5] * 500 + [10_000] + [5] * 500]
pools = nn.Branch(nn.Mean(), nn.Max(), nn.Last())
body = nn.Sequential(nn.LSTM(64, 32, bidirectional=True), nn.Conv1d(64, 16, 3, padding=1), pools)
session = onnxseq.Session(onnxseq.export(nn.VariableLength(body), (batch[:2],)), "native")
before = peak()
assert session(batch)[0].shape == (1001, 16)
print(peak() - before)
"""
    assert int(run_python(code)) < 100


@pytest.mark.parametrize("position", range(8))
def test_any_wrong_shape_is_an_error_backwards(position, rng):
    forward = LSTM("bidirectional", final_state=True, save=True)
    given = recurrent_inputs(forward, 4, [2, 3], rng, projection=3)
    y, h, c, saved, previous = forward.evaluate(*given)
    inputs = [saved, previous, given[1], given[3], y, h, c, given[7]]
    assert_shape_is_checked(gradient.of(forward), inputs, position)


@pytest.mark.parametrize("position", range(5))
def test_any_wrong_shape_is_an_error_in_the_optimizer(position):
    inputs = [*[np.ones((2, 3), np.float32)] * 4, np.ones(6, np.float32)]
    assert_shape_is_checked(AdamW(), inputs, position)
