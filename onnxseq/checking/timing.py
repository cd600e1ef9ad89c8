"""Times several ways of doing the same work against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from onnxseq.checking.loop import serving_backends
from onnxseq.checking.progress import QUIET, Progress
from onnxseq.errors import Error
from onnxseq.model.weight_store import is_large
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.runner import Runner

Contender = tuple[Callable[[Any], Any], Sequence[Any]]  # a function, and its input for each batch
_GLANCE = 0.005  # Longer than a tick, at which the time of other threads is counted.
_PATIENCE = 10  # seconds


def time_interleaved(
    contenders: Mapping[str, Contender],
    seconds: float = 1.0,
    on_round: Callable[[float], Any] = lambda spent: None,
    summary: Callable[[Sequence[float]], float] = statistics.median,
) -> dict[str, float]:
    """Each contender's seconds per batch: the mean over batches of the `summary` over rounds.

    Contenders take turns, a round of all batches each, so that a noisy moment hits them alike.
    There is one round to warm up, then at least three, and more until `seconds` have passed.
    """
    rounds: dict[str, list[list[float]]] = {name: [] for name in contenders}
    began, done, others = time.perf_counter(), 0, _others_time()
    while done < 4 or time.perf_counter() - began < seconds:
        for name, (function, batches) in contenders.items():
            if _others_time() - others > _GLANCE / 10:
                _let_threads_rest()
                function(batches[0])  # Wakes this contender's own pool.
            others = _others_time()
            rounds[name].append([_time(function, batch) for batch in batches])
        done += 1
        on_round(time.perf_counter() - began)
    return {
        name: statistics.fmean(map(summary, zip(*times[1:], strict=True)))
        for name, times in rounds.items()
    }


def speed_ups(
    source: onnx.ModelProto,
    result: onnx.ModelProto,
    feeds: Feeds,
    threads: int | None,
    progress: Progress = QUIET,
) -> dict[str, float]:
    """How much faster `result` is on each backend. Nothing if onnxruntime rejects the source."""
    entrants = {backend: (result, backend) for backend in serving_backends()}
    entrants["source"] = (source, "portable")
    try:
        if is_large(source):  # Its sessions would not fit in memory together.
            seconds = {
                name: _time_alone(Runner(*entrants[name], threads), feeds)
                for name in progress.over(list(entrants), "timing")
            }
        else:
            progress.stage("timing")
            runners = {name: Runner(*entrant, threads) for name, entrant in entrants.items()}
            seconds = time_interleaved({name: (r.run_all, [feeds]) for name, r in runners.items()})
    except Error:
        return {}  # Sentences are too short for some models.
    return {backend: seconds["source"] / seconds[backend] for backend in serving_backends()}


def _time_alone(runner: Runner, feeds: Feeds) -> float:
    """The best of a few runs. A run of many seconds needs no warming up."""
    times: list[float] = []
    while len(times) < 4 and sum(times) < _PATIENCE:
        times.append(_time(runner.run_all, feeds))
    return min(times)


def _others_time() -> float:
    return time.process_time() - time.thread_time()


def _let_threads_rest(patience: float = 0.5) -> None:
    """A thread pool spins for a while after its work, on cores that the next contender needs."""
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        others, until = _others_time(), time.perf_counter() + _GLANCE
        while time.perf_counter() < until:
            pass  # A sleep would cool this core down.
        if _others_time() - others < _GLANCE / 10:
            return


def _time(function: Callable[[Any], Any], batch: Any) -> float:
    start = time.perf_counter()
    function(batch)
    return time.perf_counter() - start
