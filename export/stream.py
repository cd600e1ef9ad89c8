"""A projected LSTM for streams, untrained: chunks and their state in, outputs and new state out."""

import sys

import numpy as np

import onnxseq
from onnxseq import nn

net = nn.VariableLength(nn.LSTM(8, 16, num_layers=2, proj_size=4, return_state=True))
chunks = [np.zeros((5, 8), np.float32), np.zeros((3, 8), np.float32)]
state = np.zeros((2, 2, 4), np.float32), np.zeros((2, 2, 16), np.float32)
path = sys.argv[1] if sys.argv[1:] else "models/stream.onnx"
onnxseq.export(net, (chunks, state), path)
print(net, f"wrote {path}", sep="\n")
