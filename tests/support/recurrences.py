"""The kinds of recurrent layer, and inputs for them."""

from support import numbers

LENGTHS = [3, 1, 9, 2, 2, 14, 1, 5, 3, 4, 1, 1, 6]


KINDS = [
    ("LSTM", {}),
    ("LSTM", {"proj_size": 3}),
    ("GRU", {}),
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
]


def state_for(cell, options, batch, hidden, rng):
    rows = options.get("num_layers", 1) * (1 + options.get("bidirectional", False))
    h = numbers(rng, (batch, rows, options.get("proj_size", hidden)))
    return (h, numbers(rng, (batch, rows, hidden))) if cell == "LSTM" else h
