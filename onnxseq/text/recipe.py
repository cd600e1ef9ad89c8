"""Reads what a model's own files say, as sentence-transformers and transformers do."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

from onnxseq.errors import Error
from onnxseq.text.modules import Module, Normalize, Pooling, activation_named, read, read_module
from onnxseq.text.settings import MOST_TOKENS, Score, Settings, Task, parse, typed

# Their positions count from the padding id on.
_LATE_POSITIONS = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"),
    *("mpnet", "longformer", "data2vec-text", "ibert", "luke"),
}
_HEADS: dict[str, Task] = {"ForSequenceClassification": "classify", "ForTokenClassification": "tag"}
_KNOWN_OPTIONS = {
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
    *("module_output_name", "unpad_inputs"),
}
_T = TypeVar("_T")


@dataclass
class _Entry:
    type: str
    path: str = ""


@dataclass
class _Config:
    model_type: str = ""
    architectures: list[str] | None = None
    vocab_size: int | None = None
    pad_token_id: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    is_causal: bool = True
    id2label: dict[int, str] | None = None
    num_labels: int = 2
    problem_type: str | None = None
    sentence_transformers: dict[str, Any] = field(default_factory=dict)
    sbert_ce_default_activation_function: str | None = None


@dataclass
class _TokenizerConfig:
    model_max_length: float | None = None
    max_len: float | None = None
    truncation_side: str = "right"
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None


@dataclass
class _TransformerOptions:
    max_seq_length: int | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass
class _SentenceConfig:
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None


class Recipe:
    def __init__(self, root: Path) -> None:
        entries = _optional(root / "modules.json", list[_Entry], [])
        self._sentence = _optional(root / "config_sentence_transformers.json", _SentenceConfig, {})
        if self._sentence.model_type not in ("SentenceTransformer", "CrossEncoder"):
            raise Error(f"the model is a {self._sentence.model_type}, which onnxseq does not run")
        if entries and _kind(entries[0]) != "Transformer":
            raise Error(f"the model starts with {entries[0].type}, which onnxseq does not know")
        #: Where the transformer's own files are.
        self.folder = _within(root, entries[0].path) if entries else root
        self.modules: list[Module] = [
            read_module(_kind(entry), _within(root, entry.path)) for entry in entries[1:]
        ]
        self._config = config = read(self.folder / "config.json", _Config)
        self._tokenizing = _optional(self.folder / "tokenizer_config.json", _TokenizerConfig, {})
        self._options = _transformer_options(self.folder)
        architecture = (config.architectures or [""])[0]
        heads = [task for ending, task in _HEADS.items() if architecture.endswith(ending)]
        self.task: Task = heads[0] if heads and not self.modules else "embed"
        if self.task == "embed" and not self.modules:
            is_decoder = architecture.endswith("ForCausalLM") and config.is_causal
            self.modules = [Pooling(["lasttoken" if is_decoder else "mean"])]
        if sum(isinstance(module, Pooling) for module in self.modules) != (self.task == "embed"):
            raise Error("expected one Pooling among the model's modules")
        if self.modules and not isinstance(self.modules[0], Pooling):
            raise Error(f"expected Pooling after the transformer, got {entries[1].type}")
        if self.task == "embed" and self._sentence.model_type == "CrossEncoder":
            raise Error("the model is a CrossEncoder without a classification head")

    @property
    def first_position(self) -> int:
        config = self._config
        pad_id = 1 if config.pad_token_id is None else config.pad_token_id
        return pad_id + 1 if config.model_type in _LATE_POSITIONS else 0

    def settings(self, tokenizer: str) -> Settings:
        config, sentence, own = self._config, self._sentence, self._tokenizing
        positions = max(config.max_position_embeddings or config.n_positions or 0, 0)
        capacity = min(positions - self.first_position if positions else MOST_TOKENS, MOST_TOKENS)
        limit = self._options.max_seq_length or own.model_max_length or own.max_len or capacity
        prompts = {name: text or "" for name, text in sentence.prompts.items()}
        model = json.loads(tokenizer)["model"]
        unknown = None if model.get("unk_id") is None else model["vocab"][model["unk_id"]][0]
        labels = [] if self.task == "embed" else self._labels()
        return Settings(
            self.task,
            max_tokens=int(min(limit, capacity)),
            capacity=capacity,
            vocabulary=config.vocab_size or len(model["vocab"]),
            pad_id=max(config.pad_token_id or 0, 0),
            unknown_token=model.get("unk_token", unknown),
            prompts=prompts,
            default_prompt=prompts.get(sentence.default_prompt_name or ""),
            pools_prompt=all(m.include_prompt for m in self.modules if isinstance(m, Pooling)),
            normalize=any(isinstance(module, Normalize) for module in self.modules[-1:]),
            dimensions=sentence.truncate_dim,
            labels=labels,
            rerank_activation=self._rerank_activation(len(labels)),
            classify_activation=self._classify_activation(len(labels)),
        )

    def adjusted(self, content: str | bytes) -> str:
        """A tokenizer.json, with what the model's other files change in it."""
        tokenizer, own = parse(content, dict[str, Any], "tokenizer.json"), self._tokenizing
        normalizer = typed(tokenizer.get("normalizer") or {}, dict[str, Any], "tokenizer.json")
        if normalizer.get("type") == "BertNormalizer":
            options = {
                "lowercase": own.do_lower_case,
                "strip_accents": own.strip_accents,
                "handle_chinese_chars": own.tokenize_chinese_chars,
            }
            normalizer |= {name: value for name, value in options.items() if value is not None}
        if self._options.do_lower_case:
            steps = [{"type": "Lowercase"}, *filter(None, [normalizer])]
            normalizer = {"type": "Sequence", "normalizers": steps}
        cutting = {"max_length": MOST_TOKENS, "strategy": "LongestFirst", "stride": 0}
        cutting["direction"] = own.truncation_side.capitalize()
        return json.dumps(tokenizer | {"normalizer": normalizer or None, "truncation": cutting})

    def _labels(self) -> list[str]:
        config = self._config
        named = config.id2label or {i: f"LABEL_{i}" for i in range(min(config.num_labels, 2**20))}
        if sorted(named) != list(range(len(named))):
            raise Error("expected config.json's id2label to count from 0, without gaps")
        return [named[number] for number in range(len(named))]

    def _rerank_activation(self, labels: int) -> Score:
        named = (
            self._sentence.activation_fn
            or self._config.sentence_transformers.get("activation_fn")
            or self._config.sbert_ce_default_activation_function
        )
        if named and self.task == "classify":
            return activation_named(str(named), get_args(Score))
        return "Sigmoid" if labels == 1 else "Identity"

    def _classify_activation(self, labels: int) -> Score:
        problem = self._config.problem_type if self.task == "classify" else None
        if problem == "regression":
            return "Identity"
        is_each = problem == "multi_label_classification" or (self.task, labels) == ("classify", 1)
        return "Sigmoid" if is_each else "Softmax"


