"""Stand-ins for `torch.nn.utils.rnn` and the recurrent layers, which run while tracing.

They compute on ragged batches, and leave placeholder nodes for `lowering` to replace.

- A `PackedSequence` is PyTorch's own, with every field right. Beside its `data` we remember the
  same rows sequence by sequence, so the reordering is dead code unless the module reads `data`.
- A list of sequences of any count is a list of one tensor, the sequences end to end, which is known
  by its first size. A comprehension over it thus runs once, on all steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from onnxseq.convert.torch import internals
from onnxseq.convert.torch.each_length import EachLength
from onnxseq.convert.torch.lowering import PLACEHOLDERS


@dataclass
class _Order:
    """Where the steps of a ragged batch with these lengths lie in a PackedSequence's data."""

    lengths: Tensor
    batch_sizes: Tensor
    places: Tensor  # of each step, in data
    steps: Tensor  # of each row of data
    indices: tuple[Tensor | None, Tensor | None]  # sorted and unsorted
    known: list[tuple[Tensor, int, Tensor]] = field(default_factory=list)

    def pack(self, values: Tensor) -> PackedSequence:
        data = values.index_select(0, self.steps)
        self.known.append((data, internals.edits(data), values))
        return PackedSequence(data, self.batch_sizes, *self.indices)

    def unpack(self, data: Tensor) -> Tensor:
        for packed, edits, values in self.known:
            if packed is data and edits == internals.edits(data):
                return values
        return data.index_select(0, self.places)


