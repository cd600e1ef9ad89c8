"""What is fused, what is not, and that the result is the source's."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, numbers, parse, sequences
from support.pack_checks import fused_kinds

import onnxseq
from onnxseq import nn
from onnxseq.fusing import formulas
from onnxseq.model.nodes import LEARNED

NUMBERS = {
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "zero": 0,
    "root2": 2**0.5,
    "inverse_root2": 2**-0.5,
    "c": (2 / np.pi) ** 0.5,
    "k": 0.044715,
    "rough": 1.41,
    "eps": 1e-3,
}
INTEGERS = {"last": [-1], "axis1": [1], "i0": [0], "i6": [6], "flat": [-1, 6], "tens": [-1, 10]}
SHAPES = {
    "W": (6, 6),
    "U": (6, 10),
    "G": (6, 10),
    "D": (10, 6),
    "Wide": (6, 12),
    "b": (6,),
    "g": (6,),
}
# Each takes `h` to `a`.
ACTIVATIONS = {
    "gelu": [
        "a = Gelu(h)",
        "a = com.microsoft.Gelu(h)",
        "d = Div(h, root2) e = Erf(d) p = Add(e, one) m = Mul(h, p) a = Mul(m, half)",
        "d = Mul(inverse_root2, h) e = Erf(d) p = Add(one, e) m = Mul(half, p) a = Mul(m, h)",
    ],
    "gelu_tanh": [
        'a = Gelu<approximate="tanh">(h)',
        "a = com.microsoft.FastGelu(h)",
        """p = Pow(h, three) q = Mul(p, k) s = Add(h, q) t = Mul(s, c) u = Tanh(t) v = Add(u, one)
           w = Mul(h, half) a = Mul(w, v)""",
        """p = Mul(h, h) q = Mul(p, k) s = Add(one, q) r = Mul(h, c) t = Mul(r, s) u = Tanh(t)
           v = Add(u, one) w = Mul(h, v) a = Div(w, two)""",
    ],
    "relu": ["a = Relu(h)", "a = Max(h, zero)", "a = Clip(h, zero)"],
    "silu": ["s = Sigmoid(h) a = Mul(s, h)", "a = com.microsoft.QuickGelu<alpha=1.0>(h)"],
    "none": [
        "d = Div(h, rough) e = Erf(d) p = Add(e, one) m = Mul(h, p) a = Mul(m, half)",
        "a = com.microsoft.QuickGelu(h)",
        "a = Clip(h, zero, one)",
        'a = Clip(h, "", zero)',
        "a = Max(h, half)",
        "s = Sigmoid(h) a = Mul(s, x)",
        "s = Cast<to=10>(h) t = Cast<to=1>(s) a = Relu(t)",
    ],
}
CENTRE = "mu = ReduceMean(h, last) d = Sub(h, mu)"
# Each takes `h` to `n`.
NORMS = {
    "layer": [
        "n = LayerNormalization<epsilon=1e-3>(h, g, b)",
        f"""{CENTRE} p = Pow(d, two) v = ReduceMean(p, last) e = Add(v, eps) r = Sqrt(e)
            q = Div(d, r) s = Mul(q, g) n = Add(s, b)""",
        f"""{CENTRE} p = Mul(d, d) v = ReduceMean(p, last) e = Add(eps, v) r = Sqrt(e)
            i = Reciprocal(r) n = Mul(i, d)""",
    ],
    "rms": [
        """f = Cast<to=1>(h) p = Pow(f, two) v = ReduceMean(p, last) e = Add(v, eps) r = Sqrt(e)
           i = Div(one, r) q = Mul(h, i) gain = Add(g, one) n = Mul(gain, q)""",
    ],
    "none": [
        "p = Pow(h, two) v = ReduceMean(p, axis1) e = Add(v, eps) r = Sqrt(e) n = Div(h, r)",
        "p = Pow(h, two) v = ReduceMean(p, last) r = Sqrt(v) e = Add(r, eps) n = Div(h, e)",
        "p = Pow(h, two) v = ReduceMean(p, last) e = Add(v, eps) r = Sqrt(e) n = Div(x, r)",
    ],
}


def model_of(text, outputs="y", inputs=""):
    rng = np.random.default_rng(0)
    constants = [f"{name} = Constant<value_float={float(n)}>()" for name, n in NUMBERS.items()]
    constants += [f"{name} = Constant<value_ints={n}>()" for name, n in INTEGERS.items()]
    ports = ", ".join(f"float[?, ?, ?] {name}" for name in outputs.split())
    graph = f"g (float[batch, steps, 6] x {inputs}) => ({ports}) {{ {' '.join(constants)} {text} }}"
    weights = {name: numbers(rng, shape) / 2 for name, shape in SHAPES.items()}
    return parse(graph, imports=', "com.microsoft": 1', **weights)


def fused(source, **others):
    """`pack`'s result, compared on sizes that it did not see."""
    result = onnxseq.pack(source)
    onnx.checker.check_model(result, full_check=True)
    feeds = {"x": numbers(np.random.default_rng(1), (3, 11, 6))} | others
    expected = onnxseq.Session(source, "portable").run(None, feeds)
    for backend in ("portable", "native"):
        assert_close(onnxseq.Session(result, backend).run(None, feeds), expected, 1e-4)
    return result


