"""Reading CSV and TSV, as spreadsheets save them. Every cell is text until a model reads it.

pyarrow parses each chunk. Rows are told apart here first, since it would take a stray quote to
open a cell that swallows the rows after it, and has no line numbers.
"""

from __future__ import annotations

import json
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import Any

from onnxseq.arrow_lists import import_arrow
from onnxseq.batching.cells import Faults
from onnxseq.datasets.places import Place
from onnxseq.datasets.read.chunks import MOST_BYTES, MOST_ROWS
from onnxseq.datasets.read.lines import Lines
from onnxseq.datasets.read.text_files import MAX_LINE, check_encoding, numbered_lines
from onnxseq.errors import Error
from onnxseq.extras import require

_DELIMITERS = "\t;,|"  # Of two that a header has as often, the earlier is the rarer in a name.
_NO_DELIMITER = "\x1f"  # With one column, a spreadsheet that parts by semicolons quotes no comma.
_MOST_TITLES = 32  # lines above a header
_OPEN_CELL = r'"(?:[^"]++|"")*+'
_STRAY_QUOTE = 'has a stray quote: put the cell in quotes, and double those within it, as ""'

_Numbered = Iterator[tuple[int, str]]


def read_table(
    place: Place, encoding: str | None, tabs: bool, constants: Mapping[str, Any]
) -> Iterator[Table]:
    """Chunks of the rows that are not blank. A file without rows gives one empty chunk."""
    _import_csv()
    with closing(numbered_lines(place, encoding, newline="")) as lines:
        yield from _chunks(place, lines, tabs, constants)


def _chunks(
    place: Place, lines: _Numbered, tabs: bool, constants: Mapping[str, Any]
) -> Iterator[Table]:
    number, first = next(
        ((n, line) for n, line in lines if line.strip(_DELIMITERS + " \r\n")), (0, "")
    )
    if declared := re.fullmatch(r'"?sep=([ -~\t])"?\s*', first):  # Excel's own convention
        delimiter = declared[1]
    else:
        delimiter = _delimiter(first, tabs)
        lines = chain([(number, first)], lines)
    records = _records(lines, delimiter)
    if not (header := next(records, (0, "")))[1]:
        return
    names = _names(place, *header, delimiter)
    chunk, size = Table(place.shown, [], [], True, constants, 0, names, delimiter), 0
    for number, record in records:
        if not record.strip(delimiter + " \r\n"):
            chunk.blank += 1
            continue
        if len(chunk.lines) == MOST_ROWS or size > MOST_BYTES:
            yield chunk
            chunk, size = replace(chunk, lines=[], numbers=[], blank=0), 0
        chunk.lines.append(record)
        chunk.numbers.append(number)
        size += len(record)
    yield chunk


@dataclass
class Table(Lines):
    """Each of its `lines` is a whole row, which may hold line ends."""

    header: list[str] = field(default_factory=list)
    delimiter: str = ","

    def names(self) -> list[str]:
        return list(dict.fromkeys(chain(self.header, self.constants)))

    def advice_on_header(self, column: str) -> str:
        """For a column that the header lacks."""
        for number, line in zip(self.numbers[:_MOST_TITLES], self.lines, strict=False):
            if column.lower() in (
                cell.strip(' "\r\n') for cell in re.split(f"[{_DELIMITERS}]", line.lower())
            ):
                return f"Line {number} looks like the header: delete the lines above it"
        return "A table's first row must name its columns"

    def numeric_values(self, column: str, bare: bool, faults: Faults) -> list[Any]:
        values = self.values(column, bare)
        for row, text in enumerate(values):
            try:
                values[row] = None if text is None else _decode(text)
            except (ValueError, RecursionError):
                values[row] = None
                faults[row] = (
                    f"expected a number such as 0.5 or a list such as [1, 2], got {text[:40]!r}"
                )
        return values

    def as_table(self, bad: Any) -> Any:
        table, pa = super().as_table(bad), import_arrow()
        return table.cast(pa.schema(dict.fromkeys(table.column_names, pa.string())))

    def _parse(self) -> tuple[list[Any], Faults]:
        faults, (whole, _) = {}, _patterns(self.delimiter)
        for row, record in enumerate(self.lines):
            try:
                check_encoding(record)
                if '"' in record and not whole.fullmatch(record):
                    faults[row] = _STRAY_QUOTE
            except ValueError as error:
                faults[row] = str(error)
        kept = [row for row in range(len(self)) if row not in faults]
        records = [self.lines[row] for row in kept]
        table, misfits = _split(records, self.delimiter, self.header)
        for index, count in misfits.items():
            faults[kept[index]] = f"has {count} cell(s), and the header has {len(self.header)}"
        good = iter(table.to_pylist())
        return [None if row in faults else next(good) for row in range(len(self))], faults


