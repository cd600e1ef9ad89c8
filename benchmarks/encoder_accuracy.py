"""What `pack(int8=True)`, given no samples, does to the results of published encoders.

Usage: python benchmarks/encoder_accuracy.py [file of sentences]
"""

import sys

import numpy as np
import onnx
from encoder_sources import ENCODERS, file_of, packed_file, sentence_vectors, texts_of, tokenizer_of
from results import markdown

import onnxseq

SENTENCES, PASSAGES, QUERIES, CANDIDATES = 512, 16, 200, 8
FLOAT_PRODUCTS = ("Dense", "FeedForward", "Projections", "MatMul", "Gemm")


def batches_of(tokenizer, names, *columns):
    for first in range(0, len(columns[0]), 32):
        texts = (column[first : first + 32] for column in columns)
        batch = tokenizer(
            *texts, padding=True, truncation=True, max_length=256, return_tensors="np"
        )
        yield {name: batch[name].astype(np.int64) for name in names}


def vectors(runs, batches):
    exact, rounded = (sentence_vectors(run, batches) for run in runs)
    cosines = (exact * rounded).sum(1)
    return f"cosine {cosines.mean():.5f}, least {cosines.min():.4f}, of {len(cosines)} texts"


def tags(runs, batches):
    exact, rounded = (
        np.concatenate([run(feeds).argmax(-1)[feeds["attention_mask"] == 1] for feeds in batches])
        for run in runs
    )
    return f"{np.mean(exact == rounded):.2%} of {len(exact):,} tags unchanged"


def top_results(runs, batches):
    exact, rounded = (
        np.concatenate(list(map(run, batches))).reshape(-1, CANDIDATES).argmax(1) for run in runs
    )
    return f"{np.mean(exact == rounded):.1%} of {len(exact)} top results unchanged"


def searches(sentences):
    """Each query is the first half of a sentence. Its candidates share the most words with it."""
    sentences = sorted({text for text in sentences if len(text.split()) >= 8}, key=sentences.index)
    words = [set(text.lower().split()) for text in sentences]
    for text in sentences[:QUERIES]:
        query = text.split()[: len(text.split()) // 2]
        shared = [len(own.intersection(map(str.lower, query))) / len(own) ** 0.5 for own in words]
        for index in np.argsort(shared, kind="stable")[-CANDIDATES:]:
            yield " ".join(query), sentences[index]


def measure(text=None):
    (sentences, passages), rows = texts_of(text), []
    for name, (_, head) in ENCODERS.items():
        source, path = file_of(name), packed_file(name, int8=True)
        sessions = [onnxseq.Session(file) for file in (source, path)]
        runs = [lambda feeds, run=session.run: run(None, feeds)[0] for session in sessions]
        compare, columns = {
            "": (vectors, [sentences[:SENTENCES] + passages[:PASSAGES]]),
            "ForTokenClassification": (tags, [sentences[:SENTENCES]]),
            "ForSequenceClassification": (
                top_results,
                list(map(list, zip(*searches(sentences), strict=True))),
            ),
        }[head]
        graph = onnx.load(path).graph
        inputs = [port.name for port in graph.input]
        figure = compare(runs, list(batches_of(tokenizer_of(name), inputs, *columns)))
        kept = sum(node.op_type in FLOAT_PRODUCTS for node in graph.node)
        rows.append([name, f"{path.stat().st_size / source.stat().st_size:.0%}", kept, figure])
    return ["Model", "File", "Layers left in float32", "Against float32"], rows


if __name__ == "__main__":
    print(markdown(*measure(*sys.argv[1:])))
