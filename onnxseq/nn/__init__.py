"""Layers, from which `onnxseq.export` builds a model."""

from onnxseq.nn.activations import GELU, LogSoftmax, ReLU, Sigmoid, Softmax, Tanh
from onnxseq.nn.attention import SelfAttention
from onnxseq.nn.containers import Branch, Identity, NarrowTable, Parallel, Select, Sequential
from onnxseq.nn.convolution import Conv1d
from onnxseq.nn.decoding import CRF, CTCDecode
from onnxseq.nn.dense import Embedding, LayerNorm, Linear
from onnxseq.nn.dropout import Dropout
from onnxseq.nn.layer import Layer, seed
from onnxseq.nn.merges import Add, Join, Multiply
from onnxseq.nn.pooling import Last, Max, Mean, Sum
from onnxseq.nn.recurrent import GRU, LSTM, RNN
from onnxseq.nn.shapes import Narrow, PaddingReshape, Replicate
from onnxseq.nn.variable_length import VariableLength

__all__ = [
    "CRF",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "Add",
    "Branch",
    "CTCDecode",
    "Conv1d",
    "Dropout",
    "Embedding",
    "Identity",
    "Join",
    "Last",
    "Layer",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "Max",
    "Mean",
    "Multiply",
    "Narrow",
    "NarrowTable",
    "PaddingReshape",
    "Parallel",
    "ReLU",
    "Replicate",
    "Select",
    "SelfAttention",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Sum",
    "Tanh",
    "VariableLength",
    "seed",
]
