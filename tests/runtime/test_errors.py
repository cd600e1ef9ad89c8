"""Wrong input names its cause, on every backend, and leaves the session usable."""

import numpy as np
import onnx
import pytest
from support import parse, sequences

import onnxseq
from onnxseq import Ragged, nn
from onnxseq.runtime.backends.onnxruntime import translate

BATCH = sequences([3, 4], 2)
VL = nn.VariableLength


def ones(*shape):
    return np.ones(shape, np.float32)


def residual(window):
    return VL(nn.Sequential(nn.Branch(nn.Narrow(0, 0, 3), window), nn.Add()))


# layer, right arguments, wrong arguments, message
AT_RUN_TIME = {
    "window": (
        nn.Narrow(1, 2, 3),
        [ones(1, 5)],
        [ones(1, 4)],
        r"Narrow\(axis=1, start=2, length=3\): .* at least 5 .*float32\[1, 4\]",
    ),
    "ragged window": (
        VL(nn.Narrow(0, 1, -2)),
        [BATCH],
        [sequences([3, 1], 2)],
        r"Narrow.*at least 2 steps in every sequence.*x_lengths = \[3, 1\]",
    ),
    "table window": (
        nn.NarrowTable(1, 1),
        [BATCH],
        [BATCH[:1]],
        r"NarrowTable.*at least 2 entries",
    ),
    "step shapes": (
        VL(nn.Tanh()),
        [BATCH],
        [[ones(2, 2), ones(2, 3)]],
        r"sequence 0 have shape \[2\] and those of sequence 1 have shape \[3\]",
    ),
    "uneven steps": (
        VL(nn.Tanh()),
        [BATCH],
        [[[[1, 2], [3]]]],
        "sequence 0: .*steps of different shapes",
    ),
    "features": (
        VL(nn.LSTM(2, 3)),
        [BATCH],
        [sequences([3], 5)],
        r"x: expected float32\[x_steps, 2\], got float32\[3, 5\]",
    ),
    "float16": (
        VL(nn.LSTM(2, 3)),
        [BATCH],
        [sequences([3], 2, dtype="float16")],
        "float16 is not supported",
    ),
    "large id": (
        VL(nn.Embedding(5, 2)),
        [[[0, 4]]],
        [[[0, 5]]],
        r"Embedding\(5, 2\): expected ids from 0 to 4.*from 0 to 5",
    ),
    "negative id": (
        nn.Sequential(nn.Embedding(5, 2)),
        [[0, 4]],
        [[-1]],
        r"Embedding\(5, 2\) at 0: expected ids from 0 to 4",
    ),
    "fractional id": (
        nn.Embedding(5, 2),
        [[0, 4]],
        [[1.5]],
        "the value 1.5, which int64 cannot hold",
    ),
    "overflow": (nn.Tanh(), [ones(1)], [[1e300]], "which float32 cannot hold"),
    "text": (nn.Tanh(), [ones(1)], [["1"]], "got <U1"),
    "kernel": (VL(nn.Conv1d(2, 2, 3)), [BATCH], [sequences([3, 2], 2)], "Conv1d.*at least 3 steps"),
    "no broadcast": (
        nn.Add(),
        [ones(2, 3), ones(2, 3)],
        [ones(2, 3), ones(1, 3)],
        r"Add\(\): expected entries of the same size on axis 0",
    ),
    "join": (
        nn.Join(0),
        [ones(2, 3), ones(1, 3)],
        [ones(2, 3), ones(2, 4)],
        "Join.*same size on axis 1",
    ),
    "other lengths": (
        VL(nn.Join()),
        [BATCH, BATCH],
        [BATCH, BATCH[::-1]],
        "Join.*sequences of the same lengths",
    ),
    "other total": (
        residual(nn.Narrow(0, 1, -1)),
        [sequences([4, 4], 2)],
        [BATCH],
        "Add.*sequences of the same lengths",
    ),
    "state rows": (
        VL(nn.GRU(2, 3)),
        [BATCH, ones(2, 1, 3)],
        [BATCH, ones(1, 1, 3)],
        "GRU: expected initial_h of shape",
    ),
    "other rows": (
        VL(nn.NarrowTable(1)),
        [BATCH, ones(2, 2)],
        [BATCH, ones(1, 2)],
        "one row per sequence",
    ),
    "bare array": (VL(nn.Tanh()), [BATCH], [BATCH[0]], r"For a batch of one, pass \[sequence\]"),
    "argument count": (nn.Tanh(), [ones(1)], [ones(1), ones(1)], "expected 1 argument"),
    "table size": (nn.Add(), [(ones(1), ones(1))], [(ones(1),)], "a table of 2 entries"),
}


