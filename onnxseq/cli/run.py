"""Run a model on a file of inputs.

An .npz file is one batch, with an array per input: `x` and `x_lengths` for a ragged input `x`. In
JSON Lines, each line is one sequence if the model takes ragged batches, and otherwise one call.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from onnxseq.cli import common, datafiles
from onnxseq.errors import Error, printable
from onnxseq.ragged import unchecked
from onnxseq.runtime.feeds import flatten
from onnxseq.runtime.files import atomic_write
from onnxseq.runtime.npz import write_arrays
from onnxseq.runtime.session import Session
from onnxseq.runtime.signature import Signature, leaves

Results = dict[str, np.ndarray]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("inputs", help="an .npz or JSON Lines file, or - for standard input")
    parser.add_argument(
        "-o", "--output", help="an .npz or JSON Lines file; default: print the lines"
    )
    parser.add_argument("--batch-size", type=common.positive, default=64, help="lines per batch")
    common.add_backend(parser, "auto", "default: auto")
    common.add_threads(parser)


def main(options: argparse.Namespace) -> int:
    common.refuse_to_overwrite(options.output, options.model, options.inputs)
    session = Session(options.model, options.backend, options.threads)
    signature = session._signature
    batches = _run(session, options)
    target = atomic_write(options.output) if options.output else nullcontext(sys.stdout.buffer)
    with target as file:
        is_npz = (options.output or "").lower().endswith(".npz")
        (_write_npz if is_npz else _write_lines)(file, signature, batches)
    if options.output:
        facts = {"output": options.output, "backend": session.backend}
        common.show(
            options, facts, f"wrote {printable(options.output)} ({session.backend} backend)"
        )
    return 0


def _run(session: Session, options: argparse.Namespace) -> Iterator[Results]:
    signature = session._signature
    names = [name for port in leaves(signature.outputs) for name in port.names]

    def call(inputs: dict[str, Any]) -> Results:
        return dict(zip(names, session.run(names, flatten(signature, (), inputs)), strict=True))

    if datafiles.is_npz(options.inputs):
        yield call(datafiles.read_npz(options.inputs, signature))
        return
    size: int | None = 1
    if datafiles.takes_sequences(signature):
        # A model that combines its sequences must see them all at once.
        size = None if signature.mixes_batch else options.batch_size
    lines = iter(
        common.progress(datafiles.read_json_lines(options.inputs, signature), unit=" lines")
    )
    if not (records := list(islice(lines, size))):
        print(f"onnxseq run: warning: {printable(options.inputs)} has no lines", file=sys.stderr)
    while records:
        try:
            yield call(datafiles.as_batch(records, signature))
        except Error as batch_error:
            for record in () if signature.mixes_batch else records:
                try:
                    call(datafiles.as_batch([record], signature))
                except Error as error:
                    raise Error(f"{record.place}: {error}") from None
            raise Error(f"the batch from {records[0].place}: {batch_error}") from None
        records = list(islice(lines, size))


def _write_lines(file: BinaryIO, signature: Signature, batches: Iterable[Results]) -> None:
    ports = list(leaves(signature.outputs))
    by_sequence = datafiles.takes_sequences(signature) and not signature.mixes_batch
    for results in batches:
        columns: dict[str, Any] = {
            p.name: list(unchecked(results[p.name], results[p.lengths]))
            if p.ragged
            else results[p.name]
            for p in ports
        }
        rows = zip(*columns.values(), strict=True) if by_sequence else [tuple(columns.values())]
        for row in rows:
            line = json.dumps(dict(zip(columns, row, strict=True)), default=_plain)
            file.write(line.encode() + b"\n")


def _plain(array: np.ndarray) -> Any:
    if array.dtype == np.float32:  # The shortest text that reads back as the same float32.
        return np.asarray(array).astype(str).astype(np.float64).tolist()
    return array.tolist()


def _write_npz(file: BinaryIO, signature: Signature, batches: Iterable[Results]) -> None:
    """Batches are joined end to end. Separate calls are stacked on a new first axis."""
    results = list(batches)
    join = np.concatenate if datafiles.takes_sequences(signature) else np.stack
    arrays = {}
    for name in results[0] if results else ():
        parts = [batch[name] for batch in results]
        try:
            arrays[name] = np.asarray(join(parts) if parts[1:] else parts[0])
        except ValueError:
            raise Error(f"output {name} varies in shape: write JSON Lines instead") from None
    write_arrays(file, arrays)
