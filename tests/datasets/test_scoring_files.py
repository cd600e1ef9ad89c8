"""`onnxseq run` on files and folders: what is kept, what is refused, and jobs that are killed."""

import datetime
import decimal
import gzip
import hashlib
import json
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, run_python
from support.scoring import (
    PADDED,
    column,
    padded_states,
    random_ids,
    read_rows,
    runner,
    save_model,
    save_tokenizer,
    write_rows,
)

from onnxseq.datasets import wiring
from onnxseq.datasets.journal import Journal
from onnxseq.datasets.read import lines, parquet
from onnxseq.datasets.write import json_lines
from onnxseq.files import stamp

IDS = random_ids(40)
ROWS = [{"n": n, "ids": ids} for n, ids in enumerate(IDS)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for reader in (lines, parquet):
        monkeypatch.setattr(reader, "MOST_ROWS", 8)
    save_model(PADDED)
    return runner(capsys)


def assert_scored(path, rows=ROWS):
    got = read_rows(path)
    assert [{name: row[name] for name in rows[0]} for row in got] == rows
    assert_close(column(got, "states", 3), [padded_states(row["ids"]) for row in rows])


@pytest.mark.parametrize("source", ["parquet", "jsonl"])
@pytest.mark.parametrize("target", ["parquet", "jsonl"])
def test_from_each_format_to_each(source, target, run):
    write_rows(f"in.{source}", ROWS)
    assert "40 rows" in run(f"m.onnx in.{source} -o out.{target}").out
    assert_scored(f"out.{target}")
    assert sorted(map(str, Path().iterdir())) == [f"in.{source}", "m.onnx", f"out.{target}"]


@pytest.mark.parametrize("group", [1, 1000])
@pytest.mark.parametrize(
    "kind", [pa.list_(pa.int32()), pa.large_list(pa.uint8()), pa.list_(pa.float64())], ids=str
)
def test_parquet_as_people_save_it(kind, group, run):
    pq.write_table(pa.table({"n": range(40), "ids": pa.array(IDS, kind)}), "in", group)
    run("m.onnx in -o out.jsonl.gz")
    Path("out").write_bytes(gzip.decompress(Path("out.jsonl.gz").read_bytes()))
    assert_scored("out")


def test_other_parquet_columns_stay_as_they_are(run):
    table = pa.table(
        {
            "ids": [[1], [2, 3]],
            "when": pa.array([1, None], pa.timestamp("ns", "UTC")),
            "price": [decimal.Decimal("0.10"), None],
            "label": pa.array(["a", "b"]).dictionary_encode(),
            "big": pa.array([2**64 - 1, 0], pa.uint64()),
            "a.b": [{"c": [b"\xff"]}, None],
        },
        metadata={"owner": "me", "org.apache.spark.sql.parquet.row.metadata": "{}"},
    )
    pq.write_table(table, "in.parquet")
    run("m.onnx in.parquet -o out.parquet")
    got = pq.read_table("out.parquet")
    assert got.select(table.column_names).equals(table)
    assert got.schema.metadata == {b"owner": b"me"}
    row = json.loads(run("m.onnx in.parquet").out.splitlines()[0])
    expected = ["1970-01-01 00:00:00.000000001Z", "0.10", "a", 2**64 - 1, {"c": ["/w=="]}]
    assert list(row.values())[1:6] == expected


def test_sparks_timestamps_do_not_overflow(run):
    rows = [{"ids": [1], "until": datetime.datetime(9999, 12, 31)}]
    write_rows("in.parquet", rows, use_deprecated_int96_timestamps=True)
    run("m.onnx in.parquet -o out.parquet")
    assert_scored("out.parquet", rows)


def test_other_json_members_keep_their_text(run):
    line = '{"big":123456789012345678901234567890, "ids":[1.0], "e": 1.10e400,"t":"\\u00e9" }'
    Path("in.jsonl").write_text(line)
    assert run("m.onnx in.jsonl").out.startswith(line[:-2] + ', "states": [[')
    assert "every value of column big" in run("m.onnx in.jsonl -o out.parquet", 2).err


def test_a_schema_widens_to_hold_later_rows(run):
    rows = [{"ids": [], "score": 1, "meta": {"a": 1}, "late": None}] * 16
    rows += [{"ids": [1], "score": 0.5, "meta": {"b": "x"}, "late": "here", "new": True}]
    write_rows("in.jsonl", rows)
    run("m.onnx in.jsonl -o out.parquet")
    got = pq.read_table("out.parquet")
    assert got.column_names == [*rows[-1], "states", "total"]
    expected = [rows[0] | {"meta": {"a": 1, "b": None}, "new": None}] * 16
    expected += [rows[-1] | {"meta": {"a": None, "b": "x"}}]
    assert_scored("out.parquet", expected)


@pytest.mark.parametrize("values", [(1, "a"), (2**53 + 1, 0.5), (0.5, True)], ids=str)
@pytest.mark.parametrize("count", [1, 8])
def test_values_are_never_bent_to_one_type(values, count, run):
    write_rows("in.jsonl", [{"ids": [1], "v": v} for v in values for _ in range(count)])
    assert "Write JSON Lines instead" in run("m.onnx in.jsonl -o out.parquet", 2).err
    assert not Path("out.parquet").exists()


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_folder_as_spark_writes_it(kind, run):
    write_rows(f"data/day=a%2Fb/part-10.{kind}", ROWS[10:20])
    write_rows(f"data/day=a%2Fb/part-2.{kind}", ROWS[:10])
    write_rows(f"data/day=a%2Fb/part-0.{kind}", [])
    write_rows(f"data/day=c/part-0.{kind}", [row | {"more": 1} for row in ROWS[20:]])
    for ignored in (f"_temporary/part-0.{kind}", f".part-0.{kind}", "_SUCCESS", "README.md"):
        write_rows(f"data/{ignored}", ROWS)
    for output in ("out.parquet", "out.jsonl"):
        assert "left out 1 file(s)" in run(f"m.onnx data -o {output}").err
        assert_scored(output, [row | {"day": "a/b" if row["n"] < 20 else "c"} for row in ROWS])


def test_partitions_of_json_lines_need_no_pyarrow(run, monkeypatch):
    for number, day in enumerate(["9", "007", "__HIVE_DEFAULT_PARTITION__"]):
        write_rows(f"data/day={day}/a.jsonl", [ROWS[number]])
    for name in [name for name in sys.modules if name.startswith("pyarrow")]:
        monkeypatch.setitem(sys.modules, name, None)
    rows = map(json.loads, run("m.onnx data").out.splitlines())
    assert [(row["n"], row["day"]) for row in rows] == [(1, "007"), (0, "9"), (2, None)]


def test_files_that_store_a_column_in_different_ways(run):
    write_rows("a.parquet", [{"ids": [1], "label": "x"}])
    ids, label = pa.array([[2]], pa.large_list(pa.int8())), pa.array(["y"]).dictionary_encode()
    pq.write_table(pa.table({"label": label, "ids": ids}), "b.parquet")
    run("m.onnx b.parquet a.parquet -o out.parquet")
    assert_scored("out.parquet", [{"ids": [2], "label": "y"}, {"ids": [1], "label": "x"}])


def test_pandas_can_read_columns_whose_type_changed(run):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"ids": [[1], [2]], "year": [1, 2], "n": [3, 4]}).convert_dtypes()
    frame.to_parquet("data", partition_cols=["year"])
    frame.assign(n=0.5, year="3").to_parquet("more.parquet")
    run("m.onnx data more.parquet -o out.parquet")
    got = pd.read_parquet("out.parquet")
    assert got["year"].tolist() == ["1", "2", "3", "3"] and got["n"].tolist() == [3, 4, 0.5, 0.5]


