"""Reading a model's inputs from .npz and JSON Lines files."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxseq.errors import Error, InputError
from onnxseq.ragged import Ragged
from onnxseq.runtime.npz import read_arrays
from onnxseq.runtime.signature import Port, Signature, leaves

MAX_LINE = 2**28  # characters


class Record(NamedTuple):
    place: str
    inputs: dict[str, Any]


def is_npz(path: str) -> bool:
    return path != "-" and (path.lower().endswith(".npz") or zipfile.is_zipfile(path))


def read_npz(path: str, signature: Signature) -> dict[str, Any]:
    """One batch, by input name. A ragged input `x` is the arrays `x` and `x_lengths`."""
    arrays = read_arrays(path)
    names = [port.name for port in signature.input_tensors]
    if list(arrays) == [f"arr_{i}" for i in range(len(names))]:  # As np.savez names them.
        arrays = dict(zip(names, arrays.values(), strict=True))
    if missing := [name for name in names if name not in arrays]:
        raise Error(f"{path} lacks {', '.join(missing)}. It has: {', '.join(arrays) or 'nothing'}")
    return {port.name: _from_arrays(port, arrays) for port in leaves(signature.inputs)}


def _from_arrays(port: Port, arrays: dict[str, np.ndarray]) -> Any:
    if not port.ragged:
        return arrays[port.name]
    lengths = arrays[port.lengths]
    if lengths.dtype.kind == "f" and (np.abs(lengths) < 2**53).all() and not (lengths % 1).any():
        lengths = lengths.astype(np.int64)
    return Ragged(arrays[port.name], lengths)


def read_json_lines(path: str, signature: Signature) -> Iterator[Record]:
    """A line is an object with each input by name or, for a model with one input, just that."""
    names = [port.name for port in leaves(signature.inputs)]
    with _open_text(path) as lines:
        for number, line in enumerate(iter(lambda: lines.readline(MAX_LINE), ""), 1):
            place = f"{'standard input' if path == '-' else path}, line {number}"
            if len(line) == MAX_LINE:
                raise Error(f"{place}: a line may have at most {MAX_LINE:,} characters")
            if line := line.strip().lstrip("\ufeff"):
                yield Record(place, _inputs(place, _parse(place, line), names))


def as_batch(records: Sequence[Record], signature: Signature) -> dict[str, Any]:
    """For a model with ragged inputs, each record is one sequence. Otherwise it is a whole call."""
    if not takes_sequences(signature):
        return records[0].inputs
    return {name: [record.inputs[name] for record in records] for name in records[0].inputs}


def takes_sequences(signature: Signature) -> bool:
    return any(port.ragged for port in leaves(signature.inputs))


def read_sample(path: str, signature: Signature, most: int) -> dict[str, Any]:
    """One batch from either kind of file."""
    if is_npz(path):
        return read_npz(path, signature)
    records = [
        record for _, record in zip(range(most), read_json_lines(path, signature), strict=False)
    ]
    if not records:
        raise Error(f"{path} has no lines")
    return as_batch(records, signature)


def _parse(place: str, line: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) != len(pairs):
            raise ValueError("a key appears twice")
        return found

    try:
        return json.loads(line, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
    except RecursionError:
        problem = "it nests too deeply"
    except ValueError as error:
        problem = str(error)
    raise Error(f"{place}: expected one whole JSON value on each line: {problem}")


def _inputs(place: str, value: Any, names: list[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        if len(names) != 1:
            raise InputError(f"{place}: expected an object with the keys {', '.join(names)}")
        value = {names[0]: value}
    if missing := [name for name in names if value.get(name) is None]:
        has = ", ".join(value) or "no keys"
        raise InputError(f"{place}: {', '.join(missing)} is missing or null. The line has: {has}")
    for name in names:
        if type(None) in (kinds := _kinds(value[name])):
            raise InputError(f"{place}: {name} has a null in it")
        if len(kinds) > 1 and bool in kinds:
            raise InputError(f"{place}: {name} mixes true or false with numbers")
    return {name: value[name] for name in names}


def _kinds(value: Any) -> set[type]:
    kinds, pending = set(), [[value]]
    while pending:
        items = pending.pop()
        kinds |= (found := set(map(type, items)))
        if list in found:
            pending += [item for item in items if isinstance(item, list)]
    return kinds - {list}


@contextmanager
def _open_text(path: str) -> Iterator[io.TextIOWrapper]:
    """UTF-8 or, as Windows tools write it, UTF-16, either of them perhaps gzipped."""
    try:
        with ExitStack() as stack:
            raw: Any = (
                sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
            )
            if raw.peek(2)[:2] == b"\x1f\x8b":
                raw = gzip.GzipFile(fileobj=raw)
            wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            yield io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except (UnicodeError, EOFError, zlib.error) as error:
        raise Error(f"cannot read {path} as JSON Lines in UTF-8: {error}") from None
