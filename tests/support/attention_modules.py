"""Attention in PyTorch, in the many ways in which people write it."""

import math

import torch
from torch import nn
from torch.nn import functional

from support.pack_sources import VOCABULARY

HEADS, SIZE, WINDOW = 4, 4, 3
WIDTH, LOWEST = HEADS * SIZE, torch.finfo(torch.float32).min


def distances(steps):
    return torch.arange(steps)[None] - torch.arange(steps)[:, None]


#: Which pairs are open, given the module and the steps.
RULES = {
    "none": lambda m, n: None,
    "causal": lambda m, n: distances(n) <= 0,
    "triangle": lambda m, n: torch.ones(n, n).tril().bool(),
    "stored triangle": lambda m, n: m.triangle[:n, :n],
    "window": lambda m, n: distances(n).abs() <= WINDOW,
    "causal window": lambda m, n: ~(distances(n) > 0) & (distances(n) > -WINDOW),
    "band": lambda m, n: torch.ones(n, n).triu(-WINDOW).tril(1) != 0,
    "every other": lambda m, n: distances(n) % 2 == 0,
    "window and first": lambda m, n: (distances(n).abs() <= WINDOW) | (torch.arange(n) == 0),
}
BIASES = {
    "none": lambda m, s, mask: s,
    "alibi": lambda m, s, mask: s - m.slopes * distances(mask.shape[1]).abs(),
    "alibi by key": lambda m, s, mask: (s + m.slopes * mask.cumsum(1)[:, None, None]) * 0.7,
    "table": lambda m, s, mask: (
        s + m.table(distances(mask.shape[1]).clamp(-5, 5) + 5).permute(2, 0, 1)
    ),
    "steep": lambda m, s, mask: s + 4000 * m.slopes * distances(mask.shape[1]).clamp(-3, 3),
    "capped": lambda m, s, mask: 1.5 * torch.tanh(s / 1.5),
}


def joined(keys, rule):
    return keys if rule is None else keys & rule


def as_added(flags, fill):
    return 0.0 if flags is None else (1.0 - flags.float()) * fill


def filled(scores, flags, fill):
    return scores if flags is None else scores.masked_fill(~flags, fill)


def as_older_transformers(scores, keys, rule):
    inverted = 1.0 - keys.expand(-1, 1, keys.shape[3], -1).float()
    return scores + filled(inverted.masked_fill(inverted.bool(), LOWEST), rule, LOWEST)


#: Given the scores, the keys' flags as `[batch, 1, 1, steps]`, and the rule's.
MASKS = {
    "added": lambda s, keys, rule: s + as_added(joined(keys, rule), LOWEST),
    "added mildly": lambda s, keys, rule: s + as_added(joined(keys, rule), -1e4),
    "added apart": lambda s, keys, rule: s + as_added(rule, LOWEST) + as_added(keys, LOWEST),
    "clamped": lambda s, keys, rule: torch.max(
        MASKS["added apart"](s, keys, rule), torch.tensor(LOWEST)
    ),
    "filled": lambda s, keys, rule: filled(s, joined(keys, rule), -1e9),
    "filled apart": lambda s, keys, rule: filled(filled(s, keys, -math.inf), rule, -math.inf),
    "filled and added": lambda s, keys, rule: filled(s, rule, LOWEST) + as_added(keys, LOWEST),
    "added and filled": lambda s, keys, rule: filled(s + as_added(keys, LOWEST), rule, LOWEST),
    "queries too": lambda s, keys, rule: filled(
        s, joined(keys & keys.transpose(2, 3), rule), LOWEST
    ),
    "none": lambda s, keys, rule: filled(s, rule, -math.inf),
    "older": as_older_transformers,
}


def by_bmm(a, b):
    return torch.bmm(a.flatten(0, 1), b.flatten(0, 1)).view(-1, HEADS, a.shape[2], b.shape[3])


