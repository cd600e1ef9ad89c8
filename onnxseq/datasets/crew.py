"""The workers of a job, wherever they run, each with a thread here that waits for it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from onnxseq.datasets.deaths import WorkerDied, despite_deaths, retried
from onnxseq.datasets.folder.layout import Receipt
from onnxseq.datasets.folder.plan import Key
from onnxseq.datasets.read.chunks import Chunk
from onnxseq.datasets.scoring import Part
from onnxseq.datasets.worker import Order, Task, Worker
from onnxseq.errors import Error
from onnxseq.runtime.runner import Runner

_WORKERS_HERE = 2  # The model runs for one while the other parses, encodes and writes.
_WAKE_SECONDS = 0.2

Result = TypeVar("Result")


def finished(futures: Collection[Future[Result]]) -> set[Future[Result]]:
    """One at least. It waits in short spells, since on Windows Ctrl-C does not end a wait."""
    while not (done := wait(futures, _WAKE_SECONDS, FIRST_COMPLETED).done):
        pass
    return done


class Crew:
    """A worker joins when it is ready, so one that never starts holds nothing up."""

    def __init__(
        self,
        task: Task,
        size: int,
        ahead: int,
        on_rows: Callable[[int], object] = lambda count: None,
    ) -> None:
        """`map` works `ahead` items ahead. `on_rows` hears of the rows of each finished call."""
        self.task, self.size, self.on_rows = task, size, on_rows
        self._ahead, self._threads = ahead, ThreadPoolExecutor(size)
        self._idle: list[Any] = []
        self._failure: Error | None = None
        self._changed = threading.Condition()

    def join(self, worker: Any) -> None:
        with self._changed:
            self._idle.append(worker)
            self._changed.notify()

    def fail(self, error: Error) -> None:
        """Every later call raises it."""
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def borrow(self, favourite: Any) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or self._failure)
            if self._failure:
                raise self._failure
            return self._idle.pop(self._idle.index(favourite) if favourite in self._idle else 0)

    def submit(self, work: Callable[[Any], Result], item: Any) -> Future[Result]:
        return self._threads.submit(work, item)

    def map(self, work: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.submit(work, item))
            if len(pending) > self._ahead:
                yield finished([pending.popleft()]).pop().result()
        while pending:
            yield finished([pending.popleft()]).pop().result()

    def close(self, stop_workers: Callable[[], None]) -> None:
        self.fail(Error("the job has stopped"))
        stop_workers()
        self._threads.shutdown(cancel_futures=True)


class Lane:
    """Calls one after another, on the same worker where it is free, and again if it dies."""

    def __init__(self, crew: Crew) -> None:
        self._crew, self._last = crew, None

    def score(self, chunk: Chunk) -> Part:
        part = self._despite_deaths(partial(self._call, "score", chunk), lambda: [chunk])
        self._crew.on_rows(part.rows)
        return part

    def write_part(self, order: Order) -> Receipt | None:
        read = partial(self._call, "read_part", order)
        receipt = self._despite_deaths(
            partial(self._call, "write_part", order),
            lambda: retried(read, f"reading {order.stretch.place.shown}"),
        )
        self._crew.on_rows(receipt.part.rows if receipt else 0)
        return receipt

    def widen(self, key: Key, schema: bytes) -> None:
        retried(partial(self._call, "widen", key, schema), "writing a part again")

    def _despite_deaths(self, attempt: Callable[..., Any], read: Callable[[], list[Chunk]]) -> Any:
        score = partial(self._call, "score")
        return despite_deaths(attempt, read, score, self._crew.task.skip_bad_rows)

    def _call(self, method: str, *arguments: Any) -> Any:
        self._last = worker = self._crew.borrow(self._last)
        try:
            return getattr(worker, method)(*arguments)
        except WorkerDied:
            worker = None  # Another joins in its place.
            raise
        finally:
            if worker is not None:
                self._crew.join(worker)


@contextmanager
def crew_here(
    threads: int, task: Task, runner: Runner, on_rows: Callable[[int], object]
) -> Iterator[Crew]:
    scorer, crew = task.scorer(runner, threads, on_rows), Crew(task, _WORKERS_HERE, _WORKERS_HERE)
    workers = [Worker(task, scorer) for _ in range(crew.size)]
    for worker in workers:
        crew.join(worker)
    try:
        yield crew
    finally:
        crew.close(scorer.close)
        for worker in workers:
            worker.close_input()
