"""Rows from Parquet, a few pages at a time."""

from __future__ import annotations

import base64
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxseq.arrow_lists import Unnested, import_arrow, unnest
from onnxseq.batching.cells import Cells, Faults, Shape, as_type, assemble, show
from onnxseq.datasets.places import Place
from onnxseq.datasets.read.chunks import MOST_BYTES, MOST_ROWS, SOME_TEXTS, BadRow
from onnxseq.datasets.read.parquet_files import decoded_bytes, read_tables
from onnxseq.errors import Error, InputError

_BINARY = ("binary", "large_binary", "binary_view")


def read_parquet(
    place: Place, constants: Mapping[str, Any], groups: range | None
) -> Iterator[Rows]:
    """Chunks of the file. One without rows gives an empty chunk, which still has its columns."""
    pa = import_arrow("Parquet")
    for first, table in read_tables(place, groups, MOST_ROWS, MOST_BYTES):
        added = [name for name in constants if name not in table.column_names]
        for name in added:
            column = pa.repeat(pa.scalar(constants[name], pa.string()), len(table))
            table = table.append_column(name, column)
        metadata = retyped(table.schema.metadata, added)
        yield Rows(place.shown, table.replace_schema_metadata(metadata), first)


@dataclass
class Rows:
    path: str
    table: Any
    first: int
    blank: int = 0

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: slice) -> Rows:
        return Rows(self.path, self.table[rows], self.first + (rows.start or 0))

    def __reduce__(self) -> tuple[Any, ...]:
        """A slice of a table would pickle with all of its parent's memory."""
        return _unpickle, (self.path, to_stream(self.table), self.first)

    def bad_row(self, row: int, column: str | None, problem: str) -> BadRow:
        return BadRow(self.path, "row", self.first + row, column, problem)

    def size(self, columns: Collection[str]) -> int:
        return sum(decoded_bytes(self.table[name]) for name in self.names() if name in columns) // 4

    def names(self) -> list[str]:
        return self.table.column_names

    def texts(self, column: str) -> list[str]:
        some = self[:SOME_TEXTS]
        try:
            nested = some._unnest(column, {})
        except InputError:
            return []
        return [] if nested.levels else [x for x in nested.leaves.tolist() if type(x) is str]

    def has_bare_rows(self) -> bool:
        return False

    def unreadable(self) -> Faults:
        return {}

    def depth(self, column: str, bare: bool) -> int | None:
        return len(self._unnest(column, {}).levels)

    def cells(
        self, column: str, bare: bool, shape: Shape, dtype: np.dtype, faults: Faults
    ) -> Cells:
        nested = self._unnest(column, faults)
        is_text = nested.leaves.dtype.kind == "O"
        # A column of nothing but nulls and empty lists is written without a type.
        if len(nested.leaves) == len(nested.nulls.get(len(nested.levels), ())):
            while len(nested.levels) < len(shape):
                nested.levels.append(np.zeros(len(nested.leaves), np.int64))
                nested = nested._replace(leaves=nested.leaves[:0])
            nested = nested._replace(leaves=np.zeros(len(nested.leaves), dtype))
            is_text = dtype.kind == "O"
        if len(nested.levels) != len(shape) or is_text != (dtype.kind == "O"):
            raise InputError(
                f"{self.path}, column {column}: expected {'text' if dtype.kind == 'O' else dtype}"
                f"{f' of shape {show(shape)}' if shape else ''} in each row, got "
                f"{self.table[column].type}{'. Text needs --tokenizer' if is_text else ''}"
            )
        return as_type(assemble(nested, len(self), shape, faults), dtype, faults)

    def _unnest(self, column: str, faults: Faults) -> Unnested:
        if column not in self.names():
            raise InputError(
                f"{self.path} lacks column {column}. It has: {', '.join(self.names())}"
            )
        try:
            return unnest(_decoded(self.table[column], faults))
        except (InputError, UnicodeError) as error:
            raise InputError(f"{self.path}, column {column}: {error}") from None

    def as_objects(self) -> list[str]:
        pa, columns = import_arrow(), []
        for name, column in zip(self.names(), self.table.columns, strict=True):
            try:
                # Python's dates and times hold neither nanoseconds nor every year.
                is_time = pa.types.is_temporal(column.type)
                values = (column.cast(pa.string()) if is_time else column).to_pylist()
                if pa.types.is_duration(column.type):
                    values = [value and f"{value} {column.type.unit}" for value in values]
                columns.append(values)
            except (pa.ArrowException, ValueError, OverflowError) as error:
                raise Error(
                    f"{self.path}: JSON cannot hold column {name} ({error}). Write Parquet instead"
                ) from None
        encode, names = json.JSONEncoder(ensure_ascii=False, default=_as_text).encode, self.names()
        return [encode(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]

    def as_table(self, bad: Collection[int]) -> Any:
        return self.table


def retyped(metadata: Mapping[bytes, bytes] | None, columns: Collection[str]) -> dict[bytes, bytes]:
    """A schema's metadata once these columns have new types. pandas would insist on the old."""
    metadata = dict(metadata or {})
    if columns and b"pandas" in metadata:
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            notes = json.loads(metadata[b"pandas"])
            for column in notes["columns"]:
                if column["field_name"] in columns:
                    column.update(pandas_type="object", numpy_type="object", metadata=None)
            metadata[b"pandas"] = json.dumps(notes).encode()
    return metadata


def to_stream(table: Any) -> Any:
    """A buffer that grows, or becomes `bytes`, would be copied again."""
    pa = import_arrow()

    def write(sink: Any) -> Any:
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        return sink

    content = pa.allocate_buffer(write(pa.MockOutputStream()).size())
    write(pa.FixedSizeBufferWriter(content))
    return content


def from_stream(content: Any) -> Any:
    return import_arrow().ipc.open_stream(content).read_all()


def _unpickle(path: str, content: Any, first: int) -> Rows:
    return Rows(path, from_stream(content), first)


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _decoded(column: Any, faults: Faults) -> Any:
    """Hive and Impala store text as bytes."""
    pa, kind = import_arrow(), column.type
    if str(kind.value_type if pa.types.is_dictionary(kind) else kind) not in _BINARY:
        return column
    texts = column.to_pylist()
    for row, content in enumerate(texts):
        try:
            texts[row] = None if content is None else content.decode()
        except UnicodeError:
            texts[row], faults[row] = "", "is not UTF-8"
    return pa.array(texts, pa.large_string())
