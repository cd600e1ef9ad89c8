"""The four promises, as properties of generated networks and batches."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BACKENDS, assert_close, sequences
from support.networks import EXAMPLE, STEP_LAYERS, WIDTH, batches, bodies

import onnxseq
from onnxseq import nn
from onnxseq.graph import emit
from onnxseq.graph.emit import inline_bodies
from onnxseq.ops.narrow import Narrow


def sessions_of(body):
    model = onnxseq.export(nn.VariableLength(body), EXAMPLE)
    return [onnxseq.Session(model, backend, threads=1) for backend in BACKENDS]


@given(bodies, batches)
def test_a_sequence_gives_what_the_module_gives_alone(body, batch):
    alone = onnxseq.Session(onnxseq.export(body, (EXAMPLE[0][0],)), "portable")
    for session in sessions_of(body):
        assert_close(list(session(batch)), [alone(sequence) for sequence in batch])
        assert_close(list(session(batch[::-1]))[::-1], list(session(batch)))


@pytest.mark.parametrize("name", STEP_LAYERS)
def test_a_non_finite_sequence_spoils_only_itself(name):
    sessions = sessions_of(nn.Sequential(STEP_LAYERS[name](), nn.LSTM(4, 4, bias=False)))

    @settings(max_examples=8)
    @given(st.lists(st.integers(1, 4), min_size=4, max_size=12), st.data())
    def check(lengths, data):
        batch = sequences([*lengths, 14], WIDTH)  # The long one makes the others share rows.
        clean = sessions[0](batch)
        victim = data.draw(st.integers(0, len(lengths) - 1))
        step = data.draw(st.integers(0, lengths[victim] - 1))
        batch[victim][step, :2] = data.draw(st.sampled_from([np.nan, np.inf, -np.inf, 3e38]))
        others = [i for i in range(len(batch)) if i != victim]
        for session in sessions:
            spoiled = session(batch)
            assert_close([spoiled[i] for i in others], [clean[i] for i in others])

    check()


@settings(max_examples=15)
@given(bodies, batches)
def test_one_file_runs_on_stock_onnxruntime(body, batch):
    model = onnxseq.export(nn.VariableLength(body), EXAMPLE)
    inlined = inline_bodies(model)
    assert not inlined.functions
    assert [opset.domain for opset in inlined.opset_import] == [""]
    bodies_by_name = {(f.domain, f.name, f.overload) for f in model.functions if f.overload}
    assert {
        (n.domain, n.op_type, n.overload) for n in model.graph.node if n.domain
    } == bodies_by_name
    feeds = {
        "x": np.concatenate([np.empty((0, WIDTH), np.float32), *batch]),
        "x_lengths": np.array([len(s) for s in batch], np.int64),
    }
    expected = onnxseq.Session(model, "reference").run(None, feeds)
    for form in (model, inlined):
        onnx.checker.check_model(form, full_check=True)
        assert_close(
            onnxruntime.InferenceSession(form.SerializeToString()).run(None, feeds), expected
        )


@settings(max_examples=15)
@given(
    bodies,
    st.lists(st.integers(-3, 6) | st.sampled_from([2**63 - 1, -(2**63)]), max_size=5),
    st.integers(0, 9),
)
def test_wrong_lengths_are_an_error_on_every_backend(body, lengths, steps):
    negative = any(n < 0 for n in lengths)
    steps += not negative and steps == sum(lengths)
    feeds = {"x": np.ones((steps, WIDTH), np.float32), "x_lengths": np.array(lengths, np.int64)}
    cause = "are not negative" if negative else "add up to the number of steps"
    for session in sessions_of(body):
        with pytest.raises(onnxseq.Error, match=f"expected lengths that {cause}.*inputs: x"):
            session.run(None, feeds)


@settings(max_examples=5)
@given(bodies)
def test_a_written_file_is_the_checked_model(tmp_path_factory, body):
    folder = tmp_path_factory.mktemp("written")
    model = onnxseq.export(nn.VariableLength(body), EXAMPLE, folder / "model.onnx")
    assert [path.name for path in folder.iterdir()] == ["model.onnx"]
    assert onnx.load(folder / "model.onnx") == model


def test_a_layer_whose_body_is_wrong_is_not_written(monkeypatch, tmp_path):
    right = Narrow.lower
    monkeypatch.setattr(
        Narrow, "lower", lambda self, op, x, *rest: right(self, op, op.Add(x, x), *rest)
    )
    monkeypatch.setattr(emit, "_body", emit._body.__wrapped__)  # Nothing cached, nor for later.
    with pytest.raises(onnxseq.Error, match=r"First node to differ: .*Narrow"):
        onnxseq.export(nn.Narrow(1, 1, 2), (EXAMPLE[0][0],), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@onnxseq.operator("tests.promises")
class RightUpTo:
    """Its body is right for the example, and wrong for any longer input."""

    size: int

    def reference(self, x):
        return 2 * x

    def lower(self, op, x):
        too_long = op.Greater(op.Shape(x, end=1), self.size)
        return op.Where(too_long, x, op.Add(x, x))


@settings(max_examples=5)
@given(st.integers(1, 4))
def test_a_model_that_is_right_only_for_the_example_is_not_written(tmp_path_factory, size):
    folder = tmp_path_factory.mktemp("refused")
    (folder / "model.onnx").write_bytes(b"precious")
    with pytest.raises(onnxseq.Error, match=r"First node to differ: .*RightUpTo"):
        onnxseq.export(RightUpTo(size), (np.ones(size, np.float32),), folder / "model.onnx")
    assert [path.read_bytes() for path in folder.iterdir()] == [b"precious"]
