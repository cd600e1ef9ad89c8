"""Three jobs on the Ray that the first one starts. Each leaves its summary in a file."""

import json
import os
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pyarrow.fs
import pyarrow.parquet as pq
from support.object_store import object_store

import onnxseq
from onnxseq.cli import main
from onnxseq.datasets.ray_cluster import LOCAL, import_ray
from onnxseq.datasets.write import formats

HERE = Path.cwd()


class Deadly(formats.Parquet):
    """The seventh file kills a worker once, and a row that is marked does so every time."""

    def encode(self, scored):
        with (HERE / "workers").open("a") as log:
            print(os.getpid(), file=log)
        if scored.chunk.path.endswith("6.parquet") and not (HERE / "killed").exists():
            (HERE / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        rows = scored.chunk.as_objects()
        if any("deadly" in rows[row] for row in scored.good):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(scored)


def from_elsewhere(*arguments, **options):
    """So that the workers have another working folder than the job."""
    os.chdir("/")
    try:
        return init(*arguments, **options)
    finally:
        os.chdir(HERE)


formats.Parquet, ray = Deadly, import_ray(LOCAL)
ray.init, init = from_elsewhere, ray.init
ray.shutdown, shutdown = lambda: None, ray.shutdown
job = ["run", "m.onnx", "data", "--skip-bad-rows", "--json"]

# Two workers write a folder.
with Path("own.json").open("w") as file, redirect_stdout(file):
    assert main([*job, "-o", "parts/", "--ray", "--workers", "2"]) == 0

# Another process joins by address, and finishes a file that was begun without Ray.
flags = ["-o", "begun.parquet", "--ray", ray.get_runtime_context().gcs_address, "--workers", "1"]
printed = subprocess.check_output([sys.executable, "-m", "onnxseq", *job, *flags])
Path("joined.json").write_bytes(printed)

# From Python, on the caller's Ray, from an object store to it.
with object_store() as address:
    store, _ = pyarrow.fs.FileSystem.from_uri(address(""))
    with store.open_output_stream("bucket/in/deadly.jsonl") as file:
        file.write(Path("deadly.jsonl").read_bytes())
    options = {"ray": True, "workers": 1, "skip_bad_rows": True}
    summary = onnxseq.run("m.onnx", address("in"), address("out"), **options)
    rows = pq.read_table("bucket/out", filesystem=store).to_pylist()
    Path("stored.json").write_text(json.dumps({"bad_rows": summary.bad_rows, "rows": rows}))
assert ray.is_initialized()
shutdown()
