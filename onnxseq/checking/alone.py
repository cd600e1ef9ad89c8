"""Runs each sequence of a batch by itself, and compares with its share of the batch's result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from onnxseq.analysis.cases import Cases
from onnxseq.analysis.roles import DATA, Role, markers_among
from onnxseq.checking.compare import Difference, Results, compare, worst
from onnxseq.errors import Error
from onnxseq.model.signature import Port, leaves
from onnxseq.ragged import unchecked
from onnxseq.runtime.feeds import Feeds

MAX_SEQUENCES = 32  # of a larger batch, spread evenly over it


def _batch_size(roles: Sequence[Role], feeds: Feeds) -> int | None:
    """None if the inputs have no batch axis, or do not agree on it."""
    sizes = {
        len(feeds[role.port.lengths]) if role.port.ragged else feeds[role.port.name].shape[axis]
        for role in roles
        if (axis := role.batch_axis) is not None
    }
    return sizes.pop() if len(sizes) == 1 else None


def compare_alone(
    run: Callable[[Feeds], Results],
    cases: Cases,
    feeds: Feeds,
    together: Results,
    tolerance: float,
    on_the_left: bool = False,
) -> Difference | None:
    """None if there was nothing to compare. Padding is cut off the right, or `on_the_left`."""
    signature, roles = cases.signature, cases.roles
    count = _batch_size(roles, feeds)
    if count is None or count < 2 or signature.mixes_batch:
        return None
    differences = []
    for index in np.unique(np.linspace(0, count - 1, MAX_SEQUENCES).round().astype(int)).tolist():
        own = _select(roles, feeds, index)
        if (trimmed := _without_padding(roles, own, on_the_left)) is None:
            continue
        try:
            alone = _first_that_runs(run, trimmed, own)
        except Error as error:
            return Difference(np.inf, f"sequence {index} fails when it is alone: {error}")
        for port in leaves(signature.outputs):
            for share, single in _shares(port, together, alone, index, count, on_the_left):
                differences.append(
                    compare(f"{port.name} of sequence {index}", share, single, tolerance)
                )
    return worst(differences) if differences else None


def _first_that_runs(run: Callable[[Feeds], Results], trimmed: Feeds, padded: Feeds) -> Results:
    """A padded model may need more steps than a short sequence has."""
    try:
        return run(trimmed)
    except Error:
        return run(padded)


def _select(roles: Sequence[Role], feeds: Feeds, index: int) -> Feeds:
    own = dict(feeds)
    for role in roles:
        port = role.port
        if port.ragged:
            own[port.name] = unchecked(feeds[port.name], feeds[port.lengths])[index]
            own[port.lengths] = feeds[port.lengths][index : index + 1]
        elif role.batch_axis is not None:
            own[port.name] = feeds[port.name].take([index], role.batch_axis)
    return own


def _without_padding(roles: Sequence[Role], own: Feeds, on_the_left: bool) -> Feeds | None:
    """One padded sequence without the padding at one end, or None if it is all padding."""
    trimmed = dict(own)
    markers = markers_among(roles)
    reals = (role.real(own[role.port.name]) for role in markers if role.batch_axis is not None)
    ends = {
        int(np.flatnonzero(real[0, :: -1 if on_the_left else 1]).max(initial=-1)) + 1
        for real in reals
    }
    if 0 in ends:
        return None
    if len(ends) == 1:
        kept = np.arange(ends.pop())
        for role in _marked(roles, markers):
            array, (axis,) = own[role.port.name], role.time_axes()
            if array.shape[axis] >= len(kept):
                trimmed[role.port.name] = array.take(kept - len(kept) * on_the_left, axis)
    return trimmed


def _marked(roles: Sequence[Role], markers: Sequence[Role]) -> list[Role]:
    """The inputs whose steps the markers speak of. A decoder's are not its encoder's."""

    def steps(role: Role) -> list[object]:
        return [(role.port.shape or ())[axis] for axis in role.time_axes()]

    timed = [role for role in roles if len(steps(role)) == 1]
    alike = [role for role in timed if steps(role) in map(steps, markers)]
    return alike if any(role.kind == DATA for role in alike) else timed


def _shares(
    port: Port, together: Results, alone: Results, index: int, count: int, on_the_left: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The sequence's part of a batch's output beside its output alone, if they can be told."""
    whole, single = together[port.name], alone[port.name]
    if port.ragged:
        yield unchecked(whole, together[port.lengths])[index], single
        return
    if not isinstance(whole, np.ndarray) or whole.ndim != np.ndim(single):
        return
    axes = [
        i
        for i, pair in enumerate(zip(whole.shape, single.shape, strict=True))
        if pair == (count, 1)
    ]
    if len(axes) == 1:
        window = [slice(-size, None) if on_the_left else slice(size) for size in single.shape]
        window[axes[0]] = slice(index, index + 1)
        yield whole[tuple(window)], single
