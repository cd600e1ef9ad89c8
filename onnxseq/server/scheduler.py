"""Joins whatever waits into the next batch. All but the model runs on the event loop."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from onnxseq.ragged import Ragged

Row = tuple[np.ndarray, np.ndarray]  # a text's ids and type ids
Run = Callable[[Ragged, Ragged, int], list[np.ndarray]]


@dataclass(eq=False)
class _Job:
    waiting: deque[Row]
    unpooled: int  # Only rows that agree in it can share a call.
    answer: asyncio.Future[list[np.ndarray]]
    results: list[np.ndarray] = field(default_factory=list)


_Batch = dict[_Job, list[Row]]
_Outcomes = dict[_Job, list[np.ndarray] | Exception]


class Scheduler:
    def __init__(self, run: Run, batch_tokens: int, on_batch: Callable[[int], object]) -> None:
        self._run, self._budget, self._on_batch = run, batch_tokens, on_batch
        self._jobs: deque[_Job] = deque()
        self._worker, self._is_busy = ThreadPoolExecutor(1, "onnxseq-model"), False

    def submit(self, rows: Sequence[Row], unpooled: int) -> asyncio.Future[list[np.ndarray]]:
        """A result for each row. Once the future is cancelled, no more of them are computed."""
        job = _Job(deque(rows), unpooled, asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        if not self._is_busy:
            self._start()
        return job.answer

    def _start(self) -> None:
        batch = self._next_batch()
        self._is_busy = bool(batch)
        if batch:
            running = asyncio.get_running_loop().run_in_executor(self._worker, self._compute, batch)
            running.add_done_callback(self._finish)

    def _next_batch(self) -> _Batch:
        """Requests take turns, a row each, so a small one is not held up behind a huge one."""
        batch: _Batch = {}
        tokens = 0
        while self._jobs:
            job = self._jobs[0]
            if not job.answer.done() and batch and tokens + len(job.waiting[0][0]) > self._budget:
                break
            if self._jobs.popleft().answer.done():
                continue
            batch.setdefault(job, []).append(row := job.waiting.popleft())
            tokens += max(len(row[0]), 1)
            if job.waiting:
                self._jobs.append(job)
        if batch:
            self._on_batch(tokens)
        return batch

    def _compute(self, batch: _Batch) -> _Outcomes:
        """If requests cannot run together, each runs by itself, and only those at fault fail."""
        if len({job.unpooled for job in batch}) == 1:
            ids, types = zip(*(row for rows in batch.values() for row in rows), strict=True)
            try:
                inputs = Ragged.from_sequences(ids), Ragged.from_sequences(types)
                results = iter(self._run(*inputs, next(iter(batch)).unpooled))
                return {job: [next(results) for _ in rows] for job, rows in batch.items()}
            except Exception as error:
                if len(batch) == 1:
                    return dict.fromkeys(batch, error)
        return {job: self._compute({job: rows})[job] for job, rows in batch.items()}

    def _finish(self, running: asyncio.Future[_Outcomes]) -> None:
        for job, outcome in running.result().items():
            if job.answer.done():
                continue
            if isinstance(outcome, Exception):
                job.answer.set_exception(outcome)
                continue
            job.results += outcome
            if not job.waiting:
                job.answer.set_result(job.results)
        self._start()
