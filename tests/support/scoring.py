"""What the tests of `onnxseq run` on data sets share."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq

from onnxseq.cli import main
from support import parse

TABLE = np.random.default_rng(0).standard_normal((20, 3)).astype(np.float32)

# A stock padded model: each step's row of TABLE, plus the sum of its sequence's rows.
PADDED = """g (int64[B, T] ids, int64[B, T] attention_mask, int64[B, T] token_type_ids)
  => (float[B, T, 3] states, float[B, 3] total) <int64[1] one = {1}, int64[1] two = {2}> {
    shifted = Add(token_type_ids, token_type_ids)  types = Gather(table, shifted)
    words = Gather(table, ids)  rows = Mul(words, types)
    mask = Cast<to = 1>(attention_mask)  column = Unsqueeze(mask, two)  real = Mul(rows, column)
    total = ReduceSum<keepdims = 0>(real, one)  wide = Unsqueeze(total, one)
    states = Add(rows, wide) }"""


def padded_states(ids, types=0):
    rows = TABLE[np.array(ids, int)] * TABLE[2 * np.array(types, int)]
    return rows + rows.sum(axis=0)


def save_model(text, path="m.onnx", **weights):
    onnx.save(parse(text, **({"table": TABLE} if "table" in text else {}), **weights), path)


def save_tokenizer(most=6, strategy="LongestFirst"):
    """It pads and cuts, as those of sentence-transformers do."""
    words = {word: number for number, word in enumerate(["?", "<", ">", "a", "b", "c", "é"])}
    start, end = ({"SpecialToken": {"id": mark, "type_id": 0}} for mark in "<>")
    first, second = ({"Sequence": {"id": name, "type_id": n}} for n, name in enumerate("AB"))
    padding = {"strategy": {"Fixed": 12}, "direction": "Right", "pad_to_multiple_of": None}
    made = {  # Spelled out, since each version of tokenizers builds one in its own way.
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "?"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first, end],
            "pair": [start, first, end, second],
            "special_tokens": {m: {"id": m, "ids": [words[m]], "tokens": [m]} for m in "<>"},
        },
        "padding": padding | {"pad_id": 0, "pad_type_id": 0, "pad_token": "?"},
        "truncation": most and {"max_length": most, "strategy": strategy, "stride": 0},
    }
    Path("t.json").write_text(json.dumps(made))


def write_rows(path, rows, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), path, **options)
    else:
        Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    if Path(path).is_dir():
        return [row for part in sorted(Path(path).glob("part-*")) for row in read_rows(part)]
    if str(path).endswith(".parquet"):
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def column(rows, name, *step):
    return [np.float32(row[name]).reshape(-1, *step) for row in rows]


def random_ids(count, longest=30, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 20, n).tolist() for n in rng.integers(0, longest, count)]


def runner(capsys):
    def run(arguments, status=0):
        """What `onnxseq run` prints, on both streams."""
        got = main(["run", "--threads", "1", *shlex.split(arguments)])
        printed = capsys.readouterr()
        assert got == status, printed.err
        return printed

    return run
