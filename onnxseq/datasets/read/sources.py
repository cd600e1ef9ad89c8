"""From the paths that a user names to chunks of rows, in a fixed order."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from natsort import natsorted

from onnxseq.datasets.read.chunks import Chunk
from onnxseq.datasets.read.lines import Lines, read_lines
from onnxseq.datasets.read.parquet import count_rows, read_parquet
from onnxseq.errors import Error

MAX_FOLDER_DEPTH = 32
PARQUET, JSON_LINES, PLAIN_TEXT = "Parquet", "JSON Lines", "text"
_SUFFIXES = {
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON_LINES),
    ".txt": PLAIN_TEXT,
}
_OTHER_FORMATS = (
    *(".csv", ".tsv", ".xlsx", ".npy", ".arrow", ".feather", ".orc", ".avro", ".pkl"),
    *(".bz2", ".xz", ".zst", ".lz4", ".snappy", ".deflate"),
)


class Source(NamedTuple):
    path: str
    kind: str | None  # None if the first line has to tell text from JSON
    constants: dict[str, str | None]  # from folders named `key=value`

    def chunks(self) -> Iterator[Chunk]:
        if self.kind == PARQUET:
            return read_parquet(self.path, self.constants)
        plain = None if self.kind is None else self.kind == PLAIN_TEXT
        return read_lines(self.path, plain, self.constants)

    @property
    def is_stream(self) -> bool:
        return self.path == "-" or not Path(self.path).is_file()


def kind_by_name(path: str) -> str | None:
    return _SUFFIXES.get(Path(path.lower().removesuffix(".gz")).suffix)


def is_other_format(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(_OTHER_FORMATS)


def find_sources(paths: Sequence[str], text: bool, note: Callable[[str], None]) -> list[Source]:
    """Plain text is read only with `text`."""
    sources = []
    for path in paths:
        try:
            if path != "-" and Path(path).is_dir():
                sources += _in_folder(path, text, note)
                continue
            if path != "-":
                Path(path).stat()
            kind = _kind(path)
        except OSError as error:
            raise Error(f"cannot read {error.filename or path}: {error.strerror}") from None
        if kind is None and is_other_format(path):  # As text, a table's header would be a row.
            raise Error(
                f"cannot read {path}: the formats are Parquet, and JSON Lines or .txt, "
                "plain or gzipped"
            )
        sources.append(Source(path, kind if text or kind == PARQUET else JSON_LINES, {}))
    return sources


def read_chunks(sources: Sequence[Source]) -> Iterator[Chunk]:
    """One at least, so that an output without rows still gets its columns."""
    chunks = chain.from_iterable(source.chunks() for source in sources)
    yield next(chunks, Lines(sources[0].path, [], []))
    yield from chunks


def total_rows(sources: Sequence[Source]) -> int | None:
    """None unless every file says. This also finds a file that was cut short, before any work."""
    counts = [count_rows(source.path) for source in sources if source.kind == PARQUET]
    return sum(counts) if len(counts) == len(sources) else None


def _kind(path: str) -> str | None:
    if path != "-" and Path(path).is_file():
        with Path(path).open("rb") as file:
            if file.read(4) == b"PAR1":  # Hive's files have no suffix.
                return PARQUET
    kind = kind_by_name(path)
    return None if kind == PARQUET and path.lower().endswith(".gz") else kind


def _in_folder(folder: str, text: bool, note: Callable[[str], None]) -> list[Source]:
    found = list(_walk(Path(folder), {}, 0))
    sources = [s for s in found if s.kind and (text or s.kind != PLAIN_TEXT)]
    if not sources:
        raise Error(f"{folder} has no files that end in {', '.join(_SUFFIXES)}")
    if other := next((s for s in sources if s.kind != sources[0].kind), None):
        raise Error(
            f"{folder} has both {sources[0].kind} ({sources[0].path}) and {other.kind} "
            f"({other.path}): name the files to score"
        )
    taken = {source.path for source in sources}
    if left := [source.path for source in found if source.path not in taken]:
        note(f"left out {len(left)} file(s) that are not {sources[0].kind}, such as {left[0]}")
    return sources


def _walk(folder: Path, constants: dict[str, str | None], depth: int) -> Iterator[Source]:
    if depth > MAX_FOLDER_DEPTH:
        raise Error(f"folders nest more than {MAX_FOLDER_DEPTH} deep, or link to themselves")
    if (folder / "_delta_log").exists():
        raise Error(f"{folder} is a Delta table, whose files hold deleted rows too: export it")
    # part-2 comes before part-10. Sorting first settles ties, such as part-2 and part-02.
    for entry in natsorted(sorted(folder.iterdir()), key=lambda entry: entry.name):
        key, is_partition, value = entry.name.partition("=")
        if entry.name.startswith(".") or (entry.name.startswith("_") and not is_partition):
            continue
        if not entry.is_dir():
            entry.stat()  # A broken link is lost data.
            yield Source(os.fspath(entry), _kind(os.fspath(entry)), constants)
        elif is_partition:  # Not by pyarrow's HivePartitioning: JSON Lines need no pyarrow.
            column = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            yield from _walk(entry, constants | {unquote(key): column}, depth + 1)
        else:
            yield from _walk(entry, constants, depth + 1)
