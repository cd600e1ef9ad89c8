"""Running any number of rows through a model, and telling which rows it cannot take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxseq.analysis.roles import DATA, LENGTHS
from onnxseq.analysis.rounding import quantises_by_batch
from onnxseq.batching.batches import ALONE, PADDED, Columns, build, count_steps, split
from onnxseq.batching.cells import Cells, Faults
from onnxseq.batching.inputs import Input
from onnxseq.batching.outputs import Output
from onnxseq.batching.probe import probe
from onnxseq.errors import Error
from onnxseq.model.signature import Port
from onnxseq.runtime.runner import Runner

BATCH_STEPS = 4096


class Fault(NamedTuple):
    """Why a row gets no result."""

    input: str | None  # None if the model does not say which
    problem: str
    capacity: int | None = None  # the steps that it may have, if it has too many


Reject = Callable[[int, Fault], None]
_Done = list[tuple[np.ndarray, list[Cells]]]  # some rows, and each output for them


@dataclass(frozen=True)
class Batcher:
    """How rows go through one model. It holds no session, so it pickles and threads share it."""

    inputs: Sequence[Input]
    outputs: Sequence[Output]
    sharing: str
    why_alone: str | None  # if rows unexpectedly cannot share a batch
    batch_steps: int = BATCH_STEPS
    shared_feeds: Mapping[str, np.ndarray] = field(default_factory=dict)  # go with every batch

    @classmethod
    def of(
        cls, model: onnx.ModelProto, runner: Runner, inputs: Sequence[Input], wanted: list[Port]
    ) -> Batcher:
        outputs, sharing, why = probe(runner, inputs, wanted)
        if sharing != ALONE and quantises_by_batch(model):
            sharing, why = ALONE, "dynamic quantisation lets the rows of a batch affect each other"
        return cls(inputs, outputs, sharing, why)

    def faults(self, columns: Columns, names: Mapping[str, str]) -> Iterator[tuple[int, Fault]]:
        """Rows that the model would misread. `names` is what the caller calls each input."""
        given = [x for x in self.inputs if x.name in columns]
        for x in given:
            cells = columns[x.name]
            for row in np.flatnonzero(cells.shapes[:, 0] > x.capacity) if x.capacity else ():
                problem = f"has {cells.shapes[row, 0]} steps, and the model takes {x.capacity}"
                yield int(row), Fault(x.name, problem, x.capacity)
            if x.no_negatives or (x.kind == LENGTHS and x.lead):
                what = "a length" if x.kind == LENGTHS else "an id"
                found = cells.faults(cells.values < 0, f"has {what} below zero, {{}}")
                yield from ((row, Fault(x.name, problem)) for row, problem in found.items())
        for x in given:
            found = self._unequal_steps(x, columns, names)
            yield from ((row, Fault(x.name, problem)) for row, problem in found.items())

    def run(
        self,
        runner: Runner,
        columns: Columns,
        rows: np.ndarray,
        reject: Reject,
        map_batches: Callable[[Any, list[np.ndarray]], Iterable[_Done]] = map,
        on_rows: Callable[[int], object] = lambda count: None,
    ) -> dict[str, Cells]:
        """By output, the results of `rows`, which ascend and have no `faults`.

        A row that the model refuses is left out and goes to `reject`, which may raise to end the
        run. `map_batches` may be a thread pool's.
        """
        done: _Done = []
        if len(rows):
            columns = self._with_shaped_empties(runner, columns)
            groups = list(split(self.inputs, columns, rows, self.sharing, self.batch_steps))
            run_batch = partial(self._run_batch, runner, columns, reject)
            for group, pieces in zip(groups, map_batches(run_batch, groups), strict=True):
                done += pieces
                on_rows(len(group))
        if not done:
            return {output.name: output.no_rows() for output in self.outputs}
        order = np.argsort(np.concatenate([rows for rows, _ in done]))
        return {
            output.name: Cells.join([cells[index] for _, cells in done]).take(order)
            for index, output in enumerate(self.outputs)
        }

    def _run_batch(
        self, runner: Runner, columns: Columns, reject: Reject, rows: np.ndarray
    ) -> _Done:
        """A batch that fails is halved until the rows at fault are alone."""
        batch = build(self.inputs, columns, rows, self.sharing == PADDED)
        try:
            results = runner.results({**batch.feeds, **self.shared_feeds})
        except Error as error:
            problem = str(error)
        else:
            return [(rows, [output.cut(results, batch) for output in self.outputs])]
        if len(rows) == 1:
            reject(int(rows[0]), self._blame(runner, columns, rows, problem))
            return []
        halves = np.array_split(rows, 2)
        return [done for half in halves for done in self._run_batch(runner, columns, reject, half)]

    def _blame(self, runner: Runner, columns: Columns, row: np.ndarray, problem: str) -> Fault:
        """A model does not name the input at fault, and other people's do not explain it."""
        for x in self.inputs:
            if x.name in columns and x.id_limit:
                ids = columns[x.name].take(row).values
                if (wrong := ids[(ids < 0) | (ids >= x.id_limit)]).size:
                    if not runner.signature.built_here:
                        problem = f"expected ids from 0 to {x.id_limit - 1}, got {wrong[0]}"
                    return Fault(x.name, problem)
        return Fault(None, problem)

    def _unequal_steps(self, x: Input, columns: Columns, names: Mapping[str, str]) -> Faults:
        """Padding or broadcasting would hide that two inputs of one row differ in length."""
        lead = next((other for other in self.inputs if other.name == x.lead), None)
        if lead is None and self.sharing == PADDED:
            lead = next(other for other in self.inputs if other.kind == DATA and other.has_steps)
        if lead is None or not (x.has_steps or x.kind == LENGTHS):
            return {}
        cells, steps = columns[x.name], count_steps(lead, columns[lead.name])
        if x.kind == LENGTHS:
            wrong = (own := cells.scalars(0)) > steps
        else:
            wrong = (own := count_steps(x, cells)) != steps
        return {
            row: f"has {own[row]} steps, but {names[lead.name]} has {steps[row]}"
            for row in np.flatnonzero(wrong).tolist()
        }

    def _with_shaped_empties(self, runner: Runner, columns: Columns) -> Columns:
        """An empty sequence does not show the shape of its steps, and the model needs one."""
        ample, shaped = max(runner.signature.ample_sizes.values(), default=0), dict(columns)
        for name in (x.name for x in self.inputs if x.port.ragged and x.shape.count(None) > 1):
            shapes = columns[name].shapes.copy()
            widest = shapes[:, 1:].max(axis=0)
            shapes[shapes[:, 0] == 0, 1:] = np.where(widest, widest, ample)
            shaped[name] = columns[name]._replace(shapes=shapes)
        return shaped
