"""One sequence takes another path through the native kernels than a batch does."""

import numpy as np
import pytest
from support import assert_close, node_model
from support.kernel_checks import open_with, recurrent_inputs

import onnxseq
from onnxseq.ops.rnn import GRU, LSTM, RNN

# Odd and even counts, and both sides of a block of inputs.
LENGTHS = [1, 2, 3, 4, 7, 96, 97, 98, 101, 101]


@pytest.mark.parametrize("limit", ["baseline", "avx2", "avx512vnni"])
@pytest.mark.parametrize(
    "operator",
    [
        LSTM("bidirectional", final_state=True),
        GRU("bidirectional", linear_before_reset=True, final_state=True),
        RNN("reverse", final_state=True),
    ],
    ids=repr,
)
def test_it_gives_the_bits_of_the_batch(operator, limit, monkeypatch, rng):
    monkeypatch.setenv("ONNXSEQ_MAX_ISA", limit)
    for hidden in (110, 128, 157):
        inputs = recurrent_inputs(operator, hidden, LENGTHS, rng)
        model, feeds = node_model(operator, *inputs)
        session = open_with(onnxseq.library_path(), model)
        y, *finals = session.run(None, feeds)
        assert_close([y, *finals], operator.evaluate(*inputs))
        for i, rows in enumerate(onnxseq.Ragged(np.arange(len(y)), LENGTHS)):
            own = {name: feeds[name][:, [i]] for name in feeds if name.startswith("initial")}
            own |= {"x": feeds["x"][rows], "lengths": np.array([len(rows)])}
            alone = session.run(None, feeds | own)
            assert_close(alone, [y[rows], *(final[:, [i]] for final in finals)], 0)
