"""From text to token ids, with a Hugging Face `tokenizer.json`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxseq.errors import Error, InputError
from onnxseq.extras import require
from onnxseq.files import PathLike
from onnxseq.ragged import Ragged, unchecked
from onnxseq.text.long_texts import Shortener, Text

TEXT_PAIR = "text_pair"


class Tokens(NamedTuple):
    ids: Ragged
    types: Ragged
    cut: int  # how many of the texts were


class Word(NamedTuple):
    """A token that stands for some of the text."""

    step: int
    token: str
    start: int
    end: int


class Tokenizer:
    """It never pads, whatever the file says. It cuts as the file says, or to `most` tokens."""

    def __init__(
        self, content: str, most: int | None, direction: str | None = None, name: object = "it"
    ) -> None:
        tokenizers = require("tokenizers", "text", "Reading text")
        if most and most > 2**31:
            raise Error(f"expected a limit of at most {2**31:,} tokens, got {most:,}")
        engine = _Compiled if hasattr(tokenizers, "CompiledTokenizer") else _Classic
        try:
            self._engine = engine(tokenizers, content, most, direction)
        except Exception as error:  # It has no class of its own.
            raise Error(f"cannot read {name} as a tokenizer.json: {error}") from None
        self.most = self._engine.most

    @classmethod
    def from_file(cls, path: PathLike, most: int | None) -> Tokenizer:
        try:
            return cls(Path(path).read_text("utf-8-sig"), most, name=path)
        except (OSError, UnicodeError) as error:
            raise Error(f"cannot read {path} as a tokenizer.json: {error}") from None

    def check_room(self, pairs: bool) -> None:
        special = self._engine.count_special(pairs)
        if self.most and self.most <= special + pairs:
            raise InputError(
                f"{self.most} tokens leave no room for text beside {special} special ones"
            )

    def encode(self, texts: Sequence[Text]) -> Tokens:
        return self._encode(texts, offsets=False)[0]

    def encode_words(self, texts: Sequence[Text]) -> tuple[Tokens, list[list[Word]]]:
        if isinstance(self._engine, _Compiled):
            raise Error("tokenizers 1.0 gives no character spans: pip install 'tokenizers<1'")
        tokens, encodings, kept = self._encode(texts, offsets=True)
        from_the_end = self._engine.direction == "left"
        dropped = [(len(a) - len(b)) * from_the_end for a, b in zip(texts, kept, strict=True)]
        return tokens, list(map(_words, encodings, dropped))

    def join(self, tokens: list[str]) -> str:
        decoder = self._engine.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(tokens)

    def _encode(
        self, texts: Sequence[Text], offsets: bool
    ) -> tuple[Tokens, list[Any], Sequence[Text]]:
        engine = self._engine
        try:
            if self.most:
                texts = list(map(Shortener(engine.count, self.most, engine.direction), texts))
            encodings, cut = engine.encode(texts, offsets)
        except Exception as error:
            raise InputError(f"the tokenizer failed: {_why(texts, error)}") from None
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        ids = np.fromiter(chain.from_iterable(e.ids for e in encodings), np.int64)
        types = np.fromiter(chain.from_iterable(e.type_ids for e in encodings), np.int64)
        return Tokens(unchecked(ids, lengths), unchecked(types, lengths), cut), encodings, texts


def _words(encoding: Any, dropped: int) -> list[Word]:
    parts = zip(encoding.tokens, encoding.offsets, encoding.special_tokens_mask, strict=True)
    return [
        Word(step, token, start + dropped, end + dropped)
        for step, (token, (start, end), is_special) in enumerate(parts)
        if not is_special
    ]


def _why(texts: Sequence[Text], error: Exception) -> object:
    """Its own message for half of a surrogate pair speaks of types."""
    try:
        for text in texts:
            "".join([text] if isinstance(text, str) else text).encode()
    except UnicodeEncodeError as bad:
        return f"a text holds {bad.object[bad.start]!r}, which is not a character"
    return error


class _Compiled:
    """tokenizers from 1.0 on."""

    def __init__(
        self, tokenizers: Any, content: str, most: int | None, direction: str | None
    ) -> None:
        tokenizer = tokenizers.Tokenizer.from_str(content)
        tokenizer.padding, own = None, tokenizer.truncation
        self.most: int | None = most or (own.max_length if own else None)
        self.direction = direction or (own.direction if own else "right")
        if self.most:
            strategy = own.strategy if own else "longest_first"
            tokenizer.truncation = tokenizers.Truncation(self.most, strategy, self.direction)
        self._tokenizer, self.decoder = tokenizer.compile(), tokenizer.decoder

    def count_special(self, pairs: bool) -> int:
        return len(self._tokenizer.encode(("", "") if pairs else "", truncation=None))

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, truncation=None))

    def encode(self, texts: Sequence[Text], offsets: bool) -> tuple[list[Any], int]:
        encodings = self._tokenizer.encode_batch(texts)
        full = [text for text, e in zip(texts, encodings, strict=True) if len(e) == self.most]
        whole = self._tokenizer.encode_batch(full, truncation=None)
        return encodings, sum(len(e) != self.most for e in whole)


class _Classic:
    """tokenizers before 1.0."""

    def __init__(
        self, tokenizers: Any, content: str, most: int | None, direction: str | None
    ) -> None:
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(content)
        tokenizer.no_padding()
        own = tokenizer.truncation or {}
        self.most: int | None = most or own.get("max_length")
        self.direction = direction or own.get("direction", "right")
        self._strategy = own.get("strategy", "longest_first")
        if self.most:
            tokenizer.enable_truncation(
                self.most, strategy=self._strategy, direction=self.direction
            )
        self.decoder = tokenizer.decoder

    def count_special(self, pairs: bool) -> int:
        return self._tokenizer.num_special_tokens_to_add(pairs)

    def count(self, text: str) -> int:
        placed = ("", text) if self._strategy == "only_second" else text
        [encoding] = self._tokenizer.encode_batch_fast([placed], add_special_tokens=False)
        return len(encoding) + sum(map(len, encoding.overflowing))

    def encode(self, texts: Sequence[Text], offsets: bool) -> tuple[list[Any], int]:
        tokenizer = self._tokenizer
        encodings = (tokenizer.encode_batch if offsets else tokenizer.encode_batch_fast)(texts)
        return encodings, sum(bool(e.overflowing) for e in encodings if len(e) == self.most)
