"""What Windows does differently, as far as Linux can act it out."""

import errno
import io
import json
import os
import sys
from pathlib import Path

import onnx
import pytest
from support import parse
from support.scoring import PADDED, read_rows, runner, save_model, write_rows
from support.windows import act_as_windows, held_files

import onnxseq
from onnxseq.cli import commands, main
from onnxseq.datasets.folder import plan
from onnxseq.datasets.read import lines, parquet, tables
from onnxseq.files import atomic_write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
ROWS = [{"ids": [n % 20]} for n in range(40)]


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    act_as_windows(monkeypatch)
    for module in (lines, parquet, tables, plan):
        monkeypatch.setattr(module, "MOST_ROWS", 4)
    save_model(PADDED)
    return runner(capsys)


def names():
    return sorted(map(str, Path().iterdir()))


def test_only_a_dead_writers_draft_is_removed():
    Path(".out.0123abcd.part").touch()
    with atomic_write("out") as outer:
        with atomic_write("out") as inner:
            inner.write(b"inner")
        outer.write(b"outer")
    assert (names(), Path("out").read_bytes()) == (["m.onnx", "out"], b"outer")


def test_a_job_resumes_and_removes_its_journal(run, monkeypatch):
    monkeypatch.delattr(os, "O_NOFOLLOW")
    write_rows("in.jsonl", [*ROWS, {"ids": [99]}])
    job = "m.onnx in.jsonl -o out.parquet --json"
    Path(".out.parquet.resume").symlink_to("elsewhere")
    assert "is a link" in run(job, 2).err
    Path(".out.parquet.resume").unlink()
    assert "40 finished rows are kept" in run(job, 2).err
    assert json.loads(run(f"{job} --skip-bad-rows").out)["resumed_rows"] == 40
    assert names() == ["in.jsonl", "m.onnx", "out.parquet"]


def test_a_part_is_written_again_over_itself(run):
    write_rows("in.jsonl", [row | {"v": 1} for row in ROWS[:8]] + [ROWS[8] | {"v": 0.5}])
    run("m.onnx in.jsonl -o out/")
    assert [repr(row["v"]) for row in read_rows("out")] == ["1.0"] * 8 + ["0.5"]


@pytest.mark.parametrize("output", ["out.jsonl", "out/"])
@pytest.mark.parametrize("source", ["in.jsonl", "in.parquet", "in.csv"])
def test_a_job_that_fails_leaves_no_file_open(source, output, tmp_path):
    write_rows(source, [{"ids": [99]}, *ROWS])
    Path("in.csv").write_text("ids\n[99]\n" + "[1]\n" * 40)
    with pytest.raises(onnxseq.Error, match="got 99") as failure:
        onnxseq.run("m.onnx", source, output, threads=1)
    assert failure.tb and not [path for path in held_files() if path.startswith(str(tmp_path))]


def test_wildcards_that_the_shell_left(run):
    for name, number in [("[a]2", 2), ("[a]1", 1), ("a3", 3)]:
        write_rows(f"{name}.jsonl", [ROWS[number]])
    rows = map(json.loads, run("m.onnx [a]*.jsonl").out.splitlines())
    assert [row["ids"] for row in rows] == [[1], [2]]
    assert "cannot read b*.jsonl" in run("m.onnx b*.jsonl", 2).err


@pytest.mark.parametrize(("on_windows", "shown"), [(True, "東".encode()), (False, rb"\u6771")])
def test_a_name_that_the_code_page_lacks(on_windows, shown, monkeypatch):
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "東"
    onnx.save(model, "m.onnx")
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(commands, "ON_WINDOWS", on_windows)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert main(["info", "m.onnx"]) == 0 and shown in printed.getvalue()


def test_a_closed_pipe_ends_a_command_quietly(monkeypatch, capsys):
    class Closed(io.FileIO):
        def write(self, content):
            raise OSError(errno.EINVAL, "Invalid argument")

    with Closed("pipe", "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(["info", "m.onnx"]) == 141
    assert capsys.readouterr().err == ""