def test_categories_of_several_files_outgrow_8_bits(run):
    names = [str(n) for n in range(200)]
    for part in range(2):
        codes = pa.array(range(100), pa.int8())
        kinds = pa.DictionaryArray.from_arrays(codes, names[100 * part :][:100])
        pq.write_table(pa.table({"ids": [[1]] * 100, "kind": kinds}), f"{part}.parquet")
    run("m.onnx 0.parquet 1.parquet -o out.parquet")
    assert [row["kind"] for row in read_rows("out.parquet")] == names


def test_a_duration_keeps_its_unit_in_json(run):
    pq.write_table(pa.table({"ids": [[1]], "took": pa.array([5], pa.duration("ms"))}), "a.parquet")
    assert json.loads(run("m.onnx a.parquet").out)["took"] == "5 ms"


def test_chunks_shrink_when_steps_give_many_numbers(run, monkeypatch):
    sizes, add = [], Journal.add
    monkeypatch.setattr(
        Journal, "add", lambda self, part: sizes.append(part.rows) or add(self, part)
    )
    monkeypatch.setattr(wiring, "_CHUNK_RESULTS", 300)
    write_rows("in.parquet", [*ROWS, {"n": 0, "ids": [99]}])
    assert "in.parquet, row 40," in run("m.onnx in.parquet -o out.jsonl --skip-bad-rows").err
    assert max(sizes) < 8
    assert_close(column(read_rows("out.jsonl")[:40], "states", 3), map(padded_states, IDS))


