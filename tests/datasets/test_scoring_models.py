"""`onnxseq run` on the kinds of model that people have."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, assert_close, sequences
from support.scoring import (
    PADDED,
    TABLE,
    column,
    padded_states,
    random_ids,
    read_rows,
    runner,
    save_model,
    save_tokenizer,
    write_rows,
)

import onnxseq
from onnxseq import nn
from onnxseq.runtime.runner import Runner

IDS = [[], *random_ids(60)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows("in.parquet", [{"ids": ids} for ids in IDS])
    return runner(capsys)


@pytest.fixture
def feeds(monkeypatch):
    """What the model was given."""
    seen, run_all = [], Runner.run_all
    monkeypatch.setattr(Runner, "run_all", lambda self, x: seen.append(x) or run_all(self, x))
    return seen


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_tables_of_ragged_and_fixed_inputs(kind, run):
    model = ROOT / "models" / "stream.onnx"
    x, (h, c) = sequences([3, 0, 9, 1], 8), (sequences([2] * 4, n) for n in (4, 16))
    rows = zip(x, h, c, strict=True)
    write_rows(
        f"in.{kind}", [{"x0": a.tolist(), "h": b.tolist(), "c": d.tolist()} for a, b, d in rows]
    )
    run(f"{model} in.{kind} -o out.{kind} --column x1_0=h --column x1_1=c --column y1_1=cell")
    y, (last, cell) = onnxseq.Session(model, "reference")(x, (h, c))
    got = read_rows(f"out.{kind}")
    assert list(got[0]) == ["x0", "h", "c", "y0", "y1_0", "cell"]
    assert_close(column(got, "y0", 4), y)
    assert_close((column(got, "y1_0", 4), column(got, "cell", 16)), (list(last), list(cell)))


def test_batches_keep_to_the_budget(run, feeds):
    run(f"{ROOT}/models/tagger.onnx in.parquet -o out.parquet --column x=ids --batch-steps 25")
    ends = np.cumsum([len(batch["x_lengths"]) for batch in feeds[::-1]])
    batches = [batch["x_lengths"] for batch in feeds[-1 - list(ends).index(len(IDS)) :]]
    assert np.concatenate(batches).tolist() == [len(ids) for ids in IDS]
    assert all(lengths.sum() <= 25 or len(lengths) == 1 for lengths in batches)
    assert all(np.maximum([*a, b[0]], 1).sum() > 25 for a, b in pairwise(batches))
    assert max(map(max, batches)) > 25
    kind = pq.read_schema("out.parquet").field("y").type
    assert kind == pa.list_(pa.list_(pa.float32(), 17))


@pytest.mark.parametrize("steps", ["T", "32"], ids=["any steps", "fixed steps"])
def test_padding_goes_in_and_comes_off(steps, run, feeds):
    save_model(PADDED.replace("B, T", f"B, {steps}"))
    assert run("m.onnx in.parquet -o out.parquet --batch-steps 100").err == ""
    assert_close(column(read_rows("out.parquet"), "states", 3), map(padded_states, IDS))
    masks = [batch["attention_mask"] for batch in feeds[7:]]
    assert max(mask.size for mask in masks) <= 100
    assert any(mask.any() and not mask.all() and len(mask) > 1 for mask in masks)


@pytest.mark.parametrize(
    ("pool", "reduce"),
    [
        ("mean", np.mean),
        ("max", np.max),
        ("first", lambda x, _: x[0]),
        ("last", lambda x, _: x[-1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pooling_leaves_out_the_padding(pool, reduce, run):
    save_model(PADDED)
    expected = [reduce(padded_states(ids), 0) if ids else np.zeros(3) for ids in IDS]
    rows = [(ids + [7] * 30)[:30] for ids in IDS], [np.arange(30) < len(ids) for ids in IDS]
    pq.write_table(pa.table(list(map(pa.array, rows)), ["ids", "attention_mask"]), "own.parquet")
    for source in ("in.parquet", "own.parquet"):
        run(f"m.onnx {source} -o out.npz --pool {pool} --column total=")
        assert list(np.load("out.npz")) == ["states"]
        assert_close(np.load("out.npz")["states"], np.stack(expected))


def test_time_major_features_with_lengths(run, rng):
    save_model(
        """g (float[T, B, 3] x, int32[B] n) => (float[T, 2, B, 4] y, float[2, B, 4] h) {
            y, h = GRU<hidden_size = 4, direction = "bidirectional">(x, W, R, "", n) }""",
        W=rng.standard_normal((2, 12, 3), np.float32),
        R=rng.standard_normal((2, 12, 4), np.float32),
    )
    x = sequences([20, 1, 21, 22, 5], 3)
    write_rows("in.jsonl", [{"x": steps.tolist()} for steps in [*x, np.zeros(0)]])
    assert run("m.onnx in.jsonl -o out.parquet").err.endswith("lengths, so it is made from x\n")
    stock = onnxruntime.InferenceSession("m.onnx")
    y, h = zip(*(stock.run(None, {"x": s[:, None], "n": [len(s)]}) for s in x), strict=True)
    *got, empty = read_rows("out.parquet")
    assert_close(column(got, "y", 2, 4), [steps[:, :, 0] for steps in y])
    assert_close(column(got, "h", 4), [state[:, 0] for state in h])
    assert empty["y"] == []


LOOK_UP = "<int64[1] zero = {0}, int64[1] one = {1}> { rows = Gather(table, ids) "


@pytest.mark.parametrize(
    ("model", "alone", "note"),
    [
        (
            "(int64[B, T] ids, int64[B, T] mask) => (float[B, 3] y) @"
            "y = ReduceMean<keepdims = 0>(rows, one) }",
            lambda rows: rows.mean(axis=0),
            "",
        ),
        (
            "(int64[B, T] ids) => (float[B, T, T] y) @"
            'y = Einsum<equation = "bik,bjk->bij">(rows, rows) }',
            lambda rows: rows @ rows.T,
            "",
        ),
        (
            "(int64[B, T] ids) => (float[B, T, 3] y) @"
            "m = ReduceMean(rows, zero) y = Add(rows, m) }",
            lambda rows: 2 * rows,
            "rows of a batch affect each other",
        ),
        (
            "(int64[1, T] ids) => (float[1, T, 3] y) @ y = Neg(rows) }",
            np.negative,
            "takes no batches",
        ),
        ("(int64[T] ids) => (float[T, 3] y) @ y = Neg(rows) }", np.negative, ""),
    ],
    ids=["ignores its mask", "steps by steps", "mixes rows", "batch of one", "no batch axis"],
)
def test_a_row_gets_what_it_would_alone(model, alone, note, run):
    save_model("g " + model.replace("@", LOOK_UP))
    filled = [ids for ids in IDS if ids]
    write_rows("in.jsonl", [{"ids": ids} for ids in filled])
    for output in ("out.parquet", "out.jsonl"):
        said = run(f"m.onnx in.jsonl -o {output}").err
        assert note in said if note else not said
        got = [np.float32(row["y"]) for row in read_rows(output)]
        assert_close(got, [alone(TABLE[ids]) for ids in filled])


@pytest.mark.parametrize(
    ("result", "ending"),
    [
        ("int64[B] y", "y = ArgMax<axis = 1, keepdims = 0>(biased) }"),
        ("float[B, 3] y", "y = Identity(biased) }"),
    ],
    ids=["a label", "scores that are shut out"],
)
def test_results_that_hide_what_padding_does_get_none(result, ending, run, feeds):
    body = "mean = ReduceMean<keepdims = 0>(rows, one) biased = Add(mean, bias) " + ending
    head = f"g (int64[B, T] ids, int64[B, T] mask) => ({result}) "
    save_model(head + LOOK_UP + body, bias=np.float32([0, -1e9, 9]))
    write_rows("in.jsonl", [{"ids": [1] * 20}, {"ids": [2] * 21}])
    run("m.onnx in.jsonl")
    assert len(feeds[-1]["ids"]) == 1


def test_dynamic_quantisation_runs_each_row_alone(run):
    body = "q, scale, point = DynamicQuantizeLinear(rows) y = ArgMax<axis = 2, keepdims = 0>(q) }"
    save_model("g (int64[B, T] ids) => (int64[B, T] y) " + LOOK_UP + body)
    write_rows("in.jsonl", [{"ids": [1]}])
    assert "each row runs by itself" in run("m.onnx in.jsonl").err


def test_one_input_is_never_cut_by_anothers_mask(run):
    text = """g (int64[B, S] q, int64[B, S] q_mask, int64[B, T] d, int64[B, T] d_mask)
      => (float[B, S, 3] y, float[B, T, 3] z) { y = Gather(table, q) z = Gather(table, d) }"""
    write_rows("in.jsonl", [{"q": [1, 2, 3], "d": [4]}])
    for steps in "46":
        save_model(text.replace("B, S", "B, 4").replace("B, T", f"B, {steps}"))
        assert_close(np.float32(json.loads(run("m.onnx in.jsonl").out)["y"]), TABLE[[1, 2, 3, 0]])
        assert "whose padding" in run("m.onnx in.jsonl --pool mean", 2).err
    save_model(text)
    got = json.loads(run("m.onnx in.jsonl --pool last").out)
    assert_close(np.float32([got["y"], got["z"]]), TABLE[[3, 4]])
    write_rows("in.jsonl", [{"q": [1, 0], "q_mask": [1, 0], "d": [4, 5], "d_mask": [1, 1]}])
    assert "whose padding" in run("m.onnx in.jsonl --pool mean", 2).err


def test_rows_without_steps(run):
    save_model(
        """g (float[B, 2] x, string[B] name) => (float[B, 2] y, bool[B, 2] odd, string[B] same) {
            y = Neg(x) odd = IsNaN(x) same = Identity(name) }"""
    )
    rows = [{"x": [1, np.nan], "name": 'nan "%s"'}, {"x": [np.inf, 0.1], "name": "é"}]
    write_rows("in.jsonl", rows)
    assert run("m.onnx in.jsonl --column x=x").out.splitlines() == [
        json.dumps(rows[0])[:-1] + r', "y": [-1, NaN], "odd": [false, true], "same": "nan \"%s\""}',
        json.dumps(rows[1])[:-1]
        + r', "y": [-Infinity, -0.100000001], "odd": [false, false], "same": "\u00e9"}',
    ]


def test_a_model_that_combines_its_sequences_takes_one_batch(run):
    layer = nn.Sequential(nn.VariableLength(nn.Sum()), nn.Narrow(0, 0, 1))
    onnx.save(onnxseq.export(layer, (sequences([2, 1], 1),)), "m.onnx")
    assert "one whole batch in an .npz file" in run("m.onnx in.parquet --column x=ids", 2).err
    np.savez("in.npz", x=[[1.0], [2], [4]], x_lengths=[2, 1])
    assert run("m.onnx in.npz").out == '{"y": [[3]]}\n'


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_bad_rows_of_a_stock_model(kind, run):
    save_model(PADDED.replace("B, T", "B, 4"))
    given = [[1, 2], [3, -1], None, [20], [4, None], [1] * 5, [2.5], [1, 2], [6]]
    types = [[0, 1], [0, 0], [], [0], [0, 0], [0] * 5, [0], [1], [1]]
    rows = [{"ids": a, "token_type_ids": b} for a, b in zip(given, types, strict=True)]
    write_rows(f"in.{kind}", rows)
    unit, first = ("row", 0) if kind == "parquet" else ("line", 1)
    stopped = run(f"m.onnx in.{kind} -o out.{kind}", 2).err
    assert f"in.{kind}, {unit} {first + 1}, column ids: has an id below zero, -1" in stopped
    assert not Path(f"out.{kind}").exists()
    printed = run(f"m.onnx in.{kind} -o out.{kind} --skip-bad-rows --json")
    listed = json.loads(printed.out)["bad_rows"]
    assert [(bad[unit] - first, bad["column"]) for bad in listed] == [
        *((row, "ids") for row in range(1, 7)),
        (7, "token_type_ids"),
    ]
    causes = ["below zero", "null", "0 to 19, got 20", "null in it", "takes 4", "2.5", "ids has 2"]
    for cause, line in zip(causes, printed.err.splitlines(), strict=True):
        assert cause in line
    got = read_rows(f"out.{kind}")
    assert [row["ids"] for row in got] == given
    assert all(row["states"] is row["total"] is None for row in got[1:-1])
    assert_close(
        column(got[::8], "states", 3), [padded_states([1, 2], [0, 1]), padded_states([6], 1)]
    )


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_wrong_width(kind, run):
    onnx.save(onnxseq.export(nn.VariableLength(nn.Linear(2, 1)), (sequences([2], 2),)), "m.onnx")
    x = [[[1, 2]], [[1, 2], [3]], [], [[1e39, 0]], [[1, 2]]]
    write_rows(f"in.{kind}", [{"x": steps} for steps in x])
    said = run(f"m.onnx in.{kind} -o out.{kind} --skip-bad-rows").err
    assert "column x: expected shape [?, 2], got a list of 1 where one of 2 belongs" in said
    assert "column x: has the value 1e+39, which float32 cannot hold" in said
    y = [row["y"] for row in read_rows(f"out.{kind}")]
    assert y == [y[0], None, [], None, y[0]] and len(y[0]) == 1


def test_steps_of_any_width(run):
    onnx.save(onnxseq.export(nn.VariableLength(nn.Narrow(1, 1, 2)), (sequences([2], 4),)), "m.onnx")
    write_rows("in.jsonl", [[[1, 2, 3]], [], [[4, 5, 6, 7]]])
    assert run("m.onnx in.jsonl").out == '{"y": [[2, 3]]}\n{"y": []}\n{"y": [[5, 6]]}\n'


def test_threads_change_no_bit(run):
    save_model(PADDED)
    job = "m.onnx in.parquet --batch-steps 20"
    assert run(f"{job} --threads 5").out == run(job).out


@pytest.fixture
def tokenizer(run):
    save_tokenizer()
    save_model(PADDED)


@pytest.mark.parametrize("source", ["in.txt", "text", "in.jsonl", "in.parquet"])
def test_from_sentences_to_embeddings(source, run, tokenizer):
    texts = ["a b", "é z", "c c c c c"]
    if source in ("in.txt", "text"):
        Path(source).write_bytes("\r\n\r\n".join(texts).encode("utf-16"))
    else:
        write_rows(source, [{"text": text} for text in texts])
    said = run(f"m.onnx {source} -o out.parquet --tokenizer t.json --pool mean --normalize").err
    assert "cut 1 text(s) to 6 tokens" in said
    means = [padded_states(ids).mean(0) for ids in ([1, 3, 4, 2], [1, 6, 0, 2], [1, 5, 5, 5, 5, 2])]
    got = read_rows("out.parquet")
    assert [row["text"] for row in got] == texts
    assert_close(column(got, "states"), [mean / np.linalg.norm(mean) for mean in means])


def test_pairs_of_texts_and_bad_texts(run, tokenizer):
    write_rows("in.jsonl", [{"q": q, "d": "b c c c c"} for q in ("a", None, 7, "\ud800")])
    flags = "--column text=q --column text_pair=d --max-tokens 9 --skip-bad-rows"
    said = run(f"m.onnx in.jsonl -o out.jsonl --tokenizer t.json {flags}").err.splitlines()
    for cause, line in zip(["null", "a number where text", "Unicode"], said, strict=True):
        assert "column q: " in line and cause in line
    expected = padded_states([1, 3, 2, 4, 5, 5, 5, 5], [0, 0, 0, 1, 1, 1, 1, 1])
    assert_close(column(read_rows("out.jsonl")[:1], "states", 3), [expected])
