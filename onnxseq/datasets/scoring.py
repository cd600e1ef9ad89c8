"""Scoring one chunk, which is all that a worker does."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from onnxseq.analysis.roles import DATA, TYPES
from onnxseq.batching.batcher import Fault
from onnxseq.batching.cells import Cells, Faults, as_type
from onnxseq.batching.inputs import Input
from onnxseq.datasets.read.chunks import BadRow, Chunk
from onnxseq.datasets.wiring import Wiring
from onnxseq.datasets.write.scored import Format, Scored
from onnxseq.errors import InputError
from onnxseq.runtime.runner import Runner


class Part(NamedTuple):
    """A chunk with its results, ready to be written."""

    rows: int
    cut_texts: int
    bad_rows: list[BadRow]
    content: bytes


class BadRowError(InputError):
    pass


class Scorer:
    """Each thread runs whole batches, which scales better than sharing out each operator.

    So `runner` should have one thread.
    """

    def __init__(
        self, runner: Runner, wiring: Wiring, form: Format, skip_bad_rows: bool, threads: int
    ) -> None:
        self._runner, self._wiring, self._form = runner, wiring, form
        self._skip_bad_rows, self._pool = skip_bad_rows, ThreadPoolExecutor(threads)

    def score(self, chunk: Chunk, on_rows: Callable[[int], object] = lambda count: None) -> Part:
        self._check_columns(chunk)
        batcher, writes = self._wiring.batcher, self._wiring.writes
        rows = _InputRows(chunk, self._wiring)
        if rows.bad and not self._skip_bad_rows:
            raise BadRowError(str(rows.bad[min(rows.bad)]))

        def reject(row: int, fault: Fault) -> None:
            rows.reject(row, fault)
            if not self._skip_bad_rows:
                raise BadRowError(str(rows.bad[row]))

        results = batcher.run(
            self._runner, rows.cells, rows.good(), reject, self._pool.map, on_rows
        )
        columns = {writes[name]: cells for name, cells in results.items()}
        content = self._form.encode(Scored(chunk, rows.good(), columns))
        bad_rows = [rows.bad[row] for row in sorted(rows.bad)]
        return Part(len(chunk), rows.cut_texts, bad_rows, content)

    def close(self) -> None:
        """Any `score` that is under way fails."""
        self._pool.shutdown(cancel_futures=True)

    def _check_columns(self, chunk: Chunk) -> None:
        names = chunk.names()
        for output, column in self._wiring.writes.items():
            if column in names:
                raise InputError(
                    f"{chunk.path} already has a column {column}: "
                    f"name the output's with --column {output}=COLUMN"
                )
        if late := [name for name in self._wiring.absent_columns if name in names]:
            raise InputError(
                f"{chunk.path} has a column {late[0]}, which the first rows lack: "
                "give it to every row or to none"
            )


class _InputRows:
    """A chunk as the model's inputs, and its bad rows, each with the first fault found in it."""

    def __init__(self, chunk: Chunk, wiring: Wiring) -> None:
        self._chunk, self._wiring = chunk, wiring
        texts = ", ".join(wiring.texts)
        self._origins = {x.name: wiring.reads.get(x.name, texts) for x in wiring.batcher.inputs}
        self.cells: dict[str, Cells] = {}
        self.bad: dict[int, BadRow] = {}
        self.cut_texts = 0
        if len(chunk):
            self._read()

    def good(self) -> np.ndarray:
        return np.delete(np.arange(len(self._chunk)), list(self.bad))

    def reject(self, row: int, fault: Fault) -> None:
        """Words a fault in terms of columns and flags."""
        hint, everything = "", ", ".join(dict.fromkeys(self._wiring.columns))
        if self._wiring.tokenizer and fault.capacity:
            hint = f": cut it with --max-tokens {fault.capacity}"
        elif self._wiring.tokenizer and not fault.input:
            hint = ". If the text is too long for the model, cut it with --max-tokens"
        column = self._origins[fault.input] if fault.input else everything
        self._note(column, {row: fault.problem + hint})

    def _read(self) -> None:
        wiring = self._wiring
        self._note(None, self._chunk.unreadable())
        tokens = self._tokenize()
        for x in wiring.batcher.inputs:
            faults: Faults = {}
            if column := wiring.reads.get(x.name):
                bare = column == wiring.bare_column
                self.cells[x.name] = self._chunk.cells(column, bare, x.shape, x.dtype, faults)
            elif x.kind in tokens:
                self.cells[x.name] = as_type(tokens[x.kind], x.dtype, faults)
                faults |= _misfits(x, tokens[x.kind])
            self._note(self._origins[x.name], faults)
        for row, fault in wiring.batcher.faults(self.cells, self._origins):
            self.reject(row, fault)

    def _tokenize(self) -> dict[str, Cells]:
        """By the kind of input that they are for."""
        if not (tokenizer := self._wiring.tokenizer):
            return {}
        columns = [self._texts(column) for column in self._wiring.texts]
        given = list(zip(*columns, strict=True)) if columns[1:] else columns[0]
        ids, types, self.cut_texts = tokenizer.encode(given)
        return {
            DATA: Cells.ragged(ids.values, ids.lengths),
            TYPES: Cells.ragged(types.values, ids.lengths),
        }

    def _texts(self, column: str) -> list[str]:
        faults: Faults = {}
        bare = column == self._wiring.bare_column
        texts = self._chunk.cells(column, bare, (), np.dtype(object), faults).scalars("")
        for row in [row for row, text in enumerate(texts) if not text.isascii()]:
            try:
                texts[row].encode()
            except UnicodeError:  # JSON can spell half of a surrogate pair.
                texts[row], faults[row] = "", "is not valid Unicode"
        self._note(column, faults)
        return texts.tolist()

    def _note(self, column: str | None, faults: Faults) -> None:
        for row, problem in faults.items():
            self.bad.setdefault(row, self._chunk.bad_row(row, column, problem))


def _misfits(x: Input, tokens: Cells) -> Faults:
    """A model with fixed steps and no mask takes only texts of just that length."""
    if x.has_steps:
        return {}
    steps, lengths = x.shape[0], tokens.shapes[:, 0]
    return {
        row: f"has {lengths[row]} tokens, and the model takes {steps} with no mask"
        for row in np.flatnonzero(lengths != steps).tolist()
    }