def _transformer_options(folder: Path) -> _TransformerOptions:
    path = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    stored = _optional(path, dict[str, Any], {})
    options = typed(stored, _TransformerOptions, path)
    unknown = [name for name, value in stored.items() if value and name not in _KNOWN_OPTIONS]
    unknown += [f"the modality {name}" for name in options.modality_config if name != "text"]
    if options.transformer_task not in ("feature-extraction", "sequence-classification"):
        unknown.append(f"the task {options.transformer_task}")
    taken = options.modality_config.get("text", {}).get("method_output_name", "logits")
    if taken not in ("last_hidden_state", "logits"):
        unknown.append(f"the output {taken}")
    if unknown:
        raise Error(f"{path.name} has {unknown[0]}, which onnxseq does not know")
    return options


def _optional(path: Path, kind: type[_T], empty: object) -> _T:
    return read(path, kind) if path.exists() else typed(empty, kind, path)


def _kind(entry: _Entry) -> str:
    """Its class has moved between packages. One from the repository's code keeps its whole name."""
    is_standard = entry.type.startswith("sentence_transformers.")
    return entry.type.rpartition(".")[2] if is_standard else entry.type


def _within(root: Path, path: str) -> Path:
    if Path(path).anchor or ".." in Path(path).parts or "\0" in path:
        raise Error(f"modules.json names {path}, outside the model's folder")
    return root / path
