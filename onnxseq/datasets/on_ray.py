"""Workers as Ray actors. Ray carries the model, so the other machines do not need its file."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxseq.datasets.crew import Crew
from onnxseq.datasets.deaths import WorkerDied, retried
from onnxseq.datasets.ray_cluster import LOCAL, connected, import_ray, last_line
from onnxseq.datasets.worker import Task, Worker
from onnxseq.environment import Environment, set_environment
from onnxseq.errors import Error
from onnxseq.runtime.runner import Runner, reopen


class OnRay:
    def __init__(self, address: str, workers: int | None, threads: int | None) -> None:
        """`threads` are those of each worker."""
        self._ray = import_ray(address)
        self._address, self._workers, self._threads = address, workers, threads

    @contextmanager
    def __call__(
        self, task: Task, runner: Runner, on_rows: Callable[[int], object]
    ) -> Iterator[Crew]:
        ray = self._ray
        is_ours = self._address == LOCAL and not ray.is_initialized()
        with connected(ray, self._address) as environment:
            cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
            if is_ours:  # As without Ray, the user may ask for more threads than there are cores.
                cpus = [max(*cpus, (self._workers or 1) * (self._threads or 1))]
            workers, threads = share_cpus(cpus, self._workers, self._threads)
            crew = Crew(task, workers, 2 * workers, on_rows)
            # By reference, so that each machine fetches the model once.
            shared = ray.put(task), ray.put(runner.portable_source())
            actors = _Actors(
                ray,
                crew,
                partial(ray.remote(num_cpus=0 if is_ours else threads)(_Actor).remote, environment),
                (*shared, runner.options[0], threads),
            )
            try:
                for _ in range(workers):
                    actors.add()
                yield crew
            finally:
                crew.close(actors.stop)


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


class _Actors:
    """Keeps a crew at its size."""

    def __init__(
        self, ray: Any, crew: Crew, create: Callable[[], Any], opening: Sequence[Any]
    ) -> None:
        self._ray, self._crew, self._create, self._opening = ray, crew, create, opening
        self._actors: list[Any] = []
        self._starters: list[threading.Thread] = []
        self._lock, self._has_stopped = threading.Lock(), False

    def add(self) -> None:
        with self._lock:
            if not self._has_stopped:
                self._starters.append(threading.Thread(target=self._start))
                self._starters[-1].start()

    def call(self, actor: Any, method: str, *arguments: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(actor.call.remote(method, *arguments))
        except errors.RayTaskError as error:
            if isinstance(error.cause, Error):
                raise error.cause from None
            raise Error(f"the job failed on Ray: {last_line(error)}") from None
        except (errors.RayActorError, errors.OutOfMemoryError, errors.ObjectLostError):
            self._ray.kill(actor)  # One that is only out of reach must not go on writing.
            raise WorkerDied from None
        except errors.RayError as error:
            raise Error(f"the job failed on Ray: {last_line(error)}") from None

    def stop(self) -> None:
        with self._lock:
            self._has_stopped = True
        for actor in self._actors:
            self._ray.kill(actor)
        for starter in self._starters:
            starter.join()

    def _start(self) -> None:
        try:
            self._crew.join(_Remote(self, retried(self._open, "loading the model")))
        except Exception as error:  # Nobody else sees what this thread raises.
            failure = Error(f"the job failed on Ray: {last_line(error)}")
            self._crew.fail(error if isinstance(error, Error) else failure)

    def _open(self) -> Any:
        with self._lock:
            if self._has_stopped:
                raise WorkerDied
            self._actors.append(actor := self._create())
        self.call(actor, "open", *self._opening)
        return actor


@dataclass(eq=False)
class _Remote:
    """Stands for a `Worker` in another process."""

    actors: _Actors
    actor: Any

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return self.actors.call(self.actor, method, *arguments)
            except WorkerDied:
                self.actors.add()
                raise

        return call


class _Actor:
    def __init__(self, environment: Environment) -> None:
        set_environment(environment)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self if method == "open" else self._worker, method)(*arguments)

    def open(self, task: Task, source: bytes | str, backend: str, threads: int) -> None:
        os.environ["RAYON_NUM_THREADS"] = str(threads)  # The tokenizer's.
        if task.folder:
            task.folder.check_shared()
        self._worker = Worker(task, task.scorer(reopen(source, backend, 1), threads))