def by_groups(a, b):
    return (a.unflatten(1, (2, 2)) @ b[:, :, None]).flatten(1, 2)


#: The key heads, and how `[batch, heads, m, n]` is multiplied by `[batch, key heads, n, p]`.
PRODUCTS = {
    "plain": (HEADS, torch.matmul),
    "bmm": (HEADS, by_bmm),
    "einsum": (HEADS, lambda a, b: torch.einsum("bhmn,bhnp->bhmp", a, b)),
    "interleaved": (2, lambda a, b: a @ b.repeat_interleave(2, 1)),
    "tiled": (2, lambda a, b: a @ b.repeat(1, 2, 1, 1)),
    "groups": (2, by_groups),
    "shared": (1, torch.matmul),
}


def last_real(y, mask):
    return y[torch.arange(y.shape[0]), (mask.sum(1) - 1).clamp(min=0)]


def next_token_loss(y, ids, mask):
    labels = (ids % WIDTH).masked_fill(mask == 0, -100)[:, 1:]
    scores = y[:, :-1].reshape(-1, WIDTH)
    return (
        functional.cross_entropy(scores, labels.reshape(-1), reduction="none")
        .view_as(labels)
        .sum(1)
    )


ENDINGS = {
    "steps": lambda y, ids, mask: y,
    "first": lambda y, ids, mask: y[:, :1].squeeze(1),
    "last": lambda y, ids, mask: y[:, -1],
    "last real": lambda y, ids, mask: last_real(y, mask),
    "gathered": lambda y, ids, mask: y.gather(
        1, mask.argmax(1)[:, None, None].expand(-1, 1, WIDTH)
    )[:, 0],
    "masked sum": lambda y, ids, mask: (y * mask[..., None]).sum(1) / 8,
    "loss": next_token_loss,
}


def split(x):
    return x.view(x.shape[0], x.shape[1], -1, SIZE).transpose(1, 2)


class Spelled(nn.Module):
    """Two layers, so that what a query without keys gives is read again."""

    inputs = ("input_ids", "attention_mask")

    def __init__(self, product, bias, rule, mask, ending):
        super().__init__()
        key_heads, self.product = PRODUCTS[product]
        self.bias, self.rule, self.mask, self.ending = (
            BIASES[bias],
            RULES[rule],
            MASKS[mask],
            ENDINGS[ending],
        )
        self.words, self.table = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(11, HEADS)
        self.q, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k, self.v = (nn.Linear(WIDTH, key_heads * SIZE) for _ in range(2))
        self.register_buffer("slopes", 0.5 ** torch.arange(1, HEADS + 1)[:, None, None])
        self.register_buffer("triangle", torch.ones(200, 200).tril().bool())

    def forward(self, input_ids, attention_mask):
        x, keys = self.words(input_ids), attention_mask.bool()[:, None, None]
        for _ in range(2):
            q, k, v = (split(layer(x)) for layer in (self.q, self.k, self.v))
            scores = self.bias(self, self.product(q, k.transpose(2, 3)), attention_mask)
            weights = self.mask(scores, keys, self.rule(self, x.shape[1])).softmax(-1)
            x = x + self.out(self.product(weights, v).transpose(1, 2).flatten(2))
        return self.ending(x, input_ids, attention_mask)


class Crossing(nn.Module):
    """Nothing but attention from one batch to another."""

    inputs = (*Spelled.inputs, "decoder_input_ids", "decoder_attention_mask")

    def __init__(self, ending):
        super().__init__()
        self.words, self.ending = nn.Embedding(VOCABULARY, WIDTH), ending
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, input_ids, attention_mask, decoder_input_ids, decoder_attention_mask):
        source, target = self.words(input_ids), self.words(decoder_input_ids)
        q, k, v = split(self.q(target)), split(self.k(source)), split(self.v(source))
        scores = q @ k.transpose(2, 3) + as_added(attention_mask[:, None, None], LOWEST)
        y = self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return self.ending(y, decoder_attention_mask[..., None])
