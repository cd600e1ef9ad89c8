"""What the operators of this domain share: products, then a residual, then a norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op, constant, dims, rank, shaped, vector
from onnxseq.graph.checks import check_name
from onnxseq.graph.definition import Operator
from onnxseq.ops.dense.functions import ACTIVATIONS, NORMS, normalise, normalised
from onnxseq.ops.dropout import Dropping

Array = np.ndarray
_T = TypeVar("_T")

MOST_AXES = 8
_ROWS = f"x of rank 1 to {MOST_AXES}, whose last axis has one entry per input"
_RESIDUAL = "a residual with as many rows as x, and one entry per output"
_NORM_WEIGHTS = "a norm's scale and bias to have a norm, and one entry per output"


class Product(NamedTuple, Generic[_T]):
    weights: _T
    bias: _T | None = None
    scale: _T | None = None  # of int8 weights, like `signs`
    signs: _T | None = None


class Parts(NamedTuple, Generic[_T]):
    """A node's inputs, as arrays or as values of a graph."""

    x: _T
    products: Sequence[Product[_T]] = ()  # of a feed-forward block: up, down and gate
    residual: _T | None = None
    norm_scale: _T | None = None
    norm_bias: _T | None = None


class Block(Dropping):
    """Holds float32 weights. The int8 forms change `sizes`, `times` and `multiply`."""

    dtypes = ("float32",)
    trains_by_body = True
    #: The names of each product's inputs.
    products: ClassVar[tuple[Product[str], ...]] = ()
    has_hidden: ClassVar[bool] = False

    activation = norm = "none"
    transposed = False
    epsilon = 1e-5
    dropout: float | None = None
    hidden_dropout: float | None = None

    def __post_init__(self) -> None:
        check_activation(self, self.activation)
        check_norm(self, self.norm, type(self).norm, self.epsilon)
        self.check_ratios()

    def label(self) -> str:
        return type(self).__name__

    def parts(self, values: Sequence[Any]) -> Parts[Any]:
        given: dict[str | None, Any] = dict(zip(self.inputs, values, strict=False))
        products = [Product(*map(given.get, names)) for names in self.products]
        for product in products:
            is_orphan = product.bias is not None or product.scale is not None
            self.expect(
                product.weights is not None or not is_orphan, "weights for each bias and scale"
            )
        products = [product for product in products if product.weights is not None]
        return Parts(given["x"], products, *map(given.get, Parts._fields[2:]))

    def arrange(self, parts: Parts[_T]) -> list[_T | None]:
        """The inverse of `parts`."""
        given: dict[Any, Any] = parts._asdict()
        for names, product in zip(self.products, parts.products, strict=False):
            given |= dict(zip(names, product, strict=True))
        return [given.get(name) for name in self.inputs]

    def sizes(self, product: Product[Any]) -> tuple[int, int]:
        """Its inputs and its outputs."""
        shape = tuple(product.weights.shape)
        is_matrix = len(shape) == 2 and all(isinstance(n, int) and n > 0 for n in shape)
        self.expect(is_matrix, "weights of rank 2 that are not empty")
        return shape[::-1] if self.transposed else shape

    def times(self, x: Array, products: Sequence[Product[Array]]) -> list[Array]:
        """`x` times each one's weights, in float64."""
        return [x @ (p.weights.T if self.transposed else p.weights) for p in products]

    def multiply(
        self, op: Op, x: ir.Value, products: Sequence[Product[ir.Value]]
    ) -> list[ir.Value]:
        """`x` times each one's weights, plus its bias."""
        if rank(x) == 2:
            return [op.Gemm(x, p.weights, p.bias, transB=int(self.transposed)) for p in products]
        matrices = (op.Transpose(p.weights) if self.transposed else p.weights for p in products)
        return [biased(op, op.MatMul(x, w), p) for w, p in zip(matrices, products, strict=True)]

    def run(self, *arrays: Array | None) -> Any:
        parts = self.parts(arrays)
        self._check(parts)

        def affine(x: Array, products: Sequence[Product[Array]]) -> list[Array]:
            pairs = zip(self.times(x, products), products, strict=True)
            return [y if p.bias is None else y + p.bias for y, p in pairs]

        activate = ACTIVATIONS[self.activation].reference
        x = parts.x.astype(np.float64)
        y, *others = self._results(x, parts.products, affine, activate, np.multiply)
        if parts.residual is not None:
            self.expect(parts.residual.size == y.size, _RESIDUAL)
            y = y.reshape(parts.residual.shape) + parts.residual
        if self.norm != "none":
            y = normalised(y, self.norm, self.epsilon, parts.norm_scale, parts.norm_bias)
        results = tuple(result.astype(parts.x.dtype) for result in (y, *others))
        return results if others else results[0]

    def lower(self, op: Op, *values: ir.Value | None) -> Any:
        parts = self.parts(values)
        width, leading = self._check(parts), dims(parts.x)[:-1]

        def affine(x: ir.Value, products: Sequence[Product[ir.Value]]) -> list[ir.Value]:
            pairs = zip(self.multiply(op, x, products), products, strict=True)
            return [shaped(y, [*leading, self.sizes(p)[1]]) for y, p in pairs]

        def activate(x: ir.Value) -> ir.Value:
            return ACTIVATIONS[self.activation].lower(op, x)

        depth = self.sizes(parts.products[0])[0] if parts.products else width
        x = self._of_width(op, parts.x, depth, _ROWS)

        def idle(x: ir.Value, ratio: float) -> ir.Value:
            """For whoever inlines this body, and then trains."""
            return op.Dropout(x, constant(op, ratio, FLOAT))

        y, *others = self._results(x, parts.products, affine, activate, op.Mul, idle)
        if parts.residual is not None:
            residual = self._of_width(op, parts.residual, width, _RESIDUAL)
            name = check_name(self.label(), _RESIDUAL)
            y = op.Reshape(y, op.Shape(residual), allowzero=1, _name=name)
            y = shaped(op.Add(shaped(y, dims(residual)), residual), dims(residual))
        if self.norm != "none":
            result = normalise(op, y, self.norm, self.epsilon, parts.norm_scale, parts.norm_bias)
            y = shaped(result, dims(y))
        return (y, *others) if others else y

    def _results(
        self,
        x: _T,
        products: Sequence[Product[_T]],
        affine: Callable[[_T, Sequence[Product[_T]]], list[_T]],
        activate: Callable[[_T], _T],
        multiply: Callable[[_T, _T], _T],
        drop: Callable[[_T, float], _T] | None = None,
    ) -> list[_T]:
        def dropped(y: _T, ratio: float | None) -> _T:
            return drop(y, ratio) if drop and ratio else y

        if not self.has_hidden:
            return [dropped(activate(y), self.dropout) for y in affine(x, products)] or [x]
        up, down, *gate = products
        first, *second = affine(x, [*gate, up])
        hidden = multiply(activate(first), *second) if second else activate(first)
        return [dropped(affine(dropped(hidden, self.hidden_dropout), [down])[0], self.dropout)]

    def _check(self, parts: Parts[Any]) -> int:
        """Refuses the sizes that are known not to fit, and returns the first result's width."""
        sizes = list(map(self.sizes, parts.products))
        for product, (_, outputs) in zip(parts.products, sizes, strict=True):
            is_fit = product.bias is None or tuple(product.bias.shape) == (outputs,)
            self.expect(is_fit, "a bias with one entry per output")
        if self.has_hidden:
            up, down, *gate = sizes
            self.expect(
                down[0] == up[1] and gate in ([], [up]), "weights whose sizes fit each other"
            )
            sizes = [(up[0], down[1])]
        self.expect(len({depth for depth, _ in sizes}) < 2, "weights whose sizes fit each other")
        last = (0, *parts.x.shape)[-1]
        depth, width = sizes[0] if sizes else (last, last)
        self.expect(isinstance(depth, int) and depth > 0 and _has_rows(parts.x, depth), _ROWS)
        self.expect(parts.residual is None or _has_rows(parts.residual, width), _RESIDUAL)
        for weights in (v for v in (parts.norm_scale, parts.norm_bias) if v is not None):
            self.expect(self.norm != "none" and tuple(weights.shape) == (width,), _NORM_WEIGHTS)
        return width

    def _of_width(self, op: Op, x: ir.Value, width: int, expected: str) -> ir.Value:
        """Nothing may broadcast, so a width that is not known yet is checked at run time."""
        if dims(x)[-1] == width:
            return x
        shape = vector(op, op.Shape(x, end=rank(x) - 1), width)
        checked = op.Reshape(x, shape, allowzero=1, _name=check_name(self.label(), expected))
        return shaped(checked, [*dims(x)[:-1], width])


def check_activation(layer: Operator, name: str) -> None:
    layer.expect(name in tuple(ACTIVATIONS), "activation none, gelu, gelu_tanh, relu or silu")


def check_norm(layer: Operator, name: str, usual: str, epsilon: float) -> None:
    layer.expect(name in (usual, *NORMS), "a norm that is layer or rms")
    is_number = isinstance(epsilon, float | np.floating)
    layer.expect(is_number and 0 <= epsilon < np.inf, "an epsilon that is finite and not negative")


def biased(op: Op, y: ir.Value, product: Product[ir.Value]) -> ir.Value:
    return y if product.bias is None else op.Add(y, product.bias)


def _has_rows(x: Any, width: int) -> bool:
    shape = tuple(x.shape)
    return 0 < len(shape) <= MOST_AXES and (shape[-1] == width or not isinstance(shape[-1], int))
