"""Exports a BiLSTM tagger, runs English text through it, validates it, and times it."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import peers
from corpus import read_sentences

import onnxseq
from onnxseq import nn
from onnxseq.checking.report import table
from onnxseq.checking.timing import time_interleaved

VOCABULARY, WIDTH, TAGS, BATCH = 5000, 128, 17, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="any text file; default: Python's reference manual")
    path = parser.parse_args().text
    try:
        sentences = read_sentences(path)
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if not sentences:
        sys.exit(f"{path} has no words")
    counts = Counter(word.lower() for sentence in sentences for word in sentence)
    ids = {word: i for i, (word, _) in enumerate(counts.most_common(VOCABULARY - 1), 1)}
    encoded = [np.array([ids.get(word.lower(), 0) for word in sentence]) for sentence in sentences]
    print(f"{len(sentences):,} sentences, {counts.total():,} words\n")

    net = nn.VariableLength(
        nn.Sequential(
            nn.Embedding(VOCABULARY, WIDTH),
            nn.LSTM(WIDTH, WIDTH, bidirectional=True),
            nn.Linear(2 * WIDTH, TAGS),
        )
    )
    Path("build").mkdir(exist_ok=True)
    model = onnxseq.export(net, (encoded[:2],), "build/demo.onnx")
    print(f"{net}\n\nWrote build/demo.onnx. Its weights are untrained, so its tags mean nothing.\n")
    report = onnxseq.validate(model, (encoded[:BATCH],))
    print(report, end="\n\n")
    show_speed(net, model, encoded)
    sys.exit(0 if report.ok else 1)


def show_speed(net: nn.Layer, model: object, encoded: list[np.ndarray]) -> None:
    order = np.random.default_rng(0).permutation(len(encoded))[: 64 * BATCH]
    batches = [[encoded[i] for i in order[at : at + BATCH]] for at in range(0, len(order), BATCH)]
    padded = peers.padded(peers.plain_session(peers.standard_tagger(net.weights()), threads=1))
    sessions = [onnxseq.Session(model, backend, threads=1) for backend in ("portable", "auto")]
    runs = {"padded onnxruntime": padded} | {f"onnxseq, {s.backend}": s for s in sessions}
    for session in sessions:
        expected = np.concatenate(padded(batches[0]))
        np.testing.assert_allclose(session(batches[0]).values, expected, rtol=1e-4, atol=1e-4)
    times = time_interleaved({name: (run, batches) for name, run in runs.items()})
    words = np.mean([sum(map(len, batch)) for batch in batches])
    slots = np.mean([len(batch) * max(map(len, batch)) for batch in batches])
    print(f"One thread, shuffled batches of {BATCH}: {1 - words / slots:.0%} padding if padded.\n")
    slowest = times["padded onnxruntime"]
    rows = [[name, f"{words / t:,.0f}", f"{slowest / t:.1f}x"] for name, t in times.items()]
    print(table(["", "words per second", "speed"], rows))


if __name__ == "__main__":
    main()