@pytest.mark.parametrize("name", AT_RUN_TIME)
def test_at_run_time(name, backend, capfd):
    layer, right, wrong, message = AT_RUN_TIME[name]
    session = onnxseq.Session(onnxseq.export(layer, tuple(right)), backend)
    with pytest.raises(onnxseq.Error, match=message):
        session(*wrong)
    session(*right)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("make", "args", "message"),
    [
        (lambda: VL(VL(nn.Tanh())), (BATCH,), "cannot be nested"),
        (lambda: VL(nn.Replicate(2)), (BATCH,), "Replicate.*in front of time"),
        (lambda: VL(nn.PaddingReshape()), (BATCH,), "PaddingReshape.*in front of time"),
        (lambda: VL(nn.Mean(), last_only=True), (BATCH,), "pooled them already"),
        (lambda: VL(nn.Linear(3, 2)), ([ones(3), ones(3)],), "steps that are single numbers"),
        (
            lambda: VL(nn.Sequential(nn.Tanh(), nn.Linear(3, 2))),
            (BATCH,),
            "at 1: expected 3 features, got 2",
        ),
        (lambda: VL(nn.Tanh()), (ones(2, 3),), "expected a ragged batch"),
        (lambda: VL(nn.Tanh()), ([ones(2, 2), ones(2, 3)],), "steps of the same shape"),
        (
            lambda: VL(nn.Sequential(nn.Branch(nn.Mean(), nn.Tanh()), nn.Add())),
            (BATCH,),
            r"Replicate\(None\)",
        ),
        (lambda: nn.LSTM(2, 3), (BATCH,), "wrap the layer in VariableLength"),
        (lambda: nn.Narrow(0, 0), (np.ones(2, np.float16),), "got float16"),
        (lambda: nn.Narrow(2, 0), (ones(2, 2),), "an axis 2, got one of rank 2"),
        (lambda: nn.Narrow(0, 0.5), (ones(2),), "start to be an integer"),
        (lambda: nn.Embedding(4, 2), (ones(2),), "ids of type int32 or int64"),
        (lambda: nn.Linear(0, 2), (ones(2),), "in_features to be an integer of at least 1"),
        (lambda: nn.Tanh(), ones(2), r"as a tuple, such as \(x,\)"),
        (lambda: nn.Tanh, (ones(2),), r"write Tanh\(...\)"),
    ],
)
def test_when_the_graph_is_built(make, args, message):
    with pytest.raises(onnxseq.Error, match=message):
        onnxseq.export(make(), args)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([3, -1], "not negative"),
        ([1, 2], "add up to 3"),
        ([2**63 - 1, 2**63 - 1, 4], "add up to"),
        ([1.5, 0.5], "integer lengths"),
        ([[2]], "integer lengths"),
    ],
)
def test_ragged_checks_its_lengths(lengths, message):
    with pytest.raises(onnxseq.Error, match=message):
        Ragged(ones(2), lengths)


def test_a_model_edited_to_float16(backend):
    model = onnxseq.export(VL(nn.Narrow(0, 0)), (BATCH,))
    for port in (model.graph.input[0], model.graph.output[0]):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    with pytest.raises(onnxseq.Error, match=r"Narrow.*got float16"):
        onnxseq.Session(model, backend)