def test_no_rows(run):
    Path("in.jsonl").write_text("\n")
    pq.write_table(pa.Table.from_pylist(ROWS)[:0], "in.parquet")
    for source, kept in (("in.jsonl", []), ("in.parquet", ["n", "ids"])):
        assert "has no rows" in run(f"m.onnx {source} -o out.parquet").err
        assert pq.read_table("out.parquet").to_pydict() == {
            c: [] for c in [*kept, "states", "total"]
        }
        assert run(f"m.onnx {source}").out == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data -o data/out.parquet", "inside the input data"),
        ("data -o link.parquet", "inside the input data"),
        ("data -o hard.parquet", "would replace the input"),
        ("data -o .", "would replace the input data/a.parquet"),
        ("data -o out.csv", "the formats are"),
        ("data -o out.npz --skip-bad-rows", "no nulls"),
        ("data --column total=n", "already has a column n: name the output's with --column total="),
        ("data --column total=states", "a column of its own"),
        ("data --column ids=words", "lacks column words. It has: n, ids"),
        ("data --column idz=ids", "got idz"),
        ("data --column ids=n", "column n: expected int64 of shape [?] in each row, got int64"),
        ("data --pool mean --column states=", "--pool needs an output with steps"),
        ("data --tokenizer m.onnx", "cannot read m.onnx as a tokenizer.json"),
        ("data --workers 2", "needs --ray"),
        ("data short.parquet", "cannot read short.parquet as Parquet"),
        ("data other.parquet", "other.parquet lacks column ids"),
        (".", "has both"),
        ("words.jsonl", "line 1: expected one whole JSON value"),
        ("cut.jsonl.gz", "cannot read cut.jsonl.gz"),
        pytest.param(f"data -o {'n' * 300}", "too long", id="long name"),
        ("absent", "cannot read absent"),
        ("data -o out.jsonl.zst", "the formats are"),
        ("table.xlsx", "cannot read table.xlsx: the formats are"),
        ("data typed.jsonl", "typed.jsonl has a column token_type_ids, which the first rows lack"),
    ],
)
def test_what_is_refused(arguments, message, run):
    write_rows("data/a.parquet", ROWS)
    write_rows("other.parquet", [{"n": 1}])
    Path("link.parquet").symlink_to("data/a.parquet")
    Path("hard.parquet").hardlink_to("data/a.parquet")
    Path("short.parquet").write_bytes(Path("data/a.parquet").read_bytes()[:-9])
    Path("words.jsonl").write_text("some words\n")
    Path("table.xlsx").write_bytes(b"PK")
    write_rows("typed.jsonl", [{"ids": [1], "token_type_ids": [1]}])
    Path("cut.jsonl.gz").write_bytes(gzip.compress(b"[1]\n")[:-9])
    before = sorted(Path().rglob("*"))
    assert message in run(f"m.onnx {arguments}", 2).err
    assert sorted(Path().rglob("*")) == before


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 21) | st.integers() | st.floats() | st.text("a"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner),
    max_leaves=4,
)