def _import_csv() -> Any:
    return require("pyarrow.csv", "arrow", "CSV")


def _delimiter(header: str, tabs: bool) -> str:
    """With a space after it if the header has one after each, which is then no part of a cell."""
    bare = re.sub(r'"[^"]*"?', "", header)
    likeliest = max(_DELIMITERS, key=bare.count)
    if tabs and (likeliest not in bare or "\t" in bare):
        return "\t"
    if likeliest in bare:
        is_spaced = likeliest != "\t" and bare.count(likeliest) == bare.count(f"{likeliest} ")
        return likeliest + " " * is_spaced
    return "," if header.count('"') % 2 else _NO_DELIMITER  # The header goes on in the next line.


def _cell_and_gap(delimiter: str) -> tuple[str, str]:
    mark = re.escape(delimiter[0])
    return rf'(?:{_OPEN_CELL}"|(?!")[^{mark}\r\n]*+)', mark + " *+" * len(delimiter[1:])


@cache
def _patterns(delimiter: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """A whole row, and one that ends within a quoted cell."""
    cell, between = _cell_and_gap(delimiter)
    leading = f"(?:{cell}{between})*+"
    return re.compile(rf"{leading}{cell}\r?\n?"), re.compile(leading + _OPEN_CELL)


def _records(lines: _Numbered, delimiter: str) -> _Numbered:
    """Each row, with the number of its first line. A line with a stray quote is a row by itself."""
    whole, unfinished = _patterns(delimiter)
    again: deque[tuple[int, str]] = deque()

    def take() -> tuple[int, str] | None:
        return again.popleft() if again else next(lines, None)

    tabs = None  # in the header
    while taken := take():
        number, line = taken
        tabs = line.count("\t") * (delimiter == "\t") if tabs is None else tabs
        if '"' not in line or whole.fullmatch(line):
            yield taken
            continue
        later, rest, size = [], line, len(line)
        while size < MAX_LINE and unfinished.fullmatch(rest) and (taken := take()):
            later.append(taken)
            rest, size = f'"{taken[1]}', size + len(taken[1])
        joined = [line, *(text for _, text in later)]
        if whole.fullmatch(rest) and not (tabs and _are_rows(joined, tabs)):
            yield number, "".join(joined)
            continue
        again.extendleft(reversed(later))
        if delimiter in ("\t", _NO_DELIMITER):  # Programs that write these mostly quote nothing.
            cells = line.rstrip("\r\n").replace('"', '""').split(delimiter)
            line = delimiter.join(f'"{cell}"' for cell in cells)
        yield number, line


def _are_rows(lines: list[str], tabs: int) -> bool:
    """Whether each has all its cells, so that the quotes which seem to join them are only text."""
    return all(line.count("\t") == tabs and line[0] != "\t" and '""' not in line for line in lines)


def _names(place: Place, number: int, header: str, delimiter: str) -> list[str]:
    try:
        check_encoding(header)
        if not _patterns(delimiter)[0].fullmatch(header):
            raise ValueError(_STRAY_QUOTE)
    except ValueError as error:
        raise Error(f"{place.shown}, line {number}: {error}") from None
    count = _split([header], delimiter, ["1"])[1].get(0, 1)
    numbers = [str(n + 1) for n in range(count)]
    cells = _split([header], delimiter, numbers)[0].to_pylist()[0]
    names = [cell.strip() or f"column_{n}" for n, cell in cells.items()]
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise Error(f"{place.shown} has two columns named {twice[0]}: line {number} is its header")
    return names


def _split(records: list[str], delimiter: str, names: list[str]) -> tuple[Any, dict[int, int]]:
    """A table of the records with a cell for each name, and how many cells the others have."""
    pa, csv, misfits = import_arrow(), _import_csv(), {}

    def note(row: Any) -> str:
        misfits[row.number - 1] = row.actual_columns
        return "skip"

    if delimiter[1:]:
        gaps, delimiter = re.compile("({}){}".format(*_cell_and_gap(delimiter))), delimiter[0]
        # With one more delimiter the last cell matches too, so none is searched from within.
        ended = (record.rstrip("\r\n") + delimiter for record in records)
        records = [gaps.sub(rf"\1{delimiter}", record)[:-1] for record in ended]
    content = "".join(record.rstrip("\r\n") + "\n" for record in records).encode() or b"\n"
    table = csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=note),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return table, misfits


def _decode(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # JSON has neither TRUE nor .5 nor 007.
        word = text.strip().lower()
        if word in ("true", "false"):
            return word == "true"
        return int(word) if word.isdecimal() else float(word)
