"""A BiLSTM tagger, untrained: word ids in, a score per word and tag out."""

import sys

import onnxseq
from onnxseq import nn

net = nn.VariableLength(
    nn.Sequential(
        embedding=nn.Embedding(100, 16),
        encoder=nn.LSTM(16, 16, bidirectional=True),
        scores=nn.Linear(32, 17),
    )
)
path = sys.argv[1] if sys.argv[1:] else "models/tagger.onnx"
onnxseq.export(net, ([[4, 8, 15], [16, 23]],), path)
print(net, f"wrote {path}", sep="\n")
