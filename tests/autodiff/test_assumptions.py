"""A gradient is right, or is refused by name. onnxruntime on the source is the truth."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import assert_close, numbers, parse

import onnxseq
from onnxseq.runtime.backends.options import new_options


def stock(model, feeds):
    options = new_options(threads=1)
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_right(model, wrt, feeds, step=1e-2):
    """Along a random direction for each name."""
    rng, (y,) = np.random.default_rng(1), stock(model, feeds)
    dy = numbers(rng, y.shape)
    got, *gradients = stock(onnxseq.grad(model, wrt), feeds | {"y_grad": dy})
    assert_close(got, y)
    for name, gradient in zip(wrt, gradients, strict=True):
        direction = numbers(rng, gradient.shape)
        (ahead,), (behind,) = (
            stock(model, feeds | {name: np.asarray(feeds[name] + shift * direction)})
            for shift in (step, -step)
        )
        slope = np.vdot(ahead - behind, dy) / (2 * step)
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=2e-3, abs=2e-3), name


def with_attribute(model, **attributes):
    model.graph.node[-1].attribute.extend(
        onnx.helper.make_attribute(*a) for a in attributes.items()
    )
    return model


W = np.linspace(-1, 1, 12, dtype="f").reshape(1, 6, 2)
GRU = "g (float[T, B, 2] x, int32[B] n) => (float[T, 1, B, 2] y) { y = GRU(x, W, W, , n) }"


@pytest.mark.parametrize("opset", [21, 24])
@pytest.mark.parametrize("node", ["Tanh(x)", "Softmax(x)", "MeanVarianceNormalization(x)"])
def test_an_unknown_attribute_is_refused_by_name(node, opset):
    model = parse(f"g (float[2, 2, 2, 2] x) => (float[2, 2, 2, 2] y) {{ y = {node} }}", opset)
    with pytest.raises(onnxseq.Error, match="attribute temperature"):
        onnxseq.grad(with_attribute(model, temperature=2.0), "x")


def test_an_unknown_attribute_of_a_recurrence_is_refused_by_name():
    with pytest.raises(onnxseq.Error, match="attribute zoneout"):
        onnxseq.grad(with_attribute(parse(GRU, W=W), hidden_size=2, zoneout=0.1))


def test_an_attribute_of_a_later_opset_may_only_have_its_default():
    text = "g (float[2] x) => (float[2] y) { y = Cast<to = 1, round_mode = %s>(x) }"
    assert_right(parse(text % '"up"', 24), ["x"], {"x": np.float32([1, 2])}, step=1)
    with pytest.raises(onnxseq.Error, match="no attribute round_mode, which Cast 'y' sets"):
        onnxseq.grad(parse(text % '"down"', 24), "x")


@pytest.mark.parametrize(
    ("body", "default", "other"),
    [
        ("y = Slice(x, one, three, given)", [0], [1]),
        ("y = Slice(x, one, three, one, given)", [1], [2]),
        ("z = Reshape(x, given) y = Mul(z, wide)", [4, 3], [12, 1]),
        ("z = ReduceSum(x, given) y = Mul(z, x)", [0], [1]),
        ("z = Slice(x, zero, given, one) y = Mul(z, wide)", [3], [1]),
        ("y = ReduceMean(x, given)", [1], np.zeros(0, "i8")),
        ("y = Pow(x, given)", np.float32([2]), np.float32([3])),
    ],
)
def test_an_input_with_a_default_is_no_constant(body, default, other, rng):
    default, other = np.asarray(default), np.asarray(other)
    declared = f"{'float' if default.dtype == 'f' else 'int64'}[{len(other) or 'n'}]"
    constants = {"zero": [0], "one": [1], "three": [3], "wide": numbers(rng, (1, 3))}
    text = f"g (float[4, 3] x, {declared} given) => (float[a, b] y) {{ {body} }}"
    model = parse(text, given=default, **{k: v for k, v in constants.items() if k in body})
    for feeds in ({}, {"given": other}):
        assert_right(model, ["x"], feeds | {"x": numbers(rng, (4, 3))})


def test_a_state_with_a_default(rng):
    text = """g (float[T, 1, 2] x, float[1, 1, 2] h) => (float[T, 1, 1, 2] y) {
        y = GRU<hidden_size = 2>(x, W, W, , , h) }"""
    model = parse(text, W=W, h=np.zeros((1, 1, 2), "f"))
    assert_right(model, ["x", "h"], {"x": numbers(rng, (3, 1, 2)), "h": numbers(rng, (1, 1, 2))})


def test_dropouts_mode_and_ratio_with_defaults():
    text = "g (float[N] x, float p, bool on) => (float[N] y) { y = Dropout(x, p, on) }"
    model, ones = parse(text, p=np.float32(0.5), on=False), np.ones(200, "f")
    both, feeds = onnxseq.grad(model, "x"), {"x": ones, "y_grad": ones}
    assert_close(stock(both, feeds), [ones, ones])
    y, dx = stock(both, feeds | {"on": np.array(True), "p": np.array(0.75, "f")})
    assert set(y) == {0, 4}
    assert_close(dx, y)


@pytest.mark.slow
def test_a_learned_scalar_and_initial_state(rng):
    class Learned(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = torch.nn.GRU(2, 2, batch_first=True)
            self.gain = torch.nn.Parameter(torch.tensor(1.0))
            self.start = torch.nn.Parameter(torch.zeros(1, 1, 2))

        def forward(self, x):
            return self.gain * self.gru(x, self.start.expand(1, x.size(0), 2).contiguous())[0]

    module, x = Learned(), numbers(rng, (3, 4, 2))
    model = onnxseq.grad(onnxseq.export(module, (torch.tensor(x),)), ["gain", "start"])
    module(torch.tensor(x)).backward(torch.tensor(x))
    got = onnxseq.Session(model)(x, x).weights
    assert_close(list(got.values()), [module.gain.grad.numpy(), module.start.grad.numpy()])


GROUPS = "GroupNormalization<num_groups = 2>(x, scale, bias)"


def test_group_normalisation_with_a_scale_for_each_group(rng, tmp_path):
    text = f"""g (float[b, 6, t] x, float[2] scale, float[2] bias) => (float[b, 6, t] y) {{
        y = {GROUPS} }}"""
    feeds = {"x": numbers(rng, (2, 6, 3)), "scale": numbers(rng, 2), "bias": numbers(rng, 2)}
    assert_right(parse(text, 18), list(feeds), feeds)
    onnxseq.grad(parse(text, 18), list(feeds), tmp_path / "g.onnx")


def test_pack_keeps_a_scale_for_each_group(rng):
    text = f"""g (float[T, B, 2] steps, int32[B] n) => (float[B, 4] y) {{
        all, h = GRU<hidden_size = 2>(steps, W, W, , n)
        last = Squeeze(h, zero)  x = Concat<axis = 1>(last, last)  y = {GROUPS} }}"""
    model = parse(text, 18, W=W, zero=[0], scale=numbers(rng, 2), bias=numbers(rng, 2))
    feeds, packed = {"steps": numbers(rng, (3, 2, 2)), "n": np.int32([3, 1])}, onnxseq.pack(model)
    assert packed.functions
    assert_close(stock(packed, feeds), stock(model, feeds), 1e-4)


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (24, "is_causal = 0"),
        (24, "is_causal = 1"),
        (25, "left_window_size = 1, right_window_size = 0"),
    ],
)
def test_attention_with_lengths_and_windows(opset, attributes, rng):
    text = f"""g (float[b, 2, s, 4] q, float[b, 2, t, 4] k, float[b, 2, t, 4] v, int64[b] n)
        => (float[b, 2, s, 4] y) {{ y = Attention<{attributes}>(q, k, v, , , , n) }}"""
    feeds = {name: numbers(rng, (3, 2, n, 4)) for name, n in zip("qkv", (3, 5, 5), strict=True)}
    assert_right(parse(text, opset), list("qkv"), feeds | {"n": np.array([5, 2, 0])})
