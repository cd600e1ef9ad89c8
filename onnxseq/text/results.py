"""From what the graph gives to vectors, scores, labels and entities."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxseq.text.settings import Score, Settings
from onnxseq.text.tokenizer import Tokenizer, Word


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


SCORES: dict[Score, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Softmax": _softmax,
    "Tanh": np.tanh,
}


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt((vectors * vectors).sum(-1, keepdims=True)), 1e-12)


def labelled(scores: np.ndarray, labels: Sequence[str]) -> dict[str, Any]:
    """The best label, and all of them from the best down."""
    order, numbers = np.argsort(-scores, kind="stable").tolist(), scores.tolist()
    best = {"label": labels[order[0]], "score": numbers[order[0]]}
    return best | {"scores": {labels[i]: numbers[i] for i in order}}


def entities(
    text: str, words: Sequence[Word], logits: np.ndarray, settings: Settings, tokenizer: Tokenizer
) -> list[dict[str, Any]]:
    """Each run of tokens of one kind, which a label with B- starts anew. O is no entity."""
    scores = _softmax(logits)
    best = scores.argmax(1).tolist()
    runs: list[tuple[str, list[Word]]] = []
    last = None
    for word in words:
        label = settings.labels[best[word.step]]
        kind = label[2:] if label.startswith(("B-", "I-")) else label
        if kind != last or label.startswith("B-"):
            runs.append((label.split("-", 1)[-1], []))
        runs[-1][1].append(word)
        last = kind

    def spelled(word: Word) -> str:
        return text[word.start : word.end] if word.token == settings.unknown_token else word.token

    return [
        {
            "entity_group": group,
            "score": float(scores[[word.step for word in run]].max(1).mean()),
            "word": tokenizer.join(list(map(spelled, run))),
            "start": run[0].start,
            "end": run[-1].end,
        }
        for group, run in runs
        if group != "O"
    ]
