"""The operators with int8 weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op, constant, dims, rank, reshape, shaped, vector
from onnxseq.graph.definition import operator
from onnxseq.ops.dense.block import Block, Product, biased
from onnxseq.ops.dense.rotation import BLOCKS, PANEL, as_matrix, rotated, rounded_up, stored_shape
from onnxseq.ops.rounding import MAX_FEATURES, UINT8, integer_product, round_rows, rounded

Array = np.ndarray


def _names(suffix: str, signs: str = "signs") -> Product[str]:
    return Product(f"W{suffix}", f"B{suffix}", f"W{suffix}_scale", signs)


class Int8Block(Block):
    trains_by_body = False
    block = BLOCKS[-1]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect_integers("block")
        self.expect(self.block in BLOCKS, "a block of 16, 32, 64 or 128")

    def check_types(self, dtypes: Sequence[str | None]) -> None:
        weights = {self.inputs.index(names.weights): names.weights for names in self.products}
        for place, dtype in enumerate(dtypes):
            if place in weights:
                self.expect(dtype in (None, "int8"), f"{weights[place]} of type int8", dtype)
        super().check_types([None if i in weights else dtype for i, dtype in enumerate(dtypes)])

    def sizes(self, product: Product[Any]) -> tuple[int, int]:
        inputs, outputs = (_length(x) for x in (product.signs, product.scale))
        expected = f"signs with one entry per input, of at most {MAX_FEATURES}"
        self.expect(0 < inputs <= MAX_FEATURES, expected)
        self.expect(
            outputs and tuple(product.weights.shape) == stored_shape(inputs, outputs, self.block),
            "a scale per output, and weights of shape [outputs / 16, inputs / 4, 16, 4]",
        )
        return inputs, outputs

    def times(self, x: Array, products: Sequence[Product[Any]]) -> list[Array]:
        signs: Any = products[0].signs
        rows = rounded(rotated(x.astype(np.float32) * signs, self.block))
        return [rows @ as_matrix(p.weights, self.sizes(p)[1]) * p.scale for p in products]

    def multiply(
        self, op: Op, x: ir.Value, products: Sequence[Product[ir.Value]]
    ) -> list[ir.Value]:
        inputs, last = self.sizes(products[0])[0], rank(x) - 1
        padded = rounded_up(inputs, self.block)
        signed = op.Mul(x, products[0].signs)
        if padded > inputs:
            signed = op.Pad(signed, [0, padded - inputs], None, [last])
        turned = op.MatMul(op.Reshape(signed, [-1, self.block]), _hadamard(op, self.block))
        shape = vector(op, op.Shape(x, end=last), padded)
        rows, scales = round_rows(op, reshape(op, turned, shape, [*dims(x)[:-1], padded]), last)
        results = []
        for product in products:
            matrix = op.Reshape(op.Transpose(product.weights, perm=[1, 3, 0, 2]), [padded, -1])
            if (outputs := self.sizes(product)[1]) % PANEL:
                matrix = op.Slice(matrix, [0], [outputs], [1])
            # As `unsigned`, but in bytes: onnxruntime holds each step for all weights at once.
            matrix = op.BitwiseXor(op.Cast(matrix, to=UINT8), constant(op, 128, UINT8))
            sums = op.Cast(integer_product(op, rows, matrix), to=FLOAT)
            results.append(biased(op, op.Mul(op.Mul(sums, product.scale), scales), product))
        return results


def _length(vector: Any) -> int:
    """0 for what is not a vector of a known size."""
    shape = () if vector is None else tuple(vector.shape)
    return shape[0] if len(shape) == 1 and isinstance(shape[0], int) else 0


def _hadamard(op: Op, block: int) -> ir.Value:
    """As the Kronecker product of two small ones, since each body holds its own."""
    outer, inner = (rotated(np.eye(n, dtype=np.float32), n) for n in (block // 8, 8))
    factors = outer[:, np.newaxis, :, np.newaxis], inner[:, np.newaxis]
    whole = op.Reshape(op.Mul(*(constant(op, factor) for factor in factors)), [block, block])
    return shaped(whole, [block, block])


@operator("onnxseq.dense")
class DenseInt8(Int8Block):
    """Dense with int8 weights, whose outputs count times `W_scale`.

    A row is multiplied by `signs`, filled up with zeros to whole blocks of `block` (16, 32, 64 or
    128), and each block is multiplied by Sylvester's Hadamard matrix of ones and minus ones. That
    row `v` is rounded to multiples of `max(abs(v)) / 127`. The weight between its entry `i` and
    output `o` is `W[o // 16, i // 4, o % 16, i % 4]`. There are at most 65,536 inputs.
    """

    activation: str = "none"
    block: int = 128
    norm: str = "none"
    epsilon: float = 1e-5

    products = (_names(""),)

    def reference(
        self,
        x: Array,
        signs: Array,
        W: Array,
        W_scale: Array,
        B: Array | None = None,
        residual: Array | None = None,
        norm_scale: Array | None = None,
        norm_bias: Array | None = None,
    ) -> Any:
        return self.run(x, signs, W, W_scale, B, residual, norm_scale, norm_bias)


@operator("onnxseq.dense")
class FeedForwardInt8(Int8Block):
    """FeedForward with int8 weights, as for DenseInt8. `hidden_signs` belong to `W_down`."""

    activation: str = "none"
    block: int = 128
    norm: str = "none"
    epsilon: float = 1e-5

    products = (_names("_up"), _names("_down", "hidden_signs"), _names("_gate"))
    has_hidden = True

    def reference(
        self,
        x: Array,
        signs: Array,
        hidden_signs: Array,
        W_up: Array,
        W_up_scale: Array,
        W_down: Array,
        W_down_scale: Array,
        B_up: Array | None = None,
        B_down: Array | None = None,
        W_gate: Array | None = None,
        W_gate_scale: Array | None = None,
        B_gate: Array | None = None,
        residual: Array | None = None,
        norm_scale: Array | None = None,
        norm_bias: Array | None = None,
    ) -> Any:
        return self.run(
            x,
            signs,
            hidden_signs,
            W_up,
            W_up_scale,
            W_down,
            W_down_scale,
            B_up,
            B_down,
            W_gate,
            W_gate_scale,
            B_gate,
            residual,
            norm_scale,
            norm_bias,
        )


@operator("onnxseq.dense")
class ProjectionsInt8(Int8Block):
    """Projections with int8 weights, as for DenseInt8. Each row is rounded once for all of them."""

    block: int = 128

    products = tuple(map(_names, "123"))

    def reference(
        self,
        x: Array,
        signs: Array,
        W1: Array,
        W1_scale: Array,
        W2: Array,
        W2_scale: Array,
        B1: Array | None = None,
        B2: Array | None = None,
        W3: Array | None = None,
        W3_scale: Array | None = None,
        B3: Array | None = None,
    ) -> Any:
        return self.run(x, signs, W1, W1_scale, W2, W2_scale, B1, B2, W3, W3_scale, B3)
