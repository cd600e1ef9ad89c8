"""Small transformers of today's kinds, with random weights, from both of PyTorch's exporters."""

import functools
import warnings

import numpy as np
import torch

from support import numbers
from support.pack_sources import VOCABULARY, torchscript

WINDOW = 6
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 32,
    "initializer_range": 0.3,  # The default makes attention uniform, which would hide faults.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_CACHE = [f"{layer}.{name}" for layer in range(2) for name in ("key", "value")]
_T5 = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0}
_BART = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "init_std": 0.3,
}
_DEBERTA_V3 = {
    "relative_attention": True,
    "position_buckets": 16,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
}


class Wrapped(torch.nn.Module):
    inputs = ("input_ids", "attention_mask")

    def __init__(self, model):
        super().__init__()
        self.model = model


class Encoder(Wrapped):
    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


class LastToken(Wrapped):
    """An embedder for rows that are padded on the left."""

    def forward(self, input_ids, attention_mask):
        states = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        return torch.nn.functional.normalize(states[:, -1], dim=-1)


class Scorer(Wrapped):
    """The log likelihood of each row."""

    def forward(self, input_ids, attention_mask):
        logits = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        counts = attention_mask[:, 1:] * attention_mask[:, :-1]
        return _likelihood(logits[:, :-1], input_ids[:, 1:], counts)


class TargetScorer(Wrapped):
    inputs = (*Wrapped.inputs, "decoder_input_ids", "decoder_attention_mask")

    def forward(self, input_ids, attention_mask, decoder_input_ids, decoder_attention_mask):
        return self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
        )[0]


class Cached(Wrapped):
    """A decoder as Optimum exports it, with the keys and values of earlier steps."""

    inputs = (*Wrapped.inputs, "position_ids", *(f"past_key_values.{name}" for name in _CACHE))

    def forward(self, input_ids, attention_mask, position_ids, *past):
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(*past[2 * layer : 2 * layer + 2], layer)
        given = {"attention_mask": attention_mask, "position_ids": position_ids}
        y = self.model(input_ids=input_ids, past_key_values=cache, use_cache=True, **given)[0]
        return y, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def _likelihood(logits, targets, counts):
    return (logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0] * counts).sum(1)


#: The class in transformers, what wraps it, and its settings.
ARCHITECTURES = {
    "BERT": ("BertModel", Encoder, {}),
    "RoBERTa": ("RobertaModel", Encoder, {}),
    "MPNet": ("MPNetModel", Encoder, {}),
    "RoFormer": ("RoFormerModel", Encoder, {}),
    "ModernBERT": (
        "ModernBertModel",
        Encoder,
        {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 1},
    ),
    "DeBERTa-v3": ("DebertaV2Model", Encoder, _DEBERTA_V3),
    "T5 encoder": ("T5EncoderModel", Encoder, _T5),
    "Llama": ("LlamaModel", Encoder, _GROUPED),
    "Mistral": ("MistralModel", Encoder, _GROUPED | {"sliding_window": WINDOW}),
    "Qwen3 embedder": ("Qwen3Model", LastToken, _GROUPED),
    "Gemma 2": ("Gemma2Model", Encoder, _GROUPED | _ALTERNATING | {"attn_logit_softcapping": 2.0}),
    "Gemma 3 embedder": (
        "Gemma3TextModel",
        LastToken,
        _GROUPED | _ALTERNATING | {"num_key_value_heads": 1},
    ),
    "GPT-NeoX": ("GPTNeoXModel", Encoder, {"hidden_size": 32, "rotary_pct": 0.5}),
    "GPT-J": ("GPTJModel", Encoder, {"rotary_dim": 4}),
    "Falcon": ("FalconModel", Encoder, {}),
    "BLOOM": ("BloomModel", Encoder, {}),
    "MPT": ("MptModel", Encoder, {}),
    "Qwen3 with a cache": ("Qwen3Model", Cached, _GROUPED),
    "GPT-2 scorer": ("GPT2LMHeadModel", Scorer, {}),
    "T5 scoring targets": ("T5ForConditionalGeneration", TargetScorer, _T5),
    "BART scoring targets": ("BartForConditionalGeneration", TargetScorer, _BART),
}


def module_of(name, attention="eager", **settings):
    import transformers

    class_name, wrapper, own = ARCHITECTURES[name]
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    options = _COMMON | own | {"attn_implementation": attention} | settings
    model = kind(kind.config_class(**options))
    with torch.no_grad():
        for weight_name, weight in model.named_parameters():
            if (weight.ndim == 1 and "norm" in weight_name.lower()) or weight_name.endswith("bias"):
                weight.add_(0.1 * torch.randn_like(weight))
    return wrapper(model).eval()


def axes_of(name):
    if name.startswith(("past", "present")):
        return {0: "batch", 2: "earlier" if name.startswith("past") else "keys"}
    return {0: "batch", 1: "targets" if "decoder" in name else "steps"}


def feeds_for(names, mask, target_mask=None, past=0, seed=0):
    """The `past` steps of a cache are real in every other row."""
    rng, mask, feeds = np.random.default_rng(seed), np.asarray(mask, np.int64), {}
    for name in names:
        own = np.asarray(target_mask, np.int64) if "decoder" in name else mask
        if name.startswith("past"):
            feeds[name] = numbers(rng, (len(mask), 2, past, 8))
        elif "mask" in name:
            feeds[name] = np.hstack([np.arange(len(own))[:, None].repeat(past, 1) % 2, own])
        elif name == "position_ids":
            feeds[name] = past + np.maximum(own.cumsum(1) - 1, 0)
        else:
            feeds[name] = rng.integers(2, VOCABULARY, own.shape)
    return feeds


def export(module, exporter, opset=None):
    masks = (np.arange(n) < np.array([[n], [2], [4]]) for n in (2 * WINDOW + 1, 5))
    is_cached = isinstance(module, Cached)
    args = tuple(map(torch.from_numpy, feeds_for(module.inputs, *masks, 6 * is_cached).values()))
    axes = {name: axes_of(name) for name in module.inputs}
    outputs = {"output": axes_of(module.inputs[-1]) if module(*args)[0].ndim == 2 else {0: "batch"}}
    if is_cached:
        axes["attention_mask"] = {0: "batch", 1: "keys"}
        outputs = {name: axes_of(name) for name in ("output", *(f"present.{n}" for n in _CACHE))}
    if exporter == "torchscript":
        return torchscript(module, args, axes, outputs, opset or 17)
    shapes = tuple(axes.values())
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            module,
            args,
            dynamic_shapes=(*shapes[:3], shapes[3:]) if is_cached else shapes,
            input_names=list(axes),
            output_names=list(outputs),
            opset_version=opset,
            verbose=False,
        ).model_proto


@functools.cache
def exported(name, exporter, attention="eager", opset=None):
    return export(module_of(name, attention), exporter, opset)
