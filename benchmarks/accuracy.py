"""What int8 costs a trained part-of-speech tagger.

Usage: python benchmarks/accuracy.py tagged.tsv
"""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

import numpy as np
from results import Table, markdown

import onnxseq
from onnxseq import nn

HEADER = ["Tagger", "Words", "float32", "int8", "Change, points", "Tags that differ"]


def measure(text: str | None) -> Table:
    """Trains on every other sentence, and tags the rest."""
    if text is None:
        return HEADER, [["Not measured: it needs tagged sentences", *[""] * len(HEADER[1:])]]
    script = runpy.run_path(str(Path(__file__).parent.parent / "export" / "part_of_speech.py"))
    sentences, rows = script["read"](text), []
    vocabulary = script["Vocabulary"](sentences[::2])
    (words, tags), (unseen, truth) = (vocabulary.encode(sentences[i::2]) for i in (0, 1))
    for cell, hidden in (("LSTM", 128), ("LSTM", 256), ("GRU", 256)):
        net = nn.Sequential(
            nn.Embedding(len(vocabulary.words), hidden, seed=0),
            nn.Dropout(0.3),
            getattr(nn, cell)(hidden, hidden, bidirectional=True, seed=0),
            nn.Linear(2 * hidden, len(vocabulary.tags), seed=0),
        )
        model = onnxseq.export(nn.VariableLength(net), (words[:2],))
        trainer = onnxseq.Trainer(model, learning_rate=5e-3, clip_norm=1.0)
        trainer.fit(words, tags, epochs=8)
        exact, quick = (
            onnxseq.Session(m)(unseen).values.argmax(-1)
            for m in (trainer.model, onnxseq.export(trainer.model, int8=True))
        )
        before, after = (np.mean(got == np.concatenate(truth)) for got in (exact, quick))
        figures = [f"{before:.2%}", f"{after:.2%}", f"{(after - before) * 100:+.2f}"]
        rows.append([f"Bi{cell} H {hidden}", f"{len(exact):,}", *figures, str(sum(exact != quick))])
    return HEADER, rows


if __name__ == "__main__":
    print(markdown(*measure(sys.argv[1])))
