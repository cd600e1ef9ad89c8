"""How many tokens a model takes, which its file does not say."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import onnx

from onnxseq.analysis.dataflow import Dataflow
from onnxseq.analysis.inputs import fill
from onnxseq.analysis.roles import DATA
from onnxseq.batching.batches import build
from onnxseq.batching.cells import Cells
from onnxseq.batching.inputs import Input
from onnxseq.errors import Error
from onnxseq.runtime.runner import Runner

_FEWEST = 8  # Smaller tables hold types, or sizes.
_LONGEST_TRIAL = 8200  # steps; a longer row that does run could take minutes
_SPARE_ROWS = 2  # RoBERTa's table has that many more rows than it has positions.


def most_steps(
    model: onnx.ModelProto, runner: Runner, inputs: Sequence[Input], wanted: int | None
) -> int | None:
    """The most that the model takes, if that is known to be fewer than `wanted`.

    The sizes of its tables, and those that it compares with, suggest a limit. A run shows it.
    """
    data = [x for x in inputs if x.kind == DATA]
    if len(data) != 1 or data[0].shape != (None,):
        return None
    (ids,) = data
    if ids.capacity:
        return ids.capacity if not wanted or wanted > ids.capacity else None

    def fails(steps: int) -> bool:
        values = fill(ids, [steps], np.random.default_rng(0)).astype(ids.dtype)
        columns = {ids.name: Cells.ragged(values, np.array([steps]))}
        try:
            runner.results(build(inputs, columns, np.arange(1), False).feeds)
        except Error:
            return True
        return False

    flow = Dataflow(model)
    sizes = (flow.table_sizes() - {ids.id_limit}) | flow.thresholds()
    for size in sorted(size for size in sizes if _FEWEST <= size < _LONGEST_TRIAL):
        likeliest = size - _SPARE_ROWS * (size % 8 == _SPARE_ROWS)
        if wanted and wanted <= likeliest:
            break
        if not fails(longer := min(size + 1, wanted or size + 1)):
            continue
        # Failing is quick and running is slow, so this comes from above.
        nearest = range(longer - 1, longer - 2 - _SPARE_ROWS, -1)
        if most := next((steps for steps in nearest if not fails(steps)), None):
            return most
        if not fails(_FEWEST):
            return _FEWEST - 1 + bisect_left(range(_FEWEST, longer), True, key=fails)
    return None
