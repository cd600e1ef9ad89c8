"""Writing Parquet. Chunks travel as Arrow streams, which cost only a copy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from onnxseq.arrow_lists import from_numpy, import_arrow
from onnxseq.batching.cells import Cells
from onnxseq.datasets.read.parquet import from_stream, retyped, to_stream
from onnxseq.datasets.read.parquet_files import import_parquet
from onnxseq.datasets.write.scored import Records, Replay, Scored
from onnxseq.errors import Error

_GROUP_BYTES = 16 * 2**20
_RESULTS = b"onnxseq.results"  # in a chunk's metadata: how many of its columns, the last ones
# Spark would take these for the schema, and not see the new columns.
_STALE_METADATA = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema", _RESULTS)


class Parquet:
    def __init__(self, with_nulls: bool) -> None:
        import_parquet()
        self._with_nulls = with_nulls

    def encode(self, scored: Scored) -> bytes:
        pa, count = import_arrow(), len(scored.chunk)
        bad = np.ones(count, bool)
        bad[scored.good] = False
        table = scored.chunk.as_table(set(np.flatnonzero(bad).tolist()))
        fields, columns = list(table.schema), table.columns
        for name, cells in scored.results.items():
            column = self._column(cells)
            if bad.any():
                column = column.take(pa.array(np.cumsum(~bad) - 1, mask=bad))
            fields.append(pa.field(name, column.type))
            columns.append(column)
        metadata = (table.schema.metadata or {}) | {_RESULTS: str(len(scored.results))}
        return to_stream(pa.Table.from_arrays(columns, schema=pa.schema(fields, metadata)))

    def _column(self, cells: Cells | Records) -> Any:
        if isinstance(cells, Records):
            pa = import_arrow()
            kind = pa.struct({key: pa.type_for_alias(name) for key, name in cells.types.items()})
            return pa.array(cells.rows, pa.list_(kind) if cells.in_lists else kind)
        # Many versions of pyarrow neither write nor read a null in place of a fixed-size list.
        if self._with_nulls and cells.values.ndim > 1:
            cells = cells.flatten_to(1)
        return from_numpy(cells.values, cells.levels())

    def write(self, file: BinaryIO, parts: Iterable[bytes], replay: Replay) -> bytes:
        """Writes as the parts come. If a later one widens the schema, all are written again."""
        tables = map(from_stream, parts)
        first = next(tables)
        schema, wider = first.schema, []

        def while_they_fit() -> Iterator[Any]:
            for table in tables:
                if not (both := _unify(schema, table.schema)).equals(schema):
                    wider.append(both)
                    return
                yield table

        with _in_one_schema():
            _write(file, schema, chain([first], while_they_fit()))
            if wider:
                schema = reduce(_unify, (table.schema for table in tables), wider[0])
                file.seek(0)
                file.truncate()
                _write(file, schema, map(from_stream, replay()))
        return schema.serialize().to_pybytes()


def common_schema(schemas: Iterable[bytes]) -> tuple[bytes, set[bytes]]:
    """One for all these files of a folder, and those of `schemas` that differ from it."""
    known = {content: _schema(content) for content in dict.fromkeys(schemas)}
    with _in_one_schema():
        common = reduce(_unify, known.values())
    others = {content for content, schema in known.items() if not schema.equals(common)}
    return common.serialize().to_pybytes(), others


def write_again(file: BinaryIO, tables: Iterable[Any], schema: bytes) -> None:
    with _in_one_schema():
        _write(file, _schema(schema), tables)


def _schema(content: bytes) -> Any:
    pa = import_arrow()
    return pa.ipc.read_schema(pa.py_buffer(content))


@contextmanager
def _in_one_schema() -> Iterator[None]:
    pa = import_arrow()
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise Error(
            f"the rows do not fit one Parquet schema ({error}). Write JSON Lines instead"
        ) from None


def _unify(schema: Any, other: Any) -> Any:
    """A schema for both, with the results last."""
    if schema.equals(other):
        return schema
    pa = import_arrow()
    both = [_plain_beside(schema, other), _plain_beside(other, schema)]
    merged = pa.unify_schemas(both, promote_options="permissive")
    for field in (*schema, *other):  # Arrow makes floats of both, and that cast is never refused.
        if _decimals(field.type) > _decimals(kind := merged.field(field.name).type):
            raise pa.ArrowTypeError(
                f"column {field.name} is {field.type}, which {kind} would round"
            )
    shared, results = set(schema.names) & set(other.names), _results(schema)
    fields = [field if field.name in shared else field.with_nullable(True) for field in merged]
    changed = [field.name for field in schema if field.type != merged.field(field.name).type]
    metadata = retyped(schema.metadata, changed)
    return pa.schema(sorted(fields, key=lambda f: f.name in results), metadata)


def _plain_beside(schema: Any, other: Any) -> Any:
    """Where one file has categories or views, and another holds the same values otherwise."""
    fields = []
    for field in schema:
        theirs = other.field(field.name) if field.name in other.names else field
        if _is_coded(field) and not _is_coded(theirs):
            field = field.with_type(field.type.value_type)
        fields.append(field if field.type == theirs.type else _without_views(field))
    return import_arrow().schema(fields)


def _without_views(field: Any) -> Any:
    pa, kind = import_arrow(), field.type
    if pa.types.is_struct(kind):
        kind = pa.struct([_without_views(member) for member in kind])
    elif pa.types.is_list(kind) or pa.types.is_list_view(kind):
        kind = pa.list_(_without_views(kind.value_field))
    elif pa.types.is_large_list(kind) or pa.types.is_large_list_view(kind):
        kind = pa.large_list(_without_views(kind.value_field))
    plain = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
    return field.with_type(next((new for old, new in plain.items() if old == kind), kind))


def _decimals(kind: Any) -> int:
    inner = (_decimals(kind.field(index).type) for index in range(kind.num_fields))
    return import_arrow().types.is_decimal(kind) + sum(inner)


def _is_coded(field: Any) -> bool:
    return import_arrow().types.is_dictionary(field.type)


def _with_room(field: Any) -> Any:
    """pandas numbers categories in 8 or 16 bits, which those of several files may outgrow."""
    pa, kind = import_arrow(), field.type
    if not _is_coded(field) or kind.index_type.bit_width >= 32:
        return field
    return field.with_type(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))


def _results(schema: Any) -> list[str]:
    return schema.names[-int(schema.metadata[_RESULTS]) :]


def _write(file: BinaryIO, schema: Any, tables: Iterable[Any]) -> None:
    pa, parquet, results = import_arrow(), import_parquet(), _results(schema)
    kept = {key: value for key, value in schema.metadata.items() if key not in _STALE_METADATA}
    schema = pa.schema(map(_with_room, schema), kept)
    # Floats from a model neither repeat nor compress, and trying triples the time to write them.
    floats = [f for f in schema if f.name in results and pa.types.is_floating(_leaf(f.type))]
    plain = set(_paths(pa.schema(floats)))
    others = [path for path in _paths(schema) if path not in plain]
    with parquet.ParquetWriter(
        file,
        schema,
        use_dictionary=others,
        write_statistics=others,
        compression=dict.fromkeys(others, "snappy") | dict.fromkeys(plain, "none"),
        write_batch_size=2**15,
    ) as writer:
        group, size = [], 0
        for table in tables:
            group.append(_conform(table, schema))
            if (size := size + table.get_total_buffer_size()) >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _conform(table: Any, schema: Any) -> Any:
    """Arrow's casts refuse to change a value."""
    pa, names = import_arrow(), set(table.column_names)
    columns = [table[f.name] if f.name in names else pa.nulls(len(table), f.type) for f in schema]
    columns = [c if c.type == t else c.cast(t) for c, t in zip(columns, schema.types, strict=True)]
    return pa.Table.from_arrays(columns, schema=schema)


def _leaf(kind: Any) -> Any:
    return _leaf(kind.value_type) if hasattr(kind, "value_type") else kind


def _paths(schema: Any) -> list[str]:
    """The names that Parquet's options use for the innermost columns."""
    pa, parquet = import_arrow(), import_parquet()
    parquet.ParquetWriter(content := pa.BufferOutputStream(), schema).close()
    columns = parquet.read_metadata(pa.BufferReader(content.getvalue())).schema
    return [columns.column(index).path for index in range(len(columns))]
