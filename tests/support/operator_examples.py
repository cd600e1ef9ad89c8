"""Worked examples of the operators. The tests run them, and docs/operators.md links to them."""

from onnxseq.ops.crf import CRFViterbi
from onnxseq.ops.ctc import CTCAlign, CTCGreedy
from onnxseq.ops.narrow import Narrow
from onnxseq.ops.narrow_table import NarrowTable
from onnxseq.ops.padding_reshape import PaddingReshape
from onnxseq.ops.replicate import Replicate
from onnxseq.ops.rnn import RNN
from onnxseq.ops.variable_length import (
    FromFinal,
    FromPadded,
    FromSamples,
    Plan,
    Pool,
    ToFinal,
    ToPadded,
    ToSamples,
    Unfold,
    ZeroMask,
)

BATCH = {"x": [1, 2, 3, 4, 5, 6], "lengths": [1, 4, 0, 1]}
PLAN = {"lengths": [1, 4, 0, 1], "rows": [1, 0, -1, 1], "offsets": [2, 0, 0, 0]}
ROWS = [[2, 6], [3, 0], [4, 1], [5, 0]]
MASK = [[False, False], [False, True], [False, False], [False, True]]
PADDED = [[1, 0, 0, 0], [2, 3, 4, 5], [0, 0, 0, 0], [6, 0, 0, 0]]

# (operator, inputs by name, outputs). These only move data, so they hold for every type.
MOVING = [
    (Narrow(1, 1, -2), {"x": [[1, 2, 3, 4], [5, 6, 7, 8]]}, [[[2, 3], [6, 7]]]),
    (Narrow(0, -2, 2), {"x": [1, 2, 3, 4, 5, 6], "lengths": [4, 2]}, [[3, 4, 5, 6], [2, 2]]),
    (NarrowTable(1, -2), BATCH, [[2, 3, 4, 5], [4, 0]]),
    (Replicate(2, axis=0, sample_rank=1), {"x": [[1, 2]]}, [[[[1, 2], [1, 2]]]]),
    (Replicate(), {"x": [7, 8, 9], "lengths": [2, 0, 1]}, [[7, 7, 9]]),
    (PaddingReshape(), {"x": [1, 2]}, [[[1, 2]]]),
    (Plan(), {"lengths": PLAN["lengths"]}, [PLAN["rows"], PLAN["offsets"]]),
    (FromSamples(), BATCH | PLAN, [ROWS, MASK]),
    (ToSamples(), {"x": ROWS} | PLAN, [BATCH["x"]]),
    (ToFinal(), {"x": ROWS} | PLAN, [[1, 5, 0, 6]]),
    (FromFinal(), {"x": [1, 5, 9, 6]} | PLAN, [[[0, 6], [0, 0], [0, 1], [5, 0]]]),
    (ZeroMask(), {"x": [[1, 2], [3, 4]], "mask": [True, False]}, [[[0, 0], [3, 4]]]),
    (ToPadded(), BATCH, [PADDED]),
    (FromPadded(), {"x": PADDED, "lengths": BATCH["lengths"]}, [BATCH["x"]]),
    (Pool("last"), BATCH, [[1, 5, 0, 6]]),
    (
        Unfold(2, pad_before=1),
        {"x": [1, 2, 3], "lengths": [2, 1]},
        [[[0, 1], [1, 2], [0, 3]], [2, 1]],
    ),
]

# These compute, in float32.
COMPUTING = [
    (Pool("sum"), BATCH, [[1, 14, 0, 6]]),
    (Pool("mean"), BATCH, [[1, 3.5, 0, 6]]),
    (Pool("max"), {"x": [-1, -3, -2], "lengths": [1, 0, 2]}, [[-1, 0, -2]]),
    (
        RNN(activation="relu", final_state=True),
        {"x": [[1], [2], [3]], "lengths": [2, 0, 1], "W": [[[1]]], "R": [[[10]]]},
        [[[1], [12], [3]], [[[12], [0], [3]]]],
    ),
]

# These take float32 scores, and give int64 labels.
FRAMES = {"x": [[0.0, 2.0], [0.0, 1.0], [3.0, 0.0], [0.0, 2.0], [0.0, 2.0]], "lengths": [4, 1]}
CHAIN = {"transitions": [[0.0, 0.0], [0.0, -9.0]], "start": [0.0, 0.0], "end": [0.0, 0.0]}
DECODING = [
    (CTCGreedy(), FRAMES, [[1, 1, 1], [0, 3, 0], [2, 1]]),
    (CTCAlign(), FRAMES | {"targets": [1], "target_lengths": [1, 0]}, [[1, 1, 0, 0, 0]]),
    (CRFViterbi(), FRAMES | CHAIN, [[1, 0, 0, 1, 1]]),
]

FIXED_TYPES = {"lengths": "int64", "rows": "int64", "offsets": "int64", "mask": "bool"}
