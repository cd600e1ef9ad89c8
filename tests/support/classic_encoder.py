"""BERT as it was spelled when most files were published, which onnxruntime's optimiser expects."""

import functools

import torch
from torch import nn

from support.pack_sources import VOCABULARY, torchscript

WIDTH, HEADS = 32, 2


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, x, bias):
        q, k, v = (
            y.view(*y.size()[:-1], HEADS, WIDTH // HEADS).permute(0, 2, 1, 3)
            for y in (self.query(x), self.key(x), self.value(x))
        )
        mixed = ((q @ k.transpose(-1, -2) / 4 + bias).softmax(-1) @ v).permute(0, 2, 1, 3)
        x = self.norms[0](self.mix(mixed.reshape(*mixed.size()[:-2], WIDTH)) + x)
        return self.norms[1](self.down(nn.functional.gelu(self.up(x))) + x)


class Classic(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds, self.places = (nn.Embedding(n, WIDTH) for n in (VOCABULARY, 2, 64))
        self.norm, self.layer = nn.LayerNorm(WIDTH), Layer()
        self.register_buffer("positions", torch.arange(64)[None])

    def forward(self, ids, mask, kinds):
        places = self.places(self.positions[:, : ids.size(1)])
        x = self.norm(self.words(ids) + self.kinds(kinds) + places)
        return self.layer(x, (1.0 - mask[:, None, None, :].float()) * -10000.0)


@functools.cache
def classic_encoder(batch=3):
    """A batch of 1 is fixed."""
    torch.manual_seed(0)
    model = Classic()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    axes = {0: "batch", 1: "steps"} if batch > 1 else {1: "steps"}
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), axes)
    example = (torch.ones(batch, 7, dtype=torch.int64),) * 3
    return torchscript(model, example, inputs, {"states": axes}, opset=14)
