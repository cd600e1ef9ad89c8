"""A damaged data set is scored as it now reads, or refused with our error."""

import gzip
import json
import warnings
from pathlib import Path

import pytest
from support import assert_close
from support.fuzzing import examples, mutated
from support.scoring import PADDED, column, padded_states, read_rows, save_model, save_tokenizer

import onnxseq

IDS = b'{"ids": [1, 2], "n": 1.5}\n{"ids": [3], "n": {"a": ["\xc3\xa9"]}}\n{"ids": [19, 0, 4]}\n'
FILES = {
    "ids.jsonl": IDS,
    "ids.jsonl.gz": IDS,
    "ids.csv": b'ids,note\r\n"[1, 2]","a ""b""\nc"\r\n[3],7\r\n',
    "texts.tsv": b"n\ttext\n1\ta b\n2\t\xc3\xa9 c\n",
    "texts.jsonl": b'{"text": "a b", "n": 1}\n{"text": "\\u00e9 c", "n": 2}\n',
    "texts.txt": b"a b\n\n\xc3\xa9 c\r\nb",
}


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(PADDED)
    save_tokenizer()


@pytest.mark.parametrize("more", [r'"\ud800": 1', r'"a": {"\ud800": 1}', r'"a": ["\ud800"]'])
def test_half_a_character_is_kept_in_json_and_refused_in_parquet(more):
    Path("in.jsonl").write_text(line := f'{{"ids": [1], {more}}}')
    with pytest.raises(onnxseq.Error, match="Write JSON Lines instead"):
        onnxseq.run("m.onnx", "in.jsonl", "out.parquet")
    onnxseq.run("m.onnx", "in.jsonl", "out.jsonl")
    assert read_rows("out.jsonl")[0].items() > json.loads(line).items()


@pytest.mark.parametrize("name", FILES)
def test_a_mutated_file_is_scored_or_is_an_error(name, rng):
    options = {"tokenizer": "t.json"} if name.startswith("texts") else {}
    refused = 0
    for index in range(examples(12)):
        content, is_zipped = FILES[name], name.endswith(".gz")
        content = gzip.compress(content, mtime=0) if is_zipped else content
        Path(name).write_bytes(content := mutated(content, rng, is_text=not is_zipped))
        output, skips = Path(("out.jsonl", "out.parquet")[index % 2]), index % 4 > 1
        output.unlink(missing_ok=True)
        try:
            with warnings.catch_warnings(action="ignore"):
                onnxseq.run("m.onnx", name, output, threads=1, skip_bad_rows=skips, **options)
        except onnxseq.Error:
            refused += 1
            assert not output.exists()
            continue
        if name == "ids.jsonl" and not skips:
            given = [json.loads(line)["ids"] for line in content.splitlines() if line.strip()]
            assert_close(column(read_rows(output), "states", 3), list(map(padded_states, given)))
    assert refused
