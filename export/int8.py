"""An LSTM and a GRU with int8 weights."""

import sys

import onnxseq
from onnxseq import nn

nn.seed(0)
net = nn.VariableLength(
    nn.Sequential(nn.Embedding(50, 12), nn.LSTM(12, 8, bidirectional=True), nn.GRU(16, 8))
)
onnxseq.export(net, ([[4, 8, 15], [16]],), (sys.argv[1:] or ["models/int8.onnx"])[0], int8=True)
