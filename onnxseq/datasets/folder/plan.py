"""How the input is cut into parts, without reading it, and who takes which.

A stretch is what has to be read from its start: a file of text, or some row groups. A part is a
fixed number of its chunks. How many parts it has shows only once a worker has reached its end.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxseq.datasets.read.chunks import MOST_ROWS
from onnxseq.datasets.read.sources import Source

_MOST_CHUNKS = 32  # in a part
_USUAL_LINE = 128  # bytes


class Key(NamedTuple):
    stretch: int
    part: int


class Plan(NamedTuple):
    stretches: list[Source]
    chunks_in_part: int


def plan_parts(sources: Sequence[Source], groups: Sequence[list[int] | None]) -> Plan:
    """It does not depend on the workers, so a job resumes with any number of them."""
    rows = sum(
        source.place.stamp()[1] // _USUAL_LINE if sizes is None else sum(sizes)
        for source, sizes in zip(sources, groups, strict=True)
    )
    # Many parts keep many workers busy, and few keep the job's own work and the folder small.
    chunks = min(max(math.isqrt(rows // MOST_ROWS) // 4, 1), _MOST_CHUNKS)
    stretches = [
        stretch
        for source, sizes in zip(sources, groups, strict=True)
        for stretch in _stretches(source, sizes or [], chunks * MOST_ROWS)
    ]
    return Plan(stretches, chunks)


def _stretches(source: Source, sizes: list[int], most: int) -> Iterator[Source]:
    start = rows = 0
    for index, size in enumerate(sizes):
        if rows and size and rows + size > most:
            yield source._replace(groups=range(start, index))
            start, rows = index, 0
        rows += size
    yield source._replace(groups=range(start, len(sizes))) if sizes else source


class Schedule:
    """A worker stays with its stretch, and joins another's only when none is left untouched.

    To join, it has to read past the parts that are taken.
    """

    def __init__(self, stretches: int) -> None:
        self._untouched, self._begun = deque(range(stretches)), deque[int]()
        self._next = [0] * stretches
        self._ends: dict[int, int] = {}
        self._done: set[Key] = set()
        self._counts = [0] * stretches
        self._unfinished = set(range(stretches))

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    def take(self, previous: Key | None) -> Key | None:
        """A part for the worker that did `previous`. It may turn out to lie beyond the end."""
        if previous and (key := self._take_from(previous.stretch)):
            return key
        while self._untouched:
            self._begun.append(self._untouched.popleft())
            if key := self._take_from(self._begun[-1]):
                return key
        while self._begun:
            if key := self._take_from(self._begun[0]):
                self._begun.rotate(-1)
                return key
            self._begun.popleft()
        return None

    def finish(self, key: Key, is_last: bool) -> None:
        self._done.add(key)
        self._counts[key.stretch] += 1
        if is_last:
            self._ends[key.stretch] = key.part + 1
        if self._counts[key.stretch] == self._ends.get(key.stretch):
            self._unfinished.discard(key.stretch)

    def overshot(self, key: Key) -> None:
        self._ends[key.stretch] = min(key.part, self._ends.get(key.stretch, key.part))

    def _take_from(self, stretch: int) -> Key | None:
        while (key := Key(stretch, self._next[stretch])).part < self._ends.get(stretch, math.inf):
            self._next[stretch] += 1
            if key not in self._done:
                return key
        return None
