"""Gradients through If, Loop and Scan, against finite differences and PyTorch."""

import io

import numpy as np
import onnx
import pytest
import torch
from support import BACKENDS, assert_close, numbers, parse

import onnxseq
from onnxseq.checking.validate import validator_for

STEPS = "n = Shape<start=1, end=2>(x) steps = Squeeze(n)"
BRANCHES = """
    total = ReduceSum<keepdims=0>(h) zero = Constant<value_float=0.0>() c = Greater(total, zero)
    y = If(c) <
        then_branch = t () => (a) { p = MatMul(h, w) a = Tanh(p) },
        else_branch = e () => (b) { q = ReduceMean<keepdims=0>(x) b = Mul(h, q) }>"""
PROGRAMS = {
    "branches": BRANCHES,
    "a recurrence": f"""{STEPS}
        y, z = Loop(steps, , h) <body = b (int64 i, bool go, s) => (bool on, t, u) {{
            on = Identity(go) v = Gather<axis=1>(x, i) m = MatMul(s, w) a = Add(m, v)
            t = Tanh(a) u = Mul(t, v) }}>""",
    "a state that starts as a constant and is broadcast": f"""{STEPS}
        start = Constant<value=float[1, 1] {{0.5}}>()
        y = Loop(steps, , start) <body = b (int64 i, bool go, s) => (bool on, t) {{
            on = Identity(go) v = Gather<axis=1>(x, i) a = Mul(s, v) m = MatMul(a, w)
            t = Sin(m) }}>""",
    "a state that grows": f"""{STEPS}
        y = Loop(steps, , h) <body = b (int64 i, bool go, s) => (bool on, t) {{
            on = Identity(go) m = MatMul(s, w) a = Tanh(m) t = Concat<axis=0>(a, h) }}>""",
    "states that feed each other late": f"""{STEPS}
        k = Constant<value=float[3] {{1, 2, 3}}>()
        p, q, y = Loop(steps, , h, k, k) <body = b (int64 i, bool go, r, s, t)
            => (bool on, u, v, o) {{
            on = Identity(go) u = MatMul(r, w) v = ReduceMean<keepdims=0>(r, first)
            o = Mul(s, t) }}>""",
    "until a condition": """
        yes = Constant<value=bool {1}>() none = Constant<value_int=0>()
        y, turns = Loop(, yes, h, none) <body = b (int64 i, bool go, s, int64 k)
            => (bool on, t, int64 l) {
            half = Constant<value_float=0.5>() one = Constant<value_int=1>() l = Add(k, one)
            m = MatMul(s, w) a = Sin(m) d = Mul(s, half) t = Mul(a, d)
            size = ReduceL1<keepdims=0>(t) small = Constant<value_float=0.01>()
            on = Greater(size, small) }>""",
    "a branch in a loop": f"""{STEPS}
        y = Loop(steps, , h) <body = b (int64 i, bool go, s) => (bool on, t) {{
            on = Identity(go) two = Constant<value_int=2>() r = Mod(i, two) odd = Cast<to=9>(r)
            t = If(odd) <
                then_branch = t () => (a) {{ p = MatMul(s, w) a = Tanh(p) }},
                else_branch = e () => (b) {{ v = Gather<axis=1>(x, i) b = Mul(s, v) }}> }}>""",
    "a loop in a loop": f"""{STEPS}
        y = Loop(steps, , h) <body = b (int64 i, bool go, s) => (bool on, t) {{
            on = Identity(go)
            t = Loop(i, , s) <body = c (int64 j, bool g, r) => (bool o, u) {{
                o = Identity(g) v = Gather<axis=1>(x, j) m = MatMul(r, w)
                a = Add(m, v) u = Tanh(a) }}> }}>""",
    "an LSTM in a branch": """
        n = Size(h) c = Cast<to=9>(n)
        y = If(c) <
            then_branch = t () => (a) { "", a = LSTM<hidden_size=3>(x, gates, gates) },
            else_branch = e () => (b) { b = Unsqueeze(h, first) }>""",
    "a scan, both ways": """
        y, z, o = Scan(h, x, x) <num_scan_inputs=2, scan_input_axes=[1, -2],
            scan_input_directions=[0, 1],
            scan_output_axes=[-1, 1], scan_output_directions=[1, 0],
            body = b (s, p, q) => (t, u, v) {
            m = MatMul(s, w) a = Add(m, p) t = Tanh(a) u = Mul(t, q) v = Identity(s) }>""",
}


def program(text):
    rng = np.random.default_rng(0)
    stored = {"w": numbers(rng, (3, 3)), "gates": numbers(rng, (1, 12, 3)), "first": [0]}
    outputs = ", ".join(name for name in "yzo" if f"{name} =" in text or f"{name}, " in text)
    outputs = outputs if "Scan" in text else outputs.removesuffix(", o")
    model = parse(
        f"g (float[b, t, 3] x, float[b, 3] h) => ({outputs}) {{ {text} }}",
        **{name: value for name, value in stored.items() if name in text},
    )
    for y in model.graph.output:
        y.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


