"""`pack` on what is inside an If, against onnxruntime on the source."""

import numpy as np
import onnx
import pytest
from support import assert_close, numbers, parse
from support.pack_checks import assert_same
from support.product_rows import product_rows

import onnxseq
from onnxseq.api.pack import pack_and_report
from onnxseq.model.protos import all_graphs, walk

LENGTHS = np.array([2, 9, 0, 3])
REAL = np.arange(9) < LENGTHS[:, np.newaxis]
STEPS = "float[b, t, 16]"
ATTEND = """@p = MatMul(@x, M) @q = Unsqueeze(@p, one) @k = Transpose<perm=[0,1,3,2]>(@q)
    @s = MatMul(@q, @k) @u = Where(keys, @s, least) @w = Softmax(@u) @m = MatMul(@w, @q)
    @ = Squeeze(@m, one)"""
RECUR = """@a = Transpose<perm=[1,0,2]>(@x) @b = GRU<hidden_size=16>(@a, W, W, "", lengths)
    @c = Squeeze(@b, one) @ = Transpose<perm=[1,0,2]>(@c)"""
MULTIPLY = "@a = MatMul(@x, M) @ = Relu(@a)"


def either(condition, y, first, second):
    """Each branch is nodes that give `@`."""
    then, otherwise = (
        f"g () => ({y}{i}) {{ {text.replace('@', f'{y}{i}')} }}"
        for i, text in enumerate((first, second))
    )
    return f"{y} = If<then_branch = {then}, else_branch = {otherwise}>({condition})"


def on(x, text):
    return text.replace("@x", x)


def model_of(nodes, inputs="", output=STEPS):
    rng = np.random.default_rng(0)
    return parse(
        f"""g ({STEPS} x, bool[b, t] mask{inputs}) => ({output} y) {{
            keys = Unsqueeze(mask, both) flags = Cast<to=6>(mask)
            lengths = ReduceSum<keepdims=0>(flags, one) {nodes} }}""",
        M=numbers(rng, (16, 16)) / 4,
        W=numbers(rng, (1, 48, 16)) / 4,
        least=np.float32(-1e9),
        nought=np.float32(0),
        zero=[0],
        one=[1],
        both=[1, 2],
        five=[5],
    )


def feeds_of(real=REAL, **settings):
    x = numbers(np.random.default_rng(1), (*real.shape, 16))
    return {"x": x, "mask": real} | {name: np.array(value) for name, value in settings.items()}


def ours(model):
    return [node.op_type for node in walk(model.graph.node) if node.domain]


def test_nested_branches_and_what_is_around_them_run_on_real_steps():
    inner = either("is_five", "inner", on("h", RECUR), on("h", MULTIPLY))
    outer = either("flag", "z", on("h", ATTEND), f"{inner} @ = Neg(inner)")
    nodes = f"h = MatMul(x, M) is_five = Equal(mode, five) {outer} y = MatMul(z, M)"
    source = model_of(nodes, ", bool flag, int64[1] mode")
    packed, report = pack_and_report(source)
    assert (report.packed["Attention"], report.packed["GRU"], report.left) == (1, 1, [])
    for flag, mode, rows in ((True, 0, REAL.sum()), (False, 5, REAL.sum()), (False, 0, REAL.size)):
        feeds = feeds_of(flag=flag, mode=[mode])
        assert_same(source, packed, feeds, REAL)
        assert set(product_rows(packed, feeds)) == {rows}
    assert [t.name for graph in all_graphs(packed) for t in graph.initializer].count("M") == 1


def test_branches_become_int8_and_ragged():
    source = model_of(either("flag", "y", on("x", MULTIPLY), on("x", RECUR)), ", bool flag")
    model = onnxseq.pack(source, int8=True, ragged=True)
    onnx.checker.check_model(model, full_check=True)
    assert {"DenseInt8", "GRUInt8"} <= set(ours(model))
    for flag in (True, False):
        feeds = feeds_of(flag=flag)
        (expected,) = onnxseq.Session(source).run(None, feeds)
        given = {"x": feeds["x"][REAL], "x_lengths": LENGTHS, "flag": feeds["flag"]}
        got = onnxseq.Session(model).run(None, given)[0]
        assert 0 < np.linalg.norm(got - expected[REAL]) < 0.05 * np.linalg.norm(got)


