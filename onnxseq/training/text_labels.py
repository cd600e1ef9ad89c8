"""Class numbers, from labels and entities in the form that a `TextModel` gives them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxseq.errors import InputError
from onnxseq.text.tokenizer import Tokenizer

NO_LABEL = -100  # of special tokens and padding
_ENTITY = "(start, end, group), or a dict with start, end and entity_group"


def class_numbers(labels: Sequence[str], given: Any) -> Any:
    """Each of `given` is a label's name or its number."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"expected a list of labels, got {type(given).__name__}")
    listed = given.to_pylist() if hasattr(given, "to_pylist") else given
    return [_number(labels, y) if isinstance(y, str) else y for y in listed]


def token_labels(
    tokenizer: Tokenizer, labels: Sequence[str], texts: Sequence[str], entities: Any
) -> list[np.ndarray]:
    """A token is in the entity that it overlaps, or is `O`. The first is B-, if there is one."""
    if not isinstance(entities, Sequence | np.ndarray) or len(entities) != len(texts):
        raise InputError(f"expected a list of entities for each of the {len(texts)} texts")
    tokens, words = tokenizer.encode_words(texts)
    rows = [np.full(length, NO_LABEL) for length in tokens.ids.lengths]
    for index, (text, row, own) in enumerate(zip(texts, rows, words, strict=True)):
        spans, at, last = _spans(entities[index], text, index), 0, None
        for word in own:
            while at < len(spans) and spans[at][1] <= word.start:
                at += 1
            if at == len(spans) or word.end <= spans[at][0]:
                row[word.step] = _number(labels, "O")
                continue
            group = spans[at][2]
            names = [f"B-{group}"] * (at != last) + [f"I-{group}"]
            row[word.step] = _number(labels, next((n for n in names if n in labels), group))
            last = at
    return rows


def _spans(entities: Any, text: str, index: int) -> list[tuple[int, int, str]]:
    try:
        given = [
            (e["start"], e["end"], e["entity_group"]) if isinstance(e, Mapping) else e
            for e in entities
        ]
        spans = sorted(
            (start.__index__(), end.__index__(), str(group)) for start, end, group in given
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"text {index}: expected each entity as {_ENTITY}") from None
    reached = 0
    for start, end, _ in spans:
        if not reached <= start < end <= len(text):
            raise InputError(
                f"text {index}: expected entities that lie within its {len(text)} characters and "
                f"do not overlap, got one from {start} to {end}"
            )
        reached = end
    return spans


def _number(labels: Sequence[str], name: str) -> int:
    if name not in labels:
        raise InputError(f"expected a label of {', '.join(labels)}, got {name!r}")
    return labels.index(name)
