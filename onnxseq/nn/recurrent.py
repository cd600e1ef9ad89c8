"""Recurrent layers."""

from __future__ import annotations

from typing import Any, ClassVar, TypedDict, Unpack

import onnx_ir as ir

from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import dims, rank, size
from onnxseq.nn.flow import Flow, Flows, Refusal, flows
from onnxseq.nn.layer import Layer, generator, uniform
from onnxseq.nn.scope import Scope
from onnxseq.nn.sequences import Sequences
from onnxseq.ops import rnn
from onnxseq.ops.rnn.common import Recurrent


class _Options(TypedDict, total=False):
    bias: bool
    bidirectional: bool
    reverse: bool
    return_state: bool
    seed: int | None


class _Recurrent(Layer):
    """Takes `x` or the table `(x, state)`, and gives `y` or, with `return_state`, `(y, state)`.

    One sequence's state is `[num_layers * directions, size]`, and a batch's has the batch first.
    Layer `k` has the weights `W_lk`, `R_lk` and `B_lk`, laid out as for the standard operator.
    All take the keywords `bias`, `bidirectional`, `reverse`, `return_state` and `seed`.
    """

    _definition: ClassVar[Any]

    def __init__(
        self,
        sizes: tuple[int, int, int, int],
        attributes: dict[str, Any],
        shown: dict[str, tuple[object, object]],
        /,
        *,
        bias: bool = True,
        bidirectional: bool = False,
        reverse: bool = False,
        return_state: bool = False,
        seed: int | None = None,
        **unknown: object,
    ) -> None:
        """`attributes` go to the operator, and `shown` is the subclass's own option, to print."""
        input_size, hidden_size, num_layers, proj_size = sizes
        definition = self._definition
        super().__init__(
            input_size,
            hidden_size,
            num_layers=(num_layers, 1),
            bias=(bias, True),
            bidirectional=(bidirectional, False),
            reverse=(reverse, False),
            return_state=(return_state, False),
            **shown,
        )
        if unknown:
            raise TypeError(f"{type(self).__name__} has no option {', '.join(unknown)}")
        self._expect_integers(
            1, input_size=input_size, hidden_size=hidden_size, num_layers=num_layers
        )
        self._expect_integers(0, proj_size=proj_size)
        if bidirectional and reverse:
            raise Error(f"{self._label()}: expected bidirectional or reverse, not both")
        attributes["direction"] = (
            "bidirectional" if bidirectional else "reverse" if reverse else "forward"
        )
        self._operator: Recurrent = definition(**attributes, final_state=bool(return_state))
        self._input_size, self._layers = input_size, num_layers
        output = proj_size or hidden_size
        self._state_sizes = [output, hidden_size] if definition is rnn.LSTM else [output]

        rng, count, rows = generator(seed), 1 + bool(bidirectional), definition.gates * hidden_size
        for k in range(num_layers):
            shapes: dict[str, tuple[int, ...]] = {
                "W": (rows, count * output if k else input_size),
                "R": (rows, output),
            }
            shapes |= {"B": (2 * rows,)} if bias else {}
            shapes |= {"P": (output, hidden_size)} if proj_size else {}
            for name, shape in shapes.items():
                self._weights[f"{name}_l{k}"] = uniform(rng, hidden_size, count, *shape)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        op, count = scope.op, len(self._operator.reversals)
        x, *given = flows(x)
        if len(given) not in (0, len(self._state_sizes)):
            form = "(h, c)" if len(self._state_sizes) == 2 else "h"
            raise Refusal(f"expected x or a table (x, {form}), got {1 + len(given)} tensors")
        batch = Sequences(scope, scope.features(x, self._input_size))
        initial = [
            self._initial(scope, batch, *pair)
            for pair in zip(given, self._state_sizes, strict=False)
        ]

        y, finals = batch.values, []
        for k in range(self._layers):
            W, R, B, P = (scope.weight(f"{name}_l{k}") for name in "WRBP")
            states: list[Any] = [None, None]
            for i, state in enumerate(initial):
                whole = self._layers == 1
                states[i] = state if whole else op.Slice(state, [k * count], [(k + 1) * count], [0])
            y = scope.emit(self._operator, y, batch.lengths, W, R, B, *states, P)
            if self._operator.final_state:
                y, *final = y
                finals.append(final)
        if not finals:
            return batch.like_input(y)
        ends = tuple(
            batch.from_states(op.Concat(*layers, axis=0) if layers[1:] else layers[0])
            for layers in zip(*finals, strict=True)
        )
        return batch.like_input(y), ends if len(ends) == 2 else ends[0]

    def _initial(self, scope: Scope, batch: Sequences, state: Flow, width: int) -> ir.Value:
        """A given state as the operators take it, `[layers * directions, batch, width]`."""
        op, rows = scope.op, self._layers * len(self._operator.reversals)
        # The operator checks the batch itself.
        value = scope.floats(state.holding(scope.unchecked.get(state.value, state.value))).value
        expected = f"a state of shape [{rows}, {width}] for each sequence"
        if state.lengths is not None or rank(value) != len(batch.batch_dims) + 2:
            raise Refusal(f"expected {expected}, got a tensor of rank {rank(value)}")
        *leading, has_rows, has_width = dims(value)
        certain = scope.expect_size(has_rows, rows, expected)
        scope.expect_size(has_width, width, expected)
        for mine, theirs in zip(leading, batch.batch_dims, strict=True):
            scope.link_sizes(mine, theirs)
        if not certain:  # The slices for the layers would hide extra rows.
            wrong = op.Not(op.Equal(size(op, value, -2), rows))
            value = checks.guard_tensor(op, value, wrong, scope.label, expected)
        return batch.to_states(value)


class LSTM(_Recurrent):
    """A stack of LSTMs. The state is the table `(h, c)`. `proj_size` adds the weights `P_lk`."""

    _definition = rnn.LSTM

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        proj_size: int = 0,
        **options: Unpack[_Options],
    ) -> None:
        sizes, shown = (input_size, hidden_size, num_layers, proj_size), (proj_size, 0)
        super().__init__(sizes, {}, {"proj_size": shown}, **options)


class GRU(_Recurrent):
    """A stack of GRUs: PyTorch's, or with `linear_before_reset=False` Torch7's and BigDL's."""

    _definition = rnn.GRU

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        linear_before_reset: bool = True,
        **options: Unpack[_Options],
    ) -> None:
        sizes, shown = (input_size, hidden_size, num_layers, 0), (linear_before_reset, True)
        super().__init__(
            sizes,
            {"linear_before_reset": bool(linear_before_reset)},
            {"linear_before_reset": shown},
            **options,
        )


class RNN(_Recurrent):
    """A stack of plain recurrences, whose `nonlinearity` is tanh or relu."""

    _definition = rnn.RNN

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        nonlinearity: str = "tanh",
        **options: Unpack[_Options],
    ) -> None:
        sizes, shown = (input_size, hidden_size, num_layers, 0), (nonlinearity, "tanh")
        super().__init__(sizes, {"activation": nonlinearity}, {"nonlinearity": shown}, **options)