def test_padding_that_is_read_after_the_if_stays():
    branches = either("flag", "z", on("x", ATTEND), on("x", MULTIPLY))
    nodes = f"{branches} y = ReduceMean<keepdims=0>(z, one)"
    source = model_of(nodes, ", bool flag", "float[b, 16]")
    packed, report = pack_and_report(source)
    assert "reach a result through ReduceMean" in str(report)
    assert_same(source, packed, feeds_of(flag=True), REAL)


@pytest.mark.parametrize(
    ("condition", "remains"),
    [
        ("n = Shape<start=2>(h) c = Greater(n, five)", False),
        ("n = Shape<start=1, end=2>(h) c = Greater(n, zero)", True),
    ],
)
def test_a_condition_on_a_size_goes_only_if_every_input_meets_it(condition, remains):
    branches = either("c", "y", on("h", ATTEND), "@ = Exp(h)")
    source = model_of(f"h = MatMul(x, M) {condition} {branches}")
    packed = onnxseq.pack(source)
    assert any(node.op_type == "If" for node in packed.graph.node) == remains
    assert set(product_rows(packed, feeds_of())) == {REAL.sum()}
    for real in (REAL, REAL[:, :3]):
        assert_same(source, packed, feeds_of(real), real)


def test_a_squeeze_of_the_batch_does_not_hide_the_steps():
    squeeze = either("c", "y", "@ = Squeeze(h, zero)", "@ = Identity(h)")
    attention = on("x", ATTEND).replace("@", "h")
    source = model_of(f"{attention} n = Shape<end=1>(h) c = Equal(n, one) {squeeze}")
    packed = onnxseq.pack(source)
    assert product_rows(packed, feeds_of()) == [REAL.sum()]
    alone = feeds_of(REAL[1:2])
    assert_close(*(onnxseq.Session(m).run(None, alone) for m in (packed, source)), 1e-4)


def test_a_condition_that_the_network_computes_is_worked_out_once():
    condition = "h = MatMul(x, M) s = ReduceSum<keepdims=0>(h) c = Greater(s, nought)"
    source = model_of(f"{condition} {either('c', 'y', on('h', ATTEND), on('h', RECUR))}")
    packed, report = pack_and_report(source)
    assert (report.packed["Attention"], report.packed["GRU"], report.left) == (1, 1, [])
    for sign in (1, -1):
        feeds = feeds_of() | {"x": sign * feeds_of()["x"]}
        assert_same(source, packed, feeds, REAL)
        assert product_rows(packed, feeds).count(REAL.size) == 1


def test_outputs_that_come_before_the_if_stay_outside_it():
    condition = "h = MatMul(x, M) s = ReduceSum<keepdims=0>(h) c = Greater(s, nought)"
    branches = either("c", "y", on("h", MULTIPLY), "@ = Identity(h)")
    source = model_of(f"{condition} {branches}", output=f"{STEPS} x, {STEPS} h, {STEPS}")
    packed = onnxseq.pack(source)
    assert ours(packed) == ["Dense", "Dense"]
    assert onnxseq.pack(packed) == packed
    for sign in (1, -1):
        assert_same(source, packed, feeds_of() | {"x": sign * feeds_of()["x"]}, REAL)


def test_a_branch_that_takes_no_generated_input_stays_and_says_why():
    picky = "@n = Constant<value_ints=[977, 16]>() @r = Reshape(x, @n) @ = MatMul(@r, M)"
    unflattened = f"{picky.replace('@ =', '@f =')} @s = Shape(x) @ = Reshape(@f, @s)"
    source = model_of(either("flag", "y", unflattened, on("x", ATTEND)), ", bool flag")
    packed, report = pack_and_report(source)
    assert report.packed["Attention"] == 1
    assert "the then_branch of If 'y': could not check" in str(report)
    feeds = feeds_of(np.ones((1, 977), bool), flag=True)
    assert_close(*(onnxseq.Session(m).run(None, feeds) for m in (packed, source)))
