"""Packed models against onnxruntime on their sources, with all its optimisations."""

from __future__ import annotations

import argparse
import functools
import sys
from pathlib import Path

import numpy as np
import onnx
from corpus import read_sentences
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxseq
from onnxseq.checking.timing import time_interleaved

sys.path.append(str(Path(__file__).parent.parent / "tests"))

MINILM = "Xenova/all-MiniLM-L6-v2"
FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
BATCH = 32
# name: model, how the batches are made, threads
CASES = {
    "minilm": ("float32", "longest", 1),
    "minilm-int8": ("int8", "longest", 1),
    "minilm-128": ("float32", "128", 1),
    "minilm-buckets": ("float32", "buckets", 1),
    "minilm-sorted": ("float32", "sorted", 1),
    "minilm-2-threads": ("float32", "longest", 2),
    "minilm-batch-1": ("float32", "single", 1),
    "minilm-no-padding": ("float32", "equal", 1),
    "int8-batch-1": ("int8", "single", 1),
    "int8-no-padding": ("int8", "equal", 1),
    "tagger": ("tagger", "longest", 1),
    "tagger-2-threads": ("tagger", "longest", 2),
    "tagger-batch-1": ("tagger", "single", 1),
    "tagger-no-padding": ("tagger", "equal", 1),
}
CHARTED = {
    "minilm-128": "MiniLM, padded to 128",
    "minilm": "MiniLM, padded to the longest",
    "minilm-int8": "MiniLM int8, padded to the longest",
    "minilm-buckets": "MiniLM, in four length buckets",
    "tagger": "BiLSTM tagger",
}


@functools.cache
def models(name):
    if name == "tagger":
        from pack_sources import Tagger, export_tagger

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


def serve(sentences, count, model, how, threads):
    source, packed = models(model)
    sessions = {b: onnxseq.Session(packed, b, threads) for b in ("native", "portable")}
    sessions["source"] = onnxseq.Session(source, "portable", threads)
    batches = batches_of(sentences, how, count)
    pairs = [feeds_for(model, batch, 128 * (how == "128")) for batch in batches]
    runs = {name: functools.partial(session.run, None) for name, session in sessions.items()}
    feeds, mask = pairs[0]
    expected = runs["source"](feeds)[0][mask]
    for backend in ("native", "portable"):
        got = runs[backend](feeds)[0][mask]
        if model == "int8":
            assert np.corrcoef(got.ravel(), expected.ravel())[0, 1] > 0.98
        else:
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
    return time_interleaved({name: (run, [f for f, _ in pairs]) for name, run in runs.items()})


def fine_tune(sentences):
    import torch
    import transformers
    from pack_sources import export_encoder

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
    steps = {"ours": lambda batch: trainer.step(*batch), "torch": torch_step}
    times = time_interleaved({name: (step, batches) for name, step in steps.items()})
    ours, theirs = times["ours"] * 1e3, times["torch"] * 1e3
    print(f"\nA fine-tuning step: {ours:.0f} ms, PyTorch {theirs:.0f} ms, {theirs / ours:.2f}x")


def draw(results, path):
    from matplotlib.figure import Figure

    names = [name for name in CHARTED if name in results]
    figure = Figure(figsize=(7.5, 1 + 0.5 * len(names)), layout="constrained")
    axes, rows = figure.subplots(), np.arange(len(names))
    for shift, backend, label, colour in (
        (-0.2, "native", "with the native kernels", "#1f5fa8"),
        (0.2, "portable", "on stock onnxruntime", "#8fb8e0"),
    ):
        ratios = [results[name]["source"] / results[name][backend] for name in names]
        axes.bar_label(
            axes.barh(rows + shift, ratios, 0.38, label=label, color=colour), fmt=" %.1fx"
        )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(rows, [CHARTED[name] for name in names])
    axes.set_xlabel("Speed-up from onnxseq pack: 32 sentences, one thread")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="a file of sentences; default: Python's reference")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "fine-tuning"])
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--chart", help="an .svg or .png file to draw")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    texts = [" ".join(words) for words in read_sentences(options.text)]
    sentences = [tokenizer.encode(text).ids for text in np.random.default_rng(0).permutation(texts)]

    results, cases = {}, options.cases or [*CASES, "fine-tuning"]
    print("| Case | Source, ms | Native, ms | Native | Portable |\n|---|---|---|---|---|")
    for name in (name for name in cases if name in CASES):
        results[name] = times = serve(sentences, options.batches, *CASES[name])
        source, native, portable = (times[key] * 1e3 for key in ("source", "native", "portable"))
        ratios = f"{source / native:.2f}x | {source / portable:.2f}x"
        print(f"| {name} | {source:.2f} | {native:.2f} | {ratios} |", flush=True)
    if options.chart:
        draw(results, options.chart)
    if "fine-tuning" in cases:
        fine_tune(sentences)


if __name__ == "__main__":
    main()
