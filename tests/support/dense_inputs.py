"""Inputs for the operators of `onnxseq.dense`."""

import numpy as np

from onnxseq.ops.dense import Norm, Parts, Product
from onnxseq.ops.dense.int8 import Int8Block
from onnxseq.ops.dense.rotation import quantise_weights
from support import assert_close, numbers


def dense_parts(operator, rng, rows, depth, width, hidden=None, *, count=3, keep=lambda: True):
    """Float32 weights, `[inputs, outputs]`. `keep` is asked about each optional input."""

    def optional(*shape):
        return numbers(rng, shape) if keep() else None

    def product(inputs, outputs):
        return Product(numbers(rng, (inputs, outputs)) / np.float32(inputs**0.5), optional(outputs))

    hidden = hidden or width + 3
    if operator.has_hidden:
        sizes = [(depth, hidden), (hidden, width), (depth, hidden)]
    else:
        sizes = [(depth, width), (depth, hidden), (depth, 1)][: len(operator.products)]
    width = depth if isinstance(operator, Norm) else width
    return Parts(
        numbers(rng, (*rows, depth)),
        [product(*pair) for pair in sizes[:count]],
        optional(*rows, width) if "residual" in operator.inputs else None,
        *(optional(width) for _ in range(2 * (operator.norm != "none"))),
    )


def arranged(operator, parts, full_range=False):
    """`full_range` weights leave no headroom, as those of another quantiser would not."""

    def stored(product):
        weights = product.weights
        if not isinstance(operator, Int8Block):
            return product._replace(weights=weights.T.copy() if operator.transposed else weights)
        rng = np.random.default_rng(len(weights))
        signs = rng.choice(np.float32([-1, 1]), len(weights))
        whole, scale = quantise_weights(weights.T, signs, operator.block)
        if full_range:
            whole, scale = rng.choice(np.int8([-128, -127, 90, 127]), whole.shape), scale / 4
        return Product(whole, product.bias, scale, signs)

    return operator.arrange(parts._replace(products=list(map(stored, parts.products))))


def assert_alike(operator, results, expected):
    """In a few rows, an entry that lies between two integers may be rounded the other way."""
    if not isinstance(operator, Int8Block):
        return assert_close(results, expected, 2e-5)
    assert_close(results, expected, 0.1)
    for result, wanted in zip(results, expected, strict=True):
        rounded_otherwise = ~np.isclose(result, wanted, rtol=1e-4, atol=1e-4).all(-1)
        assert rounded_otherwise.sum() <= 1 + rounded_otherwise.size // 10
    return None
