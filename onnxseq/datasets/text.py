"""From text to token ids, with a Hugging Face `tokenizer.json`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np

from onnxseq.datasets.cells import Cells
from onnxseq.errors import Error
from onnxseq.extras import require

TEXT_PAIR = "text_pair"


class Tokenizer:
    """It never pads, whatever the file says. It cuts as the file says, or to `most` tokens."""

    def __init__(self, path: str, most: int | None) -> None:
        tokenizers = require("tokenizers", "text", "--tokenizer")
        try:
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_file(path)
        except Exception as error:  # It has no class of its own.
            raise Error(f"cannot read {path} as a tokenizer.json: {error}") from None
        tokenizer.no_padding()
        cutting = tokenizer.truncation or {}
        self.most = most or cutting.get("max_length")
        if self.most:
            if self.most > 2**31:
                raise Error(f"expected a limit of at most {2**31:,} tokens, got {self.most:,}")
            tokenizer.enable_truncation(**cutting | {"max_length": self.most, "stride": 0})

    def check_room(self, pairs: bool) -> None:
        special = self._tokenizer.num_special_tokens_to_add(pairs)
        if self.most and self.most <= special + pairs:
            raise Error(f"{self.most} tokens leave no room for text beside {special} special ones")

    def encode(self, texts: Sequence[str | tuple[str, ...]]) -> tuple[Cells, Cells, int]:
        """The ids, the type ids, and how many texts were cut."""
        try:
            encodings = self._tokenizer.encode_batch_fast(texts)
        except Exception as error:
            raise Error(f"the tokenizer failed: {error}") from None
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))[:, np.newaxis]
        ids = np.fromiter(chain.from_iterable(e.ids for e in encodings), np.int64)
        types = np.fromiter(chain.from_iterable(e.type_ids for e in encodings), np.int64)
        cut = sum(bool(e.overflowing) for e in encodings if len(e) == self.most)
        return Cells.of(ids, lengths), Cells.of(types, lengths), cut
