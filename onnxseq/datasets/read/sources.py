"""From the paths that a user names to chunks of rows, in a fixed order."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from natsort import natsorted

from onnxseq.datasets.places import InStore, Place
from onnxseq.datasets.read.chunks import Chunk
from onnxseq.datasets.read.lines import Lines, read_lines
from onnxseq.datasets.read.parquet import read_parquet
from onnxseq.datasets.read.parquet_files import group_sizes
from onnxseq.datasets.read.tables import read_table
from onnxseq.errors import Error
from onnxseq.files import failing_to

MAX_FOLDER_DEPTH = 32
REQUESTS_AT_ONCE = 16  # A store takes long to answer each.
PARQUET, JSON_LINES, PLAIN_TEXT, CSV, TSV = "Parquet", "JSON Lines", "text", "CSV", "TSV"
TABLES = (CSV, TSV)
_SUFFIXES = {
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON_LINES),
    ".csv": CSV,
    **dict.fromkeys((".tsv", ".tab"), TSV),
    ".txt": PLAIN_TEXT,
}
_OTHER_FORMATS = (
    *(".xlsx", ".xls", ".ods", ".npy", ".arrow", ".feather", ".orc", ".avro", ".pkl"),
    *(".bz2", ".xz", ".zst", ".lz4", ".snappy", ".deflate"),
)


class Source(NamedTuple):
    place: Place
    kind: str | None  # None if the first line has to tell text from JSON
    constants: dict[str, str | None]  # from folders named `key=value`
    groups: range | None = None  # of a Parquet file, if not all
    encoding: str | None = None  # of text, if not UTF-8

    def chunks(self) -> Iterator[Chunk]:
        if self.kind == PARQUET:
            return read_parquet(self.place, self.constants, self.groups)
        if self.kind in TABLES:
            return read_table(self.place, self.encoding, self.kind == TSV, self.constants)
        plain = None if self.kind is None else self.kind == PLAIN_TEXT
        return read_lines(self.place, self.encoding, plain, self.constants)

    @property
    def is_stream(self) -> bool:
        return not self.place.is_file()


def kind_by_name(path: str) -> str | None:
    return _SUFFIXES.get(Path(path.lower().removesuffix(".gz")).suffix)


def is_other_format(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(_OTHER_FORMATS)


def find_sources(places: Sequence[Place], text: bool, note: Callable[[str], None]) -> list[Source]:
    """Plain text is read only with `text`."""
    sources = []
    for place in places:
        with failing_to("read", place.shown):
            if place.is_folder():
                sources += _in_folder(place, text, note)
                continue
        kind = None if place.shown == "-" else _kind(place)
        if kind is None and is_other_format(place.name):
            raise Error(
                f"cannot read {place.shown}: the formats are Parquet, and JSON Lines, CSV, TSV or "
                ".txt, plain or gzipped"
            )
        sources.append(
            Source(place, kind if text or kind in (PARQUET, *TABLES) else JSON_LINES, {})
        )
    return sources


def read_chunks(sources: Sequence[Source]) -> Generator[Chunk, None, None]:
    """One at least, so that an output without rows still gets its columns."""
    chunk = None
    for source in sources:
        for chunk in source.chunks():
            yield chunk
    if chunk is None:
        yield Lines(sources[0].place.shown, [], [])


def row_groups(sources: Sequence[Source]) -> list[list[int] | None]:
    """The rows in each, of the files that say. One that was cut short fails here, at once."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(
            pool.map(lambda s: group_sizes(s.place) if s.kind == PARQUET else None, sources)
        )


def _kind(place: Place) -> str | None:
    kind = kind_by_name(place.name)
    with failing_to("read", place.shown):
        place.stamp()  # A broken link is lost data.
        if place.is_file() and not (kind and isinstance(place, InStore)):
            with place.open(buffered=False) as file:
                if file.read(4) == b"PAR1":  # Hive's files have no suffix.
                    return PARQUET
    return None if kind == PARQUET and place.name.lower().endswith(".gz") else kind


def _in_folder(folder: Place, text: bool, note: Callable[[str], None]) -> list[Source]:
    found = list(_walk(folder, {}, 0))
    sources = [s for s in found if s.kind and (text or s.kind != PLAIN_TEXT)]
    # Beside other files, a table is more often a list of them, or of their labels.
    sources = [s for s in sources if s.kind not in TABLES] or sources
    if not sources:
        raise Error(f"{folder.shown} has no files that end in {', '.join(_SUFFIXES)}")
    first = sources[0]
    if other := next((s for s in sources if s.kind != first.kind), None):
        raise Error(
            f"{folder.shown} has both {first.kind} ({first.place.shown}) and {other.kind} "
            f"({other.place.shown}): name the files to score"
        )
    if left := [source.place.shown for source in found if source.kind != first.kind]:
        note(f"left out {len(left)} file(s) that are not {first.kind}, such as {left[0]}")
    return sources


def _walk(folder: Place, constants: dict[str, str | None], depth: int) -> Iterator[Source]:
    if depth > MAX_FOLDER_DEPTH:
        raise Error(f"folders nest more than {MAX_FOLDER_DEPTH} deep, or link to themselves")
    with failing_to("read", folder.shown):
        entries = {entry.name: entry for entry in folder.children()}
    if "_delta_log" in entries:
        raise Error(
            f"{folder.shown} is a Delta table, whose files hold deleted rows too: export it"
        )
    # part-2 comes before part-10. Sorting first settles ties, such as part-2 and part-02.
    for name in natsorted(sorted(entries)):
        entry, (key, is_partition, value) = entries[name], name.partition("=")
        if name.startswith(".") or (name.startswith("_") and not is_partition):
            continue
        if not entry.is_folder():
            yield Source(entry, _kind(entry), constants)
        elif is_partition:  # Not by pyarrow's HivePartitioning: JSON Lines need no pyarrow.
            column = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            yield from _walk(entry, constants | {unquote(key): column}, depth + 1)
        else:
            yield from _walk(entry, constants, depth + 1)
