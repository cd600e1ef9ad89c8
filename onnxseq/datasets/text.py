"""From text to token ids, with a Hugging Face `tokenizer.json`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from onnxseq.batching.cells import Cells
from onnxseq.errors import Error
from onnxseq.extras import require

TEXT_PAIR = "text_pair"

Texts = Sequence[str | tuple[str, ...]]


class Tokenizer:
    """It never pads, whatever the file says. It cuts as the file says, or to `most` tokens."""

    def __init__(self, path: str, most: int | None) -> None:
        tokenizers = require("tokenizers", "text", "--tokenizer")
        if most and most > 2**31:
            raise Error(f"expected a limit of at most {2**31:,} tokens, got {most:,}")
        engine = _Compiled if hasattr(tokenizers, "CompiledTokenizer") else _Classic
        try:
            self._engine = engine(tokenizers, path, most)
        except Exception as error:  # It has no class of its own.
            raise Error(f"cannot read {path} as a tokenizer.json: {error}") from None
        self.most = self._engine.most

    def check_room(self, pairs: bool) -> None:
        special = self._engine.count_special(pairs)
        if self.most and self.most <= special + pairs:
            raise Error(f"{self.most} tokens leave no room for text beside {special} special ones")

    def encode(self, texts: Texts) -> tuple[Cells, Cells, int]:
        """The ids, the type ids, and how many texts were cut."""
        try:
            encodings, cut = self._engine.encode(texts)
        except Exception as error:
            raise Error(f"the tokenizer failed: {error}") from None
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        ids = np.fromiter(chain.from_iterable(e.ids for e in encodings), np.int64)
        types = np.fromiter(chain.from_iterable(e.type_ids for e in encodings), np.int64)
        return Cells.ragged(ids, lengths), Cells.ragged(types, lengths), cut


class _Compiled:
    """tokenizers from 1.0 on."""

    def __init__(self, tokenizers: Any, path: str, most: int | None) -> None:
        tokenizer = tokenizers.Tokenizer.from_file(path)
        tokenizer.padding, own = None, tokenizer.truncation
        if most:
            how = {"strategy": own.strategy, "direction": own.direction} if own else {}
            tokenizer.truncation = tokenizers.Truncation(max_length=most, **how)
        self.most: int | None = most or (own.max_length if own else None)
        self._tokenizer = tokenizer.compile()

    def count_special(self, pairs: bool) -> int:
        return len(self._tokenizer.encode(("", "") if pairs else "", truncation=None))

    def encode(self, texts: Texts) -> tuple[list[Any], int]:
        encodings = self._tokenizer.encode_batch(texts)
        full = [text for text, e in zip(texts, encodings, strict=True) if len(e) == self.most]
        whole = self._tokenizer.encode_batch(full, truncation=None)
        return encodings, sum(len(e) != self.most for e in whole)


class _Classic:
    """tokenizers before 1.0."""

    def __init__(self, tokenizers: Any, path: str, most: int | None) -> None:
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_file(path)
        tokenizer.no_padding()
        cutting = tokenizer.truncation or {}
        self.most: int | None = most or cutting.get("max_length")
        if self.most:
            tokenizer.enable_truncation(**cutting | {"max_length": self.most, "stride": 0})

    def count_special(self, pairs: bool) -> int:
        return self._tokenizer.num_special_tokens_to_add(pairs)

    def encode(self, texts: Texts) -> tuple[list[Any], int]:
        encodings = self._tokenizer.encode_batch_fast(texts)
        return encodings, sum(bool(e.overflowing) for e in encodings if len(e) == self.most)
