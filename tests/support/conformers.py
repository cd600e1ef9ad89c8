"""Speech encoders, with the parts that the usual toolkits spell differently as options."""

import math
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from support.pack_sources import torchscript

LONGEST = 1200  # frames after subsampling, for which there are positions


def mask_of(lengths, steps):
    return torch.arange(steps) < lengths[:, None]


def sinusoids(positions, width):
    angles = positions[:, None] * torch.exp(torch.arange(0, width, 2) * -math.log(1e4) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[None]


class Subsampling(nn.Module):
    """To a quarter. `how` is "valid", "padded", or "masked", which also wipes the padding."""

    def __init__(self, bands, width, how):
        super().__init__()
        self.how, self.margin = how, int(how != "valid")
        self.convs = nn.ModuleList(nn.Conv2d(n, width, 3, 2, self.margin) for n in (1, width))
        self.out = nn.Linear(width * self.shortened(self.shortened(bands)), width)

    def shortened(self, lengths):
        return (lengths + 2 * self.margin - 1) // 2

    def forward(self, x, lengths):
        x = x[:, None]
        for conv in self.convs:
            if self.how == "masked":
                x = x * mask_of(lengths, x.size(2))[:, None, :, None]
            x, lengths = conv(x).relu(), self.shortened(lengths)
        batch, channels, steps, bands = x.size()
        return self.out(x.transpose(1, 2).reshape(batch, steps, channels * bands)), lengths


class Attention(nn.Module):
    """`how` says in which way positions enter the scores."""

    def __init__(self, width, heads, how):
        super().__init__()
        self.heads, self.size, self.how = heads, width // heads, how
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.position = nn.Linear(width, width, bias=False)
        self.u, self.w = (nn.Parameter(torch.randn(heads, self.size)) for _ in range(2))
        self.distances = nn.Embedding(9, self.size)

    def forward(self, x, table, real):
        batch, steps, _ = x.size()
        q, k, v = (f(x).view(batch, -1, self.heads, self.size) for f in (self.q, self.k, self.v))
        k, v, shut = k.transpose(1, 2), v.transpose(1, 2), ~real[:, None, None]
        first, second = ((q + bias).transpose(1, 2) for bias in (self.u, self.w))
        more = self.by_position(first, second, table, steps) if self.how != "none" else 0
        if self.how == "as a mask":
            bias = (more * self.size**-0.5).masked_fill(shut, -math.inf)
            y = F.scaled_dot_product_attention(first, k, v, bias)
        elif self.how == "padded":
            shut = ~(real[:, None] & real[:, :, None])[:, None]
            scores = (first @ k.transpose(2, 3) + more) / math.sqrt(self.size)
            y = scores.masked_fill(shut, -1e4).softmax(-1).masked_fill(shut, 0) @ v
        else:
            scores = (first @ k.transpose(2, 3) + more) / math.sqrt(self.size)
            y = scores.masked_fill(shut, torch.finfo(torch.float32).min).softmax(-1) @ v
        return self.out(y.transpose(1, 2).reshape(batch, -1, self.heads * self.size))

    def by_position(self, first, second, table, steps):
        distances = torch.arange(steps) - torch.arange(steps)[:, None]
        if self.how == "clipped":
            rows = self.distances(distances.clamp(-5, 3) + 5)
            return torch.einsum("bhld,lrd->bhlr", first, rows)
        rows = self.position(table).view(1, -1, self.heads, self.size)
        x = second @ rows.permute(0, 2, 3, 1)
        batch, heads, _, count = x.size()
        if self.how == "unshifted":
            return x
        if self.how == "gathered":
            return x.gather(3, (distances + steps - 1).expand(batch, heads, steps, steps))
        if self.how == "joined":
            wider = torch.cat([x.new_zeros(batch, heads, steps, 1), x], -1)
            return wider.view(batch, heads, count + 1, steps)[:, :, 1:].view_as(x)[
                ..., : count // 2 + 1
            ]
        wider = F.pad(x, (1, 0)).view(batch, heads, -1, steps)
        return wider[:, :, 1:].view(batch, heads, steps, count)[..., :steps]


class Convolution(nn.Module):
    """`how` is "masked", "causal", "masked early", whose padding gets a bias, or "unmasked"."""

    def __init__(self, width, kernel, how):
        super().__init__()
        self.how, self.kernel = how, kernel
        self.up, self.down = nn.Conv1d(width, 2 * width, 1), nn.Conv1d(width, width, 1)
        margin = 0 if how == "causal" else kernel // 2
        self.depthwise = nn.Conv1d(width, width, kernel, padding=margin, groups=width)
        self.norm = nn.BatchNorm1d(width)
        self.norm.running_mean.normal_()

    def forward(self, x, real):
        x, padding = x.transpose(1, 2), ~real[:, None]
        x = F.glu(self.up(x.masked_fill(padding, 0) if self.how == "masked early" else x), 1)
        if self.how == "masked":
            x = x.masked_fill(padding, 0)
        elif self.how == "causal":
            x = F.pad(x, (self.kernel - 1, 0))
        return self.down(F.silu(self.norm(self.depthwise(x)))).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width, heads, kernel, attention, convolution):
        super().__init__()
        self.before, self.after = (
            nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))
            for _ in range(2)
        )
        self.attention = Attention(width, heads, attention)
        self.convolution = Convolution(width, kernel, convolution)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(5))

    def forward(self, x, table, real):
        x = x + 0.5 * self.before(self.norms[0](x))
        x = x + self.attention(self.norms[1](x), table, real)
        x = x + self.convolution(self.norms[2](x), real)
        return self.norms[4](x + 0.5 * self.after(self.norms[3](x)))


