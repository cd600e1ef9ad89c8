"""Published models, by name and with no options, against the libraries that they were made for."""

import numpy as np
import pytest
from support import assert_close
from support.text_models import HARD_TEXTS, assert_same_entities

import onnxseq

pytestmark = pytest.mark.downloads
TEXTS = [
    *HARD_TEXTS,
    "Ada Lovelace wrote to Charles Babbage from London, and the Royal Society replied at once.",
    "The food was cold and nobody apologised.",
    "Grüße aus Köln, où l'on parle allemand. Привет из Москвы!",
]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_embed(name):
    from sentence_transformers import SentenceTransformer

    ours, theirs = onnxseq.TextModel(name), SentenceTransformer(name)
    expected = theirs.encode(TEXTS)
    assert_close(ours.embed(TEXTS), expected, 1e-4)
    assert ours.embed([]).shape == (0, expected.shape[1])
    quantised = onnxseq.TextModel(name, int8=True).embed(TEXTS, normalize=True)
    assert ((quantised * expected).sum(1) / np.linalg.norm(expected, axis=1)).min() > 0.99


def test_rerank():
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    ours, theirs = onnxseq.TextModel(name), CrossEncoder(name)
    for query in ("Who wrote to Babbage?", "", max(TEXTS, key=len)):
        assert_close(ours.rerank(query, TEXTS), theirs.predict([(query, t) for t in TEXTS]), 1e-4)
    assert ours.rerank("Who?", []).shape == (0,)


def test_classify():
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ours, theirs = onnxseq.TextModel(name), pipeline("text-classification", name, truncation=True)
    for got, expected in zip(ours.classify(TEXTS), theirs(TEXTS), strict=True):
        assert got["label"] == expected["label"]
        assert got["score"] == pytest.approx(expected["score"], abs=1e-4)
    assert ours.classify([]) == []


def test_tag():
    from transformers import pipeline

    name = "dslim/bert-base-NER"
    ours, theirs = onnxseq.TextModel(name), pipeline("ner", name, aggregation_strategy="simple")
    assert_same_entities(ours.tag(TEXTS), theirs(TEXTS))
    assert ours.tag([]) == []
