"""Scoring a data set from start to end: open, look at the first rows, then a file or a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain

from onnxseq.datasets.crew import crew_here
from onnxseq.datasets.folder.job import write_folder
from onnxseq.datasets.folder.layout import Folder
from onnxseq.datasets.folder.plan import plan_parts
from onnxseq.datasets.identity import earlier_identities, identity
from onnxseq.datasets.journal import journal_path
from onnxseq.datasets.on_ray import OnRay
from onnxseq.datasets.one_batch import is_npz, read_npz, run_one_batch
from onnxseq.datasets.opening import Model, Opened, open_model
from onnxseq.datasets.options import Means, Settings
from onnxseq.datasets.places import OnDisk, Place, locate
from onnxseq.datasets.read.chunks import Chunk
from onnxseq.datasets.read.sources import Source, find_sources, read_chunks, row_groups
from onnxseq.datasets.summary import Listener, Summary
from onnxseq.datasets.tally import Tally
from onnxseq.datasets.to_file import write_file
from onnxseq.datasets.wiring import wire
from onnxseq.datasets.worker import Task
from onnxseq.datasets.write.formats import (
    check_apart,
    check_file,
    format_for,
    names_folder,
    parts_format,
)
from onnxseq.errors import Error
from onnxseq.files import refuse_to_overwrite


def run_job(
    model: Model,
    inputs: Sequence[str],
    output: str | None,
    settings: Settings,
    means: Means,
    listener: Listener,
) -> Summary:
    """Without `output`, or with `-`, JSON Lines are printed."""
    on_ray = OnRay(means.ray, means.workers, means.threads) if means.ray else None
    batch = next(filter(is_npz, inputs), None)
    opened = open_model(model, settings, means.backend, means.threads if batch else 1)
    place = locate(output) if output and output != "-" else None
    is_folder = place is not None and names_folder(str(output), place)
    summary = Summary(place.shown if place else None, opened.runner.backend)
    file = None if is_folder else summary.output
    if batch:
        if inputs[1:] or settings != Settings() or on_ray or means.skip_bad_rows or is_folder:
            raise Error(
                f"{batch} is one batch: it goes with no other input, no flag for rows, and one file"
            )
        _protect_inputs(file, opened, [batch])
        summary.rows = run_one_batch(opened.runner, read_npz(batch, opened.runner.signature), file)
        return summary

    listener, given = _Recording(listener, summary), [locate(path) for path in inputs]
    if place and is_folder:
        form, suffix = parts_format(place, means.skip_bad_rows)
    else:
        form = format_for(file, with_nulls=means.skip_bad_rows)
    sources = find_sources(given, opened.tokenizer is not None, listener.note)
    sources = [source._replace(encoding=settings.encoding) for source in sources]
    streams = any(source.is_stream for source in sources)
    if streams and (on_ray or is_folder):
        needs = "--ray reads" if on_ray else "a folder is written from"
        raise Error(f"{needs} files, not standard input or a pipe")
    if place:
        check_apart(place, given)
        _protect_from(place, is_folder, opened, sources)
    if file:
        check_file(file, form, means.skip_bad_rows)

    groups = row_groups(sources)
    job = None if streams else identity(opened, sources, settings)
    with closing(read_chunks(sources)) as read:  # An error's traceback would keep a file open.
        sample, chunks = _peek(read)
        wiring = wire(opened, sample, settings, listener)
        summary.read, summary.made_up = wiring.texts | wiring.reads, wiring.made_up
        total = None if None in groups else sum(sum(sizes or ()) for sizes in groups)
        tally = Tally(summary, listener, total, means.skip_bad_rows)
        folder = Folder(place, suffix, f"{job} {suffix}") if place and is_folder else None
        task = Task(wiring, form, means.skip_bad_rows, folder)
        where = on_ray or partial(crew_here, means.threads or _count_cores())
        hire = partial(where, task, opened.runner, listener.advance)
        if folder:
            write_folder(folder, plan_parts(sources, groups), hire, tally)
        else:
            names = [job, *earlier_identities(opened, sources, settings, wiring)] if job else []
            write_file(file, form, names, wiring.fit(chunks), hire, tally)

    if summary.cut_texts and wiring.tokenizer:
        most = wiring.tokenizer.most
        listener.note(f"cut {summary.cut_texts:,} text(s) to {most} tokens: see --max-tokens")
    if not summary.rows:
        listener.warn(f"{', '.join(place.shown for place in given)} has no rows")
    return summary


@dataclass
class _Recording:
    """A listener whose warnings also go into the summary."""

    inner: Listener
    summary: Summary

    def __post_init__(self) -> None:
        self.note, self.start, self.advance = self.inner.note, self.inner.start, self.inner.advance

    def warn(self, text: str) -> None:
        self.summary.warnings.append(text)
        self.inner.warn(text)


def _protect_from(output: Place, is_folder: bool, opened: Opened, sources: list[Source]) -> None:
    if not is_folder:
        on_disk = [source.place.shown for source in sources if isinstance(source.place, OnDisk)]
        _protect_inputs(output.shown, opened, on_disk)
    elif inside := [s.place.shown for s in sources if output.holds(s.place)]:
        raise Error(f"the output would replace the input {inside[0]}")


def _protect_inputs(output: str | None, opened: Opened, inputs: Sequence[str]) -> None:
    """Neither the output nor its journal may be one of `inputs`, or a file of the model."""
    files = [path for path, *_ in opened.runner.stamps]
    for target in (output, journal_path(output)) if output else ():
        refuse_to_overwrite(target, *files[:1], *opened.other_files, *inputs)
        refuse_to_overwrite(target, *files[1:], weights_of=next(iter(files), None))


def _peek(chunks: Iterator[Chunk]) -> tuple[Chunk, Iterator[Chunk]]:
    """The first chunk with rows, and all the chunks."""
    seen = []
    for chunk in chunks:
        seen.append(chunk)
        if len(chunk):
            break
    return seen[-1], chain(seen, chunks)


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
