"""Going on when a worker dies, and finding the row if one is to blame."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from onnxseq.datasets.read.chunks import BadRow, Chunk
from onnxseq.datasets.scoring import KILLS_WORKER, BadRowError
from onnxseq.errors import Error

TRIES = 2  # of each step: the whole, a row alone, and the whole without the rows that were found
MOST_DEADLY = 8  # rows in a chunk or part; each costs several starts of a worker
_PIECES = 64  # A call costs far less than a death, so this does not halve.

Result = TypeVar("Result")


class WorkerDied(Exception):
    pass


def retried(attempt: Callable[[], Result], doing: str) -> Result:
    for _ in range(TRIES):
        with suppress(WorkerDied):
            return attempt()
    raise Error(f"workers keep dying while {doing}. They may need more memory")


def despite_deaths(
    attempt: Callable[[Collection[BadRow]], Result],
    read: Callable[[], list[Chunk]],
    score: Callable[[Chunk], object],
    skip_bad_rows: bool,
) -> Result:
    """`attempt` scores the chunks that `read` gives, but for the rows that it is handed."""
    for _ in range(TRIES):
        with suppress(WorkerDied):
            return attempt(())
    chunks = [chunk for chunk in read() if len(chunk)]
    found = (bad for chunk in chunks for bad in _deadly_rows(chunk, score))
    deadly = list(islice(found, MOST_DEADLY + 1 if skip_bad_rows else 1))
    if deadly and not skip_bad_rows:
        raise BadRowError(str(deadly[0]))
    if len(deadly) > MOST_DEADLY:
        raise Error(f"{deadly[0]}, and so do {MOST_DEADLY} rows soon after it")
    start = str(chunks[0].bad_row(0, None, "")).rstrip(": ") if chunks else "nothing"
    doing = f"scoring from {start}, though no row kills one alone: try a smaller --batch-steps"
    return retried(lambda: attempt(frozenset(deadly)), doing)


def _deadly_rows(chunk: Chunk, score: Callable[[Chunk], object]) -> Iterator[BadRow]:
    size = -(-len(chunk) // _PIECES)
    for piece in (chunk[start : start + size] for start in range(0, len(chunk), size)):
        if len(piece) > 1:
            yield from _deadly_rows(piece, score) if _kills(piece, score) else ()
        elif all(_kills(piece, score) for _ in range(TRIES)):
            yield piece.bad_row(0, None, KILLS_WORKER)


def _kills(chunk: Chunk, score: Callable[[Chunk], object]) -> bool:
    try:
        score(chunk)
    except WorkerDied:
        return True
    return False
