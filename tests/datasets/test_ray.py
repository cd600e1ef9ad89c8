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
from support import need, run_program
from support.scoring import PADDED, random_ids, runner, save_model, write_rows

import onnxseq
from onnxseq.datasets.on_ray import share_cpus
from onnxseq.datasets.ray_internals import count_cpus, talking_to_nobody

# Kills the worker that holds the seventh file, once, and notes which workers score.
KILLING = """
import os, signal, sys
from pathlib import Path
from onnxseq.cli import main
from onnxseq.datasets.write import formats

class Deadly(formats.Parquet):
    def encode(self, scored, folder=Path.cwd()):
        with (folder / "workers").open("a") as log:
            print(os.getpid(), file=log)
        if scored.chunk.path.endswith("6.parquet") and not (folder / "killed").exists():
            (folder / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(scored)

formats.Parquet = Deadly
sys.exit(main(sys.argv[1:]))
"""

# The cluster has another working folder than the job.
CLUSTER = """
import os, subprocess, sys
from onnxseq.datasets.on_ray import start_local

folder = os.getcwd()
os.chdir("/")
address = start_local(2).address_info["gcs_address"]
command = [sys.executable, "-m", "onnxseq", *sys.argv[1:], "--ray", address]
sys.exit(subprocess.run(command, cwd=folder).returncode)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model(PADDED)
    return runner(capsys)


@pytest.fixture
def isolated():
    need(importlib.util.find_spec("ray"), "ray")
    need(all(map(shutil.which, ["unshare", "ip", "strace"])), "unshare, ip and strace")
    # With processes of its own too, nothing that Ray starts outlives the test.
    inside = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    need(subprocess.run([*inside, "true"]).returncode == 0, "the right to make namespaces")
    inside += ["sh", "-c", 'ip link set lo up && "$@"', "-"]
    with tempfile.TemporaryDirectory() as home:  # Ray's sockets need a short path.
        environment = os.environ | {"HOME": home, "RAY_TMPDIR": home, "ORT_DISABLE_TELEMETRY": "1"}
        yield lambda *command: run_program(*inside, *command, env=environment, timeout=300)


@pytest.mark.outside
def test_two_workers_one_killed_and_nothing_but_loopback(run, isolated):
    for part in range(12):
        rows = [{"part": part, "ids": ids} for ids in random_ids(300, seed=part)]
        write_rows(f"data/{part}.parquet", [*rows, {"part": part, "ids": [99]}])
    job = "m.onnx data --skip-bad-rows --json"
    alone = json.loads(run(f"{job} -o alone.parquet").out)
    trace = shlex.split("strace -f --seccomp-bpf -yy -o trace -e trace=connect,listen")
    flags = f"run {job} -o ray.parquet --ray --workers 2".split()
    facts = json.loads(isolated(*trace, sys.executable, "-c", KILLING, *flags))

    assert pq.read_table("ray.parquet").equals(pq.read_table("alone.parquet"))
    assert facts["bad_rows"] == alone["bad_rows"] and len(facts["bad_rows"]) == 12
    assert {Path("killed").read_text()} < set(Path("workers").read_text().split())

    calls = Path("trace").read_text()
    called = re.findall(r'connect\(.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', calls)
    listening = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]>", calls)
    assert called and len(listening) == len(re.findall(r"listen\(\d+<(?!UNIX)", calls)) > 0
    assert {*called, *listening} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.outside
def test_a_cluster_finishes_a_job_that_one_process_began(run, isolated):
    for part in range(4):
        rows = [{"ids": ids} for ids in random_ids(50, seed=part)]
        write_rows(f"data/{part}.jsonl", rows + [{"ids": [99]}] * (part == 2))
    assert "2.jsonl, line 51" in run("m.onnx data -o ray.jsonl", 2).err
    flags = shlex.split("run m.onnx data -o ray.jsonl --skip-bad-rows --json --workers 1")
    facts = json.loads(isolated(sys.executable, "-c", CLUSTER, *flags))
    assert (facts["resumed_rows"], facts["rows"]) == (100, 201)
    assert Path("ray.jsonl").read_text() == run("m.onnx data --skip-bad-rows").out


@pytest.mark.outside
def test_rays_private_parts_are_still_there():
    """Nothing is started. The first test shows that they still do their job."""
    need(importlib.util.find_spec("ray"), "ray")
    with talking_to_nobody():
        assert count_cpus() >= 1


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