def attributes(model, name):
    ours = (node for node in model.graph.node if node.domain == "onnxseq.dense")
    return [a.s.decode() for node in ours for a in node.attribute if a.name == name]


def each(spellings):
    return [(name, text) for name, texts in spellings.items() for text in texts]


@pytest.mark.parametrize(("name", "text"), each(ACTIVATIONS))
def test_activations(name, text):
    result = fused(model_of(f"z = MatMul(x, W) h = Add(b, z) {text} y = MatMul(a, U)"))
    assert attributes(result, "activation")[0] == name
    assert fused_kinds(result) == (["Dense"] * 2 if name == "none" else ["FeedForward"])


@pytest.mark.parametrize(("name", "text"), each(NORMS))
@pytest.mark.parametrize("start", ["z = MatMul(x, W)", "z = Tanh(x)"])
def test_norms(name, text, start):
    result = fused(model_of(f"{start} h = Add(x, z) {text}", "n"))
    assert (attributes(result, "norm") or ["none"]) == [name]
    assert name == "none" or {"Add", "ReduceMean"}.isdisjoint(
        node.op_type for node in result.graph.node if "g" not in node.input
    )


GATE = "a = Relu(h) m = Mul(u, a) y = MatMul(m, D)"
BLOCKS = {
    "gated": (f"u = MatMul(x, U) h = MatMul(x, G) {GATE}", ["FeedForward"]),
    "a gate of other rows": (
        f"t = Tanh(x) u = MatMul(t, U) h = MatMul(x, G) {GATE}",
        ["Dense"] * 3,
    ),
    "a gate that is split off": (
        """z = MatMul(x, Wide) u, h = Split<axis=-1, num_outputs=2>(z)
           a = Relu(h) m = Mul(a, u) y = MatMul(m, W)""",
        ["FeedForward"],
    ),
    "a product times its own activation": (
        "h = MatMul(x, U) a = Relu(h) m = Mul(h, a) y = MatMul(m, D)",
        ["Dense"] * 2,
    ),
    "slices of one product": (
        """z = MatMul(x, Wide) n = Shape<start=-1>(z) q = Slice(z, i0, i6, last)
           r = Slice(z, i6, n, last) y = Mul(q, r)""",
        ["Projections"],
    ),
    "slices that overlap": (
        """z = MatMul(x, U) q = Slice(z, i0, i6, last) r = Slice(z, axis1, i6, last)
           y = Concat<axis=2>(q, r)""",
        ["Dense"],
    ),
    "four products": (
        """q = MatMul(x, U) r = MatMul(x, G) s = MatMul(x, U) t = MatMul(x, W)
           y = Concat<axis=2>(q, r, s, t)""",
        ["Dense", "Projections"],
    ),
    "a sum of two products": ("q = MatMul(x, U) r = MatMul(x, G) y = Add(q, r)", ["Dense"] * 2),
    "a product added to itself": ("q = MatMul(x, U) y = Add(q, q)", ["Dense"]),
    "rows as a matrix": (
        """s = Shape(x) f = Reshape(x, flat) t = Transpose(U) h = Gemm<transB=1>(f, t) a = Relu(h)
           o = Gemm(a, D, b) r = Reshape(o, s) y = Add(r, x)""",
        ["FeedForward"],
    ),
    "a hidden layer that is measured": (
        """h = MatMul(x, U) a = Relu(h) s = Shape<end=2>(a) t = Concat<axis=0>(s, i6)
           f = Reshape(a, tens) o = Gemm(f, D) r = Reshape(o, t) y = Add(r, x)""",
        ["FeedForward"],
    ),
    "a hidden layer with another reader": (
        "h = MatMul(x, W) a = Relu(h) o = MatMul(a, W) y = Mul(o, a)",
        ["Dense"] * 2,
    ),
    "a product that only lends its type": (
        "z = MatMul(x, W) t = CastLike(x, z) y = Relu(t)",
        ["Dense"],
    ),
    "a scaled Gemm": (
        "s = Shape(x) f = Reshape(x, flat) o = Gemm<alpha=2.0>(f, W) y = Reshape(o, s)",
        [],
    ),
    "onnxruntime's own": (
        """h = MatMul(x, W) a = com.microsoft.BiasGelu(h, b) o = MatMul(a, W)
           y = com.microsoft.SkipLayerNormalization<epsilon=1e-3>(o, x, g, b, b)""",
        ["FeedForward"],
    ),
    "onnxruntime's RMS norm, and its sum": (
        """o = MatMul(x, W)
           n, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-3>(x, o, g, b)
           y = Mul(n, s)""",
        ["Dense", "Norm"],
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name):
    text, kinds = BLOCKS[name]
    result = fused(model_of(text))
    assert sorted(fused_kinds(result)) == kinds
    assert onnxseq.pack(result) == result


def test_an_inner_value_that_is_an_output_stays():
    result = fused(model_of("h = MatMul(x, U) a = Relu(h) y = MatMul(a, D)", "y h"))
    assert attributes(result, "activation") == ["none"] * 2


def test_a_residual_may_still_broadcast():
    source = model_of("z = MatMul(x, W) y = Add(z, other)", inputs=", float[batch, steps, 6] other")
    assert fused_kinds(fused(source, other=np.ones((1, 11, 6), np.float32))) == ["Dense"]


def test_weights_and_numbers_that_can_change_are_not_built_in():
    text = "h = MatMul(x, W) m = Mul(h, beta) s = Sigmoid(m) y = Mul(h, s)"
    source = model_of(text)
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), "beta"))
    assert attributes(fused(source), "activation") == ["none"]
    source = model_of("h = MatMul(x, W) y = Max(h, floor)")
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0), "floor"))
    source.graph.initializer[-1].metadata_props.add(key=LEARNED, value="1")
    assert attributes(fused(source), "activation") == ["none"]
    source = model_of("y = MatMul(x, W)", inputs=", float[6, 6] W")
    assert not fused_kinds(fused(source, W=np.eye(6, dtype=np.float32)))