class Sequences:
    """The stand-ins, and what they remember during one trace."""

    def __init__(self) -> None:
        self._orders: list[_Order] = []
        self._lists: list[tuple[Any, Tensor]] = []
        self._measures: list[tuple[Tensor, int, Any, Any]] = []

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        names = ("pack_padded_sequence", "pad_packed_sequence", "pack_sequence", "pad_sequence")
        with ExitStack() as stack:
            for name in (*names, "unpack_sequence", "unpad_sequence"):
                stack.enter_context(internals.redirected(getattr(rnn, name), getattr(self, name)))
            for layer in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
                stack.enter_context(internals.redirected(layer.forward, self.recur))
            yield

    def as_list(self, values: Tensor, lengths: Tensor) -> list[Tensor]:
        self._lists.append((values.shape[0], lengths))
        return [values]

    def lengths_of(self, items: Any) -> Tensor | None:
        """The lengths, if `items` stands for a list of sequences, or for a list of their sizes."""
        if not isinstance(items, list | tuple) or len(items) != 1:
            return None
        if isinstance(items[0], EachLength):
            return items[0].lengths
        size = items[0].shape[0] if isinstance(items[0], Tensor) and items[0].ndim else items[0]
        if not isinstance(size, torch.SymInt):
            return None
        return next((n for total, n in self._lists[::-1] if internals.same_size(total, size)), None)

    def depends_on_list(self, size: Any) -> bool:
        """Whether a size follows from what seems the length of each sequence in a list."""
        return any(internals.follows_from(size, total) for total, _ in self._lists)

    @property
    def longest(self) -> list[Any]:
        """The sizes that stand for the longest sequence of a batch."""
        return [longest for *_, longest in self._measures]

    def as_batch(self, value: Any) -> tuple[Tensor, ...] | None:
        """The values and lengths of a batch of sequences, or the tensor for a list of numbers."""
        match value:
            case [EachLength(lengths=numbers)]:
                return (numbers,)
            case [[EachLength(lengths=numbers)]] if self.lengths_of([numbers]) is not None:
                value = [numbers]
        if isinstance(value, PackedSequence):
            order = self._order_of(value)
            return order.unpack(value.data), order.lengths
        lengths = self.lengths_of(value)
        return None if lengths is None or not isinstance(value[0], Tensor) else (value[0], lengths)

    def mapped(self, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        """`change(x)`, which treats all rows alike, and so needs no PackedSequence's order."""
        for order in self._orders:
            for packed, edits, values in order.known:
                if packed is x and edits == internals.edits(x):
                    return order.pack(change(values)).data
        return change(x)

    def pack_padded_sequence(
        self, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
    ) -> PackedSequence:
        (values,) = self.unpad_sequence(input, lengths := self.as_lengths(lengths), batch_first)
        return self._new_order(lengths, values.shape[0], enforce_sorted).pack(values)

    def pack_sequence(self, sequences: Any, enforce_sorted: bool = True) -> PackedSequence:
        values, lengths = self._join(sequences)
        return self._new_order(lengths, values.shape[0], enforce_sorted).pack(values)

    def pad_packed_sequence(
        self,
        sequence: PackedSequence,
        batch_first: bool = False,
        padding_value: float = 0.0,
        total_length: Any = None,
    ) -> tuple[Tensor, Tensor]:
        order = self._order_of(sequence)
        padded = self.pad(order.unpack(sequence.data), order.lengths, padding_value, total_length)
        return padded if batch_first else padded.transpose(0, 1).contiguous(), order.lengths.clone()

    def pad_sequence(
        self,
        sequences: Any,
        batch_first: bool = False,
        padding_value: float = 0.0,
        padding_side: str = "right",
    ) -> Tensor:
        values, lengths = self._join(sequences)
        padded = self.pad(values, lengths, padding_value)
        if padding_side == "left":
            rows, steps = padded.shape[:2]
            columns = (torch.arange(steps) + lengths[:, None]) % torch.full((), steps)
            padded = padded.flatten(0, 1)[torch.arange(rows)[:, None] * steps + columns]
        return padded if batch_first else padded.transpose(0, 1).contiguous()

    def unpack_sequence(self, packed_sequences: PackedSequence) -> list[Tensor]:
        order = self._order_of(packed_sequences)
        return self.as_list(order.unpack(packed_sequences.data).clone(), order.lengths)

    def unpad_sequence(
        self, padded_sequences: Tensor, lengths: Any, batch_first: bool = False
    ) -> list[Tensor]:
        x = padded_sequences if batch_first else padded_sequences.transpose(0, 1)
        lengths = self.as_lengths(lengths)
        shape = [self._measure(lengths)[0], *x.shape[2:]]
        return self.as_list(placeholder("FromPadded", [x, lengths], x.dtype, [shape])[0], lengths)

    def recur(self, layer: torch.nn.RNNBase, input: Any, hx: Any = None) -> tuple[Any, Any]:
        states = [] if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)
        if isinstance(input, PackedSequence):
            order = self._order_of(input)
            y, finals = _recurrence(layer, order.unpack(input.data), order.lengths, states)
            output: Any = order.pack(y)
        elif input.ndim == 2:
            lengths = torch.full((1,), input.shape[0], dtype=torch.int64)
            output, finals = _recurrence(layer, input, lengths, [s.unsqueeze(1) for s in states])
            finals = [final.squeeze(1) for final in finals]
        else:
            x = input if layer.batch_first else input.transpose(0, 1)
            rows, steps, features = x.shape
            lengths = torch.full((rows,), steps, dtype=torch.int64)
            y, finals = _recurrence(layer, x.reshape(rows * steps, features), lengths, states)
            output = y.reshape(rows, steps, y.shape[1])
            output = output if layer.batch_first else output.transpose(0, 1).contiguous()
        return output, tuple(finals) if layer.mode == "LSTM" else finals[0]

    def as_lengths(self, lengths: Any) -> Tensor:
        if isinstance(lengths, Tensor):
            return lengths if lengths.dtype == torch.int64 else lengths.long()
        if (known := self.lengths_of(lengths)) is not None:
            return known
        parts = [n.long() if isinstance(n, Tensor) else torch.full((), n) for n in lengths]
        return torch.stack(parts).long()

    def _join(self, sequences: Any) -> tuple[Tensor, Tensor]:
        if isinstance(sequences, Tensor):
            return sequences.flatten(0, 1), torch.full(sequences.shape[:1], sequences.shape[1])
        sequences = list(sequences)
        if (lengths := self.lengths_of(sequences)) is not None:
            return sequences[0], lengths
        return torch.cat(sequences), self.as_lengths([s.shape[0] for s in sequences])

    def _measure(self, lengths: Tensor) -> tuple[Any, Any]:
        """The total and the longest. Asked twice, they must be the same symbols."""
        for tensor, edits, total, longest in self._measures:
            if tensor is lengths and edits == internals.edits(lengths):
                return total, longest
        total, longest = internals.counted(lengths.sum(), 1), internals.counted(lengths.max(), 1)
        self._measures.append((lengths, internals.edits(lengths), total, longest))
        return total, longest

    def pad(self, values: Tensor, lengths: Tensor, padding: float, steps: Any = None) -> Tensor:
        inputs = [values, lengths]
        if steps is None:
            steps = self._measure(lengths)[1]
        else:
            steps = internals.counted(steps) if isinstance(steps, Tensor) else steps
            inputs.append(torch.full((1,), steps, dtype=torch.int64))
        shape = [lengths.shape[0], steps, *values.shape[1:]]
        (padded,) = placeholder("ToPadded", inputs, values.dtype, [shape])
        if padding == 0:
            return padded
        beyond = torch.arange(steps) >= lengths[:, None]
        return padded.masked_fill(beyond[(..., *[None] * (values.ndim - 1))], padding)

    def _new_order(self, lengths: Tensor, total: Any, is_sorted: bool) -> _Order:
        measures = self._measure(lengths)
        lengths = lengths.clone()  # The module may go on to change its own in place.
        self._measures.append((lengths, internals.edits(lengths), *measures))
        batch_sizes = (torch.arange(measures[1])[:, None] < lengths).sum(1)
        # Lengths that should have come sorted and did not still get each sequence's right result.
        by_length = lengths.sort(descending=True)[1]
        ranks = by_length.sort()[1]
        places, steps = placeholder(
            "Order", [lengths, batch_sizes, ranks], torch.int64, [[total]] * 2
        )
        indices = (None, None) if is_sorted else (by_length, ranks)
        self._orders.append(_Order(lengths, batch_sizes, places, steps, indices))
        return self._orders[-1]

    def _order_of(self, packed: PackedSequence) -> _Order:
        data, batch_sizes, by_length, ranks = packed
        related = [order for order in self._orders if order.batch_sizes is batch_sizes]
        for order in related:
            if order.indices[0] is by_length and (by_length is not None or ranks is None):
                return order
        # It was put together by hand, with other indices than it was packed with.
        if related:
            lengths = related[0].lengths.sort(descending=True)[0]
            measures = self._measure(related[0].lengths)
        else:
            rows = torch.arange(internals.counted(batch_sizes[0], 1))
            lengths = (rows[:, None] < batch_sizes).sum(1)
            measures = data.shape[0], batch_sizes.shape[0]
        if ranks is None:
            order_ranks = torch.arange(lengths.shape[0])
        else:
            lengths, order_ranks = lengths.index_select(0, ranks), ranks
        self._measures.append((lengths, internals.edits(lengths), *measures))
        shapes = [[data.shape[0]]] * 2
        places, steps = placeholder(
            "Order", [lengths, batch_sizes, order_ranks], torch.int64, shapes
        )
        self._orders.append(_Order(lengths, batch_sizes, places, steps, (by_length, ranks)))
        return self._orders[-1]


def _recurrence(
    layer: torch.nn.RNNBase, x: Tensor, lengths: Tensor, states: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    directions, width = 1 + layer.bidirectional, layer.proj_size or layer.hidden_size
    widths = [width, layer.hidden_size] if layer.mode == "LSTM" else [width]
    y, *finals = placeholder(
        "Recurrence",
        [x, lengths, *states, *internals.weights_of(layer)],
        x.dtype,
        [
            [x.shape[0], directions * width],
            *([layer.num_layers * directions, lengths.shape[0], w] for w in widths),
        ],
        mode=layer.mode,
        layers=layer.num_layers,
        directions=directions,
        states=len(states),
        bias=int(layer.bias),
        dropout=float(layer.dropout if layer.dropout < 1 else 0),
    )
    return y, finals


def placeholder(
    kind: str, inputs: list[Tensor], dtype: torch.dtype, shapes: list[Any], **attributes: Any
) -> Sequence[Tensor]:
    return torch.onnx.ops.symbolic_multi_out(
        f"{PLACEHOLDERS}::{kind}",
        inputs,
        attributes,
        dtypes=[dtype] * len(shapes),
        shapes=shapes,
        version=1,
    )
