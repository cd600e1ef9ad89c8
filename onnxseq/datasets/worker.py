"""All that a worker does, in a thread here or in a process on Ray."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from onnxseq.datasets.folder.layout import Folder, Receipt
from onnxseq.datasets.folder.plan import Key
from onnxseq.datasets.read.chunks import MOST_BYTES, MOST_ROWS, BadRow, Chunk
from onnxseq.datasets.read.parquet_files import read_tables
from onnxseq.datasets.read.sources import Source, read_chunks
from onnxseq.datasets.scoring import Part, Scorer
from onnxseq.datasets.wiring import Wiring
from onnxseq.datasets.write.parquet import write_again
from onnxseq.datasets.write.scored import Format
from onnxseq.runtime.runner import Runner


@dataclass(frozen=True)
class Task:
    """What every worker of a job needs. It pickles."""

    wiring: Wiring
    form: Format
    skip_bad_rows: bool
    folder: Folder | None = None

    def scorer(
        self, runner: Runner, threads: int, on_rows: Callable[[int], object] = lambda count: None
    ) -> Scorer:
        return Scorer(runner, self.wiring, self.form, self.skip_bad_rows, threads, on_rows)


class Order(NamedTuple):
    """One part of a folder."""

    key: Key
    stretch: Source
    chunks: int


class Worker:
    """It takes one call at a time."""

    def __init__(self, task: Task, scorer: Scorer) -> None:
        self._task, self._scorer = task, scorer
        self._cursor: _Cursor | None = None

    def score(self, chunk: Chunk, deadly: Collection[BadRow] = ()) -> Part:
        return self._scorer.score(chunk, deadly)

    def read_part(self, order: Order) -> list[Chunk]:
        return list(islice(self._seek(order), order.chunks))

    def write_part(self, order: Order, deadly: Collection[BadRow] = ()) -> Receipt | None:
        """None if the stretch ends before it."""
        folder, cursor, scored = self._folder, self._seek(order), []
        if cursor.is_at_end():
            return None
        # The format may ask for the chunks twice, and all of them might not fit in memory.
        with tempfile.TemporaryFile() as spool, folder.writing(folder.part(order.key)) as file:

            def contents() -> Iterator[bytes]:
                for chunk in islice(cursor, order.chunks):
                    part = self.score(chunk, deadly)
                    scored.append(part._replace(content=b""))
                    pickle.dump(part.content, spool, pickle.HIGHEST_PROTOCOL)
                    yield part.content

            def replay() -> Iterator[bytes]:
                spool.seek(0)
                return (pickle.load(spool) for _ in scored)

            schema = self._task.form.write(file, contents(), replay)
        rows, cut_texts, blank_lines, bad_rows, _ = zip(*scored, strict=True)
        whole = Part(
            sum(rows), sum(cut_texts), sum(blank_lines), [*chain(*bad_rows)], schema or b""
        )
        receipt = Receipt(order.key, cursor.is_at_end(), whole)
        folder.sign(receipt)
        return receipt

    def widen(self, key: Key, schema: bytes) -> None:
        folder = self._folder
        with folder.writing(part := folder.part(key)) as file:
            tables = read_tables(part, None, MOST_ROWS, MOST_BYTES)
            write_again(file, (table for _, table in tables), schema)
        folder.record_schema(key, schema)

    def close_input(self) -> None:
        if self._cursor:
            self._cursor.close()

    @property
    def _folder(self) -> Folder:
        assert self._task.folder is not None
        return self._task.folder

    def _seek(self, order: Order) -> _Cursor:
        """The stretch stays open from part to part, so a worker reads it at most once."""
        cursor, start = self._cursor, order.key.part * order.chunks
        if cursor is None or cursor.stretch != order.key.stretch or cursor.position > start:
            self._cursor = cursor = _Cursor(order, self._task.wiring)
        for _ in islice(cursor, start - cursor.position):
            pass
        return cursor


class _Cursor:
    def __init__(self, order: Order, wiring: Wiring) -> None:
        self.stretch, self.position, read = order.key.stretch, 0, read_chunks([order.stretch])
        self._chunks, self._ahead, self.close = wiring.fit(read), list[Chunk](), read.close

    def is_at_end(self) -> bool:
        self._ahead = self._ahead or list(islice(self._chunks, 1))
        return not self._ahead

    def __iter__(self) -> Iterator[Chunk]:
        while not self.is_at_end():
            self.position += 1
            yield self._ahead.pop()
