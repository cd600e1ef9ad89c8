"""Masks, lengths and padding ids are known by their use, whatever they are called."""

import numpy as np
import pytest
from support import assert_close, numbers, parse

import onnxseq
from onnxseq.analysis.roles import roles_of
from onnxseq.model.signature import Signature

X = numbers(np.random.default_rng(0), (3, 5, 4))
LENGTHS = np.array([2, 5, 1])
REAL = np.arange(5) < LENGTHS[:, np.newaxis]
CONSTANTS = {
    "zero": 0,
    "seven": 7,
    "unit": np.float32(1),
    "none": np.float32(0),
    "huge": np.float32(-1e9),
    "one": [1],
    "two": [2],
    "both": [1, 2],
    "table": numbers(np.random.default_rng(1), (8, 4)),
}
TO_BIAS = "keys = Where(flags, none, huge) bias = Unsqueeze(keys, both)"
# The input, how it becomes the `bias` of the scores, its kind and padding, and an example.
MARKERS = {
    "bool": ("bool[b, t]", f"flags = Identity(g) {TO_BIAS}", ("mask", 0), REAL),
    "inverted": ("bool[b, t]", f"flags = Not(g) {TO_BIAS}", ("mask", 1), ~REAL),
    "float": (
        "float[b, t]",
        "gaps = Sub(unit, g) keys = Mul(gaps, huge) bias = Unsqueeze(keys, both)",
        ("mask", 0),
        REAL,
    ),
    "additive": ("float[b, 1, 1, t]", "bias = Identity(g)", ("mask", -1e4), ~REAL * -1e4),
    "ids": (
        "int64[b, t]",
        f"gaps = Equal(g, seven) flags = Not(gaps) {TO_BIAS}",
        ("data", 7),
        np.where(REAL, 3, 7),
    ),
    "lengths": (
        "int64[b, 1]",
        f"""sizes = Shape(x) axis = Constant<value_int=1>() end = Gather(sizes, axis)
        times = Range(zero, end, axis) flags = Less(times, g) {TO_BIAS}""",
        ("lengths", None),
        LENGTHS,
    ),
}


def encoder(marker, ending="y = Tanh(h)", name="g"):
    declared, to_bias, _, example = MARKERS[marker]
    embed = "e = Gather(table, g) v = Add(x, e)" if marker == "ids" else "v = Identity(x)"
    text = f"""m (float[b, t, 4] x, {declared} g) => (float[b, t, 4] y) {{
        {to_bias} {embed} q = Unsqueeze(v, one) k = Transpose<perm=[0, 1, 3, 2]>(q)
        s = MatMul(q, k) u = Add(s, bias) p = Softmax(u) mixed = MatMul(p, q)
        h = Squeeze(mixed, one) {ending} }}"""
    model = parse(text.replace(" g)", f" {name})").replace("(g", f"({name}"), **CONSTANTS)
    port = Signature.of(model).tensors[name]
    shape = [{"b": 3, "t": 5}.get(size, size) for size in port.shape]
    return model, example.astype(port.dtype).reshape(shape)


def role_of(model):
    role = roles_of(model, Signature.of(model))[1]
    return role.kind, role.padding


@pytest.mark.parametrize("marker", MARKERS)
def test_pack_finds_the_padding_by_any_name(marker):
    model, given = encoder(marker)
    assert role_of(model) == MARKERS[marker][2]
    expected = onnxseq.Session(model, threads=1)(X, given)
    args = [x[:n] for x, n in zip(X, LENGTHS, strict=True)], [[3] * n for n in LENGTHS]
    ragged = onnxseq.Session(onnxseq.pack(model, ragged=True), threads=1)
    assert_close(ragged(*args[: 1 + (marker == "ids")]).values, expected[REAL])


def test_use_counts_for_more_than_a_name():
    assert role_of(encoder("bool", name="pad_mask")[0]) == ("mask", 0)
    assert role_of(encoder("inverted", name="mask")[0]) == ("mask", 1)


@pytest.mark.parametrize(
    ("declared", "body"),
    [
        ("float[b, t]", "c = Unsqueeze(g, two) y = Mul(x, c)"),
        ("bool[b, 4]", "c = Unsqueeze(g, one) y = Where(c, x, none)"),
    ],
)
def test_gains_and_gates_are_no_masks(declared, body):
    text = f"m (float[b, t, 4] x, {declared} g) => (float[b, t, 4] y) {{ {body} }}"
    assert role_of(parse(text, **CONSTANTS)) == ("data", None)


@pytest.mark.parametrize(
    "ending",
    [
        "c = Unsqueeze(g, two) y = Where(c, h, huge)",
        "c = Unsqueeze(keys, two) y = Add(h, c)",
    ],
)
def test_logits_that_are_masked_stay_masked(ending):
    model, given = encoder("bool", ending)
    before, after = (onnxseq.Session(m, threads=1)(X, given) for m in (model, onnxseq.pack(model)))
    assert_close(after, before)


@pytest.mark.parametrize(
    "body",
    [
        """c = Cast<to=1>(m) kept = Mul(h, c) total = ReduceSum(kept, one) n = ReduceSum(c, one)
        y = Div(total, n)""",
        "kept = Where(m, h, huge) most = ReduceMax(kept, one) y = Mul(most, w)",
    ],
    ids=["NaN", "-1e9"],
)
def test_what_a_model_pools_from_an_empty_row_does_not_fail_its_gradients(body, tmp_path):
    text = f"m (float[b, t, 4] x, bool[b, t, 1] m) => (float[b, 1, 4] y) {{ h = Mul(x, w) {body} }}"
    onnxseq.grad(parse(text, w=X[0, 0], **CONSTANTS), path=tmp_path / "gradients.onnx")
