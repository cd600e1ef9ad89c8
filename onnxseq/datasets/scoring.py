"""Scoring one chunk."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from onnxseq.analysis.roles import DATA, TYPES
from onnxseq.batching.batcher import Fault
from onnxseq.batching.cells import Cells, Faults, as_type
from onnxseq.batching.inputs import Input
from onnxseq.datasets.read.chunks import BadRow, Chunk
from onnxseq.datasets.wiring import Wiring
from onnxseq.datasets.write.scored import Format, Records, Scored
from onnxseq.errors import Error, InputError
from onnxseq.ragged import Ragged
from onnxseq.runtime.runner import Runner
from onnxseq.text.long_texts import Text
from onnxseq.text.tokenizer import Tokenizer, Tokens

KILLS_WORKER = "kills the worker that scores it, every time"


class Part(NamedTuple):
    """A chunk with its results, ready to be written."""

    rows: int
    cut_texts: int
    blank_lines: int
    bad_rows: list[BadRow]
    content: bytes

    @classmethod
    def restored(cls, facts: Sequence[Any], content: bytes) -> Part:
        """`facts` is all but the content, as it comes back from JSON."""
        rows, cut_texts, *blank_lines, bad_rows = facts  # 0.1.0 did not count blank lines.
        return cls(rows, cut_texts, sum(blank_lines), [BadRow(*bad) for bad in bad_rows], content)


class BadRowError(InputError):
    pass


class Scorer:
    """Each thread runs whole batches, which scales better than sharing out each operator.

    So `runner` should have one thread.
    """

    def __init__(
        self,
        runner: Runner,
        wiring: Wiring,
        form: Format,
        skip_bad_rows: bool,
        threads: int,
        on_rows: Callable[[int], object] = lambda count: None,
    ) -> None:
        self._runner, self._wiring, self._form, self._on_rows = runner, wiring, form, on_rows
        self._skip_bad_rows, self._pool = skip_bad_rows, ThreadPoolExecutor(threads)

    def score(self, chunk: Chunk, deadly: Collection[BadRow] = ()) -> Part:
        """The `deadly` rows reach neither the tokenizer nor the model."""
        self._check_columns(chunk)
        batcher, writes = self._wiring.batcher, self._wiring.writes
        rows = _InputRows(chunk, self._wiring, deadly)
        if rows.bad and not self._skip_bad_rows:
            raise BadRowError(str(rows.bad[min(rows.bad)]))

        def reject(row: int, fault: Fault) -> None:
            rows.reject(row, fault)
            if not self._skip_bad_rows:
                raise BadRowError(str(rows.bad[row]))

        outputs = batcher.run(
            self._runner, rows.cells, rows.good(), reject, self._pool.map, self._on_rows
        )
        results: Mapping[str, Cells | Records] = outputs
        if task := self._wiring.text_task:
            texts = [rows.texts[row] for row in rows.good()] if rows.texts else []
            results = {**outputs, **task.results(outputs[task.output], texts)}
        columns = {column: results[name] for name, column in writes.items()}
        content = self._form.encode(Scored(chunk, rows.good(), columns))
        bad_rows = [rows.bad[row] for row in sorted(rows.bad)]
        return Part(len(chunk), rows.cut_texts, chunk.blank, bad_rows, content)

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

    def __init__(self, chunk: Chunk, wiring: Wiring, deadly: Collection[BadRow]) -> None:
        self._chunk, self._wiring = chunk, wiring
        self._text_columns = texts = ", ".join(wiring.texts.values())
        self._origins = {x.name: wiring.reads.get(x.name, texts) for x in wiring.batcher.inputs}
        self.cells: dict[str, Cells] = {}
        self.bad: dict[int, BadRow] = {}
        self.texts: list[Any] = []  # or pairs of them
        self.cut_texts = 0
        for row in range(len(chunk)) if deadly else ():
            if (bad := chunk.bad_row(row, None, KILLS_WORKER)) in deadly:
                self.bad[row] = bad
        if len(chunk):
            self._read()

    def good(self) -> np.ndarray:
        return np.delete(np.arange(len(self._chunk)), list(self.bad))

    def reject(self, row: int, fault: Fault) -> None:
        """Words a fault in terms of columns and flags."""
        hint, everything = "", ", ".join(dict.fromkeys(self._wiring.columns))
        if self._wiring.tokenizer and fault.capacity:
            hint = f": cut it with --max-tokens {fault.capacity}"
        elif self._wiring.tokenizer and not (fault.input or self._wiring.text_task):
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
        columns = [self._texts(column) for column in self._wiring.texts.values()]
        if (task := self._wiring.text_task) and task.prompt:
            columns[0] = [task.prompt + text for text in columns[0]]
        self.texts = list(zip(*columns, strict=True)) if columns[1:] else columns[0]
        rows, faults = self.good(), Faults()
        pieces = _encoded(tokenizer, [self.texts[row] for row in rows], rows, faults)
        self._note(self._text_columns, faults)
        self.cut_texts = sum(piece.cut for piece in pieces)
        ids = self._with_bad_rows([piece.ids for piece in pieces])
        types = self._with_bad_rows([piece.types for piece in pieces])
        if task and task.settings.task == "classify":
            empty = np.flatnonzero(ids.shapes[:, 0] == 0).tolist()
            self._note(self._text_columns, dict.fromkeys(empty, "has no token to classify"))
        return {DATA: ids, TYPES: types}

    def _with_bad_rows(self, pieces: list[Ragged]) -> Cells:
        """The good rows' tokens, and none for the others."""
        lengths, nothing = np.zeros(len(self._chunk), np.int64), np.empty(0, np.int64)
        lengths[self.good()] = np.concatenate([nothing, *(piece.lengths for piece in pieces)])
        return Cells.ragged(np.concatenate([nothing, *(piece.values for piece in pieces)]), lengths)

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


def _encoded(
    tokenizer: Tokenizer, texts: Sequence[Text], rows: np.ndarray, faults: Faults
) -> list[Tokens]:
    """Texts that fail are halved until those at fault are alone."""
    try:
        return [tokenizer.encode(texts)] if texts else []
    except Error as error:
        if len(texts) == 1:
            faults[int(rows[0])] = str(error)
            return []
    halves = (slice(len(texts) // 2), slice(len(texts) // 2, None))
    return [
        piece for half in halves for piece in _encoded(tokenizer, texts[half], rows[half], faults)
    ]


def _misfits(x: Input, tokens: Cells) -> Faults:
    """A model with fixed steps and no mask takes only texts of just that length."""
    if x.has_steps:
        return {}
    steps, lengths = x.shape[0], tokens.shapes[:, 0]
    return {
        row: f"has {lengths[row]} tokens, and the model takes {steps} with no mask"
        for row in np.flatnonzero(lengths != steps).tolist()
    }
