"""Tables as spreadsheets save them, files under the wrong name, and Parquet's rarer types."""

import csv
import decimal
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close
from support.scoring import (
    PADDED,
    column,
    padded_states,
    read_rows,
    runner,
    save_model,
    save_tokenizer,
    write_rows,
)

from onnxseq.datasets.places import locate
from onnxseq.datasets.read.chunks import MOST_BYTES
from onnxseq.datasets.read.sources import find_sources, read_chunks

TEXT_JOB = "--tokenizer t.json --column total="
ROWS = [{"id": "007", "text": 'a "b",;\n\té'}, {"id": "1.10", "text": "NA"}]
STATES = [padded_states([1, 3, 0, 6, 2]), padded_states([1, 0, 2])]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model(PADDED)
    save_tokenizer()
    return runner(capsys)


def table_text(rows, **dialect):
    csv.writer(text := io.StringIO(newline=""), **dialect).writerows(rows)
    return text.getvalue()


def chunks_of(path):
    return list(read_chunks(find_sources([locate(path)], True, print)))


def rows_in(path):
    return [json.loads(row) for chunk in chunks_of(path) for row in chunk.as_objects()]


@pytest.mark.parametrize(
    ("name", "delimiter", "encoding", "start", "flags"),
    [
        ("in.csv", ",", "utf-8", "", ""),
        ("in.CSV", ";", "utf-8-sig", ";\r\n", ""),
        ("in.csv", "|", "cp1252", "sep=|\r\n", "--encoding cp1252"),
        ("in.tab", "\t", "utf-16", "", ""),
    ],
)
def test_a_table_as_spreadsheets_save_it(name, delimiter, encoding, start, flags, run):
    rows = [ROWS[0], ROWS[0].values(), ["", ""], ROWS[1].values()]
    Path(name).write_bytes((start + table_text(rows, delimiter=delimiter)).encode(encoding))
    printed = run(f"m.onnx {name} -o out.parquet {TEXT_JOB} {flags}")
    assert "2 rows, without 1 blank line(s)" in printed.out
    assert pq.read_table("out.parquet", columns=list(ROWS[0])).to_pylist() == ROWS
    assert_close(column(read_rows("out.parquet"), "states", 3), STATES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", 'id, Text, n\n007, "a, b, ""c"", ", 1\n8,é , 2\n'),
        ("in.tsv", 'id;TEXT\n007;"a, b, ""c"", "\n8;é \n'),
    ],
)
def test_a_table_as_people_type_it(name, content, run):
    Path(name).write_text(content, "utf-8")
    run(f"m.onnx {name} -o out.parquet {TEXT_JOB}")
    rows = read_rows("out.parquet")
    assert [[*row.values()][:2] for row in rows] == [["007", 'a, b, "c", '], ["8", "é "]]
    assert_close(column(rows, "states", 3), map(padded_states, [[1, 0, 0, 0, 2], [1, 6, 2]]))


cells = st.text('a ,;"\t\r\né', max_size=6)


