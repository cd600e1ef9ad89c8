"""`onnxseq run --ray`, on a real Ray inside a network namespace that has only loopback."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support import ROOT, need, run_program
from support.scoring import PADDED, random_ids, read_rows, runner, save_model, write_rows

import onnxseq
from onnxseq.datasets.on_ray import share_cpus


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model(PADDED)
    return runner(capsys)


@pytest.fixture
def isolated():
    """Runs a program, and checks that nothing in it called or listened beyond loopback."""
    need(all(map(importlib.util.find_spec, ["ray", "moto"])), "ray and moto")
    need(all(map(shutil.which, ["unshare", "ip", "strace"])), "unshare, ip and strace")
    # With processes of its own too, nothing that Ray starts outlives the test.
    inside = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    need(subprocess.run([*inside, "true"]).returncode == 0, "the right to make namespaces")
    inside += ["sh", "-c", 'ip link set lo up && "$@"', "-"]
    inside += shlex.split("strace -f --seccomp-bpf -yy -o trace -e trace=connect,listen")
    paths = os.pathsep.join(map(str, [ROOT / "tests", ROOT / "tests" / "programs" / "site"]))
    with tempfile.TemporaryDirectory() as home:  # Ray's sockets need a short path.
        changes = {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": paths}
        changes["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"] = str(10**8)
        environment = os.environ | changes | {"AWS_EC2_METADATA_DISABLED": "true"}
        yield lambda *command: run_program(*inside, *command, env=environment, timeout=300)

    calls = Path("trace").read_text()
    called = re.findall(r'connect\(.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', calls)
    listening = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]>", calls)
    assert called and len(listening) == len(re.findall(r"listen\(\d+<(?!UNIX)", calls)) > 0
    assert {*called, *listening} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.outside
def test_three_jobs_on_one_ray(run, isolated):
    """One test, since starting Ray costs more than the jobs, which `ray_jobs.py` describes."""
    for part in range(12):
        rows = [{"part": part, "ids": ids} for ids in random_ids(100, seed=part)]
        write_rows(f"data/{part}.parquet", rows + [{"part": part, "ids": [99]}] * (part > 1))
    alone = json.loads(run("m.onnx data --skip-bad-rows --json -o alone.parquet").out)
    assert "2.parquet, row 100" in run("m.onnx data -o begun.parquet", 2).err
    write_rows("deadly.jsonl", [{"ids": [1]}, {"ids": [2], "deadly": True}])

    isolated(sys.executable, ROOT / "tests" / "programs" / "ray_jobs.py")
    own, joined, stored = (
        json.loads(Path(f"{job}.json").read_text()) for job in ("own", "joined", "stored")
    )
    expected = pq.read_table("alone.parquet")

    assert read_rows("parts") == expected.to_pylist()
    assert own["bad_rows"] == alone["bad_rows"] and len(own["bad_rows"]) == 10
    assert {Path("killed").read_text()} < set(Path("workers").read_text().split())

    assert joined["resumed_rows"] == 200
    assert pq.read_table("begun.parquet").equals(expected)

    [[file, _, line, _, problem]] = stored["bad_rows"]
    assert (file, line) == ("s3://bucket/in/deadly.jsonl", 2) and "kills the worker" in problem
    assert [row["total"] is None for row in stored["rows"]] == [False, True]


@pytest.mark.parametrize(
    ("cpus", "workers", "threads", "expected"),
    [
        ([8], None, None, (8, 1)),
        ([8], 2, None, (2, 4)),
        ([8], None, 3, (2, 3)),
        ([0, 6, 6], 3, None, (3, 3)),
        ([0, 6, 6], 1, None, (1, 6)),
    ],
)
def test_threads_fit_the_cpus(cpus, workers, threads, expected):
    assert share_cpus(cpus, workers, threads) == expected


def test_workers_that_would_wait_for_ever_are_refused():
    with pytest.raises(onnxseq.Error, match="room for 2 worker"):
        share_cpus([6, 6], 3, 4)


def test_a_wrong_address_fails_at_once(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert "cannot reach Ray" in run(f"m.onnx data --ray {address}", 2).err
        assert "Ray Client" in run(f"m.onnx data --ray ray://{address}", 2).err
    assert "expected HOST:PORT" in run("m.onnx data --ray more.parquet", 2).err
