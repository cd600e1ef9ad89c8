"""The fused products and norms, against PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BACKENDS, assert_close, node_model, numbers, run_node
from support.dense_inputs import arranged, assert_alike, dense_parts
from support.kernel_cases import BLOCK_NAMES, CASES
from torch.nn import functional as F

import onnxseq
from onnxseq.ops import dense

ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}
FLOAT_FORMS = [
    *(dense.Dense(name) for name in ACTIVATIONS),
    dense.Dense("relu", transposed=True, norm="rms"),
    dense.FeedForward("gelu", norm="layer", epsilon=1e-12),
    dense.FeedForward("silu", transposed=True),
    dense.Projections(),
    dense.Norm(),
    dense.Norm("rms", 0.5),
]
INT8_FORMS = [
    dense.DenseInt8("relu", 16, "rms"),
    dense.FeedForwardInt8("gelu", 128, "layer"),
    dense.ProjectionsInt8(32),
]


def in_pytorch(operator, parts):
    x, products, residual, scale, bias = parts
    activate = ACTIVATIONS[operator.activation]

    def linear(x, product):
        return F.linear(x, product.weights.T, product.bias)

    if operator.has_hidden:
        up, down, *gate = products
        hidden = activate(linear(x, gate[0])) * linear(x, up) if gate else activate(linear(x, up))
        y, others = linear(hidden, down), []
    else:
        y, *others = [activate(linear(x, product)) for product in products] or [x]
    y = y if residual is None else y + residual
    if operator.norm == "layer":
        y = F.layer_norm(y, y.shape[-1:], scale, bias, operator.epsilon)
    elif operator.norm == "rms":
        y = F.rms_norm(y, y.shape[-1:], scale, operator.epsilon) + (0 if bias is None else bias)
    return [y, *others]


def as_tensors(parts):
    def tensor(x):
        return None if x is None else torch.tensor(x, requires_grad=True)

    products = [dense.Product(*map(tensor, product)) for product in parts.products]
    return dense.Parts(tensor(parts.x), products, *map(tensor, parts[2:]))


def expected_of(operator, parts):
    return [y.detach().numpy() for y in in_pytorch(operator, as_tensors(parts))]


@pytest.mark.parametrize("operator", FLOAT_FORMS, ids=repr)
@pytest.mark.parametrize("is_full", [True, False])
def test_matches_pytorch(operator, is_full, backend, rng):
    parts = dense_parts(operator, rng, (2, 7), 20, 33, count=2 + is_full, keep=lambda: is_full)
    got = run_node(operator, *arranged(operator, parts), backend=backend)
    assert_close(got, expected_of(operator, parts))


@pytest.mark.parametrize("operator", INT8_FORMS, ids=repr)
def test_int8_is_near_pytorch_in_spite_of_outliers(operator, backend, rng):
    """Without the rotation, such a feature would take up the range of the others."""
    parts = dense_parts(operator, rng, (40,), 200, 70)
    parts.x[:, 5] = 30
    for product in parts.products[:: 1 + operator.has_hidden]:
        product.weights[5] /= 30
    got = run_node(operator, *arranged(operator, parts), backend=backend)
    for y, wanted in zip(got, expected_of(operator, parts), strict=True):
        assert np.linalg.norm(y - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", BLOCK_NAMES)
@settings(max_examples=12)
@given(data=st.data())
def test_the_backends_agree(name, data):
    operator, inputs = data.draw(CASES[name])
    expected = operator.evaluate(*inputs)
    for backend in BACKENDS[1:]:
        assert_alike(operator, run_node(operator, *inputs, backend=backend), expected)


@pytest.mark.parametrize("operator", FLOAT_FORMS[1:], ids=repr)
def test_gradients_match_pytorch(operator, rng):
    parts = dense_parts(operator, rng, (2, 3), 5, 4)
    model, feeds = node_model(operator, *arranged(operator, parts))
    tensors = as_tensors(parts)
    results = in_pytorch(operator, tensors)
    seeds = {f"output{i}_grad": numbers(rng, y.shape) for i, y in enumerate(results)}
    torch.autograd.backward(results, list(map(torch.from_numpy, seeds.values())))
    session = onnxseq.Session(onnxseq.grad(model, wrt=list(feeds)))
    got = session.run([f"{name}_grad" for name in feeds], feeds | seeds)
    wanted = [x.grad.numpy() for x in operator.arrange(tensors) if x is not None]
    assert_close(got, [x.T if operator.transposed and x.ndim == 2 else x for x in wanted], 1e-4)


@pytest.mark.parametrize("name", list(ACTIVATIONS))
def test_activations_are_accurate_everywhere(name):
    x = np.concatenate([np.linspace(-12, 12, 100_001), np.geomspace(1e-30, 1e12, 999)])
    x = np.concatenate([x, -x]).astype(np.float32)[:, np.newaxis]
    [y] = run_node(dense.Dense(name), x, np.ones((1, 1), np.float32), backend="native")
    wanted = ACTIVATIONS[name](torch.tensor(x, dtype=torch.float64))
    np.testing.assert_allclose(y, wanted, rtol=5e-7, atol=5e-7)


@pytest.mark.parametrize("operator", [*FLOAT_FORMS[5:], *INT8_FORMS], ids=repr)
def test_a_row_has_the_same_bits_alone_and_in_any_batch(operator, rng):
    parts = dense_parts(operator, rng, (205,), 530, 150)
    parts.x[[3, 100]] = [[np.nan], [np.inf]]
    model, feeds = node_model(operator, *arranged(operator, parts))
    one, two = (onnxseq.Session(model, "native", threads=count) for count in (1, 2))
    together = one.run(None, feeds)
    assert all(np.isnan(y[3]).all() and np.isfinite(y[4:100]).all() for y in together)
    for start, count in [(0, 1), (4, 2), (9, 3), (2, 5), (90, 17), (7, 110), (0, 205)]:
        rows = slice(start, start + count)
        own = {name: feeds[name][rows] for name in ("x", "residual") if name in feeds}
        assert_close(two.run(None, feeds | own), [y[rows] for y in together], 0)


@pytest.mark.parametrize("operator", [dense.Dense(), dense.DenseInt8()], ids=repr)
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("x", (3, 4), "one entry per input"),
        ("residual", (1, 6), "as many rows as x"),
        ("residual", (3, 1), "as many rows as x"),
    ],
)
def test_wrong_input(operator, name, shape, message, backend, rng):
    model, feeds = node_model(operator, *arranged(operator, dense_parts(operator, rng, [3], 5, 6)))
    with pytest.raises(onnxseq.Error, match=f"{operator.label()}: expected .*{message}"):
        onnxseq.Session(model, backend).run(None, feeds | {name: numbers(rng, shape)})
