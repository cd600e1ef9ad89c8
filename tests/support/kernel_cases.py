"""For each native kernel, a strategy that gives an operator and inputs that it must accept."""

import numpy as np
from hypothesis import strategies as st

from onnxseq.ops import crf, ctc, dense
from onnxseq.ops.attention import (
    Attention,
    AttentionGrad,
    DroppingAttention,
    GeneralAttention,
    GeneralAttentionGrad,
    Rotary,
)
from onnxseq.ops.attention.body import Operands
from onnxseq.ops.dense.functions import ACTIVATIONS, NORMS
from onnxseq.ops.dense.rotation import BLOCKS
from onnxseq.ops.dropout import SeededDropout
from onnxseq.ops.optimizer import AdamW, SumOfSquares
from onnxseq.ops.rnn import GRU, LSTM, RNN, GRUInt8, LSTMInt8, gradient
from onnxseq.ops.variable_length import Plan
from support import numbers
from support.attention_inputs import LOWEST, PLAIN_RULES, RULES, attention_inputs
from support.dense_inputs import arranged, dense_parts
from support.kernel_checks import int8_inputs, recurrent_inputs

flags = st.booleans()
generators = st.integers(0, 999).map(np.random.default_rng)
# Around each vector width, and each tile's.
widths = st.integers(1, 9) | st.sampled_from([15, 16, 17, 31, 33, 64, 65, 125, 130])
# The last two have more sequences than a schedule has lanes, and more steps than a block.
batches = st.lists(st.integers(0, 6), max_size=9) | st.sampled_from([[2] * 50, [99, 0, 26, 1]])
# Around a tile and a chunk, and more rows than a slice of a product's depth.
leading_axes = st.lists(st.integers(0, 7), max_size=2) | st.sampled_from([[49], [2, 101], [531]])
shapes = st.lists(st.integers(0, 3), max_size=8) | st.just([2**16 + 3])
ratios = st.sampled_from([0.0, 0.1, 0.5, 1.0])
seeds = st.integers(-(2**63), 2**63 - 1).map(lambda seed: np.array(seed, np.int64))


@st.composite
def layers(draw, kind):
    choices = {
        "direction": st.sampled_from(["forward", "reverse", "bidirectional"]),
        "activation": st.sampled_from(["tanh", "relu"]),
    }
    return kind(**{name: draw(choices.get(name, flags)) for name in kind().attributes()})


def some_of(draw, operator, inputs):
    """Leaves out optional inputs, but not P, which the shape of R rests on."""
    kept = (*operator.required_inputs, "P")
    named = zip(operator.inputs, inputs, strict=False)
    return operator, [a if name in kept or draw(flags) else None for name, a in named]


@st.composite
def forward(draw, kind, build=recurrent_inputs):
    layer = draw(layers(kind))
    options = {"projection": draw(st.none() | widths) if kind.cell == "LSTM" else None}
    if build is int8_inputs:
        options["full_range"] = draw(flags)
    inputs = build(layer, draw(widths), draw(batches), draw(generators), **options)
    return some_of(draw, layer, inputs)


@st.composite
def backward(draw, kind):
    layer, inputs = draw(forward(kind))
    layer = kind(**layer.attributes() | {"final_state": True, "save": True})
    y, *finals, saved, previous = layer.evaluate(*inputs)
    operands = [saved, previous, inputs[1], inputs[3], y, *finals, *inputs[7:]]
    return some_of(draw, gradient.of(layer), operands)


@st.composite
def attention(draw):
    heads, lengths, rng = draw(st.integers(1, 3)), draw(batches), draw(generators)
    inputs = [*numbers(rng, (3, sum(lengths), heads * draw(widths))), np.array(lengths, np.int64)]
    if draw(flags):
        steps = draw(widths)
        shape = [draw(st.sampled_from([1, size])) for size in (len(lengths), heads, steps)]
        inputs += [numbers(rng, (*shape, steps)), rng.integers(0, steps, sum(lengths))]
    return Attention(heads), inputs


