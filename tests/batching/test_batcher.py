"""Rows of arrays in and out, with no files. tests/datasets has the many kinds of model."""

import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, assert_close, parse
from support.scoring import PADDED, TABLE, padded_states, random_ids

from onnxseq import Ragged
from onnxseq.analysis.roles import roles_for_rows
from onnxseq.batching.batcher import Batcher, Fault
from onnxseq.batching.cells import Cells
from onnxseq.batching.inputs import bind_inputs
from onnxseq.model.signature import leaves
from onnxseq.runtime.runner import Runner


def prepared(text, *given, table=TABLE):
    model = parse(text, table=table)
    runner = Runner(model, threads=1)
    inputs = bind_inputs(model, roles_for_rows(model), dict.fromkeys(given, 1))
    return Batcher.of(model, runner, inputs, list(leaves(runner.signature.outputs))), runner


def cells(rows, dtype=np.int64):
    batch = Ragged.from_sequences(rows)
    return Cells.ragged(batch.values.astype(dtype), batch.lengths)


def test_rows_keep_their_order_and_a_refused_one_is_left_out():
    batcher, runner = prepared(PADDED, "ids")
    batcher = pickle.loads(pickle.dumps(replace(batcher, batch_steps=60)))
    ids, refused = random_ids(30), {}
    columns = {"ids": cells([*ids[:9], [3, 20], *ids[9:]])}
    states = batcher.run(runner, columns, np.arange(31), refused.__setitem__)["states"]
    assert refused == {9: Fault("ids", "expected ids from 0 to 19, got 20")}
    assert_close(list(Ragged(states.values, states.shapes[:, 0])), map(padded_states, ids))


def test_faults_that_the_model_would_not_notice():
    batcher, _ = prepared(PADDED.replace("B, T", "B, 3"), "ids", "token_type_ids")
    columns = {
        "ids": cells([[1], [-1], [1] * 4, [1, 2]]),
        "token_type_ids": cells([[0], [0], [0] * 3, [0]]),
    }
    found = dict(reversed(list(batcher.faults(columns, {"ids": "words"}))))
    assert found == {
        1: Fault("ids", "has an id below zero, -1"),
        2: Fault("ids", "has 4 steps, and the model takes 3", 3),
        3: Fault("token_type_ids", "has 1 steps, but words has 2"),
    }


def test_padding_that_reaches_a_tiny_result_is_noticed():
    text = """g (int64[B, T] ids, int64[B, T] mask) => (float[B, 3] y) <int64[1] one = {1}> {
        rows = Gather(table, ids)  y = ReduceMean<keepdims = 0>(rows, one) }"""
    assert prepared(text, "ids", table=TABLE * 1e-7)[0].sharing == "same shape"


@pytest.mark.parametrize(
    ("name", "kind", "real", "padding"),
    [("mask", "int64", 1, 0), ("padding_mask", "bool", 0, 1), ("bias", "float", 0, -1e9)],
)
def test_pooling_reads_a_mask_of_each_polarity(name, kind, real, padding):
    weights = "w = Add(scores, bias) p = Softmax(w)" if name == "bias" else "p = Identity(scores)"
    text = f"""g (int64[B, T] ids, {kind}[B, T] {name}) => (float[B, T, 3] y, float[B, T] p)
      <int64[1] two = {{2}}> {{
        y = Gather(table, ids)  scores = ReduceSum<keepdims = 0>(y, two)  {weights} }}"""
    batcher, runner = prepared(text, "ids", name)
    batcher = replace(batcher, outputs=[batcher.outputs[0].reduced("mean", False)])
    mask = cells([[padding, real, real], [real, padding, padding]], batcher.inputs[1].dtype)
    columns = {"ids": cells([[1, 2, 3], [4, 5, 6]]), name: mask}
    pooled = batcher.run(runner, columns, np.arange(2), pytest.fail)["y"].values
    assert_close(pooled, np.stack([TABLE[[2, 3]].mean(0), TABLE[4]]))


def test_no_message_names_a_flag():
    for path in (ROOT / "onnxseq" / "batching").glob("*.py"):
        assert not re.search(r"--[a-z]", path.read_text()), path
