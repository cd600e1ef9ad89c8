"""Scoring a data set from start to end: read, score here or on Ray, remember, write."""

from __future__ import annotations

import hashlib
import secrets
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import chain, islice
from typing import Protocol

from onnxseq.datasets.journal import Journal, journal_path
from onnxseq.datasets.read.chunks import BadRow, Chunk
from onnxseq.datasets.read.sources import PARQUET, Source, find_sources, read_chunks, total_rows
from onnxseq.datasets.scoring import BadRowError, Part, Scorer
from onnxseq.datasets.wiring import Settings, Wiring, wire
from onnxseq.datasets.write.formats import check_output, format_for
from onnxseq.datasets.write.scored import Format
from onnxseq.errors import Error
from onnxseq.files import atomic_write, is_device, refuse_to_overwrite, stamp
from onnxseq.model.reading import read_model
from onnxseq.runtime.runner import Runner

MOST_LISTED = 1000  # bad rows in a summary; the listener hears of all
_CHUNKS_AHEAD = 2


class Listener(Protocol):
    def note(self, text: str) -> None: ...
    def start(self, done: int, total: int | None) -> None: ...
    def advance(self, rows: int) -> None: ...


@dataclass
class Summary:
    rows: int = 0
    resumed_rows: int = 0
    cut_texts: int = 0
    bad_row_count: int = 0
    bad_rows: list[BadRow] = field(default_factory=list)


@dataclass(frozen=True)
class Task:
    """What there is to do. It pickles."""

    sources: list[Source]
    wiring: Wiring
    form: Format
    skip_bad_rows: bool
    done: int = 0  # chunks

    def scorer(self, runner: Runner, threads: int) -> Scorer:
        return Scorer(runner, self.wiring, self.form, self.skip_bad_rows, threads)

    def remaining(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        return islice(self.wiring.fit(chunks), self.done, None)


Executor = Callable[[Task, Runner], Generator[Part, None, None]]


def run_job(
    model: str,
    runner: Runner,
    inputs: Sequence[str],
    output: str | None,
    settings: Settings,
    listener: Listener,
    skip_bad_rows: bool = False,
    where: Executor | int = 1,
) -> Summary:
    """Without `output`, JSON Lines are printed. `where` is Ray, or a number of threads."""
    form = format_for(output, with_nulls=skip_bad_rows)
    sources = find_sources(inputs, bool(settings.tokenizer), listener.note)
    if output is not None:
        check_output(output, form, inputs, skip_bad_rows)
    protect_inputs(output, runner, settings.tokenizer, *(source.path for source in sources))
    streams = any(source.is_stream for source in sources)
    if streams and not isinstance(where, int):
        raise Error("--ray reads files, not standard input or a pipe")
    total = total_rows(sources)
    # A stream cannot be read again, so its job is like no other.
    job = secrets.token_hex() if streams else _identity(runner, sources, settings)
    sample, chunks = _peek(read_chunks(sources))
    wiring = wire(read_model(model, external_data=False), runner, sample, settings, listener.note)
    summary = Summary()

    def tally(parts: Iterable[Part]) -> Iterator[bytes]:
        for part in parts:
            for bad in part.bad_rows:
                if not skip_bad_rows:
                    raise BadRowError(str(bad))
                listener.note(f"skipped {bad}")
            summary.rows += part.rows
            summary.cut_texts += part.cut_texts
            summary.bad_row_count += len(part.bad_rows)
            summary.bad_rows += part.bad_rows[: MOST_LISTED - len(summary.bad_rows)]
            yield part.content

    def new_parts(done: int) -> Generator[Part, None, None]:
        task = Task(sources, wiring, form, skip_bad_rows, done)
        listener.start(summary.resumed_rows, total)
        if isinstance(where, int):
            return _score_here(task.scorer(runner, where), task.remaining(chunks), listener)
        return _reporting(where(task, runner), listener)

    with ExitStack() as stack:
        if output is None or is_device(output):
            file = stack.enter_context(atomic_write(output)) if output else sys.stdout.buffer
            form.write(file, tally(stack.enter_context(closing(new_parts(0)))), tuple)
        else:
            journal = stack.enter_context(_journal(output, job, not streams, listener))
            summary.resumed_rows = journal.rows
            fresh = stack.enter_context(closing(new_parts(journal.parts)))
            with atomic_write(output) as file:
                parts = chain(journal.replay(), _remembering(fresh, journal))
                form.write(file, tally(parts), lambda: (p.content for p in journal.replay()))
    if summary.cut_texts and wiring.tokenizer:
        most = wiring.tokenizer.most
        listener.note(f"cut {summary.cut_texts:,} text(s) to {most} tokens: see --max-tokens")
    return summary


def protect_inputs(output: str | None, runner: Runner, *inputs: str | None) -> None:
    """Neither the output nor its journal may be one of `inputs`, or a file of the model."""
    model, *weights = (path for path, *_ in runner.stamps)
    for target in (output, journal_path(output)) if output else ():
        refuse_to_overwrite(target, model, *inputs)
        refuse_to_overwrite(target, *weights, weights_of=model)


def _peek(chunks: Iterator[Chunk]) -> tuple[Chunk, Iterator[Chunk]]:
    """The first chunk with rows, and all the chunks."""
    seen = []
    for chunk in chunks:
        seen.append(chunk)
        if len(chunk):
            break
    return seen[-1], chain(seen, chunks)


def _score_here(
    scorer: Scorer, chunks: Iterator[Chunk], listener: Listener
) -> Generator[Part, None, None]:
    """Chunks overlap, so that the model runs while others are parsed, encoded and written."""
    with ThreadPoolExecutor(_CHUNKS_AHEAD) as pool, closing(scorer):
        pending: deque[Future[Part]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(scorer.score, chunk, listener.advance))
            if len(pending) > _CHUNKS_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _reporting(
    parts: Generator[Part, None, None], listener: Listener
) -> Generator[Part, None, None]:
    with closing(parts):
        for part in parts:
            listener.advance(part.rows)
            yield part


def _remembering(parts: Iterable[Part], journal: Journal) -> Iterator[Part]:
    for part in parts:
        journal.add(part)
        yield part


@contextmanager
def _journal(output: str, job: str, can_resume: bool, listener: Listener) -> Iterator[Journal]:
    journal, keep = Journal(output, job), False
    if journal.restarted:
        listener.note("the model, the inputs or the flags have changed, so the job starts again")
    if journal.rows:
        listener.note(f"resuming after {journal.rows:,} rows")
    try:
        yield journal
    except BaseException:
        if keep := can_resume and journal.rows > 0:
            listener.note(f"{journal.rows:,} finished rows are kept in {journal.path}, to resume")
        raise
    finally:
        journal.close(keep)


def _identity(runner: Runner, sources: Sequence[Source], settings: Settings) -> str:
    """Changes with anything that could change a row of the output, or where chunks end."""
    files = [stamp(path) for path in (settings.tokenizer, *(s.path for s in sources)) if path]
    kinds = [source[1:] for source in sources]
    arrow = version("pyarrow") if any(source.kind == PARQUET for source in sources) else None
    facts = (version("onnxseq"), arrow, runner.stamps, runner.backend, files, kinds, settings)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
