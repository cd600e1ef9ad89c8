"""What the analysis knows of a node that can run on real steps alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxseq.analysis.layout import Layout


@dataclass
class Step:
    node: ir.Node
    #: The values that it reads position by position, each in the layout that it takes it to have.
    reads: Sequence[tuple[ir.Value, Layout]]
    #: Of each output. None for one without steps, such as a final state.
    layouts: Sequence[Layout | None]
    #: Given a builder, the frame, and `reads` packed, it builds the outputs.
    build: Callable[..., Sequence[ir.Value | None]]
    #: The nodes before `node` that it replaces too.
    covers: Sequence[ir.Node] = ()
    #: Whether its output at the padding is zero anyway, so that packing loses nothing.
    exact: bool = False
