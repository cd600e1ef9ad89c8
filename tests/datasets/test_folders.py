"""A folder as the output, on a disk and in an object store, and workers that die."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close
from support.object_store import object_store
from support.scoring import (
    PADDED,
    column,
    padded_states,
    random_ids,
    read_rows,
    runner,
    save_model,
    write_rows,
)

import onnxseq
from onnxseq.datasets.crew import Crew
from onnxseq.datasets.deaths import MOST_DEADLY, WorkerDied
from onnxseq.datasets.folder import plan
from onnxseq.datasets.folder.layout import Folder
from onnxseq.datasets.places import locate
from onnxseq.datasets.read import lines, parquet, tables
from onnxseq.datasets.worker import Worker

ROWS = [{"n": n, "ids": ids} for n, ids in enumerate(random_ids(60))]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for module in (lines, parquet, tables, plan):
        monkeypatch.setattr(module, "MOST_ROWS", 8)
    save_model(PADDED)
    return runner(capsys)


def assert_scored(got, rows=ROWS):
    assert [{name: row[name] for name in rows[0]} for row in got] == rows
    assert_close(column(got, "states", 3), [padded_states(row["ids"]) for row in rows])


@pytest.mark.parametrize("output", ["out/", "out.jsonl/"])
@pytest.mark.parametrize(("kind", "group"), [("parquet", 3), ("parquet", 99), ("jsonl", None)])
def test_parts_hold_the_rows_in_order(kind, group, output, run):
    options = {"row_group_size": group} if group else {}
    for number, rows in enumerate([ROWS[:16], [], ROWS[16:]]):
        write_rows(f"data/{number}.{kind}", rows, **options)
    assert onnxseq.run("m.onnx", Path("data"), output, threads=1).rows == 60
    assert len(list(Path(output).glob("part-*"))) > 6 and Path(output, "_SUCCESS").exists()
    assert_scored(read_rows(output))


def test_all_parts_have_one_schema(run):
    rows = [row | {"v": 1} for row in ROWS[:20]] + [ROWS[20] | {"v": 0.5, "late": "here"}]
    write_rows("in.jsonl", rows)
    run("m.onnx in.jsonl -o out/")
    assert_scored(pq.read_table("out").to_pylist(), [{"late": None} | row for row in rows])


def test_only_missing_parts_are_done_again(run):
    write_rows("in.jsonl", [*ROWS, {"n": 60, "ids": [99]}])
    job = "m.onnx in.jsonl -o out/ --json"
    assert "line 61" in run(job, 2).err
    assert not Path("out/_SUCCESS").exists()
    facts = json.loads(run(f"{job} --skip-bad-rows").out)
    assert facts["resumed_rows"] >= 8 and facts["rows"] == 61
    min(Path("out").glob("part-*")).unlink()
    again = json.loads(run(f"{job} --skip-bad-rows").out)
    assert again == facts | {"resumed_rows": 53}
    assert_scored(pq.read_table("out").to_pylist()[:60])

    write_rows("in.jsonl", ROWS[:3])
    assert "starts again" in run(job).err
    assert_scored(read_rows("out"), ROWS[:3])


def test_folders_that_are_refused(run):
    write_rows("data/in.jsonl", ROWS)
    write_rows("theirs/part-000000-000000.parquet", ROWS)
    assert "it holds part-000000-000000.parquet" in run("m.onnx data -o theirs", 2).err
    assert "inside the input" in run("m.onnx data -o data/out/", 2).err
    assert "it is a file" in run("m.onnx data -o m.onnx/", 2).err
    with Folder(locate("out"), ".parquet", "another job").claimed():
        assert "another job is writing" in run("m.onnx data -o out", 2).err
    assert read_rows("theirs") == read_rows("data/in.jsonl") == ROWS


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 4), st.randoms())
def test_each_part_is_handed_out_once_in_any_order(sizes, workers, random):
    schedule, done = plan.Schedule(len(sizes)), []
    running = list(filter(None, (schedule.take(None) for _ in range(workers))))
    while not schedule.is_finished:
        key = running.pop(random.randrange(len(running)))
        if key.part < sizes[key.stretch]:
            done.append(key)
            schedule.finish(key, key.part + 1 == sizes[key.stretch])
        else:
            schedule.overshot(key)
        running += filter(None, [schedule.take(key)])
    assert sorted(done) == [(at, part) for at, size in enumerate(sizes) for part in range(size)]


@pytest.fixture
def deaths(monkeypatch):
    """A worker dies of the id 19, as one on Ray would, and another joins. It lists the deaths."""
    died, crews, usual, join = [], [], Worker.score, Crew.join

    def score(self, chunk, deadly=()):
        spared = {bad.number for bad in deadly}
        rows = zip(chunk.numbers, chunk.values("ids", False), strict=True)
        if fatal := [number for number, ids in rows if 19 in ids and number not in spared]:
            died.append(fatal)
            join(crews[-1], Worker(self._task, self._scorer))
            raise WorkerDied
        return usual(self, chunk, deadly)

    monkeypatch.setattr(Crew, "join", lambda self, worker: crews.append(self) or join(self, worker))
    monkeypatch.setattr(Worker, "score", score)
    return died


@pytest.mark.parametrize("output", ["out.parquet", "out/"])
def test_a_row_that_kills_its_worker_is_reported(output, run, deaths):
    rows = [{"ids": [19 if n == 11 else n % 19]} for n in range(20)]
    write_rows("in.jsonl", rows)
    assert "in.jsonl, line 12: kills the worker" in run(f"m.onnx in.jsonl -o {output}", 2).err
    assert deaths == [[12]] * 4
    facts = json.loads(run(f"m.onnx in.jsonl -o {output} --skip-bad-rows --json").out)
    assert [bad["line"] for bad in facts["bad_rows"]] == [12]
    got = read_rows(output)
    assert got.pop(11) == rows.pop(11) | {"states": None, "total": None}
    assert_scored(got, rows)


def test_a_job_whose_rows_all_kill_gives_up(run, deaths, monkeypatch):
    monkeypatch.setattr(lines, "MOST_ROWS", 4096)
    write_rows("in.jsonl", [{"ids": [19]}] * 1000)
    assert "and so do" in run("m.onnx in.jsonl -o out.jsonl --skip-bad-rows", 2).err
    assert len(deaths) < 3 * MOST_DEADLY


@pytest.mark.outside
def test_from_an_object_store_to_it(run):
    with object_store() as address:
        store, _ = pyarrow.fs.FileSystem.from_uri(address(""))
        pq.write_table(
            pa.Table.from_pylist(ROWS[:30]), "bucket/in/a b.parquet", 8, filesystem=store
        )
        with store.open_output_stream("bucket/more.jsonl.gz") as file:
            file.write("".join(f"{json.dumps(row)}\n" for row in ROWS[30:]).encode())
        job = f"m.onnx '{address('in')}' '{address('more.jsonl.gz')}' -o '{address('out/')}' --json"
        for resumed in (0, 60):
            printed = run(job)
            facts = json.loads(printed.out)
            assert (facts["output"], facts["resumed_rows"]) == ("s3://bucket/out", resumed)
            assert_scored(pq.read_table("bucket/out", filesystem=store).to_pylist())
        refused = run(f"m.onnx '{address('in')}' -o '{address('out.parquet')}'", 2).err
        absent = run(f"m.onnx '{address('absent')}'", 2).err
        assert "end the name with /" in refused and "cannot read s3://bucket/absent" in absent
        assert "secret" not in printed.out + printed.err + refused + absent