@pytest.mark.parametrize("name", PROGRAMS)
def test_against_finite_differences(name, rng):
    validator = validator_for(program(PROGRAMS[name]), gradients=True, backends=BACKENDS[2:])
    cases = [
        validator.given((numbers(rng, (batch, steps, 3)), numbers(rng, (batch, 3)) + shift))
        for batch, steps, shift in [(2, 4, 1), (1, 1, -2), (3, 5, -1)]
    ]
    report = validator.run(cases)
    assert report.ok, report
    assert [check.backend for check in validator.checks].count("finite differences") == 3
    assert [y.name for y in validator.model.graph.output][-3:-1] == ["x_grad", "h_grad"]


def test_a_loop_of_no_turns_passes_its_gradient_on(backend):
    model = program(PROGRAMS["a recurrence"])
    del model.graph.output[1]
    h = np.ones((2, 3), "f")
    _, dx, dh, dw = onnxseq.Session(onnxseq.grad(model, ["x", "h", "w"]), backend).run(
        None, {"x": np.ones((2, 0, 3), "f"), "h": h, "y_grad": 2 * h}
    )
    assert_close([dx, dh, dw], [np.ones((2, 0, 3), "f"), 2 * h, np.zeros((3, 3), "f")])


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)

    def cell(self, x, h):
        return torch.tanh(self.inner(h) + self.outer(x))


class Stacks(Scripted):
    def forward(self, x):
        h, found = torch.zeros(x.size(0), 3), []
        for t in range(x.size(1)):
            h = self.cell(x[:, t], h)
            found.append(h)
        return torch.stack(found, 1)


class Unbinds(Scripted):
    def forward(self, x):
        h, steps = torch.zeros(x.size(0), 3), x.unbind(1)
        found = [h]
        for t in range(len(steps)):
            h = self.cell(steps[t], h)
            found.append(h)
        return torch.cat(found, 1)


class Fills(Scripted):
    def forward(self, x):
        h, found = torch.zeros(x.size(0), 3), torch.zeros_like(x)
        for t in range(x.size(1)):
            h = self.cell(x[:, t], h)
            if t % 2 == 0:
                h = h * 2
            found[:, t] = h
        return found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [Stacks, Unbinds, Fills])
def test_torchscript_loops_against_pytorch(kind):
    torch.manual_seed(0)
    module, file, axes = kind(), io.BytesIO(), {"x": {0: "batch", 1: "steps"}}
    options = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes, "dynamo": False}
    options["do_constant_folding"] = False  # It would rename the weights.
    torch.onnx.export(torch.jit.script(module), torch.ones(2, 4, 3), file, **options)
    names = ["x", *dict(module.named_parameters())]
    model = onnxseq.grad(onnx.load_from_string(file.getvalue()), names)
    x = torch.randn(5, 7, 3, requires_grad=True)
    dy = torch.randn_like(y := module(x))
    expected = [y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], dy)]
    got = onnxseq.Session(model).run(None, {"x": x.detach().numpy(), "y_grad": dy.numpy()})
    assert_close(got, [tensor.numpy() for tensor in expected], 1e-4)


def test_the_steps_that_a_loop_reads_get_their_gradients_in_one_scatter():
    model = onnxseq.grad(program(PROGRAMS["a recurrence"]), "x")
    inside = [n.op_type for loop in model.graph.node for a in loop.attribute for n in a.g.node]
    assert "ScatterElements" not in inside and "SequenceInsert" not in inside
    assert [n.op_type for n in model.graph.node].count("ScatterElements") == 1


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[odd] d = Det(w) a = Mul(p, d)", r"If node 'y': cannot.*\n    Det node 'odd': it has no"),
        ("r = RandomNormalLike(p) a = Add(p, r)", "would draw other numbers"),
    ],
)
def test_a_refusal_names_the_node_inside(nodes, message):
    with pytest.raises(onnxseq.Error, match=message):
        onnxseq.grad(program(BRANCHES.replace("a = Tanh(p)", nodes)))


def test_a_branch_of_another_rank_fails_by_name():
    model = parse("""g (float[b, t] x) => (float y) {
        n = Shape<start=1>(x) one = Constant<value_ints=[1]>() c = Equal(n, one)
        [squeeze] s = If(c) <then_branch = t () => (a) { a = Squeeze(x, one) },
            else_branch = e () => (b) { b = Identity(x) }>
        v = Sin(s) y = ReduceSum<keepdims=0>(v) }""")
    session, x = onnxseq.Session(onnxseq.grad(model, "x")), np.ones((2, 3), "f")
    assert_close(session(x, np.float32(1)).inputs, np.cos(x))
    with pytest.raises(onnxseq.Error, match="'squeeze': expected the branch that gives 2 axes"):
        session(x[:, :1], np.float32(1))


def test_a_branch_that_makes_no_sense_for_the_rank_is_dropped(rng):
    """As TorchScript exports `LSTMCell`, which also takes a sequence without a batch."""
    text = """n = Size(h) c = Cast<to=9>(n)
        y = If(c) <else_branch = e () => (b) { b = Identity(h) }, then_branch = t () => (a) {
            s = Shape(h) r = Size(s) one = Constant<value_int=1>() lone = Equal(r, one)
            rows = If(lone) <then_branch = u () => (p) { p = Unsqueeze(h, first) },
                else_branch = v () => (q) { q = Identity(h) }>
            a = Gemm(rows, w) }>"""
    args = numbers(rng, (2, 1, 3)), numbers(rng, (2, 3))
    report = onnxseq.validate(program(text), args, gradients=True)
    assert report.ok, report