@st.composite
def attention_backward(draw):
    operator, inputs = draw(attention())
    dy = numbers(draw(generators), inputs[0].shape)
    return AttentionGrad(operator.heads, len(inputs) > 4 and draw(flags)), [dy, *inputs]


@st.composite
def general_attention(draw, rules=RULES):
    key_heads, fill = draw(st.integers(1, 2)), draw(st.sampled_from([-np.inf, LOWEST]))
    cap, heads = draw(st.sampled_from([0.0, 2.0])), key_heads * draw(st.integers(1, 2))
    operator = GeneralAttention(heads, key_heads, 0.2, cap, fill, draw(flags))
    rules = draw(st.sets(st.sampled_from(rules)))
    sizes = draw(batches), draw(widths)
    return operator, attention_inputs(operator, draw(generators), *sizes, rules, draw(flags))


@st.composite
def dropping_attention(draw):
    operator, inputs = draw(general_attention(PLAIN_RULES))
    return DroppingAttention(*operator.settings, draw(ratios)), [draw(seeds), *inputs]


@st.composite
def general_attention_backward(draw):
    operator, (seed, *inputs) = draw(dropping_attention())
    given = Operands(*inputs)
    asked = (x is not None and draw(flags) for x in (given.bias, given.distance_bias))
    dy = numbers(draw(generators), given.q.shape)
    return GeneralAttentionGrad(*operator.settings, operator.ratio, *asked), [dy, seed, *inputs]


@st.composite
def seeded_dropout(draw):
    x = np.asarray(numbers(draw(generators), draw(shapes)))
    return SeededDropout(), [x, draw(seeds), np.array(draw(ratios), np.float32)]


@st.composite
def activation(draw, kind):
    arrays = 3 * numbers(draw(generators), (len(kind.inputs), *draw(shapes)))
    return kind(draw(st.sampled_from(list(ACTIVATIONS)))), list(map(np.asarray, arrays))


@st.composite
def dense_backward(draw):
    rng, rows, operator = draw(generators), draw(leading_axes), dense.DenseGrad(draw(flags))
    sizes = [draw(widths), draw(widths)]
    x, dy = (numbers(rng, (*rows, size)) / 2 for size in sizes)
    return operator, [dy, x, numbers(rng, sizes[::-1] if operator.transposed else sizes)]


@st.composite
def gather_backward(draw):
    rng, rows, count, width = draw(generators), draw(widths), draw(st.integers(0, 40)), draw(widths)
    dy, table = numbers(rng, (count, width)), numbers(rng, (rows, width))
    return dense.GatherGrad(), [dy, rng.integers(-rows, rows, count), table]


@st.composite
def sum_of_squares(draw):
    return SumOfSquares(), [np.asarray(numbers(draw(generators), draw(shapes)))]


@st.composite
def norm_backward(draw):
    rng, shape = draw(generators), (*draw(leading_axes), draw(widths))
    dy, x, residual = numbers(rng, (3, *shape))
    operator = dense.NormGrad(draw(st.sampled_from(NORMS)), 0.0625)
    return some_of(draw, operator, [dy, x, numbers(rng, shape[-1:]), residual])


@st.composite
def rotary(draw):
    steps, size, rng = draw(st.integers(0, 20)), 2 * draw(widths), draw(generators)
    x = numbers(rng, (steps, draw(st.integers(0, 3)), size + draw(st.integers(0, 3))))
    return Rotary(draw(flags)), [x, *numbers(rng, (2, steps, size))]


@st.composite
def block(draw, kind):
    choices = {
        "activation": st.sampled_from(list(ACTIVATIONS)),
        "norm": st.sampled_from([kind.norm, *NORMS]),
        "block": st.sampled_from(BLOCKS),
        "epsilon": st.sampled_from([0.0625, 0.5]),  # With less, a narrow norm magnifies rounding.
    }
    operator = kind(**{name: draw(choices.get(name, flags)) for name in kind().attributes()})
    # Around a tile, and a chunk.
    rows = draw(st.lists(st.integers(0, 7), max_size=2) | st.sampled_from([[49], [97], [2, 101]]))
    sizes = [draw(widths | st.just(520)), draw(widths), draw(widths)]
    options = {"count": draw(st.integers(2, 3)), "keep": lambda: draw(flags)}
    parts = dense_parts(operator, draw(generators), rows, *sizes, **options)
    return operator, arranged(operator, parts, full_range=draw(flags))