def test_a_model_with_an_edited_attribute(backend):
    model = onnxseq.export(VL(nn.LSTM(2, 3)), (BATCH,))
    next(a for a in model.graph.node[0].attribute if a.name == "direction").s = b"sideways"
    with pytest.raises(onnxseq.Error, match="LSTM: expected direction"):
        onnxseq.Session(model, backend)


def test_an_empty_batch_never_reaches_a_standard_lstm():
    text = "g (float[T, B, 1] x) => (float[T, 1, B, 1] y) { y = LSTM<hidden_size = 1>(x, W, W) }"
    with pytest.raises(onnxseq.Error, match="at least one row and one step"):
        onnxseq.Session(parse(text, W=ones(1, 4, 1)))(ones(3, 0, 1))


def test_nor_one_inside_a_function():
    text = """g (float[T, B, 1] x) => (float[T, 1, B, 1] y) { y = f.Layer(x, W) }
        <domain: "f", opset_import: ["": 21]> Layer (a, w) => (b) {
            b = LSTM<hidden_size = 1>(a, w, w) }"""
    with pytest.raises(onnxseq.Error, match="at least one row and one step"):
        onnxseq.Session(parse(text, imports=', "f": 1', W=ones(1, 4, 1)))(ones(3, 0, 1))


@pytest.mark.parametrize(
    "place",
    [
        "/src/core/reshape_helper.h:44 onnxruntime::Helper::Helper(const Shape&, bool)",
        r"D:\a\core\reshape_helper.h:44 onnxruntime::Helper::Helper",
    ],
)
def test_onnxruntimes_source_file_is_not_shown(place):
    error = RuntimeError(f"Status Message: {place} size(x) was false.")
    assert str(translate(error, "it failed")) == "it failed: Status Message: size(x) was false."


@pytest.mark.parametrize("content", [b"", b"not a model", None])
def test_a_file_that_is_no_model(content, tmp_path, backend):
    whole = onnxseq.export(nn.Linear(9, 9), (ones(9),)).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(whole[: len(whole) // 2] if content is None else content)
    with pytest.raises(onnxseq.Error, match=r"m\.onnx is not an ONNX model"):
        onnxseq.Session(tmp_path / "m.onnx", backend)


@pytest.mark.parametrize(
    ("last_calls", "message"), [("f.F0", "recurse"), ("Neg", "expand to more")]
)
def test_functions_that_expand_without_end(last_calls, message):
    text = "g (float[1] x) => (float[1] y) { y = f.F0(x) }"
    for i in range(40):
        callee = f"f.F{i + 1}" if i < 39 else last_calls
        text += '<domain: "f", opset_import: ["": 21, "f": 1]>'
        text += f"F{i} (a) => (c) {{ b = {callee}(a) c = {callee}(b) }}"
    with pytest.raises(onnxseq.Error, match=message):
        onnxseq.Session(parse(text, imports=', "f": 1'))


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "damaged"), ("[]", "damaged"), ('{"version": 2}', "a newer onnxseq")],
)
def test_damaged_metadata(text, message):
    model = onnxseq.export(nn.Tanh(), (ones(1),))
    model.metadata_props[0].value = text
    with pytest.raises(onnxseq.Error, match=message):
        onnxseq.Session(model)


def test_limits_on_nesting():
    table, layer = ones(1), nn.Tanh()
    for _ in range(99):
        table, layer = (table,), nn.Sequential(layer)
    assert layer(ones(1)) == pytest.approx(np.tanh(1))
    with pytest.raises(onnxseq.Error, match="layers nest more than 100 deep"):
        nn.Sequential(layer)
    with pytest.raises(onnxseq.Error, match="inputs nest more than 32 deep"):
        onnxseq.export(nn.Identity(), table)
