"""The same job on Ray Data: one task reads, a pool of actors scores, and the driver writes.

The reader runs on the driver's machine, so the other machines need neither the data nor the model.
"""

from __future__ import annotations

import logging
import os
import pickle
import socket
import sys
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxseq.datasets.job import Task
from onnxseq.datasets.ray_internals import count_cpus, talking_to_nobody
from onnxseq.datasets.read.sources import read_chunks
from onnxseq.datasets.scoring import Part
from onnxseq.errors import Error
from onnxseq.extras import require
from onnxseq.runtime.runner import Runner, reopen

LOCAL = "local"

Block = dict[str, np.ndarray]


@dataclass(frozen=True)
class OnRay:
    address: str
    workers: int | None
    threads: int | None  # of each worker

    def __post_init__(self) -> None:
        if "://" in self.address:
            raise Error(
                "Ray Data does not run through Ray Client: run onnxseq on a machine of the "
                "cluster, with --ray auto or --ray HOST:PORT"
            )
        if self.address not in (LOCAL, "auto"):
            _knock(self.address)
        _import_ray(self.address == LOCAL)

    def __call__(self, task: Task, runner: Runner) -> Generator[Part, None, None]:
        ray = _import_ray(self.address == LOCAL)
        with redirect_stdout(sys.stderr):  # Ray prints its news where the rows may be going.
            try:
                self._connect(ray)
                for block in self._pipeline(ray, task, runner).iter_batches(batch_size=None):
                    for content in block["pickle"]:
                        if isinstance(outcome := pickle.loads(content), Error):
                            raise outcome
                        yield outcome
            except ray.exceptions.RayError as error:
                raise Error(f"the job failed on Ray: {_last_line(error)}") from None
            finally:
                ray.shutdown()

    def _connect(self, ray: Any) -> None:
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if self.address == LOCAL:
                cpus = self.workers and self.workers * (self.threads or 1)
                start_local(max(cpus or self.threads or 1, count_cpus()), **quiet)
            else:
                ray.init(self.address, **quiet)
        except (OSError, ValueError, RuntimeError) as error:
            raise Error(f"cannot use Ray at {self.address}: {_last_line(error)}") from None

    def _pipeline(self, ray: Any, task: Task, runner: Runner) -> Any:
        cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        workers, threads = share_cpus(cpus, self.workers, self.threads)
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", "The minimum number of concurrent actors")  # Few rows.
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_options.preserve_order = True
        context.target_max_block_size = 1  # Each chunk is a block, and is passed on at once.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        # In a list, so that Ray passes the reference and each machine fetches the model once.
        shared = [ray.put(task), ray.put((runner.portable_source(), runner.options[0], threads))]
        return (
            ray.data.from_items([{"folder": os.getcwd()}])  # noqa: PTH109
            .map_batches(_read, fn_args=[shared], batch_size=None, num_cpus=0, label_selector=here)
            .map_batches(
                _Worker,
                fn_constructor_args=[shared],
                batch_size=None,
                num_cpus=threads,
                compute=ray.data.ActorPoolStrategy(size=workers),
            )
        )


def share_cpus(cpus: Sequence[int], workers: int | None, threads: int | None) -> tuple[int, int]:
    """Workers and the threads of each, for machines with these CPUs. A worker is on one machine."""

    def room(each: int) -> int:
        return sum(count // each for count in cpus)

    if threads is None:
        fitting = (n for n in range(max(cpus), 0, -1) if workers and room(n) >= workers)
        threads = next(fitting, 1)
    if room(threads) < (workers or 1):
        raise Error(
            f"the cluster has room for {room(threads)} worker(s) of {threads} thread(s), "
            f"not for {workers or 1}"
        )
    return workers or room(threads), threads


def start_local(cpus: int, **options: Any) -> Any:
    """A Ray that listens on loopback only, and talks to nothing else."""
    ray = _import_ray(local=True)
    with talking_to_nobody():
        # Accelerators are left out because Ray asks a metadata address about a TPU.
        return ray.init(
            LOCAL,
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            **options,
        )


def _import_ray(local: bool) -> Any:
    if local:
        # Despite its name, this is what keeps Ray's processes on loopback on Linux too.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # For the workers' onnxruntime.
        # Ray lowers its workers' priority, and on a busy machine they then take a minute to start.
        os.environ.setdefault("RAY_worker_niceness", "0")
    # Ray's core prints an error about Ray Data's own way of starting actors, on every run.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    require("ray.data", "ray", "--ray")
    return require("ray", "ray", "--ray")


def _knock(address: str) -> None:
    """Ray would go on trying a wrong address for many minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise Error(f"--ray: expected HOST:PORT or auto, got {address}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=30).close()
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot reach Ray at {address}: {error}") from None


def _last_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()


def _block(outcome: Any) -> Block:
    """Ray would convert and unify real columns, and they have to stay as they are."""
    return {"pickle": np.array([pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL)], object)}


def _read(start: Block, shared: list[Any]) -> Iterator[Block]:
    import ray

    os.chdir(start["folder"][0])
    task = ray.get(shared[0])
    try:
        for chunk in task.remaining(read_chunks(task.sources)):
            yield _block(chunk)
    except Error as error:  # Our errors travel as results, so that they arrive in order and plain.
        yield _block(error)


class _Worker:
    def __init__(self, shared: list[Any]) -> None:
        import ray

        task, (source, backend, threads) = ray.get(shared)
        os.environ["RAYON_NUM_THREADS"] = str(threads)  # The tokenizer's.
        self._scorer = task.scorer(reopen(source, backend, 1), threads)

    def __call__(self, block: Block) -> Iterator[Block]:
        for content in block["pickle"]:
            outcome = pickle.loads(content)
            if not isinstance(outcome, Error):
                try:
                    outcome = self._scorer.score(outcome)
                except Error as error:
                    outcome = error
            yield _block(outcome)
