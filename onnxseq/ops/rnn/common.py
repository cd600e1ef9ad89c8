"""What the recurrent operators have in common: directions, and the shapes of their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from onnxseq.graph.definition import Operator

_T = TypeVar("_T")
H_SHAPE = "initial_h of shape [directions, batch, output]"
C_SHAPE = "initial_c of shape [directions, batch, hidden]"


class Inputs(NamedTuple, Generic[_T]):
    """A recurrent node's inputs: arrays in the reference, graph values in the body."""

    x: _T
    lengths: _T
    W: _T
    R: _T
    B: _T | None = None
    initial_h: _T | None = None
    initial_c: _T | None = None
    P: _T | None = None


class GradientInputs(NamedTuple, Generic[_T]):
    saved: _T
    previous: _T
    lengths: _T
    R: _T
    dy: _T
    d_final_h: _T | None = None
    d_final_c: _T | None = None
    P: _T | None = None


class Sizes(NamedTuple):
    input: int
    hidden: int
    output: int  # of the state that is fed back: `hidden` unless projected


class Directed(Operator):
    dtypes = ("float32",)
    cell: ClassVar[str]
    gates: ClassVar[int]

    direction: str

    def __post_init__(self) -> None:
        known = self.direction in ("forward", "reverse", "bidirectional")
        self.expect(known, "direction forward, reverse or bidirectional", repr(self.direction))
        activation = getattr(self, "activation", "tanh")
        self.expect(activation in ("tanh", "relu"), "activation tanh or relu", repr(activation))

    def label(self) -> str:
        return type(self).__name__

    @property
    def reversals(self) -> tuple[bool, ...]:
        """For each direction, whether it runs from the last step to the first."""
        return (
            (False, True) if self.direction == "bidirectional" else (self.direction == "reverse",)
        )

    @property
    def saved_blocks(self) -> int:
        """Each step saves its activated gates, then an LSTM its old cell, and a GRU the
        candidate's recurrent term."""
        return self.gates + (self.cell != "RNN")

    @property
    def reset_after(self) -> bool:
        return getattr(self, "linear_before_reset", False)

    @property
    def relu(self) -> bool:
        return getattr(self, "activation", None) == "relu"


class Recurrent(Directed):
    final_state: bool
    save: bool

    def sizes(self, inputs: Inputs[Any]) -> Sizes:
        """Checks every size that is known: all of an array's, some of a graph value's."""
        count, w = len(self.reversals), list(inputs.W.shape)
        usable = len(w) == 3 and all(isinstance(n, int) and n > 0 for n in w)
        usable = usable and w[0] == count and w[1] % self.gates == 0
        self.expect(usable, "W of shape [directions, gates * hidden, input]", w)
        rows, hidden = w[1], w[1] // self.gates
        output = inputs.P.shape[1] if inputs.P is not None and len(inputs.P.shape) == 3 else hidden
        batch = next(iter(inputs.lengths.shape), None)
        for tensor, shape, expected in (
            (inputs.P, [count, output, hidden], "P of shape [directions, output, hidden]"),
            (inputs.R, [count, rows, output], "R of shape [directions, gates * hidden, output]"),
            (inputs.B, [count, 2 * rows], "B of shape [directions, 2 * gates * hidden]"),
            (inputs.x, [None, w[2]], f"steps of {w[2]} features"),
            (inputs.lengths, [None], "int64 lengths of rank 1"),
            (inputs.initial_h, [count, batch, output], H_SHAPE),
            (inputs.initial_c, [count, batch, hidden], C_SHAPE),
        ):
            if tensor is not None:
                self.expect(may_match(tensor.shape, shape), expected, list(tensor.shape))
        return Sizes(w[2], hidden, output)


def may_match(shape: Sequence[Any], wanted: Sequence[Any]) -> bool:
    return len(shape) == len(wanted) and all(
        a == b
        for a, b in zip(shape, wanted, strict=True)
        if isinstance(a, int) and isinstance(b, int)
    )
