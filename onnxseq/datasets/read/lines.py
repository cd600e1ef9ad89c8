"""Reading JSON Lines and plain text."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from onnxseq.arrow_lists import Unnested, import_arrow
from onnxseq.batching.cells import Cells, Faults, Shape, as_type, assemble, show
from onnxseq.datasets.places import Place
from onnxseq.datasets.read.chunks import MOST_BYTES, MOST_ROWS, SOME_TEXTS, BadRow
from onnxseq.datasets.read.text_files import check_encoding, name_of, numbered_lines
from onnxseq.errors import Error

MAX_DEPTH = 32  # of the values that are written to Parquet
TEXT = "text"  # the column that a line of plain text becomes

_HEADER = re.compile(r'("?\w+"?)?([\t,;]"?\w+"?)+')
_USUAL_COLUMNS = {"id", "label", "sentence", "sentence1", "query", "question", "title"}
_CONVERT = "convert it with jq -c '.[]', or in pandas with to_json(orient='records', lines=True)"
_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


def read_lines(
    place: Place, encoding: str | None, plain: bool | None, constants: Mapping[str, Any]
) -> Iterator[Lines]:
    """Chunks of the lines that are not blank. If `plain` is None, the first line decides."""
    chunk, size, is_first = Lines(name_of(place), [], [], bool(plain), constants), 0, True
    for number, line in numbered_lines(place, encoding):
        if not line or line.isspace():
            chunk.blank += 1
            continue
        if is_first:
            chunk.plain = not line.lstrip().startswith("{") if plain is None else plain
            _refuse_other_formats(chunk, line.strip())
            is_first = False
        if len(chunk.lines) == MOST_ROWS or size > MOST_BYTES:
            yield chunk
            chunk, size = replace(chunk, lines=[], numbers=[], blank=0), 0
        chunk.lines.append(line.rstrip("\n"))
        chunk.numbers.append(number)
        size += len(line)
    if chunk.lines or chunk.blank:
        yield chunk


def _refuse_other_formats(chunk: Lines, first: str) -> None:
    """Each would be scored without complaint, or fail for a cause that misleads."""
    if re.match(r'\[\s*\{\s*"', first) or (first == "[" and not chunk.plain):
        raise Error(
            f"{chunk.path} holds one JSON array, and JSON Lines has an object on each line: "
            + _CONVERT
        )
    if chunk.plain and re.fullmatch(r'\{\s*"[^"]*"\s*:.*\}', first):
        raise Error(f"{chunk.path} holds JSON Lines, not plain text: end its name in .jsonl")
    if chunk.plain and _HEADER.fullmatch(first[:1000]):
        names = re.findall(r"\w+", first.lower())
        if TEXT in names or ("\t" in first and _USUAL_COLUMNS.intersection(names)):
            raise Error(
                f"{chunk.path} starts with a table's header, so it is not plain text: "
                "end its name in .tsv or .csv"
            )


@dataclass
class Lines:
    """A chunk that is parsed on first use, so that Ray's workers share that work."""

    path: str
    lines: list[str]
    numbers: list[int]
    plain: bool = False
    constants: Mapping[str, Any] = field(default_factory=dict)  # columns that folders name
    blank: int = 0

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice) -> Lines:
        blank = 0 if rows.start else self.blank
        return replace(self, lines=self.lines[rows], numbers=self.numbers[rows], blank=blank)

    def bad_row(self, row: int, column: str | None, problem: str) -> BadRow:
        if (
            column
            and self.numbers == [1]
            and re.match(r'\[\s*["[]', self.lines[0])
            and not self.plain
        ):
            problem += f". If the file holds one JSON array of all rows: {_CONVERT}"
        return BadRow(self.path, "line", self.numbers[row], column, problem)

    def size(self, columns: Collection[str]) -> int:
        return sum(map(len, self.lines)) // 4

    @cached_property
    def _parsed(self) -> tuple[list[Any], Faults]:
        rows, faults = self._parse()
        for row in rows if self.constants else ():
            for name, value in self.constants.items() if type(row) is dict else ():
                row.setdefault(name, value)
        return rows, faults

    def _parse(self) -> tuple[list[Any], Faults]:
        """An unreadable row is None."""
        rows: list[Any] = []
        faults = {}
        for index, line in enumerate(self.lines):
            try:
                rows.append(_parse(line, self.plain))
            except ValueError as error:
                rows.append(None)
                faults[index] = str(error)
        return rows, faults

    def names(self) -> list[str]:
        objects = (row for row in self._parsed[0] if type(row) is dict)
        return list(dict.fromkeys(chain(chain.from_iterable(objects), self.constants)))

    def texts(self, column: str) -> list[str]:
        return [value for value in self.values(column, False)[:SOME_TEXTS] if type(value) is str]

    def has_bare_rows(self) -> bool:
        return any(row is not None and type(row) is not dict for row in self._parsed[0])

    def unreadable(self) -> Faults:
        return self._parsed[1]

    def values(self, column: str, bare: bool) -> list[Any]:
        rows = self._parsed[0]
        return [row.get(column) if type(row) is dict else row if bare else None for row in rows]

    def numeric_values(self, column: str, bare: bool, faults: Faults) -> list[Any]:
        """The same, where numbers or lists are wanted."""
        return self.values(column, bare)

    def depth(self, column: str, bare: bool) -> int | None:
        depths: Counter[int] = Counter()
        for value in self.numeric_values(column, bare, {}):
            depth = 0
            while type(value) is list and value:
                value, depth = value[0], depth + 1
            if value is not None and type(value) is not list:
                depths[depth] += 1
        return max(depths, key=depths.__getitem__, default=None)

    def cells(
        self, column: str, bare: bool, shape: Shape, dtype: np.dtype, faults: Faults
    ) -> Cells:
        is_text = dtype.kind == "O" and not shape
        items = self.values(column, bare) if is_text else self.numeric_values(column, bare, faults)
        for row in [row for row, item in enumerate(items) if item is None]:
            line = self._parsed[0][row]
            faults.setdefault(
                row,
                f"is missing or null. The line has: {', '.join(line) or 'no keys'}"
                if type(line) is dict
                else "expected an object with a key for each input",
            )
        nested = Unnested([], np.empty(0), {})

        def keep(items: list[Any], kinds: set[type], blank: Any) -> list[Any]:
            if set(map(type, items)) <= kinds:
                return items
            wrong = [at for at, item in enumerate(items) if type(item) not in kinds]
            rows = nested.rows_of(len(nested.levels), np.array(wrong)).tolist()
            for at, row in zip(wrong, rows, strict=True):
                faults.setdefault(row, _misfit(items[at], blank, shape))
                items[at] = blank
            return items

        for _ in shape:
            items = keep(items, {list}, [])
            nested.levels.append(np.fromiter(map(len, items), np.int64, len(items)))
            items = list(chain.from_iterable(items))
        if dtype.kind == "O":
            leaves = np.array(keep(items, {str}, ""), object)
        else:
            kinds = {int, float, bool} if dtype.kind == "b" else {int, float}
            leaves, too_large = _numbers(keep(items, kinds, 0), dtype)
            for row in nested.rows_of(len(shape), too_large).tolist():
                faults.setdefault(row, f"has a value that {dtype} cannot hold")
        cells = assemble(nested._replace(leaves=leaves), len(self), shape, faults)
        return as_type(cells, dtype, faults)

    def as_objects(self) -> list[str]:
        """A line's own text is kept, so no number in it is rounded."""
        objects = []
        for line, row in zip(self.lines, self._parsed[0], strict=True):
            if type(row) is not dict or self.plain:
                objects.append(_ENCODE(row if type(row) is dict else self.constants))
            elif self.constants:
                own = _DECODE(line)
                added = _ENCODE({k: v for k, v in self.constants.items() if k not in own})
                objects.append(_with_members(line.strip(), added[1:-1]))
            else:
                objects.append(line.strip())
        return objects

    def as_table(self, bad: Collection[int]) -> Any:
        pa = import_arrow("Parquet")
        rows = [row if type(row) is dict else self.constants for row in self._parsed[0]]
        columns = {}
        for name in self.names():
            values = [row.get(name) for row in rows]
            try:
                name.encode()  # JSON can spell half a character, and Arrow cannot.
                try:
                    columns[name] = _arrow_array(pa, values)
                except (pa.ArrowException, ValueError, OverflowError):
                    kept = [None if row in bad else value for row, value in enumerate(values)]
                    columns[name] = _arrow_array(pa, kept)
            except (pa.ArrowException, ValueError, OverflowError) as error:
                raise Error(
                    f"{self.path}, lines {self.numbers[0]} to {self.numbers[-1]}: no Parquet type "
                    f"holds every value of column {name} ({error}). Write JSON Lines instead"
                ) from None
        return pa.table(columns)


