"""The two sides of a product in a spelled attention."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Axis, Layout, Sizes, factors
from onnxseq.errors import Left
from onnxseq.model.nodes import operands
from onnxseq.packing.match.attention import UNLIKE, fixed_size
from onnxseq.packing.match.operands import Operand, traced
from onnxseq.packing.match.scores import Product, letters_of


def sides_of(
    product: Product, first: str, facts: Facts, sizes: Sizes, needs: str = "BQK"
) -> tuple[Operand, Operand, int]:
    """The operand that has the axis `first`, the other one, and the size that is summed over."""
    if (letters := letters_of(product.node, facts)) is None:
        raise Left(UNLIKE)
    axes, found = dict(zip(letters[2], product.layout, strict=True)), []
    (inner,) = {*letters[0], *letters[1]} - {*letters[2]}
    if inner not in letters[0]:
        raise Left(UNLIKE)
    head_size = fixed_size(facts.dims(operands(product.node, 1)[0])[letters[0].index(inner)])
    for x, own in zip(operands(product.node, 2), letters, strict=False):
        layout = by_letters(x, own, axes, inner, head_size, facts, sizes, needs)
        found.append(traced(x, layout, head_size, facts, sizes))
    a, b = found if first in factors(found[0].layout) else found[::-1]
    return a, b, head_size


def by_letters(
    x: ir.Value,
    letters: str,
    axes: dict[str, Axis],
    inner: str,
    head_size: int,
    facts: Facts,
    sizes: Sizes,
    needs: str = "BQK",
) -> Layout:
    """Its layout, where `inner` is the axis within a head.

    Heads may share it by broadcasting, and the axes that it `needs` may not.
    """
    if len(inner) != 1 or inner not in letters:
        raise Left(UNLIKE)
    whole = tuple(axes.get(letter, Axis("", head_size)) for letter in letters)
    layout = layouts.of_operand(facts.dims(x), whole, sizes)
    is_last = all(axis.size == 1 for axis in whole[letters.index(inner) + 1 :])
    if layout is None or not is_last or layout[letters.index(inner)].size != head_size:
        raise Left(UNLIKE)
    # Only the last axes of heads may be shared, so that a key head serves a run of heads.
    shared = [a != b for a, b in zip(layout, whole, strict=True) if b.size > 1][
        : -1 if head_size > 1 else None
    ]
    lost = {*factors(whole)} - {*factors(layout)}
    if shared != sorted(shared) or lost & {*needs}:
        raise Left(UNLIKE)
    return layout
