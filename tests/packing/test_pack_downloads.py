"""`pack` on files that people really have."""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import ROOT, need, run_program
from support.pack_checks import assert_same, count
from support.pack_sources import export_encoder
from support.product_rows import product_rows
from support.published_files import KINDS

import onnxseq
from onnxseq.api.pack import pack_and_report

pytestmark = pytest.mark.downloads
MINILM = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    "Yes.",
    "Ada Lovelace wrote to Charles Babbage from London about the engine, and he replied at once.",
    "The food was cold.",
    "What time does the next train to Edinburgh leave?",
    "Thanks for your help!",
    "We have attached the revised contract, which the lawyers approved on Tuesday.",
]


def download(repository, file):
    need(find_spec("huggingface_hub"), "huggingface_hub")
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def tokens(repository, *names):
    from transformers import AutoTokenizer

    batch = AutoTokenizer.from_pretrained(repository)(TEXTS, padding=True, return_tensors="np")
    return {name: batch[name].astype(np.int64) for name in ("input_ids", "attention_mask", *names)}


def test_minilm():
    source = onnx.load(download(MINILM, "onnx/model.onnx"))
    packed, feeds = onnxseq.pack(source), tokens(MINILM, "token_type_ids")
    assert count(packed, "Attention") == 6
    assert_same(source, packed, feeds, feeds["attention_mask"] == 1)


@pytest.mark.parametrize(
    "repository",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "google-bert/bert-base-uncased",
    ],
)
def test_int8_keeps_the_vectors_in_a_quarter_of_the_size(repository):
    import transformers

    source = export_encoder(transformers.AutoModel.from_pretrained(repository), "torchscript")
    model, feeds = onnxseq.pack(source, int8=True), tokens(repository)
    assert model.ByteSize() < 0.27 * source.ByteSize()
    states = (onnxseq.Session(own).run(None, feeds)[0] for own in (source, model))
    exact, quick = ((y * feeds["attention_mask"][..., None]).sum(1) for y in states)
    cosines = (exact * quick).sum(1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(quick, axis=1)
    assert cosines.mean() >= 0.999
    assert cosines.min() >= 0.99


@pytest.mark.parametrize("kind", KINDS)
def test_minilm_in_each_kind_of_file(kind):
    source = KINDS[kind](onnx.load(download(MINILM, "onnx/model.onnx")))
    packed, feeds = onnxseq.pack(source), tokens(MINILM, "token_type_ids")
    real = feeds["attention_mask"] == 1
    feeds = {name: x.astype(np.int32) if "int32" in kind else x for name, x in feeds.items()}
    assert set(product_rows(packed, feeds)) == {real.sum()}
    exact = onnxseq.Session(download(MINILM, "onnx/model.onnx"))(**tokens(MINILM, "token_type_ids"))
    before, after = (
        np.abs(onnxseq.Session(model)(**feeds) - exact)[real].mean() for model in (source, packed)
    )
    assert after < 1.1 * before + 1e-5


def test_quantised_minilm_stays_as_close_to_float32():
    feeds = tokens(MINILM, "token_type_ids")

    def embed(model):
        sums = (onnxseq.Session(model)(**feeds) * feeds["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    truth = embed(download(MINILM, "onnx/model.onnx"))
    source = download(MINILM, "onnx/model_quantized.onnx")
    packed = onnxseq.pack(source)
    assert count(packed, "Attention") == 6
    before, after = (np.linalg.norm(embed(m) - truth, axis=1).mean() for m in (source, packed))
    print(f"distance to float32: {before:.4f} before, {after:.4f} after")
    assert after < 1.1 * before  # Six sentences leave this much noise.


@pytest.mark.parametrize(
    ("repository", "head", "exporter"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "ForSequenceClassification", "dynamo"),
        ("distilbert/distilbert-base-uncased", "", "torchscript"),
        ("dslim/bert-base-NER", "ForTokenClassification", "torchscript"),
        ("sentence-transformers/all-mpnet-base-v2", "", "torchscript"),
        ("FacebookAI/roberta-base", "", "dynamo"),
    ],
)
def test_each_family(repository, head, exporter):
    import transformers

    model = getattr(transformers, f"AutoModel{head}").from_pretrained(repository)
    source, feeds = export_encoder(model, exporter), tokens(repository)
    packed = onnxseq.pack(source)
    attentions = count(packed, "Attention") + count(packed, "GeneralAttention")
    assert attentions == count(packed, "FeedForward") == model.config.num_hidden_layers
    assert_same(source, packed, feeds, feeds["attention_mask"] == 1)


@pytest.mark.parametrize(
    ("package", "file", "outcome"),
    [
        ("silero_vad", "data/silero_vad_16k_sequence.onnx", "1 LSTM"),
        ("silero_vad", "data/silero_vad.onnx", "both branches"),
        ("ddddocr", "common.onnx", "1 LSTM"),
        ("ddddocr", "common_old.onnx", "it is quantised"),
    ],
)
def test_recurrent_models_on_pypi(package, file, outcome):
    need(spec := find_spec(package), f"pip install --no-deps {package}")
    _, report = pack_and_report(Path(spec.origin).parent / file)
    assert outcome in str(report)


def test_the_embedding_example():
    lines = run_program(sys.executable, ROOT / "export" / "embeddings.py").splitlines()
    same, near, far = (float(line.split()[0]) for line in lines)
    assert same > near > far + 0.3
