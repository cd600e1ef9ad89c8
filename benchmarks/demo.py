"""Trains a BiLSTM to restore the capitals of any text, then validates it and times it."""

from __future__ import annotations

import argparse
import random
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
from onnxseq.errors import printable

VOCABULARY, WIDTH, BATCH = 5000, 128, 32
CASINGS = (str.lower, str.capitalize, str.upper)
WORDS_TO_TRAIN_ON = 250_000  # over all epochs, which bounds the time for any file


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
    random.Random(0).shuffle(sentences)
    print(f"{len(sentences):,} sentences, {sum(map(len, sentences)):,} words\n")
    sentences = sentences[: WORDS_TO_TRAIN_ON // 2 * len(sentences) // sum(map(len, sentences))]
    held_out = max(len(sentences) // 10, 1)
    test, train = sentences[:held_out], sentences[held_out:] or sentences
    counts = Counter(word.lower() for sentence in train for word in sentence)
    common = [word for word, count in counts.most_common(VOCABULARY - 1) if count > 1]
    ids = {word: i for i, word in enumerate(common, 1)}

    def encode(sentences: list[list[str]]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        words = [np.array([ids.get(word.lower(), 0) for word in s]) for s in sentences]
        return words, [np.array([casing(word) for word in s]) for s in sentences]

    net = nn.VariableLength(
        nn.Sequential(
            nn.Embedding(len(ids) + 1, WIDTH),
            nn.LSTM(WIDTH, WIDTH, bidirectional=True),
            nn.Linear(2 * WIDTH, len(CASINGS)),
        )
    )
    print(net, end="\n\n")
    (words, casings), (test_words, test_casings) = encode(train), encode(test)
    trainer = onnxseq.Trainer(onnxseq.export(net, (words[:2],)), learning_rate=2e-3, clip_norm=1.0)
    print(f"before training: held-out loss {trainer.evaluate(test_words, test_casings):.3f}")
    for number in range(1, min(WORDS_TO_TRAIN_ON // counts.total(), 4) + 1):
        (epoch,) = trainer.fit(words, casings, validation=(test_words, test_casings))
        print(f"epoch {number}: loss {epoch['loss']:.3f}, held-out {epoch['validation_loss']:.3f}")

    Path("build").mkdir(exist_ok=True)
    trainer.export("build/demo.onnx")
    show_predictions(test, onnxseq.Session("build/demo.onnx")(test_words))
    report = onnxseq.validate("build/demo.onnx", (test_words[:BATCH],))
    print(f"Validating build/demo.onnx:\n\n{report}\n")
    show_speed(trainer.weights(), trainer.model, words)
    sys.exit(0 if report.ok else 1)


def casing(word: str) -> int:
    return 0 if not word[0].isupper() else 2 if word.isupper() and len(word) > 1 else 1


def show_predictions(sentences: list[list[str]], scores: onnxseq.Ragged) -> None:
    truth = np.array([casing(word) for sentence in sentences for word in sentence])
    right, lazy = np.mean(scores.values.argmax(-1) == truth), np.mean(truth == 0)
    print(f"\n{right:.1%} of held-out words are right; in lower case, {lazy:.1%}.\n")
    readable = [pair for pair in zip(sentences, scores, strict=True) if 5 < len(pair[0]) < 15]
    for sentence, own in readable[:4]:
        restored = (CASINGS[c](word) for word, c in zip(sentence, own.argmax(-1), strict=True))
        print(f"  in:  {printable(' '.join(sentence).lower())}")
        print(f"  out: {printable(' '.join(restored))}\n")


def show_speed(weights: dict[str, np.ndarray], model: object, encoded: list[np.ndarray]) -> None:
    order = np.random.default_rng(0).permutation(len(encoded))[: 64 * BATCH]
    batches = [[encoded[i] for i in order[at : at + BATCH]] for at in range(0, len(order), BATCH)]
    padded = peers.padded(peers.plain_session(peers.standard_tagger(weights), threads=1))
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
