"""Where the batch and the steps are in a padded tensor.

Packed, every tensor is `[1, total steps, ...]`, followed by its other axes in order. So most
reshapes and transposes only change the layout, and leave the packed tensor as it is. The leading 1
keeps the three axes that onnxruntime's fused operators expect.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxseq.analysis.algebra import Size, fixed, product, quotient

Sizes = Mapping[str, Size]  # of "B", the batch, and "T", the steps
#: The steps without the last, and without the first, each with the position that it starts from.
SHIFTS = {"U": 0, "V": 1}
#: The steps before a convolution or a pool changes their number, a symbol for each such number.
EARLIER = tuple("abcdefghijklmnopqrstuvwxyz")


class Axis(NamedTuple):
    """`Axis("B")` is the batch, `Axis("", 64)` is features, and `Axis("B", 12)` both in one."""

    symbols: str = ""
    size: int = 1


Layout = tuple[Axis, ...]
BATCH, STEPS = Axis("B"), Axis("T")
BROADCAST = Axis("-")  # An axis of 1 that stands where the batch or the steps would.


def is_kept(axis: Axis) -> bool:
    return not axis.symbols or axis.size > 1


def features(layout: Layout) -> list[int]:
    """The sizes after `[1, total steps]`."""
    return [axis.size for axis in layout if is_kept(axis)]


def factors(layout: Layout) -> list[str | int]:
    """The axes taken apart, without those of size 1."""
    parts = (part for axis in layout for part in (*axis.symbols, axis.size))
    return [part for part in parts if part not in (1, "-")]


def packed_axis(layout: Layout, axis: int) -> int | None:
    """Where an axis is in the packed tensor, unless it holds the batch or the steps."""
    if not -len(layout) <= axis < len(layout) or layout[axis].symbols:
        return None
    if axis < 0:
        return -len(features(layout[axis:]))
    return 2 + len(features(layout[:axis]))


def shape_of(layout: Layout, sizes: Sizes) -> list[Size]:
    return [product(a.size, *(sizes[s] for s in a.symbols if s in sizes)) for a in layout]


def with_shifts(sizes: Sizes) -> Sizes:
    return {**sizes, **dict.fromkeys(SHIFTS, sizes["T"] - 1)}


def steps_in(layout: Layout) -> str:
    """The symbol of its steps, or none."""
    return "".join(part for part in factors(layout) if part in ("T", *SHIFTS, *EARLIER))


def guess(shape: Sequence[Size], sizes: Sizes) -> Layout | None:
    """That of a tensor with an axis for the batch, one for steps, and no other that varies."""
    names = {size: name for name, size in sizes.items() if name not in SHIFTS}
    layout = tuple(Axis(names[n]) if n in names else Axis("", fixed(n) or 0) for n in shape)
    clear = layout.count(BATCH) == len(steps_in(layout)) == 1
    return layout if clear and all(axis.size for axis in layout) else None


def reshaped(layout: Layout, shape: Sequence[Size], sizes: Sizes) -> Layout | None:
    """The layout after a reshape, unless that cuts through the batch or the steps."""
    queue: list[str | int] = []
    for part in factors(layout):
        if queue and isinstance(part, int) and isinstance(queue[-1], int):
            part *= int(queue.pop())
        queue.append(part)
    axes = []
    for rest in shape:
        symbols = ""
        while queue and isinstance(symbol := queue[0], str):
            if (left := quotient(rest, sizes[symbol])) is None:
                break
            rest, symbols = left, symbols + symbol
            del queue[0]
        if not (size := fixed(rest)):
            return None
        if size > 1:
            if not queue or isinstance(queue[0], str) or queue[0] % size:
                return None
            queue[:1] = [queue[0] // size] * (queue[0] > size)
        axes.append(Axis(symbols, size))
    return None if queue else tuple(axes)


def before_transpose(layout: Layout, perm: Sequence[int] | None) -> Layout | None:
    """The layout of a Transpose's input, unless it changes the order of the features."""
    order = list(range(len(layout))[::-1] if perm is None else perm)
    moved = [source for source, axis in zip(order, layout, strict=True) if axis.size > 1]
    return tuple(layout[order.index(i)] for i in sorted(order)) if moved == sorted(moved) else None


def renamed(layout: Layout, old: str, new: str) -> Layout:
    return tuple(Axis(axis.symbols.replace(old, new), axis.size) for axis in layout)


def of_operand(shape: Sequence[Size], result: Layout, sizes: Sizes) -> Layout | None:
    """The layout of a tensor that broadcasts to `result`, with as many axes as it has."""
    if (layout := broadcast(shape, result, sizes)) is None:
        return None
    return tuple(a if factors((a,)) else Axis() for a in layout[len(layout) - len(shape) :])


def broadcast(shape: Sequence[Size], layout: Layout, sizes: Sizes) -> Layout | None:
    """How an operand of this shape is read for a result with this layout."""
    if len(shape) > len(layout):
        return None
    axes, wholes = [], shape_of(layout, sizes)
    padded: list[Size | None] = [*[None] * (len(layout) - len(shape)), *shape]
    for axis, whole, size in zip(layout, wholes, padded, strict=True):
        if size == whole:
            axes.append(axis)
        elif size is None or fixed(size) == 1:
            axes.append(Axis() if is_kept(axis) else BROADCAST)
        else:
            return None
    return tuple(axes)
