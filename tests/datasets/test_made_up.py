"""Inputs that the rows lack, and limits that a model does not state: right, or said aloud."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import assert_close
from support.scoring import (
    PADDED,
    TABLE,
    column,
    padded_states,
    read_rows,
    runner,
    save_model,
    save_tokenizer,
    write_rows,
)

import onnxseq

# As PADDED, with one score for a row.
RERANKER = PADDED.replace("float[B, T, 3] states, float[B, 3] total", "float[B, 1] score").replace(
    "states = Add(rows, wide)", "score = ReduceSum(total, one)"
)
POSITIONED = """g (int64[B, T] ids, int64[B, T] attention_mask, int64[B, T] position_ids)
  => (float[B, T, 3] y) {
    words = Gather(table, ids)  at = Gather(places, position_ids)  y = Add(words, at) }"""
LIMITED = """g (int64[B, T] ids) => (float[B, T, 3] y) <int64[1] zero = {0}> {
    words = Gather(table, ids)  steps = Shape<start = 1>(ids)
    at = Slice(places, zero, steps, zero)  y = Add(words, at) }"""
PLACES = np.random.default_rng(1).standard_normal((18, 3)).astype(np.float32)
PAIR_SCORE = (TABLE[[1, 3, 2, 4, 5]] * TABLE[[0, 0, 0, 2, 2]]).sum(keepdims=True)[0]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_tokenizer()
    return runner(capsys)


def result(printed, name):
    return np.float32(json.loads(printed.out)[name])


def test_the_job_says_what_it_read_and_made_up(run):
    save_model(PADDED)
    write_rows("in.jsonl", [{"words": [1, 2]}])
    job = "m.onnx in.jsonl --column ids=words"
    made_up = {"attention_mask": "from the length of ids", "token_type_ids": "zeros"}
    facts = json.loads(run(f"{job} -o out.jsonl --json").out)
    assert (facts["read"], facts["made_up"]) == ({"ids": "words"}, made_up)
    words = "read words as ids; made up attention_mask (from the length of ids), token_type_ids"
    assert words in run(f"{job} -o out.jsonl").out and words in run(job).err


def test_half_of_a_pair_is_never_scored_unasked(run):
    save_model(RERANKER)
    write_rows("in.jsonl", [{"query": "a", "passage": "b c"}])
    job, both = (
        "m.onnx in.jsonl --tokenizer t.json",
        "--column text=query --column text_pair=passage",
    )
    for flags in ("", "--column text=query", "--column text=passage"):
        assert both in run(f"{job} {flags}", 2).err
    assert_close(result(run(f"{job} {both}"), "score"), PAIR_SCORE)
    assert "warning" not in run(f"{job} --column text=query --column text_pair=").err
    write_rows("in.jsonl", [{"frage": "a", "absatz": "b c"}])
    assert "column absatz is not read" in run(f"{job} --column text=frage").err


def test_the_types_of_a_pair_of_ids(run):
    save_model(RERANKER)
    write_rows("in.jsonl", [{"ids": [1, 3, 2, 4, 5]}])
    assert "warning: token_type_ids is made up as zeros" in run("m.onnx in.jsonl").err
    printed = run("m.onnx in.jsonl --tokenizer t.json")
    assert "warning" not in printed.err
    assert_close(result(printed, "score"), PAIR_SCORE)


@pytest.mark.parametrize("mask", [[0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 1, 0]], ids=str)
def test_positions_do_not_count_padding(mask, run):
    save_model(POSITIONED, places=PLACES[:16])
    write_rows("in.jsonl", [{"ids": [7] * 4, "attention_mask": mask}])
    assert_close(result(run("m.onnx in.jsonl"), "y")[np.bool(mask)], TABLE[7] + PLACES[:2])


def test_positions_that_start_late(run):
    write_rows("in.jsonl", [{"ids": [7, 8]}])
    save_model(POSITIONED, places=PLACES)
    assert "often counts from 2" in run("m.onnx in.jsonl").err
    save_model(POSITIONED, places=PLACES * (np.arange(18) != 1)[:, None])
    assert_close(result(run("m.onnx in.jsonl"), "y"), TABLE[[7, 8]] + PLACES[2:4])


def test_normalising_one_score(run):
    save_model(RERANKER)
    write_rows("in.jsonl", [{"ids": [1], "token_type_ids": [0]}])
    with pytest.warns(UserWarning, match="single score") as caught:
        summary = onnxseq.run("m.onnx", "in.jsonl", "out.jsonl", normalize=True)
    assert summary.warnings == [str(caught[0].message)] and caught[0].filename == __file__


@pytest.mark.parametrize("flags", ["", "--max-tokens 500"])
@pytest.mark.parametrize("model", [LIMITED, POSITIONED], ids=["sliced", "gathered"])
def test_the_models_limit_is_known_before_the_job(model, flags, run):
    save_model(model, places=PLACES[:16])
    save_tokenizer(most=None)
    Path("in.txt").write_text("a " * 99)
    printed = run(f"m.onnx in.txt --tokenizer t.json {flags}")
    assert "takes at most 16 tokens" in printed.err.splitlines()[0]
    assert_close(result(printed, "y"), TABLE[[1, *[3] * 14, 2]] + PLACES[:16])


def test_a_text_that_cannot_be_cut_is_a_bad_row(run):
    save_model(PADDED)
    save_tokenizer(strategy="OnlySecond")
    write_rows("in.jsonl", [{"text": text, "text_pair": "b"} for text in ("a", "a " * 9, "c")])
    job = "m.onnx in.jsonl --tokenizer t.json -o out.jsonl"
    assert "line 2, column text, text_pair: the tokenizer failed" in run(job, 2).err
    run(f"{job} --skip-bad-rows")
    rows = read_rows("out.jsonl")
    assert rows.pop(1)["states"] is None
    expected = [padded_states([1, word, 2, 4], [0, 0, 0, 1]) for word in (3, 5)]
    assert_close(column(rows, "states", 3), expected)
