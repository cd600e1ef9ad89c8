"""What a text model's file says of itself, beside its graph and its tokenizer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeVar

from onnxseq.errors import Error
from onnxseq.extras import require

SETTINGS_KEY, TOKENIZER_KEY = "onnxseq.text", "onnxseq.tokenizer"
FORMAT_VERSION = 1
MOST_TOKENS = 2**17  # of one text

IDS, MASK, TYPES, PROMPT_TOKENS = "input_ids", "attention_mask", "token_type_ids", "prompt_tokens"
# A graph's first output is what the model means, and its second the same before the last step.
EMBEDDING, UNNORMALIZED, SCORES, LOGITS = "sentence_embedding", "unnormalized", "scores", "logits"

Task = Literal["embed", "classify", "tag"]  # A reranker classifies pairs.
Score = Literal["Identity", "Sigmoid", "Softmax", "Tanh"]  # how logits become scores
_T = TypeVar("_T")


@dataclass(frozen=True)
class Settings:
    task: Task
    max_tokens: int
    capacity: int  # the tokens that it has positions for
    vocabulary: int
    pad_id: int
    unknown_token: str | None = None
    runs_alone: bool = False  # since its rows affect each other
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    normalize: bool = False
    dimensions: int | None = None
    labels: list[str] = field(default_factory=list)
    rerank_activation: Score = "Identity"
    classify_activation: Score = "Softmax"

    def __post_init__(self) -> None:
        if not 0 < self.max_tokens <= self.capacity <= MOST_TOKENS:
            raise Error(f"expected max_tokens from 1 to {self.capacity:,}, got {self.max_tokens:,}")
        if not 0 <= self.pad_id < self.vocabulary < 2**31:
            raise Error(f"expected a padding id below {self.vocabulary:,}, got {self.pad_id:,}")

    @classmethod
    def of(cls, metadata: Mapping[str, str], name: object) -> Settings:
        if SETTINGS_KEY not in metadata or TOKENIZER_KEY not in metadata:
            raise Error(
                f"{name} has no tokenizer in it. Give the model's name or folder, or a file that "
                "`onnxseq export NAME` wrote"
            )
        what = f"the {SETTINGS_KEY} metadata of {name}"
        stored = parse(metadata[SETTINGS_KEY], dict[str, Any], what)
        if (version := stored.get("version")) != FORMAT_VERSION:
            raise Error(f"{name} has text format {version!r}, which needs a newer onnxseq")
        return typed(stored, cls, what)

    def metadata(self, tokenizer: str) -> dict[str, str]:
        """The tokenizer is set to cut as we do and not to pad, for those who take it out."""
        parsed = json.loads(tokenizer)
        direction = (parsed.get("truncation") or {}).get("direction", "Right")
        cutting = {"direction": direction, "strategy": "LongestFirst", "stride": 0}
        parsed |= {"truncation": cutting | {"max_length": self.max_tokens}, "padding": None}
        return {
            SETTINGS_KEY: json.dumps({"version": FORMAT_VERSION} | asdict(self)),
            TOKENIZER_KEY: json.dumps(parsed, ensure_ascii=False, separators=(",", ":")),
        }


def parse(content: str | bytes, kind: type[_T], what: object) -> _T:
    try:
        return typed(json.loads(content), kind, what)
    except (ValueError, RecursionError) as error:
        raise Error(f"cannot read {what} as JSON: {error}") from None


def typed(data: object, kind: type[_T], what: object) -> _T:
    """Entries that a dataclass has no field for are left out."""
    msgspec = require("msgspec", "text", "TextModel")
    try:
        return msgspec.convert(data, kind, strict=False)
    except msgspec.ValidationError as error:
        raise Error(f"cannot use {what}: {error}") from None