@settings(max_examples=15)
@given(st.lists(json_values | st.lists(st.integers(0, 19), max_size=4), max_size=20))
def test_any_json_is_scored_or_listed(run, values):
    values = [[1]] * 8 + values
    write_rows("in.jsonl", [{"ids": value} for value in values])
    facts = json.loads(run("m.onnx in.jsonl -o out.jsonl --skip-bad-rows --json").out)
    bad = {bad["line"] for bad in facts["bad_rows"]}
    for line, (value, row) in enumerate(zip(values, read_rows("out.jsonl"), strict=True), 1):
        fine = type(value) is list and all(
            type(v) in (int, float) and v in range(20) for v in value
        )
        assert (line not in bad) == (row["states"] is not None) == fine
        if fine:
            assert_close(column([row], "states", 3), [padded_states(value)])


KILLED_JOB = """
import os, sys
from onnxseq.cli import main
from onnxseq.datasets import journal
from onnxseq.datasets.read import parquet

parquet.MOST_ROWS, add = 8, journal.Journal.add
def add_and_die(self, part):
    add(self, part)
    if self.parts == 4:
        os._exit(9)  # As abrupt as SIGKILL, which Windows lacks.
journal.Journal.add = add_and_die
main(sys.argv[1:])
"""


def test_a_killed_job_resumes(run):
    write_rows("in.parquet", ROWS)
    Path("out.parquet").write_text("precious")
    job = "m.onnx in.parquet -o out.parquet --json"
    killed = subprocess.run([sys.executable, "-c", KILLED_JOB, "run", *job.split()])
    assert killed.returncode == 9
    assert Path("out.parquet").read_text() == "precious"
    journal = Path(".out.parquet.resume")
    whole = journal.read_bytes()
    for left, resumed in [(whole, 32), (whole[:-5], 24), (whole[:-40] + bytes(99), 24), (b"?", 0)]:
        journal.write_bytes(left)
        assert json.loads(run(job).out)["resumed_rows"] == resumed
        assert_scored("out.parquet")
        assert sorted(map(str, Path().iterdir())) == ["in.parquet", "m.onnx", "out.parquet"]


@pytest.mark.parametrize("change", ["nothing", "flags", "input", "model"])
def test_a_stopped_job_resumes_only_if_it_is_the_same(change, run):
    write_rows("in.jsonl", [*ROWS, {"ids": [99]}])
    job = "m.onnx in.jsonl -o out.parquet --json"
    assert "40 finished rows are kept" in run(job, 2).err
    if change == "input":
        write_rows("in.jsonl", [*ROWS[::-1], {"ids": [99]}])
    elif change == "model":
        save_model(PADDED.replace("states = Add", "states = Sub"))
    job += " --skip-bad-rows" + " --pool max" * (change == "flags")
    printed = run(job)
    assert json.loads(printed.out)["resumed_rows"] == 40 * (change == "nothing")
    assert ("starts again" in printed.err) == (change != "nothing")
    run(job.replace("out.parquet", "fresh.parquet"))
    assert pq.read_table("out.parquet").equals(pq.read_table("fresh.parquet"))


def test_two_jobs_do_not_share_an_output(run):
    write_rows("in.parquet", ROWS)
    first = Journal("out.parquet", ["another job"])
    before = first.path.read_bytes()
    assert "another job is writing" in run("m.onnx in.parquet -o out.parquet", 2).err
    assert first.path.read_bytes() == before
    first.close(keep=False)
    run("m.onnx in.parquet -o out.parquet")


