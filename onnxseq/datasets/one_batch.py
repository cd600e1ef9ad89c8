"""Running one batch that came whole, as an .npz file does."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from onnxseq.batching.cells import Cells
from onnxseq.datasets.read.lines import Lines
from onnxseq.datasets.write.formats import format_for
from onnxseq.datasets.write.npz import Npz
from onnxseq.datasets.write.scored import Scored
from onnxseq.errors import Error
from onnxseq.files import atomic_write, write_arrays
from onnxseq.model.signature import Port, leaves
from onnxseq.runtime.feeds import flatten
from onnxseq.runtime.runner import Runner


def run_one_batch(runner: Runner, inputs: Mapping[str, Any], output: str | None) -> None:
    """Other formats than .npz get a row per sequence of a ragged batch, or else one in all."""
    signature, form = runner.signature, format_for(output)
    ports = list(leaves(signature.outputs))
    if odd := [port.name for port in ports if port.dtype is None]:
        raise Error(f"output {odd[0]} is not a tensor, so no file can hold it")
    names = [name for port in ports for name in port.names]
    feeds = flatten(signature, (), inputs)
    results = dict(zip(names, map(np.asarray, runner.run(names, feeds)), strict=True))
    with atomic_write(output) if output else nullcontext(sys.stdout.buffer) as file:
        if isinstance(form, Npz):
            write_arrays(file, results)
            return
        counts = {len(feeds[port.lengths]) for port in leaves(signature.inputs) if port.ragged}
        sizes = {results[port.names[-1]].shape[:1] for port in ports}
        if len(counts) == 1 and sizes == {tuple(counts)} and not signature.mixes_batch:
            rows, columns = counts.pop(), {p.name: _by_sequence(p, results) for p in ports}
        else:
            rows, columns = 1, {name: Cells.stacked(y[np.newaxis]) for name, y in results.items()}
        no_columns = Lines("", ["{}"] * rows, list(range(rows)))
        form.write(file, [form.encode(Scored(no_columns, np.arange(rows), columns))], tuple)


def _by_sequence(port: Port, results: Mapping[str, np.ndarray]) -> Cells:
    values = results[port.name]
    return Cells.ragged(values, results[port.lengths]) if port.ragged else Cells.stacked(values)
