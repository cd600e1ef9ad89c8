"""Scoring one chunk, which is all that a worker does."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from onnxseq.datasets import batches
from onnxseq.datasets.cells import Cells, Faults, as_type
from onnxseq.datasets.chunks import BadRow, Chunk
from onnxseq.datasets.formats import Format, Scored
from onnxseq.datasets.inputs import DATA, LENGTHS, TYPES, Input
from onnxseq.datasets.plan import Plan
from onnxseq.errors import Error, InputError
from onnxseq.runtime.runner import Runner

Done = tuple[np.ndarray, list[Cells]]  # some rows, and each output for them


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
        self, runner: Runner, plan: Plan, form: Format, skip_bad_rows: bool, threads: int
    ) -> None:
        self._runner, self._plan, self._form = runner, plan, form
        self._skip_bad_rows, self._pool = skip_bad_rows, ThreadPoolExecutor(threads)

    def score(self, chunk: Chunk, on_rows: Callable[[int], object] = lambda count: None) -> Part:
        plan, names = self._plan, chunk.names()
        for output in plan.outputs:
            if output.column in names:
                raise InputError(
                    f"{chunk.path} already has a column {output.column}: "
                    f"name the output's with --column {output.port.name}=COLUMN"
                )
        if late := [name for name in plan.absent_columns if name in names]:
            raise InputError(
                f"{chunk.path} has a column {late[0]}, which the first rows lack: "
                "give it to every row or to none"
            )
        work = _Work(chunk, self._runner, plan, self._skip_bad_rows)
        work.read()
        done: list[Done] = []
        if len(rows := work.good_rows()):
            groups = [
                *batches.split(plan.inputs, work.columns, rows, plan.sharing, plan.batch_steps)
            ]
            for group, pieces in zip(groups, self._pool.map(work.run, groups), strict=True):
                done += pieces
                on_rows(len(group))
        results = {output.column: output.no_rows() for output in plan.outputs}
        if done:
            order = np.argsort(np.concatenate([rows for rows, _ in done]))
            for index, name in enumerate(results):
                results[name] = Cells.join([cells[index] for _, cells in done]).take(order)
        content = self._form.encode(Scored(chunk, work.good_rows(), results))
        return Part(
            len(chunk), work.cut_texts, [work.bad[row] for row in sorted(work.bad)], content
        )

    def close(self) -> None:
        """Any `score` that is under way fails."""
        self._pool.shutdown(cancel_futures=True)


class _Work:
    def __init__(self, chunk: Chunk, runner: Runner, plan: Plan, skip_bad_rows: bool) -> None:
        self.chunk, self.runner, self.plan, self.skip_bad_rows = chunk, runner, plan, skip_bad_rows
        self.columns: dict[str, Cells] = {}
        self.bad: dict[int, BadRow] = {}
        self.cut_texts = 0

    def read(self) -> None:
        if not len(self.chunk):
            return
        self._reject(None, self.chunk.unreadable())
        tokens = self._tokenize() if self.plan.tokenizer else {}
        for x in self.plan.inputs:
            faults: Faults = {}
            if x.column:
                bare = x.column == self.plan.bare_column
                cells = self.chunk.cells(x.column, bare, x.shape, x.dtype, faults)
            elif x.kind in tokens:
                cells = _in_shape(x, as_type(tokens[x.kind], x.dtype, faults), faults)
            else:
                continue
            if x.port.ragged and cells.shapes.shape[1] > 1:  # [] does not show its steps' shape.
                ample = max(self.runner.signature.ample_sizes.values(), default=0)
                widest = cells.shapes[:, 1:].max(axis=0)
                cells.shapes[cells.shapes[:, 0] == 0, 1:] = np.where(widest, widest, ample)
            self.columns[x.name] = cells
            self._reject(self._column(x), self._check(x, cells) | faults)
        for x in self.plan.inputs:
            self._reject(self._column(x), self._compare_steps(x))
        self._stop_at(list(self.bad))

    def run(self, rows: np.ndarray) -> list[Done]:
        """A batch that fails is halved until the rows at fault are alone."""
        plan = self.plan
        batch = batches.build(plan.inputs, self.columns, rows, plan.sharing == batches.PADDED)
        try:
            results = self.runner.run_all(batch.feeds)
        except Error as error:
            problem = str(error)
        else:
            named = dict(zip(self.runner.output_names, results, strict=True))
            return [(rows, [output.cut(named, batch) for output in plan.outputs])]
        if len(rows) > 1:
            return [done for half in np.array_split(rows, 2) for done in self.run(half)]
        column, problem = self._blame(rows, problem)
        self._reject(column, {int(rows[0]): problem})
        self._stop_at([int(rows[0])])
        return []

    def good_rows(self) -> np.ndarray:
        return np.delete(np.arange(len(self.chunk)), list(self.bad))

    def _tokenize(self) -> dict[str, Cells]:
        plan, columns = self.plan, []
        assert plan.tokenizer is not None
        for name in plan.texts:
            faults: Faults = {}
            cells = self.chunk.cells(name, name == plan.bare_column, (), np.dtype(object), faults)
            texts = np.full(len(self.chunk), "", object)
            texts[np.diff(cells.offsets) > 0] = cells.values
            for row in [row for row, text in enumerate(texts) if not text.isascii()]:
                try:
                    texts[row].encode()
                except UnicodeError:  # JSON can spell half of a surrogate pair.
                    texts[row], faults[row] = "", "is not valid Unicode"
            self._reject(name, faults)
            columns.append(texts.tolist())
        given = list(zip(*columns, strict=True)) if columns[1:] else columns[0]
        ids, types, self.cut_texts = plan.tokenizer.encode(given)
        return {DATA: ids, TYPES: types}

    def _check(self, x: Input, cells: Cells) -> Faults:
        faults = {}
        if x.no_negatives or (x.kind == LENGTHS and x.lead):
            what = "a length" if x.kind == LENGTHS else "an id"
            faults = cells.faults(cells.values < 0, f"has {what} below zero, {{}}")
        if x.capacity:
            hint = f": cut it with --max-tokens {x.capacity}" if self.plan.tokenizer else ""
            for row in np.flatnonzero(cells.shapes[:, 0] > x.capacity).tolist():
                steps = cells.shapes[row, 0]
                faults[row] = f"has {steps} steps, and the model takes {x.capacity}{hint}"
        return faults

    def _compare_steps(self, x: Input) -> Faults:
        """Padding or broadcasting would hide that two inputs of one row differ in length."""
        inputs = self.plan.inputs
        lead = next((other for other in inputs if other.name == x.lead), None)
        if lead is None and self.plan.sharing == batches.PADDED:
            lead = next(other for other in inputs if other.kind == DATA and other.has_steps)
        if lead is None or x.name not in self.columns or not (x.has_steps or x.kind == LENGTHS):
            return {}
        cells, steps = self.columns[x.name], batches.count_steps(lead, self.columns[lead.name])
        if x.kind == LENGTHS:
            own = np.zeros_like(steps)
            own[np.diff(cells.offsets) > 0] = cells.values
            wrong = own > steps
        else:
            wrong = (own := batches.count_steps(x, cells)) != steps
        return {
            row: f"has {own[row]} steps, but {self._column(lead)} has {steps[row]}"
            for row in np.flatnonzero(wrong).tolist()
        }

    def _blame(self, row: np.ndarray, problem: str) -> tuple[str | None, str]:
        """The model does not know about columns, and other people's do not explain themselves."""
        for x in self.plan.inputs:
            if x.name in self.columns and x.id_limit:
                ids = self.columns[x.name].take(row).values
                if (wrong := ids[(ids < 0) | (ids >= x.id_limit)]).size:
                    if not self.runner.signature.built_here:
                        problem = f"expected ids from 0 to {x.id_limit - 1}, got {wrong[0]}"
                    return self._column(x), problem
        if self.plan.tokenizer:
            problem += ". If the text is too long for the model, cut it with --max-tokens"
        return ", ".join(dict.fromkeys(self.plan.columns)), problem

    def _column(self, x: Input) -> str:
        return x.column or ", ".join(self.plan.texts)

    def _reject(self, column: str | None, faults: Faults) -> None:
        for row, problem in faults.items():
            if row not in self.bad:
                self.bad[row] = BadRow(self.chunk.path, *self.chunk.place(row), column, problem)

    def _stop_at(self, rows: list[int]) -> None:
        if rows and not self.skip_bad_rows:
            raise BadRowError(str(self.bad[min(rows)]))


def _in_shape(x: Input, tokens: Cells, faults: Faults) -> Cells:
    """A model with fixed steps and no mask takes only texts of just that length."""
    if x.has_steps:
        return tokens
    steps, lengths = x.shape[0] or 0, tokens.shapes[:, 0]
    for row in np.flatnonzero(lengths != steps).tolist():
        faults[row] = f"has {lengths[row]} tokens, and the model takes {steps} with no mask"
    return tokens
