"""Users' own operators, and their own graphs inside VariableLength."""

import numpy as np
import onnx
import pytest
from support import assert_close, numbers, parse, run_python, sequences, serve

import onnxseq
from onnxseq import nn

BATCH = sequences([2, 9, 0, 3, 1], 3)


@onnxseq.operator("tests.layers")
class Scale:
    factors: tuple[float, ...]
    negate: bool = False

    def reference(self, x):
        return x * np.float32(self.factors) * (-1 if self.negate else 1)

    def lower(self, op, x):
        y = op.Mul(x, list(self.factors))
        return op.Neg(y) if self.negate else y


@onnxseq.operator("tests.layers", pools=True)
class First:
    def reference(self, x, lengths):
        rows = [s[0] if len(s) else np.zeros(x.shape[1:]) for s in onnxseq.Ragged(x, lengths)]
        return np.array(rows, x.dtype).reshape(len(lengths), *x.shape[1:])

    def lower(self, op, x, lengths):
        starts = op.Where(op.Greater(lengths, 0), op.CumSum(lengths, 0, exclusive=1), -1)
        return op.Gather(op.Pad(x, [0, 1], None, [0]), starts)


@onnxseq.operator("tests.layers")
class RunningSum:
    """Knows nothing of sequences."""

    def reference(self, x):
        return np.cumsum(x, 0)

    def lower(self, op, x):
        return op.CumSum(x, 0)


def test_an_operator_is_a_layer(backend):
    body = nn.Sequential(Scale((1.0, 2.0, 0.1), negate=True), First())
    expected = np.stack([-s[0] * [1, 2, 0.1] if len(s) else np.zeros(3) for s in BATCH])
    assert_close(serve(nn.VariableLength(body), BATCH, backend=backend), expected)
    assert_close(serve(body, BATCH[1], backend=backend), expected[1])


def test_its_model_runs_where_the_definition_is_unknown(tmp_path):
    onnxseq.export(nn.VariableLength(First()), (BATCH,), tmp_path / "m.onnx")
    run_python("import onnxseq, sys; assert onnxseq.validate(sys.argv[1]).ok", tmp_path / "m.onnx")


def test_an_operator_that_mixes_sequences_is_refused():
    with pytest.raises(onnxseq.Error, match="depends on the batch"):
        onnxseq.export(nn.VariableLength(RunningSum()), (BATCH,))


@pytest.mark.parametrize("backend", ["reference", "extensions"])
def test_an_exception_in_a_reference_is_an_error(backend, monkeypatch):
    session = onnxseq.Session(onnxseq.export(RunningSum(), (BATCH[0],)), backend)
    monkeypatch.setattr(RunningSum, "reference", lambda self, x: 1 / 0)
    with pytest.raises(onnxseq.Error, match="division by zero"):
        session(BATCH[0])


def test_wrong_definitions():
    with pytest.raises(onnxseq.Error, match="needs a method `reference`"):
        onnxseq.operator("tests.layers")(type("Empty", (), {}))
    methods = {"reference": lambda self, x: x, "lower": lambda self, op, x: op.Tanhh(x)}
    with pytest.raises(onnxseq.Error, match="is built in"):
        onnxseq.operator("onnxseq.narrow")(type("Narrow", (), methods))
    with pytest.raises(onnxseq.Error, match="Tanhh is not one"):
        onnxseq.export(onnxseq.operator("tests.layers")(type("Typo", (), methods))(), (BATCH[0],))


def masked_lstm(weights, opset):
    """The gap trick, as a user would write it."""
    shut = np.repeat([-1e4, -1e4, -1e4, 0], 4).reshape(1, 16, 1).astype(np.float32)
    text = """g (float[T, R, 3] x, float[T, R, 1] mask) => (float[T, R, 4] y) {
        both = Concat<axis = 2>(x, mask)
        h = LSTM<hidden_size = 4>(both, W, R)
        y = ReduceMax<axes = [1], keepdims = 0>(h) }"""
    return parse(text, opset, W=np.concatenate([weights["W_l0"], shut], 2), R=weights["R_l0"])


@pytest.mark.parametrize("last_only", [False, True])
def test_a_wrapped_graph_equals_our_layer(last_only, backend):
    ours = nn.LSTM(3, 4, bias=False)
    wrapped = nn.VariableLength(masked_lstm(ours.weights(), opset=13), last_only)
    assert list(wrapped.weights()) == ["W", "R"]
    session = onnxseq.Session(onnxseq.export(wrapped, (BATCH,)), backend)
    expected = nn.VariableLength(ours, last_only)(BATCH)
    assert_close(session(BATCH), expected)
    assert len(session([])) == 0
    spoiled = [s.copy() for s in BATCH]
    spoiled[3][0] = np.nan
    got = session(spoiled)
    assert np.isnan(got[3]).any()
    assert_close([got[i] for i in (0, 1, 4)], [expected[i] for i in (0, 1, 4)])


def test_a_wrapped_graph_may_ask_for_wider_gaps(rng, tmp_path):
    text = """g (float[T, R, 3] x, bool[T, R] mask) => (float[T, R, 2] y) {
        rows = Transpose<perm = [1, 2, 0]>(x)
        wide = Conv<pads = [2, 2]>(rows, w)
        y = Transpose<perm = [2, 0, 1]>(wide) }"""
    conv = nn.Conv1d(3, 2, 5, padding=2, bias=False)
    onnx.save(parse(text, w=conv.weights()["weight"]), tmp_path / "conv.onnx")
    with pytest.raises(onnxseq.Error, match="depends on the batch"):
        onnxseq.export(nn.VariableLength(tmp_path / "conv.onnx"), (BATCH,))
    assert_close(
        serve(nn.VariableLength(tmp_path / "conv.onnx", gap=2), BATCH),
        nn.VariableLength(conv)(BATCH),
    )


def test_a_wrapped_graph_that_ignores_the_mask_is_refused(rng):
    text = """g (float[T, R, 3] x, bool[T, R] mask) => (float[T, R, 3] y) {
        h = RNN<hidden_size = 3>(x, W, W)
        y = Squeeze(h, one) }"""
    graph = parse(text, W=numbers(rng, (1, 3, 3)), one=np.array([1]))
    with pytest.raises(onnxseq.Error, match="depends on the batch"):
        onnxseq.export(nn.VariableLength(graph), (sequences([2, 2], 3),))