def _with_members(text: str, members: str) -> str:
    """The JSON object `text`, with more members."""
    body = text[:-1].rstrip()
    return f"{body}{', ' if members and body != '{' else ''}{members}}}"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key appears twice")
    return found


_DECODE = json.JSONDecoder(object_pairs_hook=_unique).decode
_ENCODE = json.JSONEncoder(ensure_ascii=False).encode


def _parse(line: str, plain: bool) -> Any:
    check_encoding(line)
    if plain:
        return {TEXT: line}
    try:
        return _DECODE(line.strip())
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at character {error.colno}"
    except RecursionError:
        problem = "it nests too deeply"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"expected one whole JSON value on each line: {problem}")


def _misfit(item: Any, blank: Any, shape: Shape) -> str:
    if item is None:
        return "has a null in it"
    within = f"expected shape {show(shape)}, " if list in (type(item), type(blank)) else ""
    return f"{within}got {_KINDS[type(item)]} where {_KINDS[type(blank)]} belongs"


def _numbers(items: list[Any], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, unrounded if `dtype` is whole, and where those are that no array holds."""
    numbers = np.array(items)
    whole = dtype.kind in "iu"
    rounded = whole and numbers.dtype.kind == "f" and (np.abs(numbers) >= 2**53).any()
    if numbers.dtype.kind != "O" and not rounded:
        return numbers, np.empty(0, np.int64)
    numbers, wrong = np.zeros(len(items), dtype if whole else np.float64), []
    for at, item in enumerate(items):
        try:
            numbers[at] = item
            if whole and int(numbers[at]) != item:
                wrong.append(at)
        except (OverflowError, ValueError):
            wrong.append(at)
    return numbers, np.array(wrong, np.int64)


def _arrow_array(pa: Any, values: list[Any]) -> Any:
    pending = [(values, 0)]
    while pending:
        items, depth = pending.pop()
        kinds = set(map(type, items))
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep")
        if bool in kinds and float in kinds:  # Arrow would make 1.0 of true.
            raise ValueError("it mixes true or false with numbers")
        if list in kinds:
            lists = (item for item in items if type(item) is list)
            pending.append((list(chain.from_iterable(lists)), depth + 1))
        if dict in kinds:
            members: dict[str, list[Any]] = {}
            for item in items:
                for key, member in item.items() if type(item) is dict else ():
                    members.setdefault(key, []).append(member)
            pending += [(member, depth + 1) for member in members.values()]
    return pa.array(values)