STEPS = [
    "{y} = MatMul({x}, W)",
    "{y} = Add({x}, b)",
    "{y} = Add({x}, {other})",
    "{y} = Mul({x}, {other})",
    "{y} = Gelu({x})",
    "{y} = Relu({x})",
    "{y} = Mul({x}, g)",
    "{y} = LayerNormalization<epsilon=0.1>({x}, g, b)",
    "{y}s = Sigmoid({x}) {y} = Mul({y}s, {other})",
    """{y}s = Shape({other}) {y}f = Reshape({x}, flat) {y}g = Gemm<transB=1>({y}f, W, b)
       {y} = Reshape({y}g, {y}s)""",
    "{y}m = ReduceMean({other}, axis1) {y} = Add({x}, {y}m)",
    """{y}z = MatMul({x}, Wide) {y}a, {y}b = Split<axis=2, num_outputs=2>({y}z) {y}r = Relu({y}a)
       {y} = Mul({y}r, {y}b)""",
]


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(STEPS[:1] * 3 + STEPS), st.integers(0, 3)), min_size=2, max_size=8
    ),
    st.sampled_from(["Identity({})", "Slice({}, i0, axis1, axis1)", "Gather<axis=1>({}, last)"]),
    st.none() | st.integers(0, 7),
)
def test_random_graphs(steps, ending, also):
    names, lines = ["x"], []
    for text, back in steps:
        lines.append(
            text.format(x=names[-1], other=names[-1 - back % len(names)], y=f"v{len(names)}")
        )
        names.append(f"v{len(names)}")
    outputs = "y" if also is None else f"y {names[1 + also % len(steps)]}"
    fused(model_of(f"{' '.join(lines)} y = {ending.format(names[-1])}", outputs))


def test_our_layers_are_fused_and_keep_their_weights():
    net = nn.VariableLength(
        nn.Sequential(
            nn.SelfAttention(6, 2), nn.LayerNorm(6), nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 6)
        )
    )
    batch = sequences([3, 0, 5], 6)
    model, plain = (onnxseq.export(net, (batch,), inline=inline) for inline in (False, True))
    assert fused_kinds(model) == ["Projections", "Dense", "FeedForward"]
    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    assert {name: w.shape for name, w in net.weights().items()}.items() <= shapes.items()
    assert_close(onnxseq.Session(model)(batch), onnxseq.Session(plain)(batch))


def test_a_broken_fusion_is_not_written(monkeypatch, tmp_path):
    monkeypatch.setattr(formulas, "_activation", lambda formula: "silu")
    with pytest.raises(onnxseq.Error, match="failed its check"):
        onnxseq.pack(model_of("h = MatMul(x, W) y = Relu(h)"), tmp_path / "fused.onnx")
    with pytest.raises(onnxseq.Error, match="failed its check"):
        net = nn.Sequential(nn.Linear(6, 6), nn.ReLU())
        onnxseq.export(net, (np.ones((2, 6), np.float32),), tmp_path / "fused.onnx")
    assert not list(tmp_path.iterdir())
