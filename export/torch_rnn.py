"""Converts a torch-rnn checkpoint, and samples text from it."""

import argparse
from pathlib import Path

import numpy as np

import onnxseq
from onnxseq.convert.torch7 import reader
from onnxseq.errors import printable

CONTEXT = 200  # The exported model keeps no state, so each draw reads this many characters again.


def vocabulary(checkpoint):
    """The characters, in the order of their ids."""
    content = reader.read(Path(checkpoint).read_bytes())
    model = content.get("model") if isinstance(content, reader.Table) else content
    if not (isinstance(model, reader.Object) and "idx_to_token" in model.fields):
        raise onnxseq.Error(f"{checkpoint} is not a checkpoint of torch-rnn")
    return model.fields["idx_to_token"].sequence()


def sample(session, characters, start, length, temperature, seed):
    if unknown := sorted(set(start) - set(characters)):
        raise onnxseq.Error(f"the model has never seen {unknown}")
    rng = np.random.default_rng(seed)
    ids = [characters.index(c) + 1 for c in start] or [rng.integers(len(characters)) + 1]
    for _ in range(length):
        scores = session(np.array([ids[-CONTEXT:]]))[0, -1]
        ids.append(np.argmax(scores + temperature * rng.gumbel(size=len(scores))) + 1)
    return "".join(characters[i - 1] for i in ids)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("output", help="the .onnx file to write")
    parser.add_argument("--start", default="", help="the text to continue")
    parser.add_argument("--length", type=int, default=300)
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        onnxseq.export(options.checkpoint, (np.ones((2, 3), np.int64),), options.output)
        session, characters = onnxseq.Session(options.output), vocabulary(options.checkpoint)
        settings = options.start, options.length, options.temperature, options.seed
        text = sample(session, characters, *settings)
    except onnxseq.Error as error:
        parser.exit(2, f"{error}\n")
    print("\n".join(map(printable, text.split("\n"))))
