"""One file as the output: this process reads and writes every row, and keeps a journal."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from itertools import chain

from onnxseq.datasets.crew import Crew, Lane
from onnxseq.datasets.journal import Journal
from onnxseq.datasets.read.chunks import Chunk
from onnxseq.datasets.scoring import Part
from onnxseq.datasets.summary import Listener
from onnxseq.datasets.tally import Tally
from onnxseq.datasets.write.scored import Format
from onnxseq.files import atomic_write, is_device


def write_file(
    output: str | None,
    form: Format,
    names: Sequence[str],
    chunks: Iterable[Chunk],
    hire: Callable[[], AbstractContextManager[Crew]],
    tally: Tally,
) -> None:
    """Without `output` the rows are printed. A job without `names` can never be resumed."""

    def scored(remaining: Iterable[Chunk]) -> Generator[Part, None, None]:
        with hire() as crew:
            yield from crew.map(lambda chunk: Lane(crew).score(chunk), remaining)

    def counted(parts: Iterable[Part]) -> Iterator[bytes]:
        for part in parts:
            tally.add(part)
            yield part.content

    with ExitStack() as stack:
        if output is None or is_device(output):
            file = stack.enter_context(atomic_write(output)) if output else sys.stdout.buffer
            tally.start()
            form.write(file, counted(stack.enter_context(closing(scored(chunks)))), tuple)
            return
        journal = stack.enter_context(_journal(output, names, tally.listener))
        tally.start(journal.rows, journal.restarted)
        fresh = stack.enter_context(closing(scored(_after(chunks, journal.rows, journal.parts))))
        with atomic_write(output) as file:
            parts = chain(journal.replay(), _remembering(fresh, journal))
            form.write(file, counted(parts), lambda: (part.content for part in journal.replay()))


def _after(chunks: Iterable[Chunk], rows: int, parts: int) -> Iterator[Chunk]:
    """By rows, since another version may have cut elsewhere. `parts` tells of empty chunks."""
    for chunk in chunks:
        if len(chunk) <= rows and (rows or parts > 0):
            rows, parts = rows - len(chunk), parts - 1
        else:
            yield chunk[rows:] if rows else chunk
            rows = parts = 0


def _remembering(parts: Iterable[Part], journal: Journal) -> Iterator[Part]:
    for part in parts:
        journal.add(part)
        yield part


@contextmanager
def _journal(output: str, names: Sequence[str], listener: Listener) -> Iterator[Journal]:
    journal, keep = Journal(output, names or [secrets.token_hex()]), False
    try:
        yield journal
    except BaseException:
        if keep := bool(names) and journal.rows > 0:
            listener.note(f"{journal.rows:,} finished rows are kept in {journal.path}, to resume")
        raise
    finally:
        journal.close(keep)