def test_a_job_that_the_first_release_began_resumes(run):
    """The journal is spelled out as 0.1.0 wrote it, and its part ends within a chunk of today's."""
    write_rows("in.jsonl", ROWS)
    job = "m.onnx in.jsonl --backend portable"
    done = run(job).out.splitlines(keepends=True)
    flags = "columns={}, batch_steps=4096, tokenizer=None, max_tokens=None, pool=None"
    files = f"[{stamp('m.onnx')}], 'portable', [{stamp('in.jsonl')}], [('JSON Lines', {{}})]"
    facts = f"('0.1.0', None, {files}, Settings({flags}, normalize=False))"
    records = [(hashlib.sha256(facts.encode()).hexdigest(), ""), ([11, 0, []], "".join(done[:11]))]
    with Path(".out.jsonl.resume").open("wb") as journal:
        for fact, rows in records:
            text, content = json.dumps(fact).encode(), rows.encode()
            header = struct.pack("<IQQ", zlib.crc32(text + content), len(text), len(content))
            journal.write(header + text + content)
    assert json.loads(run(f"{job} -o out.jsonl --json").out)["resumed_rows"] == 11
    assert_scored("out.jsonl")


@pytest.mark.parametrize("numbers", [1, 2, 7])
def test_json_is_the_same_in_blocks_of_any_size(numbers, run, monkeypatch):
    write_rows("in.jsonl", ROWS[:8])
    whole = run("m.onnx in.jsonl").out
    monkeypatch.setattr(json_lines, "_AT_A_TIME", numbers)
    assert run("m.onnx in.jsonl").out == whole


def peaks_of(*jobs):
    """The most megabytes that one process has held, after each job."""
    code = """
import re, sys
from onnxseq.cli import main
for job in sys.argv[1:]:
    assert main(["run", *job.split()]) == 0
    print("peak", re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    return np.int64(re.findall(r"peak (\d+)", run_python(code, *jobs))) / 1024


@pytest.mark.slow
def test_memory_for_a_long_pair_and_a_long_row(run):
    save_tokenizer(most=512)
    write_rows("short.jsonl", [{"text": "a", "text_pair": "b"}])
    write_rows("pair.jsonl", [{"text": "a " * 8000, "text_pair": "b " * 8000}])
    write_rows("long.jsonl", [{"ids": [7] * 250_000}])
    wide = "g (int64[B, T] ids) => (float[B, T, 17] y) { y = Gather(wide, ids) }"
    save_model(wide, "wide.onnx", wide=np.full((8, 17), 0.1, np.float32))
    base, pair, as_lines, as_parquet = peaks_of(
        "m.onnx short.jsonl --tokenizer t.json -o short.parquet",
        "m.onnx pair.jsonl --tokenizer t.json -o pair.parquet",
        "wide.onnx long.jsonl -o out.jsonl",
        "wide.onnx long.jsonl -o out.parquet",
    )
    assert len(read_rows("pair.parquet")[0]["states"]) == 512 and pair - base < 20
    assert as_lines - base < 7 * 17 and as_parquet - base < 12 * 17, "for a result of 17 MB"


@pytest.mark.slow
def test_memory_does_not_grow_with_one_huge_row_group(run, rng):
    peaks = []
    for rows in (100_000, 500_000):
        ids = pa.FixedSizeListArray.from_arrays(rng.integers(0, 20, rows * 10), 10)
        noise = pa.FixedSizeListArray.from_arrays(rng.random(rows * 50), 50)
        pq.write_table(pa.table({"ids": ids, "noise": noise}), "in.parquet", rows)
        peaks += [*peaks_of("m.onnx in.parquet -o out.parquet")]
    assert np.diff(peaks) < 50, "MB more, for 160 MB more of input"
