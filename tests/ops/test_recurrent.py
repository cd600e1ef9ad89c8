"""The recurrent layers against PyTorch and onnxruntime, and in chunks."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support import BACKENDS, assert_close, node_model, numbers, parse, sequences
from support.recurrences import KINDS, LENGTHS, state_for
from support.torch_twins import run_packed, to_numpy, twin

import onnxseq
from onnxseq import nn
from onnxseq.graph.emit import inline_bodies
from onnxseq.ops import rnn

SHAPES = [{}, {"bidirectional": True, "num_layers": 2}, {"bias": False, "bidirectional": True}]


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("cell", "kind"), KINDS, ids=str)
def test_matches_pytorch(cell, kind, shape, with_state, rng):
    options = kind | shape
    layer = getattr(nn, cell)(5, 7, return_state=with_state, **options)
    module, sessions = twin(cell, layer, 5, 7, **options), None
    for lengths in (LENGTHS, [4, 4, 4], [6], [5, 4, 5]):
        batch = sequences(lengths, 5)
        args = (batch, state_for(cell, options, len(batch), 7, rng)) if with_state else (batch,)
        if sessions is None:
            model = onnxseq.export(nn.VariableLength(layer), args)
            sessions = [onnxseq.Session(model, backend) for backend in BACKENDS]
        expected = to_numpy(run_packed(module, *args))
        for session in sessions:
            assert_close(session(*args), expected if with_state else expected[0])


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_final_state_without_an_initial_one(cell, backend):
    layer, batch = (
        getattr(nn, cell)(5, 7, bidirectional=True, return_state=True),
        sequences(LENGTHS, 5),
    )
    got = onnxseq.Session(onnxseq.export(nn.VariableLength(layer), (batch,)), backend)(batch)
    assert_close(got, to_numpy(run_packed(twin(cell, layer, 5, 7, bidirectional=True), batch)))


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_reverse_is_forward_on_reversed_steps(cell, backend):
    layer, batch = getattr(nn, cell)(5, 7, reverse=True), sequences(LENGTHS, 5)
    forward = to_numpy(run_packed(twin(cell, layer, 5, 7), [s[::-1].copy() for s in batch])[0])
    got = onnxseq.Session(onnxseq.export(nn.VariableLength(layer), (batch,)), backend)(batch)
    assert_close(got, [y[::-1] for y in forward])


def test_gru_that_resets_first_matches_onnxruntimes(backend):
    layer, batch = (
        nn.GRU(5, 7, bidirectional=True, linear_before_reset=False),
        sequences(LENGTHS, 5),
    )
    standard = onnxseq.Session(
        parse(
            """g (float[T, 1, 5] x) => (float[T, 2, 1, 7] y) {
                y = GRU<hidden_size = 7, direction = "bidirectional">(x, W_l0, R_l0, B_l0) }""",
            **layer.weights(),
        ),
        "portable",
    )
    got = onnxseq.Session(onnxseq.export(nn.VariableLength(layer), (batch,)), backend)(batch)
    assert_close(got, [standard(s[:, None]).reshape(-1, 14) for s in batch])


@pytest.mark.parametrize(("cell", "kind"), KINDS, ids=str)
def test_a_stream_in_chunks_equals_the_whole(cell, kind, backend, rng):
    options = kind | {"num_layers": 2}
    layer = getattr(nn, cell)(5, 7, return_state=True, **options)
    batch, state = sequences([11, 2, 0, 6], 5), state_for(cell, options, 4, 7, rng)
    session = onnxseq.Session(onnxseq.export(nn.VariableLength(layer), (batch, state)), backend)
    whole, final = session(batch, state)
    chunks, carried = [], state
    for start in range(0, 16, 4):  # Sequences run out, and then get empty chunks.
        y, carried = session([s[start : start + 4] for s in batch], carried)
        chunks.append(y)
    assert_close([np.concatenate(parts) for parts in zip(*chunks, strict=True)], whole)
    assert_close(carried, final)
    assert_close(
        np.asarray(final[0] if cell == "LSTM" else final)[2],
        np.asarray(state[0] if cell == "LSTM" else state)[2],
        0,
    )


@pytest.mark.parametrize("shape", [(6, 5), (3, 6, 5), (0, 6, 5), (3, 0, 5), (0, 5)])
def test_outside_variable_length_a_batch_has_equal_lengths(shape, backend, rng):
    layer, x = nn.LSTM(5, 7, bidirectional=True, return_state=True), numbers(rng, shape)
    state = tuple(numbers(rng, (*shape[:-2], 2, 7)) for _ in "hc")
    y, final = onnxseq.Session(onnxseq.export(layer, (x, state)), backend)(x, state)
    assert y.shape == (*shape[:-1], 14)
    if x.size == 0:
        assert_close(final, state, 0)
        return
    module = twin("LSTM", layer, 5, 7, bidirectional=True)
    steps, ends = to_numpy(
        run_packed(module, x.reshape(-1, 6, 5), tuple(s.reshape(-1, 2, 7) for s in state))
    )
    assert_close(y, np.reshape(steps, y.shape))
    assert_close(final, [end.reshape(state[0].shape) for end in ends])


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_a_saturated_state_does_not_cross_a_gap(cell, backend):
    """Open gates let an LSTM's cell grow with every step."""
    layer = getattr(nn, cell)(2, 3)
    layer.set_weights({"B_l0": np.full_like(layer.weights()["B_l0"], 20)})
    batch = sequences([3000, 2900, 3, 2, 1], 2)
    got = onnxseq.Session(onnxseq.export(nn.VariableLength(layer), (batch,)), backend)(batch)
    assert_close(got[2:], to_numpy(run_packed(twin(cell, layer, 2, 3), batch[2:])[0]))


