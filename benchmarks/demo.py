"""Embeds the sentences of any text with MiniLM, and searches them."""

from __future__ import annotations

import argparse
import sys
import time

import numpy as np
from corpus import read_sentences

import onnxseq
from onnxseq.errors import printable

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUERIES = ("How do I catch an error?", "leaving a loop early")
MOST = 1000  # sentences, which bounds the time for any file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="any text file; default: Python's reference manual")
    path = parser.parse_args().text
    try:
        sentences = list(dict.fromkeys(" ".join(words) for words in read_sentences(path)))
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if not sentences:
        sys.exit(f"{path} has no words")
    sentences = sentences[:: -(-len(sentences) // MOST)]

    print(f"Opening {NAME}. The first time, it is fetched, packed and checked.", flush=True)
    try:
        model = onnxseq.TextModel(NAME)
    except onnxseq.Error as error:
        sys.exit(str(error))
    start = time.perf_counter()
    vectors = model.embed(sentences)
    print(f"{len(sentences):,} sentences in {time.perf_counter() - start:.1f} s")

    for query in QUERIES if path is None else sorted(sentences, key=len)[len(sentences) // 2 :][:2]:
        print(f"\nNearest to: {printable(query)}")
        cosines = vectors @ model.embed(query)
        for index in [i for i in np.argsort(-cosines) if sentences[i] != query][:3]:
            print(f"  {cosines[index]:.2f}  {printable(sentences[index][:110])}")


if __name__ == "__main__":
    main()
