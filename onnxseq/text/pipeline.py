"""The steps between texts and results, which `TextModel` takes in turn and a server apart."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxseq.errors import Error, InputError
from onnxseq.files import PathLike, stamp
from onnxseq.runtime.backends.options import check_threads
from onnxseq.text.engine import Engine
from onnxseq.text.locating import locate
from onnxseq.text.long_texts import Text
from onnxseq.text.settings import Task
from onnxseq.text.tokenizer import Tokenizer, Tokens

_USES = {"embed": "embed", "classify": "classify and rerank", "tag": "tag"}


class Pipeline:
    def __init__(
        self,
        source: PathLike,
        int8: bool = False,
        threads: int | None = None,
        revision: str | None = None,
        max_tokens: int | None = None,
    ) -> None:
        check_threads(threads)
        max_tokens = None if max_tokens is None else positive(max_tokens, "max_tokens")
        self.path = locate(source, int8, revision)
        self._stamp, self.threads = stamp(self.path), threads
        self.engine = Engine(self.path, threads)
        own = self.engine.settings
        self.settings = replace(own, max_tokens=max_tokens or own.max_tokens)
        self.tokenizer = self._tokenizer(None)
        self.tokenizer.check_room(pairs=False)

    @cached_property
    def width(self) -> int:
        """Of the model's vectors."""
        return len(self.engine.run(*self.tokenizer.encode([""])[:2])[0])

    def expect(self, task: Task, verb: str) -> None:
        if self.settings.task != task:
            raise InputError(f"this model cannot {verb}: it can {_USES[self.settings.task]}")

    def unchanged_path(self) -> Path:
        if stamp(self.path) != self._stamp:
            raise Error(f"{self.path} has changed since the model was loaded")
        return self.path

    def prompt(self, text: str | None, name: str | None) -> str:
        prompts = self.settings.prompts
        if text is not None and name is not None:
            raise InputError("expected a prompt or a prompt_name, got both")
        if not isinstance(given := name if text is None else text, str | None):
            raise InputError(f"expected a prompt that is a str, got {type(given).__name__}")
        if name is None:
            return (self.settings.default_prompt or "") if text is None else text
        # sentence-transformers gives every model these two, empty unless it has its own.
        if name not in prompts and name not in ("query", "document"):
            known = ", ".join({"query": "", "document": ""} | prompts)
            raise InputError(f"expected a prompt_name of {known}, got {name!r}")
        return prompts.get(name, "")

    def unpooled_tokens(self, prompt: str) -> int:
        """How many of each text's first tokens the pooling leaves out."""
        if self.settings.pools_prompt or not prompt:
            return 0
        ids, bare = self.tokenizer.encode([prompt, ""]).ids
        return len(ids) - int(len(bare) > 0 and ids[-1] == bare[-1])

    def dimensions(self, asked: int | None) -> int | None:
        if asked is None:
            return self.settings.dimensions
        if positive(asked, "dimensions") > self.width:
            raise InputError(f"expected dimensions from 1 to {self.width}, got {asked}")
        return asked

    def encode(self, texts: Sequence[Text], prompt: str = "", keep_end: bool = False) -> Tokens:
        tokenizer = self._keeping_the_end if keep_end else self.tokenizer
        if not all(isinstance(text, str) for text in texts):
            tokenizer.check_room(pairs=True)
        if prompt:
            texts = [prompt + t if isinstance(t, str) else (prompt + t[0], t[1]) for t in texts]
        tokens = tokenizer.encode(texts)
        if self.settings.task == "classify" and not tokens.ids.lengths.all():
            raise InputError("expected a text with at least one token, got an empty one")
        return tokens

    @cached_property
    def _keeping_the_end(self) -> Tokenizer:
        return self._tokenizer("left")

    def _tokenizer(self, direction: str | None) -> Tokenizer:
        name = f"the tokenizer in {self.path}"
        return Tokenizer(self.engine.tokenizer, self.settings.max_tokens, direction, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (
            self.unchanged_path(),
            False,
            self.threads,
            None,
            self.settings.max_tokens,
        )


def positive(number: Any, name: str) -> int:
    if isinstance(number, bool) or not isinstance(number, int | np.integer) or number < 1:
        raise InputError(f"expected {name} to be a positive whole number, got {number!r}")
    return operator.index(number)
