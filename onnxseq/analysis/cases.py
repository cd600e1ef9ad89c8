"""The batches that a model is learned from, checked on and timed on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from onnxseq.analysis.dataflow import Dataflow
from onnxseq.analysis.inputs import CannotGenerate, generate, remasked, sentence_lengths, with_past
from onnxseq.analysis.roles import fixed_batch, roles_of
from onnxseq.model.protos import metadata_of, walk
from onnxseq.model.signature import METADATA_KEY, Signature
from onnxseq.runtime.feeds import Feeds

LONGEST_CHECKED = 1024  # Beyond it, only a proof or a guard will do.
_PAST = 7  # steps of a cache
_MOST_THRESHOLDS = 6
_LARGEST_VARIED = 2**12  # elements of a default. Larger ones are weights that a file lists too.


@dataclass(frozen=True, eq=False)
class Case:
    """One batch on which two models must agree."""

    name: str
    feeds: Feeds
    generated: bool = False  # Then a model that does not take it is not at fault.
    instead: Case | None = None  # to try if the model does not


def as_given(sample: Feeds | None, *, generated: bool) -> list[Case]:
    return [] if sample is None else [Case("given inputs", sample, generated)]


def with_generated(given: Sequence[Case], generate: Callable[[], Sequence[Case]]) -> list[Case]:
    """Where no input can be made up, the given ones have to do."""
    try:
        return [*given, *generate()]
    except CannotGenerate:
        if not given:
            raise
        return list(given)


class Cases:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self.signature = model, Signature.of(model)
        self._flow = Dataflow(model)
        self.roles = roles_of(model, self.signature, self._flow)

    @cached_property
    def fixed_batch(self) -> dict[str, int]:
        """Its axis in each input, if it is fixed at 1. What `export` fixed, it found to be so."""
        is_ours = metadata_of(self._model, METADATA_KEY) is not None
        return {} if is_ours else fixed_batch(self.roles, self._flow)

    def batch(self, lengths: Sequence[int], seed: int = 0) -> Feeds:
        return generate(self.signature, self.roles, list(lengths), seed)

    def sentences(self, count: int, seed: int = 0) -> Feeds:
        return self.batch(sentence_lengths(self.signature, count, seed), seed)

    def usual(self, *, one_very_long: bool = True) -> list[Case]:
        """The shapes that tend to expose faults."""
        least = self._least
        batches = {
            "mixed lengths": [least + n for n in (5, 2, 9, 3, 7, 2, 4)],
            "lengths 0 and 1": [1, 0, least + 3, 0, 1],
            "equal lengths": [least + 6] * 4,
            "one very long": [least + 2, least + 200, least + 1],
            "batch of one": [least + 8],
        }
        if self.signature.built_here:
            batches |= {"only empty sequences": [0, 0], "empty batch": []}
        (name, lengths), *others = batches.items()
        cases = [Case(name, self.batch(lengths), True)]
        for seed, (name, lengths) in enumerate(others if self._is_resizable else (), 1):
            if one_very_long or name != "one very long":
                cases += filter(None, [self._one_of({name: lengths}, seed)])
        if self.signature.built_here or not self._is_resizable:
            return cases
        other = self._one_of({"short ones": [5, 2, 8], "long ones": [480, 640]})
        return [Case(cases[0].name, cases[0].feeds, True, other), *cases[1:]]

    def for_rewrites(self, given: Sequence[Case] = (), limits: Collection[int] = ()) -> list[Case]:
        """The given and the usual ones, and those on which a rewrite tends to go wrong.

        They lie on both sides of `limits`, and of each size that the graph compares with.
        """
        return with_generated(given, lambda: self._for_rewrites(limits))

    def probes(self, sample: Feeds | None = None) -> Iterator[Feeds]:
        """Batches to learn a model's values from, until it takes one."""
        try:
            yield from self._generated_probes(sample)
        except CannotGenerate:
            if sample is None:
                raise
        yield from filter(None, [sample])

    @cached_property
    def _is_resizable(self) -> bool:
        return any(role.batch_axis is not None or role.time_axes() for role in self.roles)

    @property
    def _least(self) -> int:
        """Other people's models often shrink their time axis, and need some of it to start with."""
        return self.signature.ample_sizes.get("steps", 0) if self.signature.built_here else 32

    def _for_rewrites(self, limits: Collection[int]) -> list[Case]:
        cases = self.usual(one_very_long=False)
        first = cases[0].feeds
        if any(role.padding is not None for role in self.roles):
            for how in ("left padding", "holes", "an empty row", "a soft mask"):
                if feeds := remasked(self.roles, first, how):
                    cases.append(Case(how, feeds, True))
        if feeds := with_past(self.roles, first, _PAST):
            cases.append(Case("a cache with steps", feeds, True))
        cases += self._with_two_lengths(first)
        if defaults := dict(self._other_defaults()):
            cases.append(Case("other values for defaults", first | defaults, True))
        cases += [Case(name, first | feeds, True) for name, feeds in self._other_settings(first)]
        if not any(role.port.ragged or role.time_axes() for role in self.roles):
            return cases
        found = sorted(n for n in {*limits, *self._flow.thresholds()} if 2 < n < LONGEST_CHECKED)
        sides = sorted({n + more for n in found[-_MOST_THRESHOLDS:] for more in (0, 1)})
        longer = [self._one_of({f"{n} steps": [n, 2]}) for n in sides]
        longest = [n for n in (LONGEST_CHECKED, 512, 200) if n >= max(sides, default=0)]
        longer.append(self._one_of({f"{n} steps": [n, self._least + 1] for n in longest}))
        return [*cases, *filter(None, longer)]

    def _generated_probes(self, sample: Feeds | None) -> Iterator[Feeds]:
        for lengths in ([5, 53, 18], [5, 13, 8], [211, 480, 300]):
            yield from filter(None, [with_past(self.roles, batch := self.batch(lengths), _PAST)])
            yield batch
        if sample is not None:  # For inputs, such as a state or a setting, that cannot be made up.
            fixed = (r.port.name for r in self.roles if r.batch_axis is None and not r.time_axes())
            yield self.batch([5, 53, 18]) | {name: sample[name] for name in fixed}

    def _one_of(self, batches: Mapping[str, Sequence[int]], seed: int = 0) -> Case | None:
        """Without those that are too large, as many steps are on several axes at once."""
        case = None
        for name, lengths in reversed(list(batches.items())):
            with suppress(CannotGenerate):
                case = Case(name, self.batch(lengths, seed), True, case)
        return case

    def _with_two_lengths(self, first: Feeds) -> Iterator[Case]:
        """Inputs whose steps have different names, as a source's and a target's, differ in them."""
        timed = [role for role in self.roles if role.time_axes() and not role.port.ragged]
        symbols = {r.port.name: (r.port.shape or ())[r.time_axes()[0]] for r in timed}
        if len(kinds := [*dict.fromkeys(symbols.values())]) != 2:
            return
        other = self.batch([9, 1, 20, 0, 3, 12, 2], 1)
        for symbol in kinds:
            shorter = {name: other[name] for name, own in symbols.items() if own == symbol}
            yield Case(f"fewer steps in {symbol}", first | shorter, True)

    def _other_settings(self, feeds: Feeds) -> Iterator[tuple[str, Feeds]]:
        """Values of the inputs that are one number, which may choose another branch of an If."""
        if all(node.op_type != "If" for node in walk(self._model.graph.node)):
            return
        for name, given in feeds.items():
            if self.signature.tensors[name].shape in ((), (1,)) and given.dtype.kind in "biuf":
                near = {n + more for n in self._flow.compared(name) for more in (-1, 0, 1)}
                for number in sorted(near)[-_MOST_THRESHOLDS:] or (0, 1):
                    if (other := np.full(given.shape, number).astype(given.dtype)) != given:
                        yield f"{name} = {number}", {name: other}

    def _other_defaults(self) -> Iterator[tuple[str, np.ndarray]]:
        inputs = {x.name for x in self._model.graph.input} if self._model.ir_version >= 4 else ()
        for tensor in self._model.graph.initializer:
            is_small = np.prod(tensor.dims) <= _LARGEST_VARIED
            if tensor.name in inputs and tensor.data_type == tensor.FLOAT and is_small:
                default = onnx.numpy_helper.to_array(tensor)
                yield tensor.name, np.asarray(0.75 * default + 0.125, np.float32)
