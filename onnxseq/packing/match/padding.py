"""Sorts attentions and recurrences by the padding that they are told of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.algebra import Size
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Sizes
from onnxseq.analysis.padding import Markers, find_markers, real_in_run
from onnxseq.analysis.roles import Role
from onnxseq.errors import Left
from onnxseq.packing.match.attention import FoundAttention
from onnxseq.packing.match.recurrent import FoundRecurrence

Seed = FoundAttention | FoundRecurrence


@dataclass
class Padding:
    """One way in which a batch is padded. Without markers or lengths, every position counts."""

    sizes: Sizes
    markers: Markers = field(default_factory=dict)
    real_in_run: np.ndarray | None = None
    #: The steps that the markers speak of, where those of a cache come before the others.
    marked_steps: Size | None = None
    seeds: list[Seed] = field(default_factory=list)
    #: The attentions whose keys, and not queries, are of this batch.
    readers: list[FoundAttention] = field(default_factory=list)

    @property
    def lengths(self) -> ir.Value | None:
        seed = next(iter(self.seeds), None)
        return seed.lengths if isinstance(seed, FoundRecurrence) else None

    @property
    def is_whole(self) -> bool:
        return not self.markers and self.lengths is None

    @property
    def attentions(self) -> list[FoundAttention]:
        return [seed for seed in (*self.seeds, *self.readers) if isinstance(seed, FoundAttention)]

    @property
    def givers(self) -> list[ir.Value]:
        """The values through which they are told."""
        given = [x for found in self.attentions for x in found.givers]
        return list(dict.fromkeys(given)) if self.lengths is None else [self.lengths]

    @property
    def values(self) -> list[ir.Value]:
        """Those that must last until it is packed."""
        return [*self.givers, *(x for found in self.attentions for x in found.whole_inputs if x)]


class Paddings:
    """Seeds share one if the same markers, or the same lengths, speak of the same steps."""

    def __init__(self, facts: Facts, roles: Mapping[ir.Value, Role]) -> None:
        self.facts, self.roles = facts, roles
        self._groups: dict[object, Padding] = {}

    def in_order(self) -> list[Padding]:
        """Keys are packed before the attention that reads them."""
        return sorted(self._groups.values(), key=lambda padding: not padding.readers)

    def add(self, seed: Seed) -> None:
        """Attention to another batch comes after that within one, whose padding it may share."""
        seed.sizes = {name: self.facts.algebra.simplest(n) for name, n in seed.sizes.items()}
        if isinstance(seed, FoundRecurrence):
            if seed.lengths is not None:
                self._group(self._by_lengths(seed, seed.lengths), seed.lengths).seeds.append(seed)
        elif seed.crossed:
            self._add_crossing(seed)
        elif padding := self._of_own_keys(seed):
            self._group(padding).seeds.append(seed)
        else:
            raise Left("its mask does not shut out the padding that an input marks")

    def _group(self, padding: Padding, lengths: ir.Value | None = None) -> Padding:
        key = (lengths, *padding.markers, *padding.sizes.values(), padding.marked_steps)
        return self._groups.setdefault(key, padding)

    def _add_crossing(self, seed: FoundAttention) -> None:
        keys = self._by_mask(seed, self.facts.algebra.simplest(seed.grid.keys))
        alike = (own for own in self._groups.values() if own.sizes == seed.sizes)
        queries = next((own for own in alike if own.lengths is None), None)
        if queries is None:
            markers = find_markers(self.roles, self.facts, seed.sizes, frozenset(), None)
            real = real_in_run(markers, self.facts, seed.sizes) if markers else None
            queries = Padding(seed.sizes, markers, real)
        if keys is None and queries.is_whole:
            raise Left("it has no mask that shuts out padding, so every position counts")
        if keys is not None:
            self._group(keys).readers.append(seed)
        self._group(queries).seeds.append(seed)

    def _of_own_keys(self, seed: FoundAttention) -> Padding | None:
        steps, keys = seed.sizes["T"], self.facts.algebra.simplest(seed.grid.keys)
        if keys == steps or (padding := self._by_mask(seed, keys)) is None:
            return self._by_mask(seed, steps)
        assert padding.real_in_run is not None
        real = padding.real_in_run[:, -self.facts.seen(steps) :]
        return Padding(seed.sizes, padding.markers, real, keys)

    def _by_mask(self, seed: FoundAttention, steps: Size) -> Padding | None:
        """That of the last `steps` keys."""
        facts, sizes = self.facts, {"B": seed.sizes["B"], "T": steps}
        sources = frozenset().union(*(facts.sources(t.value) for t in seed.terms if t.value))
        ignored = seed.ignored_in_run(facts)[:, -facts.seen(steps) :]
        if not (markers := find_markers(self.roles, facts, sizes, sources, ignored)):
            return None
        real = real_in_run(markers, facts, sizes)
        return Padding(sizes, markers, real) if (real | ignored).all() else None

    def _by_lengths(self, seed: FoundRecurrence, lengths: ir.Value) -> Padding:
        facts = self.facts
        counts, steps = facts.observed(lengths), np.arange(facts.seen(seed.sizes["T"]))
        ignored = None if counts is None else steps >= counts[:, np.newaxis]
        markers = find_markers(self.roles, facts, seed.sizes, facts.sources(lengths), ignored)
        real = real_in_run(markers, facts, seed.sizes)
        return Padding(seed.sizes, markers, None if ignored is None else real | ~ignored)
