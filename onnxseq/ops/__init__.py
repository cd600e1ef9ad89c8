"""The operators. Importing this package registers all that are built in."""

from onnxseq.ops import (
    attention,
    crf,
    ctc,
    dense,
    dropout,
    narrow,
    narrow_table,
    optimizer,
    padding_reshape,
    replicate,
    rnn,
    variable_length,
)

__all__ = [
    "attention",
    "crf",
    "ctc",
    "dense",
    "dropout",
    "narrow",
    "narrow_table",
    "optimizer",
    "padding_reshape",
    "replicate",
    "rnn",
    "variable_length",
]