def test_a_final_cell_outlasts_long_padding(backend):
    layer, batch = nn.LSTM(2, 3, bidirectional=True, return_state=True), sequences([3, 5000], 2)
    _, (_, c) = onnxseq.Session(onnxseq.export(nn.VariableLength(layer), (batch,)), backend)(batch)
    assert_close(
        c, to_numpy(run_packed(twin("LSTM", layer, 2, 3, bidirectional=True), batch)[1][1])
    )


@pytest.mark.parametrize(("cell", "kind"), [("LSTM", {"proj_size": 3}), ("GRU", {})], ids=str)
def test_states_follow_their_sequences_through_groups_of_lengths(cell, kind, rng):
    """The lengths are too far apart to pad together. One sequence holds a NaN."""
    options, lengths = kind | {"bidirectional": True}, [2, 0, 48, 200, 60, *[1, 0, 2] * 40]
    layer, batch = getattr(nn, cell)(2, 7, return_state=True, **options), sequences(lengths, 2)
    state = state_for(cell, options, len(batch), 7, rng)
    model = onnxseq.export(nn.VariableLength(layer), (batch, state))
    y, final = onnxseq.Session(model, "reference")(batch, state)
    batch[0][1, 0] = np.nan
    inlined = inline_bodies(model)
    assert "If" not in {node.op_type for node in inlined.graph.node}
    for form in (model, inlined):
        got, got_final = onnxseq.Session(form, "portable")(batch, state)
        assert_close(got[1:], y[1:])
        pairs = zip(got_final, final, strict=True) if cell == "LSTM" else [(got_final, final)]
        for a, b in pairs:
            assert_close(a[1:], b[1:])


@pytest.mark.parametrize(
    "operator", [rnn.LSTM(final_state=True), rnn.LSTM(save=True), rnn.RNN(activation="relu")]
)
def test_no_tensor_of_a_body_outgrows_the_real_steps(operator, tmp_path, rng):
    lengths, hidden = np.array([100, *[1] * 400]), 8
    x, weights = numbers(rng, (500, hidden)), numbers(rng, (1, operator.gates * hidden, hidden))
    model, feeds = node_model(operator, x, lengths, weights, weights)
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_text())
    largest = max(int(event["args"].get("output_size", 0)) for event in events)
    assert x.nbytes <= largest < 20 * x.nbytes  # Padded, x itself would be 80 times as large.


def test_each_sequences_row_may_hold_a_batch(backend, rng):
    layer = nn.GRU(5, 7, num_layers=2, return_state=True)
    x, state, batch = numbers(rng, (2, 3, 4, 5)), numbers(rng, (2, 3, 2, 7)), sequences([1, 2], 1)
    net = nn.VariableLength(nn.Sequential(nn.NarrowTable(1, 2), layer))
    session = onnxseq.Session(onnxseq.export(net, (batch, x, state)), backend)
    got = session(batch, x, state)
    assert_close(got, [np.stack(parts) for parts in zip(*map(layer, x, state), strict=True)])
    with pytest.raises(onnxseq.Error, match="a state for each sequence"):
        session(batch, x, state[:, :2])
