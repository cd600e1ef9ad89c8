"""Convolutions and pooling under every kind of padding. onnxruntime on the source is the truth."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import assert_close, numbers, parse

import onnxseq
from onnxseq.runtime.backends.options import new_options

# A kernel's size, stride and dilation, and its output padding or ceil mode.
FEW = [(1, 6, 1, 0), (2, 7, 1, 1), (3, 2, 1, 1), (3, 2, 2, 0), (2, 2, 2, 1)]
OPERATORS = ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "AveragePool count_include_pad=1"]


def source(operator, padding, kernel, stride, dilation, extra, opset):
    op_type, *attributes = operator.split()
    attributes += [f"kernel_shape=[{kernel}]", f"strides=[{stride}]"]
    attributes += [f"dilations=[{dilation}]"] * (dilation > 1)
    attributes += [f'auto_pad="{padding}"' if padding else f"pads=[{kernel // 2}, {kernel - 1}]"]
    if op_type != "Conv":
        attributes += [f"ceil_mode={extra}" if "Pool" in op_type else f"output_padding=[{extra}]"]
    declared, weight = (f", float[2, 2, {kernel}] w", ", w") if "Conv" in op_type else ("", "")
    node = f"y = {op_type}<{', '.join(attributes)}>(x{weight})"
    return parse(f"g (float[b, 2, t] x{declared}) => (float[b, 2, u] y) {{ {node} }}", opset)


def stock(model):
    session = onnxruntime.InferenceSession(model.SerializeToString(), new_options(threads=1))
    return lambda **feeds: session.run(None, feeds)


def true_gradient(run, feeds, name, dy):
    """Exact but for rounding: no step changes which element of a window is the largest."""
    (y,), steps = run(**feeds), np.eye(feeds[name].size, dtype="f") / 4
    moved = (run(**feeds | {name: feeds[name] + s.reshape(feeds[name].shape)})[0] for s in steps)
    return np.reshape([4 * np.vdot(z - y, dy) for z in moved], feeds[name].shape)


def assert_right(operator, padding, settings, opset=21):
    rng, checked = np.random.default_rng(0), 0
    for setting in settings:
        model = source(operator, padding, *setting, opset)
        names, sessions = [x.name for x in model.graph.input], None
        for steps in (6, 11, 14):
            x = rng.permutation(2 * steps).reshape(1, 2, steps).astype("f") - steps
            feeds = dict(zip(names, (x, numbers(rng, (2, 2, setting[0]))), strict=False))
            try:
                (y,) = (run := stock(model))(**feeds)
            except Exception:  # It takes no dilation with SAME in a Conv, for one.
                continue
            dy, checked = numbers(rng, y.shape), checked + 1
            expected = [y, *(true_gradient(run, feeds, name, dy) for name in names)]
            if sessions is None:
                both = onnxseq.grad(model, names)
                sessions = [onnxseq.Session(both, b, threads=1) for b in ("portable", "reference")]
            for session in sessions:
                assert_close(session.run(None, feeds | {"y_grad": dy}), expected, 2e-4)
    assert checked


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER", "VALID", None])
@pytest.mark.parametrize("operator", OPERATORS)
def test_gradients_and_the_reference(operator, padding):
    assert_right(operator, padding, FEW)


@pytest.mark.parametrize(
    ("operator", "setting"), [("ConvTranspose", (3, 2, 1, 1)), ("AveragePool", (2, 7, 1, 1))]
)
def test_fixed_sizes_that_onnx_infers_wrongly(operator, setting, rng):
    model = source(operator, "SAME_UPPER", *setting, 21)
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", 1, [1, 2, 11]))
    arrays = numbers(rng, (1, 2, 11)), numbers(rng, (2, 2, 3))
    feeds = {x.name: array for x, array in zip(model.graph.input, arrays, strict=False)}
    (y,) = stock(model)(**feeds)
    got = stock(onnxseq.grad(model, "x"))(**feeds, y_grad=y)
    assert_close(got, [y, true_gradient(stock(model), feeds, "x", y)], 2e-4)


def test_a_window_that_onnxruntime_cuts_short_is_refused():
    with pytest.raises(onnxseq.Error, match="auto_pad, dilations and strides beyond its kernel"):
        onnxseq.grad(source("AveragePool", "SAME_UPPER", 2, 3, 2, 0, 21), "x")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("setting", [(2, 2, 1), (2, 3, 0), (3, 3, 1)])
@pytest.mark.parametrize("pool", [torch.nn.MaxPool2d, torch.nn.AvgPool2d])
def test_a_last_window_that_ceil_mode_drops(pool, setting):
    """Along one axis only, and again after a second pool."""
    module = torch.nn.Sequential(*(pool(*setting, ceil_mode=True) for _ in range(2)))
    for shape in [(5, 8), (6, 17), (9, 14)]:
        x, file = torch.randn(2, 1, *shape, requires_grad=True), io.BytesIO()
        torch.onnx.export(module, x, file, input_names=["x"], dynamo=False)
        dy = torch.randn_like(y := module(x))
        session = onnxseq.Session(onnxseq.grad(onnx.load_from_string(file.getvalue()), "x"))
        got = session(x.detach().numpy(), dy.numpy())
        assert_close(got[:2], [y.detach().numpy(), torch.autograd.grad(y, x, dy)[0].numpy()])
