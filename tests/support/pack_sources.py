"""Small models, as PyTorch's two exporters write them, for `pack` to work on."""

import functools
import io
import warnings

import numpy as np
import onnx
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

VOCABULARY = 50


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return tuple(self.model(input_ids=input_ids, attention_mask=attention_mask).values())


class Tagger(torch.nn.Module):
    def __init__(self, cell="LSTM", words=VOCABULARY, width=8, batch_first=True, **options):
        super().__init__()
        self.embed = torch.nn.Embedding(words, width)
        self.rnn = getattr(torch.nn, cell)(width, width, batch_first=batch_first, **options)
        self.tag = torch.nn.Linear(width * (1 + self.rnn.bidirectional), 17)

    def forward(self, ids, lengths):
        first = self.rnn.batch_first
        steps = pack_padded_sequence(self.embed(ids), lengths, first, enforce_sorted=False)
        steps, state = self.rnn(steps)
        final = state[0] if isinstance(state, tuple) else state
        return self.tag(pad_packed_sequence(steps, first)[0]), final


def torchscript(module, args, axes, outputs, opset=17):
    """`axes` and `outputs` map each name to its dynamic axes."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            args,
            file,
            dynamo=False,
            opset_version=opset,
            input_names=list(axes),
            output_names=list(outputs),
            dynamic_axes=axes | outputs,
        )
    return onnx.load_from_string(file.getvalue())


def export_tagger(tagger, with_state=True):
    axes = {0: "batch", 1: "steps"} if tagger.rnn.batch_first else {0: "steps", 1: "batch"}
    model = torchscript(
        tagger,
        (torch.ones(3, 3, dtype=torch.int64), torch.tensor([2, 3, 1])),
        {"ids": axes, "lengths": {0: "batch"}},
        {"tags": axes | {int(tagger.rnn.batch_first): "longest"}, "state": {1: "batch"}},
    )
    return (
        model
        if with_state
        else onnx.utils.Extractor(model).extract_model(["ids", "lengths"], ["tags"])
    )


def export_encoder(model, exporter, opset=None):
    module = Encoder(model).eval()
    args = (torch.full((3, 7), 5), (torch.arange(7) < torch.tensor([[7], [2], [4]])).long())
    axes = {0: "batch", 1: "steps"}
    results = {
        f"output{i}": axes if y.ndim == 3 else {0: "batch"} for i, y in enumerate(module(*args))
    }
    if exporter == "torchscript":
        inputs = {"input_ids": axes, "attention_mask": axes}
        return torchscript(module, args, inputs, results, opset or 17)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            module,
            args,
            dynamic_shapes=(axes, axes),
            output_names=list(results),
            opset_version=opset,
            verbose=False,
        ).model_proto


@functools.cache
def tiny_encoder(family, exporter, attention="eager", head="Model", opset=None):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCABULARY,
        hidden_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,  # The default makes attention uniform, which would hide faults.
        attn_implementation=attention,
        **{"hidden_dim" if family == "DistilBert" else "intermediate_size": 32},
    )
    model = getattr(transformers, family + head)(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight.normal_(std=0.1)
    return export_encoder(model, exporter, opset)


def token_feeds(mask, seed=0):
    mask = np.asarray(mask, np.int64)
    ids = np.random.default_rng(seed).integers(2, VOCABULARY, mask.shape)
    return {"input_ids": ids, "attention_mask": mask}
