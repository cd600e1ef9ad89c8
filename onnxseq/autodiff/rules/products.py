"""MatMul, Gemm and Einsum."""

from __future__ import annotations

import string

from onnx_ir import Value

from onnxseq.autodiff.registry import Gradients, NoGradient, vjp
from onnxseq.autodiff.rules.broadcasting import sum_to, unbroadcast
from onnxseq.graph.building import Op, dims, rank, reshape_like, shaped, size, transposed, vector


@vjp("MatMul")
def matmul(op: Op, dy: Value, a: Value, b: Value) -> Gradients:
    left = shaped(op.Unsqueeze(a, [0]), [1, *dims(a)]) if rank(a) == 1 else a
    right = shaped(op.Unsqueeze(b, [1]), [*dims(b), 1]) if rank(b) == 1 else b
    if axes := [axis for axis, x in ((-2, a), (-1, b)) if rank(x) == 1]:
        dy = op.Unsqueeze(dy, axes)
    stack = max(rank(left), rank(right)) - 2
    dy = shaped(op.Identity(dy), [None] * (stack + 2)) if dy.shape is None else dy
    da = op.MatMul(dy, transposed(op, right))
    da = sum_to(op, da, left, [[*dims(right)[:-2], 1, 1]])
    if rank(right) == 2:  # One product over all rows, not one per batch entry and then a sum.
        db = op.Gemm(op.Flatten(left, axis=-1), op.Flatten(dy, axis=-1), transA=1)
    else:
        db = sum_to(op, op.MatMul(transposed(op, left), dy), right, [[*dims(left)[:-2], 1, 1]])
    da = da if left is a else reshape_like(op, da, a)
    return da, db if right is b else reshape_like(op, db, b)


@vjp("Gemm")
def gemm(
    op: Op,
    dy: Value,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    y: Value,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Gradients:
    if transA:
        da = op.Gemm(b, dy, alpha=alpha, transA=transB, transB=1)
    else:
        da = op.Gemm(dy, b, alpha=alpha, transB=1 - transB)
    if transB:
        db = op.Gemm(dy, a, alpha=alpha, transA=1, transB=transA)
    else:
        db = op.Gemm(a, dy, alpha=alpha, transA=1 - transA)
    dc = c and unbroadcast(op, dy, c, y)
    return da, db, dc if dc is None or beta == 1 else op.Mul(dc, beta)


@vjp("Einsum")
def einsum(op: Op, dy: Value, *operands: Value, equation: str) -> Gradients:
    terms, result = _spell_out(equation, [rank(x) for x in operands])
    gradients = []
    for i, (term, x) in enumerate(zip(terms, operands, strict=True)):
        others = [pair for j, pair in enumerate(zip(terms, operands, strict=True)) if j != i]
        unique = "".join(dict.fromkeys(term))
        present = [c for c in unique if c in result or any(c in t for t, _ in others)]
        formula = f"{','.join([result, *(t for t, _ in others)])}->{''.join(present)}"
        dx = (
            op.Einsum(dy, *(value for _, value in others), equation=formula)
            if result or others
            else dy
        )
        # Axes that only this operand has were summed, and a repeated letter is a diagonal.
        lacking = [k for k, c in enumerate(term) if c not in present or term.index(c) != k]
        dx = op.Unsqueeze(dx, lacking) if lacking else dx
        rivals = [[dims(v)[t.index(c)] if c in t else 1 for c in term] for t, v in others]
        dx = op.Expand(dx, op.Shape(x))
        for k, c in enumerate(term):
            if term.index(c) != k:
                dx = op.Where(op.Equal(_ramp(op, x, k), _ramp(op, x, term.index(c))), dx, 0.0)
        gradients.append(sum_to(op, dx, x, rivals))
    return gradients


def _ramp(op: Op, x: Value, axis: int) -> Value:
    steps = op.Range(0, op.Squeeze(size(op, x, axis)), 1)
    return op.Reshape(steps, vector(op, -1, *[1] * (rank(x) - 1 - axis)))


def _spell_out(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with no ellipsis and nothing implicit."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise NoGradient(f"the equation {equation!r} does not fit its inputs")
    spare = "".join(c for c in string.ascii_letters if c not in equation)
    widths = [n - len(t) + 3 if "..." in t else 0 for t, n in zip(terms, ranks, strict=True)]
    dots = spare[: max(widths)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    spelled = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, widths, strict=True)]
    return spelled, result.replace("...", dots)
