"""Holds a model whose batch was freed to its source, run on one row at a time."""

from __future__ import annotations

import numpy as np
import onnx

from onnxseq.analysis.cases import Case, Cases, as_given, with_generated
from onnxseq.checking.compare import Results
from onnxseq.checking.loop import Comparison
from onnxseq.checking.packed import truth_of_source
from onnxseq.checking.report import require
from onnxseq.packing.batch.freer import Freed
from onnxseq.runtime.feeds import Feeds


def check_freed(source: onnx.ModelProto, freed: Freed, cases: Cases, sample: Feeds | None) -> None:
    """`cases` are those of the freed model."""
    truth = truth_of_source(source)

    def row_by_row(case: Case) -> Results:
        (count,) = {case.feeds[name].shape[axis] for name, axis in freed.inputs.items()}
        rows = []
        for row in range(count):
            own = {name: case.feeds[name].take([row], at) for name, at in freed.inputs.items()}
            rows.append(truth(Case(case.name, case.feeds | own)))
        stacked = {
            y: np.concatenate([own[y] for own in rows], at) for y, at in freed.outputs.items()
        }
        return rows[0] | stacked

    comparison = Comparison(freed.model, row_by_row, ["portable"])
    comparison.forgives_nan = True
    given = as_given(sample, generated=True)
    batches = with_generated(given, lambda: cases.usual(one_very_long=False))
    require(comparison.run(batches), "the model with a free batch")
