"""Packed models against onnxruntime on their sources, with all its optimisations.

Usage: python benchmarks/packing.py [file of sentences]
"""

import functools
import sys
from pathlib import Path

import numpy as np
import onnx
from corpus import read_sentences
from huggingface_hub import hf_hub_download
from results import Result, show
from tokenizers import Tokenizer

import onnxseq
from onnxseq.checking.timing import time_interleaved

sys.path.append(str(Path(__file__).parent.parent / "tests"))

MINILM = "Xenova/all-MiniLM-L6-v2"
FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
BATCH = 32
BATCHES = 8
# name: model, how the batches are made, threads
CASES = {
    "MiniLM, padded to the longest": ("float32", "longest", 1),
    "MiniLM, padded to 128": ("float32", "128", 1),
    "MiniLM, one of 4 buckets": ("float32", "buckets", 1),
    "MiniLM, sorted": ("float32", "sorted", 1),
    "MiniLM, 2 threads": ("float32", "longest", 2),
    "MiniLM, batch 1": ("float32", "single", 1),
    "MiniLM, no padding": ("float32", "equal", 1),
    "Quantised MiniLM, padded to the longest": ("int8", "longest", 1),
    "Quantised MiniLM, batch 1": ("int8", "single", 1),
    "Quantised MiniLM, no padding": ("int8", "equal", 1),
    "2-layer tagger, padded to the longest": ("tagger", "longest", 1),
    "2-layer tagger, 2 threads": ("tagger", "longest", 2),
    "2-layer tagger, batch 1": ("tagger", "single", 1),
    "2-layer tagger, no padding": ("tagger", "equal", 1),
}


@functools.cache
def models(name):
    if name == "tagger":
        from support.pack_sources import Tagger, export_tagger

        tagger = Tagger(words=30522, width=128, num_layers=2, bidirectional=True)
        source = export_tagger(tagger, with_state=False)
    else:
        source = onnx.load(hf_hub_download(MINILM, FILES[name]))
    return source, onnxseq.pack(source)


def batches_of(sentences, how, count):
    chosen = sentences[: count * BATCH]
    if how == "single":
        return [[sentence] for sentence in chosen[:BATCH]]
    if how == "equal":
        return [np.resize(np.concatenate(chosen), (BATCH, 16)).tolist()]
    ordered = sorted(sentences, key=len) if how == "sorted" else chosen
    batches = [ordered[i : i + BATCH] for i in range(0, len(ordered), BATCH)]
    if how == "sorted":
        return [batches[(2 * i + 1) * len(batches) // (2 * count)] for i in range(count)]
    if how == "buckets":
        return [sorted(b, key=len)[i : i + 8] for b in batches for i in range(0, len(b), 8)]
    return batches


def feeds_for(model, batch, steps=0):
    lengths = np.array([len(sentence) for sentence in batch])
    mask = np.arange(max(steps, lengths.max())) < lengths[:, np.newaxis]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(batch)
    if model == "tagger":
        return {"ids": ids, "lengths": lengths}, mask
    return {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": ids * 0}, mask


def serve(sentences, model, how, threads):
    source, packed = models(model)
    sessions = {b: onnxseq.Session(packed, b, threads) for b in ("native", "portable")}
    sessions["onnxruntime"] = onnxseq.Session(source, "portable", threads)
    batches = batches_of(sentences, how, BATCHES)
    pairs = [feeds_for(model, batch, 128 * (how == "128")) for batch in batches]
    runs = {name: functools.partial(session.run, None) for name, session in sessions.items()}
    feeds, mask = pairs[0]
    expected = runs["onnxruntime"](feeds)[0][mask]
    for backend in ("native", "portable"):
        got = runs[backend](feeds)[0][mask]
        if model == "int8":
            assert np.corrcoef(got.ravel(), expected.ravel())[0, 1] > 0.98
        else:
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
    return time_interleaved({name: (run, [f for f, _ in pairs]) for name, run in runs.items()}, 4)


def fine_tune(sentences):
    import torch
    import transformers
    from support.pack_sources import export_encoder

    torch.set_num_threads(1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2",
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    packed = onnxseq.pack(export_encoder(model, "torchscript"))
    trainer = onnxseq.Trainer(packed, learning_rate=2e-5, threads=1)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)

    def torch_step(batch):
        ids, mask, labels = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        loss = model(input_ids=ids, attention_mask=mask, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    padded = (feeds_for("float32", batch)[0] for batch in batches_of(sentences, "longest", 2))
    batches = [(f["input_ids"], f["attention_mask"], np.arange(BATCH) % 2) for f in padded]
    np.testing.assert_allclose(trainer.step(*batches[0]), torch_step(batches[0]), atol=1e-4)
    steps = {"native": lambda batch: trainer.step(*batch), "PyTorch": torch_step}
    return time_interleaved({name: (step, batches) for name, step in steps.items()})


def measure(text=None):
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    texts = [" ".join(words) for words in read_sentences(text)]
    sentences = [tokenizer.encode(text).ids for text in np.random.default_rng(0).permutation(texts)]
    for name, case in CASES.items():
        yield Result(name, serve(sentences, *case))
    yield Result("MiniLM, a fine-tuning step", fine_tune(sentences))


if __name__ == "__main__":
    show(measure(*sys.argv[1:]))
