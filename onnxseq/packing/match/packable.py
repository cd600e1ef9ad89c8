"""What is known of a node that can run on real steps alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxseq.analysis.layout import Layout


@dataclass(eq=False)
class Packable:
    node: ir.Node
    #: The values that it reads position by position, each in the layout that it takes it to have.
    reads: Sequence[tuple[ir.Value, Layout]]
    #: Of each output. None for one without steps, such as a final state.
    layouts: Sequence[Layout | None]

    @property
    def covers(self) -> Sequence[ir.Node]:
        """The nodes before `node` that it replaces too."""
        return ()

    @property
    def whole_inputs(self) -> Sequence[ir.Value | None]:
        """What else it reads, padding and all."""
        return self.node.inputs


@dataclass(eq=False)
class Copy(Packable):
    """The same node, on packed tensors."""

    places: Sequence[int]  # of `reads` among its inputs
    attributes: Mapping[str, int] = field(default_factory=dict)  # that change
    axes: tuple[int, Sequence[int]] | None = None  # an input that changes, and its new value


@dataclass(eq=False)
class View(Packable):
    """A node that only changes the layout, and perhaps the order of the features."""

    perm: Sequence[int] | None = None  # of the packed tensor


@dataclass(eq=False)
class Cut(Packable):
    """Each output is a run of the features, as when one product gives q, k and v."""

    runs: Sequence[range]


@dataclass(eq=False)
class Pointwise(Packable):
    """A convolution with a kernel of one, which is a product with its weights."""


@dataclass(eq=False)
class Scaling(Packable):
    """A batch normalisation with stored statistics, whose channels are the first features."""


@dataclass(eq=False)
class Rotation(Packable):
    """A RotaryEmbedding. It reads its input, and then its tables or their rows' numbers."""

    heads: int
    half: int  # of the entries of a head that turn
    tables: Sequence[ir.Value] = ()  # if it looks up their rows
