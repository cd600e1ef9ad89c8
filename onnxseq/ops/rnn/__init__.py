"""The domain `onnxseq.rnn`: recurrences over a ragged batch."""

from onnxseq.ops.rnn.int8 import GRUInt8, LSTMInt8
from onnxseq.ops.rnn.operators import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "GRUInt8", "LSTMInt8"]