@st.composite
def plan(draw):
    sizes = st.integers(0, 9) | st.just(2**31 - 1)
    return Plan(draw(sizes)), [np.array(draw(st.lists(sizes, max_size=20)), np.int64)]


@st.composite
def adam(draw):
    tensors = [np.asarray(a) for a in np.abs(numbers(draw(generators), (4, *draw(shapes))))]
    return AdamW(), [*tensors, np.float32([1, 0.9, 0.999, 0.01, 1e-8, 0.99])]


def scored(draw, classes):
    """A ragged batch's scores and lengths, and the generator that they came from."""
    lengths, rng = np.array(draw(batches), np.int64), draw(generators)
    return draw(st.sampled_from([1, 256])) * numbers(rng, (lengths.sum(), classes)), lengths, rng


@st.composite
def crf_case(draw, kind):
    count = draw(st.integers(1, 9) | st.sampled_from([16, 17, 33]))
    x, lengths, rng = scored(draw, count)
    weights = np.abs(x).max(initial=1) * numbers(rng, (count + 2, count))
    given = {
        "dy": numbers(rng, lengths.shape if "tags" in kind.inputs else x.shape),
        "tags": rng.integers(0, count, len(x)),
    }
    operator = kind(**{name: draw(flags) for name in kind().attributes()})
    more = [given[name] for name in kind.inputs[5:]]
    return some_of(draw, operator, [x, lengths, weights[2:], *weights[:2], *more])


@st.composite
def ctc_case(draw, kind):
    classes = 1 + draw(st.integers(1, 9) | st.just(33))
    x, lengths, rng = scored(draw, classes)
    choices = {"blank": st.integers(-classes, classes - 1), "width": st.integers(1, 5)}
    operator = kind(**{name: draw(choices.get(name, flags)) for name in kind().attributes()})
    # Without `zero_infinity`, each target must fit, even with repeats.
    most = lengths + 1 if getattr(operator, "zero_infinity", True) else (lengths + 1) // 2
    counts = rng.integers(0, most + 1)
    targets = (operator.blank + rng.integers(1, classes, counts.sum())) % classes
    return operator, [x, lengths, targets, counts, numbers(rng, len(lengths))][: len(kind.inputs)]


BLOCK_NAMES = [
    "Norm",
    *(a + b for a in ("Dense", "FeedForward", "Projections") for b in ("", "Int8")),
]
CASES = {
    "Attention": attention(),
    "GeneralAttention": general_attention(),
    "Rotary": rotary(),
    "AttentionGrad": attention_backward(),
    "DroppingAttention": dropping_attention(),
    "GeneralAttentionGrad": general_attention_backward(),
    "SeededDropout": seeded_dropout(),
    **{kind.__name__: activation(kind) for kind in (dense.Activation, dense.ActivationGrad)},
    "DenseGrad": dense_backward(),
    "GatherGrad": gather_backward(),
    "NormGrad": norm_backward(),
    **{name: block(getattr(dense, name)) for name in BLOCK_NAMES},
    "Plan": plan(),
    "AdamW": adam(),
    "SumOfSquares": sum_of_squares(),
    **{name: crf_case(getattr(crf, name)) for name in crf.__all__},
    **{name: ctc_case(getattr(ctc, name)) for name in ctc.__all__},
    **{kind.__name__: forward(kind) for kind in (LSTM, GRU, RNN)},
    **{kind.__name__: forward(kind, int8_inputs) for kind in (LSTMInt8, GRUInt8)},
    **{f"{kind.__name__}Grad": backward(kind) for kind in (LSTM, GRU, RNN)},
}
