"""Trains a part-of-speech tagger, a BiLSTM or a BiLSTM-CRF, from a TSV file to a model to serve.

A file has one `word<TAB>tag` to a line, and a blank line after each sentence. The vocabulary and
the tags go into the model's metadata, as JSON lists.
"""

import argparse
import json
import sys
from collections import Counter
from itertools import groupby
from pathlib import Path

import numpy as np
import onnx

import onnxseq
from onnxseq import nn

Sentence = list[tuple[str, str]]


def read(path: str | Path) -> list[Sentence]:
    try:
        lines = Path(path).read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {path}: {error}")
    rows = [[field.strip() for field in line.strip().split("\t")] for line in lines]
    for number, row in enumerate(rows, 1):
        if row != [""] and len(row) != 2:
            sys.exit(f"{path}, line {number}: expected a word, a tab and a tag")
    sentences = [[(w, t) for w, t in group] for filled, group in groupby(rows, any) if filled]
    return sentences or sys.exit(f"{path} has no sentences")


def guise(word: str) -> str:
    """What stands in for a rare word: its kind of first letter, and its ending."""
    return f"<{'A' if word[0].isupper() else '0' if word[0].isdigit() else 'a'}>{word[-2:].lower()}"


class Vocabulary:
    def __init__(self, sentences: list[Sentence]) -> None:
        counts = Counter(word for sentence in sentences for word, _ in sentence)
        guises = Counter(guise(word) for word, count in counts.items() if count == 1)
        self.words = [
            "<unknown>",
            *(entry for entry, count in (counts + guises).items() if count > 1),
        ]
        self.tags = sorted({tag for sentence in sentences for _, tag in sentence})

    def encode(self, sentences: list[Sentence]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """A tag that training never saw becomes -1, which no prediction matches."""
        words, tags = (
            {entry: i for i, entry in enumerate(side)} for side in (self.words, self.tags)
        )
        return (
            [np.array([words.get(w, words.get(guise(w), 0)) for w, _ in s]) for s in sentences],
            [np.array([tags.get(tag, -1) for _, tag in s]) for s in sentences],
        )

    def network(self, width: int = 128, dropout: float = 0.3, crf: bool = False) -> nn.Layer:
        return nn.VariableLength(
            nn.Sequential(
                embedding=nn.Embedding(len(self.words), width),
                dropout=nn.Dropout(dropout),
                encoder=nn.LSTM(width, width, bidirectional=True),
                scores=nn.Linear(2 * width, len(self.tags)),
                **{"crf": nn.CRF(len(self.tags))} if crf else {},
            )
        )


def accuracy(model: onnx.ModelProto, words: list[np.ndarray], tags: list[np.ndarray]) -> float:
    found = onnxseq.Session(model)(words).values
    return np.mean((found if found.ndim == 1 else found.argmax(-1)) == np.concatenate(tags))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test", nargs="?")
    parser.add_argument("-o", "--output", default="part_of_speech.onnx")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--crf", action="store_true", help="end in a CRF: tags in place of scores")
    options = parser.parse_args()

    sentences, held_out = read(options.train), options.test and read(options.test)
    vocabulary = Vocabulary(sentences)
    words, tags = vocabulary.encode(sentences)
    model = onnxseq.export(vocabulary.network(crf=options.crf), (words[:2],))
    model.metadata_props.add(key="words", value=json.dumps(vocabulary.words))
    model.metadata_props.add(key="tags", value=json.dumps(vocabulary.tags))

    loss = "crf" if options.crf else "cross_entropy"
    trainer = onnxseq.Trainer(model, loss, learning_rate=5e-3, clip_norm=1.0)
    for number, epoch in enumerate(trainer.fit(words, tags, epochs=options.epochs), 1):
        print(f"epoch {number}: loss {epoch['loss']:.3f}")
    if held_out:
        print(f"accuracy {accuracy(trainer.model, *vocabulary.encode(held_out)):.1%}")
    onnxseq.export(trainer.model, path=options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