class Conformer(nn.Module):
    def __init__(
        self,
        front="valid",
        attention="padded",
        convolution="masked",
        *,
        layers=1,
        bands=8,
        width=8,
        heads=2,
        kernel=5,
    ):
        super().__init__()
        self.front, self.bands = Subsampling(bands, width, front), bands
        self.blocks = nn.ModuleList(
            Block(width, heads, kernel, attention, convolution) for _ in range(layers)
        )
        self.letters = nn.Linear(width, 29)
        self.register_buffer("table", sinusoids(torch.arange(LONGEST - 1, -LONGEST, -1.0), width))
        self.has_distances = attention not in ("unshifted", "wrapped")

    def forward(self, x, lengths):
        x, lengths = self.front(x, lengths)
        steps = x.size(1)
        table = self.table[:, LONGEST - steps : LONGEST + (steps - 1 if self.has_distances else 0)]
        real = mask_of(lengths, steps)
        for block in self.blocks:
            x = block(x, table, real)
        return self.letters(x).log_softmax(-1), lengths


class DeepSpeech(nn.Module):
    """Convolutions over bands and time, a pool, and BiLSTMs that are each packed by themselves."""

    bands = 8

    def __init__(self, masked=True):
        super().__init__()
        self.masked = masked
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(n, 4, (3, 5), stride, (1, 2)), nn.BatchNorm2d(4), nn.Hardtanh())
            for n, stride in ((1, (2, 2)), (4, (2, 1)))
        )
        self.pool = nn.MaxPool2d((1, 3), (1, 2), (0, 1))
        self.layers = nn.ModuleList(nn.LSTM(8, 8, bidirectional=True) for _ in range(2))
        self.letters = nn.Linear(8, 29)

    def forward(self, x, lengths):
        x, lengths = x.transpose(1, 2)[:, None], (lengths + 1) // 2
        for stage in self.stages:
            x = stage(x)
            if self.masked:
                x = x.masked_fill(~mask_of(lengths, x.size(3))[:, None, None], 0)
        x, lengths = self.pool(x).flatten(1, 2).permute(2, 0, 1), (lengths + 1) // 2
        for layer in self.layers:
            packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
            x = pad_packed_sequence(layer(packed)[0], total_length=x.size(0))[0]
            x = x[..., :8] + x[..., 8:]
        return self.letters(x).transpose(0, 1), lengths


def clips(lengths, bands=8, steps=None, seed=0):
    """The padding holds noise, so that it shows wherever the model lets it."""
    shape = (len(lengths), steps or max(lengths), bands)
    x = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return {"x": x, "lengths": np.array(lengths, np.int64)}


def exported(module, exporter):
    args = tuple(map(torch.from_numpy, clips([60, 33, 47], module.bands).values()))
    axes = {"x": {0: "batch", 1: "steps"}, "lengths": {0: "batch"}}
    outputs = {"scores": {0: "batch", 1: "frames"}, "counts": {0: "batch"}}
    if exporter == "torchscript":
        return torchscript(module, args, axes, outputs)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            module.eval(), args, dynamic_shapes=axes, output_names=list(outputs), verbose=False
        ).model_proto
