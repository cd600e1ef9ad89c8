"""Holds an exported model to its module, on inputs of other sizes than the example's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch

from onnxseq.checking.compare import compare
from onnxseq.convert.torch.arguments import Call, Value, as_numpy
from onnxseq.convert.torch.axes import Axes, Run, only_lengths, resized
from onnxseq.convert.torch.internals import Assumption
from onnxseq.convert.torch.samples import Sizes, Style
from onnxseq.errors import Error
from onnxseq.model.signature import LENGTHS_SUFFIX, Signature
from onnxseq.runtime.backends import native
from onnxseq.runtime.feeds import Feeds, unflatten
from onnxseq.runtime.session import Session

_LARGEST_SIZE = 4200  # A branch on a size beyond this is not tried.
_MOST_BRANCHES = 24
_STYLES: tuple[Style, ...] = ("shuffled", "sorted", "full")


@dataclass(frozen=True)
class Case:
    feeds: Feeds
    expected: Any
    breaks: Sequence[Assumption] = ()

    def __str__(self) -> str:
        return ", ".join(f"{name} {list(array.shape)}" for name, array in self.feeds.items())


def make_cases(run: Run, call: Call, axes: Axes, assumptions: Sequence[Assumption]) -> list[Case]:
    """The example, other sizes, and sizes on the far side of each branch that the trace took."""
    example = [given.example for given in call.inputs]
    cases = [Case(_feeds(call, example), run(example))]

    def add(sizes: Sizes, styles: Sequence[Style], seed: int) -> bool:
        breaks = [a for a in assumptions if not a.holds(_by_traced_size(axes, sizes))]
        for style in styles:
            values = axes.sample(sizes, style, seed)
            with suppress(Exception):  # What the module refuses is not held against the model.
                cases.append(Case(_feeds(call, values), run(values), breaks))
                return True
        return False

    plans: list[tuple[Sizes, Sequence[Style]]] = [(axes.sizes, ["loose"])]
    plans += [(sizes, _STYLES) for sizes in (*_other_sizes(axes), *_branches(axes, assumptions))]
    for seed, (sizes, styles) in enumerate(plans):
        if not add(sizes, styles, seed):
            for group in axes.groups:
                add(resized(axes.sizes, group, sizes[group[0]]), styles, seed)
    return cases


def first_failure(
    model: onnx.ModelProto, cases: Sequence[Case], zeroed: Sequence[str] = ()
) -> tuple[Case, str] | None:
    """The zeros in `zeroed` outputs are passed over: `pack` has checked that they are padding."""
    outputs, names = Signature.of(model).outputs, [output.name for output in model.graph.output]
    for backend in ("portable", "native") if native.is_built() else ("portable",):
        try:
            session = Session(model, backend)
        except Error as error:
            return cases[0], str(error)
        for case in cases:
            try:
                results = dict(zip(names, session.run(names, case.feeds), strict=True))
            except Error as error:
                return case, str(error)
            results |= {name: np.ma.masked_equal(results[name], 0) for name in zeroed}
            if problem := difference(as_numpy(unflatten(outputs, results)), case.expected):
                return case, problem
    return None


def difference(got: Any, expected: Any) -> str | None:
    if isinstance(got, list) and isinstance(expected, list):
        if len(got) != len(expected):
            return f"a result has {len(got)} entries, not {len(expected)}"
        return next(filter(None, map(difference, got, expected)), None)
    if not isinstance(got, np.ndarray):
        return None if type(got) is type(expected) and got == expected else "a result differs"
    try:
        expected = np.asarray(expected)
    except ValueError:
        return "a result is a tensor, not a list"
    # `squeeze()` also drops a batch of one, where a graph's ranks are fixed.
    if got.ndim != expected.ndim and got.squeeze().shape == expected.squeeze().shape:
        expected = expected.reshape(got.shape)
    if isinstance(got, np.ma.MaskedArray) and got.shape == expected.shape:
        got = np.where(got.mask, expected, got.data)
    return compare("a result", got, expected).problem


def _feeds(call: Call, values: Sequence[Value]) -> Feeds:
    feeds = {}
    for given, value in zip(call.inputs, values, strict=True):
        if isinstance(value, list):
            feeds[given.name] = torch.cat(value).numpy()
            feeds[given.name + LENGTHS_SUFFIX] = np.array([len(x) for x in value], np.int64)
        else:
            feeds[given.name] = value.contiguous().numpy()
    return feeds


def _other_sizes(axes: Axes) -> Iterator[Sizes]:
    yield axes.sizes
    steps = [group for group in axes.groups if group != axes.batch and not only_lengths(group)]
    for batch, scale, more in ((1, 1, 0), (2, 2, 0), (7, 1, 3), (3, 0.5, 1), (3, 0, 2), (2, 0, 1)):
        sizes = resized(axes.sizes, axes.batch, batch)
        for group in steps:
            sizes = resized(sizes, group, int(axes.sizes[group[0]] * scale) + more)
        yield _with_lengths_that_fit(axes, sizes)


def _with_lengths_that_fit(axes: Axes, sizes: Sizes) -> Sizes:
    """Lengths that were short of their axis in the example are tied to none."""
    steps = [g for g in axes.groups if g != axes.batch and not only_lengths(g)]
    for group in filter(only_lengths, axes.groups) if steps else ():
        sizes = resized(sizes, group, min(sizes[g[0]] for g in steps))
    return sizes


def _branches(axes: Axes, assumptions: Sequence[Assumption]) -> list[Sizes]:
    found: list[Sizes] = []
    tried = list(_other_sizes(axes))
    for assumption in assumptions:
        if any(not assumption.holds(_by_traced_size(axes, sizes)) for sizes in tried + found):
            continue
        near = {n + k for n in assumption.numbers() | {*axes.sizes.values()} for k in (-1, 0, 1)}
        near |= {2**power for power in range(13)}
        options = (
            _with_lengths_that_fit(axes, resized(axes.sizes, group, size))
            for size in sorted(n for n in near if 0 < n <= _LARGEST_SIZE)
            for group in axes.groups
        )
        broken = (s for s in options if not assumption.holds(_by_traced_size(axes, s)))
        if len(found) < _MOST_BRANCHES and (sizes := next(broken, None)):
            found.append(sizes)
    return found


def _by_traced_size(axes: Axes, sizes: Sizes) -> dict[int, int]:
    changed = {axes.sizes[g[0]]: sizes[g[0]] for g in axes.groups if not only_lengths(g)}
    for i, given in enumerate(axes.sampler.inputs):
        if given.ragged:
            changed[axes.sizes[i, 0] * axes.sizes[i, 1]] = sizes[i, 0] * sizes[i, 1]
    return changed
