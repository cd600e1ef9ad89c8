"""A sentence classifier, untrained: a convolution and a GRU side by side, pooled."""

import sys

import onnxseq
from onnxseq import nn

encoder = nn.Sequential(
    nn.Narrow(0, 1, -2),  # Drops each sentence's start and end markers.
    nn.Embedding(100, 16),
    nn.Branch(
        nn.Sequential(nn.Conv1d(16, 8, 3, padding="same"), nn.ReLU(), nn.Max()),
        nn.Sequential(nn.GRU(16, 8), nn.Last()),
    ),
    nn.Join(),
)
net = nn.Sequential(nn.VariableLength(encoder), nn.LayerNorm(16), nn.Linear(16, 3), nn.Softmax())
path = sys.argv[1] if sys.argv[1:] else "models/classifier.onnx"
onnxseq.export(net, ([[0, 4, 8, 15, 1], [0, 16, 1]],), path)
print(net, f"wrote {path}", sep="\n")
