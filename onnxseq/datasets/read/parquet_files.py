"""Decoding a Parquet file into tables of a bounded size, with no value changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from onnxseq.arrow_lists import import_arrow
from onnxseq.datasets.places import Place
from onnxseq.errors import Error
from onnxseq.extras import require

_WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


def import_parquet() -> Any:
    return require("pyarrow.parquet", "arrow", "Parquet")


def group_sizes(place: Place) -> list[int]:
    with _open(place) as view:
        metadata = view().metadata
        return [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]


def read_tables(
    place: Place, groups: range | None, most_rows: int, most_bytes: int
) -> Iterator[tuple[int, Any]]:
    """One at least, each with its first row's number. Huge row groups are cut, tiny ones joined."""
    pa = import_arrow("Parquet")
    with _open(place) as view:
        file = view()
        schema, metadata = file.schema_arrow, file.metadata
        if len(set(schema.names)) != len(schema.names):
            raise Error(f"{place.shown} has two columns of one name: {', '.join(schema.names)}")
        view = partial(view, metadata=metadata)
        groups = range(file.num_row_groups) if groups is None else groups
        first = sum(metadata.row_group(index).num_rows for index in range(groups.start))
        pending: list[Any] = []
        rows = size = 0
        for index in groups:
            fitting = most_bytes // _row_bytes(view, metadata, index, most_bytes)
            for whole in _batches(place, view, file, index, min(most_rows, 1 + fitting)):
                for batch, own in _halved(whole, most_bytes):
                    is_full = rows + len(batch) > most_rows or size + own > most_bytes
                    if pending and (is_full or batch.schema != pending[0].schema):
                        yield first, pa.Table.from_batches(pending)
                        first, pending, rows, size = first + rows, [], 0, 0
                    pending.append(batch)
                    rows, size = rows + len(batch), size + own
        yield first, pa.Table.from_batches(pending) if pending else schema.empty_table()


def decoded_bytes(column: Any) -> int:
    """Categories count as the values that they stand for."""
    pa = import_arrow()
    if isinstance(column, pa.ChunkedArray):
        return sum(map(decoded_bytes, column.chunks))
    if pa.types.is_dictionary(column.type) and _is_bytes(column.type.value_type):
        return column.indices.nbytes + int(
            _lengths(column.dictionary).take(column.indices).sum().as_py() or 0
        )
    # Older versions of pyarrow have no `nbytes` for views.
    return column.get_total_buffer_size() if _has_views(column.type) else column.nbytes


def _halved(batch: Any, most: int) -> Iterator[tuple[Any, int]]:
    size = sum(map(decoded_bytes, batch.columns))
    # Columns of views count the whole of their buffers in every slice.
    if size <= most or len(batch) == 1 or any(map(_has_views, batch.schema.types)):
        yield batch, size
    else:
        yield from _halved(batch[: len(batch) // 2], most)
        yield from _halved(batch[len(batch) // 2 :], most)


def _row_bytes(view: Any, metadata: Any, index: int, most: int) -> int:
    """Once decoded. The file counts a value that repeats only once."""
    group, total = metadata.row_group(index), 0
    for column in map(group.column, range(group.num_columns)):
        width, stored = _WIDTHS.get(column.physical_type, 0), column.total_uncompressed_size
        is_coded = column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page
        if is_coded and stored * column.num_values > most:
            width = _longest_entry(view, index, column.path_in_schema)
        total += max(stored, width * column.num_values)
    return 1 + total // (group.num_rows or 1)


def _longest_entry(view: Any, index: int, path: str) -> int:
    """A column's dictionary comes with its first value. An outlier counts for less."""
    pa = import_arrow()
    for batch in view(read_dictionary=[path]).iter_batches(64, [index], [path], use_threads=False):
        array = batch.column(0) if batch.num_columns else pa.nulls(0)
        while pa.types.is_nested(array.type) and not pa.types.is_map(array.type):
            array = array.field(0) if pa.types.is_struct(array.type) else array.flatten()
        if not pa.types.is_dictionary(array.type):
            return 0
        if len(array.dictionary):
            lengths = _lengths(array.dictionary).to_pylist()
            return min(max(lengths), 4 * sum(lengths) // len(lengths))
    return 0


def _has_views(kind: Any) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return str(kind).partition("<")[0].endswith("_view") or any(map(_has_views, inner))


def _is_bytes(kind: Any) -> bool:
    return str(kind).removeprefix("large_") in ("string", "binary")


def _lengths(texts: Any) -> Any:
    return require("pyarrow.compute", "arrow", "Parquet").binary_length(texts)


def _batches(place: Place, view: Any, file: Any, index: int, rows: int) -> Iterator[Any]:
    """An INT96 time has both nanoseconds and any year, and Arrow's times have one or the other."""
    pa, batches = import_arrow(), file.iter_batches(rows, [index], use_threads=False)
    if all(column.physical_type != "INT96" for column in file.schema):
        yield from batches
        return
    finer = view(coerce_int96_timestamp_unit="ns")
    names = [a.name for a, b in zip(file.schema_arrow, finer.schema_arrow, strict=True) if a != b]
    exact = finer.iter_batches(rows, [index], names, use_threads=False)
    for batch, times in zip(batches, exact, strict=True):
        for name in names:
            kind = times[name].type
            # A far year overflows alike on both sides.
            if batch[name].cast(kind, safe=False).equals(times[name]):
                continue
            try:
                batch[name].cast(kind)
            except pa.ArrowInvalid:
                raise Error(
                    f"{place.shown}, column {name}: no type of time holds both its nanoseconds "
                    "and its years outside 1678 to 2261"
                ) from None
            batch = batch.set_column(batch.schema.names.index(name), times.field(name), times[name])
        yield batch


@contextmanager
def _open(place: Place) -> Iterator[Any]:
    """Gives a maker of `ParquetFile`s, which may each decode in their own way."""
    pa, parquet = import_arrow("Parquet"), import_parquet()
    try:
        # pyarrow gets a file, since it would take some paths for addresses.
        with place.open(buffered=False) as file:
            # Spark's timestamps are in microseconds, and as nanoseconds the year 9999 overflows.
            yield partial(
                parquet.ParquetFile,
                file,
                buffer_size=2**20,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            )
    except (OSError, pa.ArrowException, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise Error(f"cannot read {place.shown} as Parquet: {cause}") from None
