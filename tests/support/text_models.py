"""Folders of small text models with random weights, laid out as published ones are."""

import functools
import json
import string
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxseq.text.samples import SENTENCES

WORDS = " ".join(SENTENCES).split()
HARD_TEXTS = [
    "",
    " ",
    " ".join(WORDS[i % len(WORDS)] for i in range(1000)),
    "Great 👍🏽 day 🎉, café naïve",
    "東京は日本の首都です。안녕하세요",
    "a [SEP] b\x00\tc\n",
]
TEXTS = [*HARD_TEXTS, *SENTENCES[:5]]
WIDTH, POSITIONS = 16, 96
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "DATE"]
_PIECES = [*string.ascii_letters, *string.digits, *".,?!'東京"]
_VOCABULARY = dict.fromkeys(
    [
        *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
        *_PIECES,
        *(f"##{piece}" for piece in _PIECES),
        *(word.lower() for word in WORDS if word.isalpha()),
    ]
)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def transformer_folder(folder, kind="BertModel", with_onnx=True, **settings):
    """`kind` is a class of transformers."""
    import transformers

    folder = Path(folder)
    model = _model(kind, json.dumps(settings))
    model.save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(_VOCABULARY)}
    tokenizer = transformers.BertTokenizer(vocabulary, do_lower_case=False, model_max_length=64)
    if not kind.startswith("Bert"):
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    tokenizer.save_pretrained(folder)
    if with_onnx:
        (folder / "onnx").mkdir()
        onnx.save(_exported(model), folder / "onnx" / "model.onnx")
    return folder


def with_modules(folder, *modules, **options):
    """Each module is `(class name, config)`, or that and its weights."""
    from safetensors.numpy import save_file

    entries = [("Transformer", "")]
    for number, (kind, config, *weights) in enumerate(modules, 1):
        entries.append((kind, path := f"{number}_{kind}"))
        (folder / path).mkdir()
        if config is not None:
            write_json(folder / path / "config.json", config)
        if weights:
            save_file(weights[0], folder / path / "model.safetensors")
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(entries)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 48} | options)
    return folder


def pooling(*flags, width=WIDTH, **more):
    modes = {f"pooling_mode_{flag}": True for flag in flags}
    config = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False}
    return "Pooling", config | modes | more


def dense(inputs, outputs, activation="activation.Tanh"):
    rng = np.random.default_rng(0)
    shapes = {"linear.weight": (outputs, inputs), "linear.bias": (outputs,)}
    config = {"in_features": inputs, "out_features": outputs, "bias": True}
    config["activation_function"] = f"torch.nn.modules.{activation}"
    return "Dense", config, {k: 0.2 * rng.standard_normal(s, np.float32) for k, s in shapes.items()}


def embedder_folder(folder):
    folder = with_modules(transformer_folder(folder), pooling("mean_tokens"), ("Normalize", None))
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "how long "}})
    return folder


def reranker_folder(folder):
    return transformer_folder(folder, "BertForSequenceClassification", num_labels=1)


def classifier_folder(folder):
    labels = dict(enumerate(["bad", "fair", "good"]))
    return transformer_folder(folder, "BertForSequenceClassification", id2label=labels)


def tagger_folder(folder):
    return transformer_folder(folder, "BertForTokenClassification", id2label=dict(enumerate(TAGS)))


def assert_same_entities(got, expected):
    assert any(expected)
    approximate = [
        [entity | {"score": pytest.approx(entity["score"], abs=1e-4)} for entity in entities]
        for entities in expected
    ]
    assert got == approximate


@functools.cache
def _model(kind, settings):
    import torch
    import transformers

    torch.manual_seed(0)
    options = {
        "vocab_size": len(_VOCABULARY),
        "hidden_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "max_position_embeddings": POSITIONS,
        "initializer_range": 0.3,  # The default makes attention uniform, which would hide faults.
        "pad_token_id": 0,
        "attn_implementation": "eager",
    }
    made = getattr(transformers, kind)
    model = made(made.config_class(**options | json.loads(settings))).eval()
    for weight in (weight for weight in model.parameters() if weight.ndim == 1):
        weight.data += 0.1 * torch.randn_like(weight)  # An exporter would merge equal ones.
    return model


@functools.cache
def _exported(model):
    """As Optimum names its inputs and outputs."""
    import torch

    from support.pack_sources import torchscript

    is_bert = model.config.model_type == "bert"
    names = ["input_ids", "attention_mask", "token_type_ids" if is_bert else "position_ids"]

    class Named(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            return self.model(**dict(zip(names, tensors, strict=True)), use_cache=False)[0]

    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    kind, grid = type(model).__name__, {0: "batch", 1: "steps"}
    output = {"logits" if "For" in kind else "last_hidden_state": grid}
    if kind.endswith("SequenceClassification"):
        output = {"logits": {0: "batch"}}
    args = 7 * mask, mask, 0 * mask
    return torchscript(Named().eval(), args, dict.fromkeys(names, grid), output, 17)