@given(
    st.lists(st.tuples(cells, st.just("x"), cells), max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_pythons_csv_writes_is_read_back(tmp_path, rows, delimiter, quoting):
    text = table_text(["abc", *rows], delimiter=delimiter, quoting=quoting)
    (path := tmp_path / "in.csv").write_bytes(text.encode())
    assert rows_in(str(path)) == [dict(zip("abc", row, strict=True)) for row in rows]


def test_quotes_that_are_only_text_swallow_no_rows(run):
    texts = ['"Well, a', "b", 'said c"', '"a" or "b"', '5" wide']
    Path("in.tsv").write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert [row["text"] for row in rows_in("in.tsv")] == texts


def test_bad_rows_of_a_table_are_named_by_line(run):
    lines = ["n,ids", '"two\nlines","[1, 2]"', '2,"[3', "3,[4],5", "4,four", "5,[]", "é,[1]"]
    Path("in.csv").write_bytes("\n".join(lines).encode("cp1252"))
    facts = json.loads(run("m.onnx in.csv -o out.jsonl --skip-bad-rows --json").out)
    causes = {4: "stray quote", 5: "has 3 cell(s)", 6: "got 'four'", 8: "--encoding"}
    assert [bad["line"] for bad in facts["bad_rows"]] == list(causes)
    assert all(causes[bad["line"]] in bad["problem"] for bad in facts["bad_rows"])
    assert_close(column(read_rows("out.jsonl")[::4], "states", 3), map(padded_states, [[1, 2], []]))


def test_blank_lines_are_counted(run):
    Path("in.txt").write_text("\na\n \nb\n\n")
    assert json.loads(run(f"m.onnx in.txt -o o.jsonl --json {TEXT_JOB}").out)["blank_lines"] == 3
    assert "left out 3 blank line(s)" in run(f"m.onnx in.txt {TEXT_JOB}").err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.txt", '{"text": "a"}\n', "holds JSON Lines, not plain text"),
        ("in.txt", "id\ttext\n1\ta\n", "starts with a table's header"),
        ("in.json", '[{"text": "a"}, {"text": "b"}]', "holds one JSON array"),
        ("in.json", '["a", "b"]', "holds one JSON array"),
        ("in.json", '[\n  {"text": "a"}\n]', "holds one JSON array"),
        ("in.csv", "a b\nc\n", "first row must name its columns"),
        ("in.csv", "Report,\n,\nid,text\n1,a\n", "Line 3 looks like the header"),
        ("in.csv", "# Exported today\nid;text\n1;a\n", "Line 2 looks like the header"),
        ("in.csv", "text,text\na,b\n", "two columns named text"),
        ("in.zip", None, "zip archive, so unpack it first"),
    ],
)
def test_a_file_that_is_not_what_its_name_says(name, content, message, run):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("in.txt", "a")
    if content:
        Path(name).write_text(content)
    assert message in run(f"m.onnx {name} {TEXT_JOB}", 2).err


@pytest.mark.parametrize("kind", [pa.binary(), pa.string_view(), pa.large_string()], ids=str)
def test_text_of_any_type_beside_plain_text(kind, run):
    write_rows("a.parquet", [{"text": ROWS[0]["text"]}])
    pq.write_table(pa.table({"text": pa.array([ROWS[1]["text"]], kind)}), "b.parquet")
    run(f"m.onnx a.parquet b.parquet -o out.parquet {TEXT_JOB}")
    assert_close(column(read_rows("out.parquet"), "states", 3), STATES)


def test_decimals_are_never_rounded_to_floats(run):
    write_rows("a.parquet", [{"ids": [1], "price": decimal.Decimal("12345678901234567.89")}])
    write_rows("b.parquet", [{"ids": [1], "price": 0.5}])
    for output in ("out.parquet", "out/"):
        assert "would round" in run(f"m.onnx a.parquet b.parquet -o {output}", 2).err


def test_old_timestamps_keep_their_nanoseconds(run):
    table = pa.table({"ids": [[1], [2]], "at": pa.array([1000, 1001], pa.timestamp("ns"))})
    pq.write_table(table, "in.parquet", 1, use_deprecated_int96_timestamps=True)
    run("m.onnx in.parquet -o out.parquet")
    assert pq.read_table("out.parquet")["at"].equals(table["at"])


@pytest.mark.parametrize("as_categories", [False, True])
def test_long_texts_that_repeat_keep_to_a_chunks_bound(as_categories, run):
    texts = pa.DictionaryArray.from_arrays(np.arange(2000) % 2, ["a" * 20_000, "b" * 20_000])
    pq.write_table(pa.table({"text": texts}), "in.parquet", store_schema=as_categories)
    sizes = [chunk.table["text"].cast(pa.string()).nbytes for chunk in chunks_of("in.parquet")]
    assert max(sizes) <= MOST_BYTES and sum(sizes) > 2000 * 20_000
