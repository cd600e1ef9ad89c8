"""Inputs for GeneralAttention, with any choice of its rules."""

import numpy as np

from onnxseq.ops.attention.body import Operands
from support import numbers

LOWEST = float(np.finfo(np.float32).min)
PLAIN_RULES = ["ranges", "open_keys", "bias", "distance_bias"]
RULES = [*PLAIN_RULES, "relative_keys", "relative_queries"]
_BUCKETS = 11


def attention_inputs(operator, rng, lengths, head_size, rules=RULES, crosses=False):
    """If it `crosses`, the queries are in any order and number, and the positions have gaps."""
    lengths, heads = np.array(lengths, np.int64), operator.heads
    owners = np.repeat(np.arange(len(lengths)), lengths)
    places = asking = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
    if crosses:
        order = rng.permutation(np.tile(np.arange(len(lengths)), 2))
        owners = np.repeat(order, rng.choice([0, 1, 3, 40], len(order)))
        places, asking = 2 * places, rng.integers(0, 50, len(owners))

    def either(*sizes):
        return [rng.choice([1, size]) for size in sizes]

    first = np.clip(asking - rng.choice([0, 2, 40, 999]), 0, lengths[owners])
    end = np.clip(asking + rng.choice([0, 1, 40]), first, lengths[owners])
    bias_shape = either(len(lengths), heads, asking.max(initial=0) + 1)
    optional = {
        "ranges": np.stack([first, end], 1),
        "open_keys": rng.random(len(places)) < rng.choice([0.5, 1]),
        "bias": numbers(rng, (*bias_shape, places.max(initial=-1) + 1)),
        "distance_bias": numbers(rng, (*either(heads), rng.choice([1, 7, 301]))),
        "relative_keys": numbers(rng, (_BUCKETS, heads * head_size)),
        "relative_queries": numbers(rng, (_BUCKETS, heads * head_size)),
    }
    optional["bias"][rng.random(optional["bias"].shape) < 0.2] = rng.choice([0, LOWEST, -np.inf])
    chosen = {name: optional[name] for name in rules}
    if any(name.startswith("relative") for name in rules):
        chosen["buckets"] = rng.integers(0, _BUCKETS, (2, rng.choice([1, 7, 301])))
    q = numbers(rng, (len(owners), heads * head_size))
    k, v = numbers(rng, (2, len(places), operator.key_heads * head_size))
    inputs = list(Operands(q, k, v, lengths, owners, asking, places, **chosen))
    while inputs[-1] is None:
        inputs.pop()
    return inputs
