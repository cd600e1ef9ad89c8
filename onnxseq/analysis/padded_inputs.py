"""Padded batches for `pack`: a few to learn a model's axes from, and more to check the result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxseq.analysis.cases import Case, Cases
from onnxseq.analysis.inputs import generate, sentence_lengths
from onnxseq.model.signature import Signature
from onnxseq.runtime.feeds import Feeds

# The steps are far apart, so that they still differ after a model has strided over them.
_PROBES = ([5, 53, 18], [9, 2, 33, 20], [101, 4])
_SHORT_PROBES = ([5, 13, 8], [9, 2, 7, 3], [11, 4])


class PaddedInputs:
    def __init__(self, model: onnx.ModelProto, sample: Feeds | None = None) -> None:
        self.signature, self.sample = Signature.of(model), sample
        self.all = Cases(model)
        self.roles = self.all.roles

    def probes(self) -> list[list[Feeds]]:
        """Sets of runs, the most telling first. The last run of each has holes in its mask."""
        runs, short = self._runs(_PROBES), self._runs(_SHORT_PROBES)
        alternatives = [[*map(self._unlike, runs)], runs, [*map(self._unlike, short)], short]
        if self.sample is not None:  # For inputs, such as a sample rate, that cannot be made up.
            own = {k: v for k, v in self.sample.items() if np.shape(v) == np.shape(runs[0][k])}
            own = {k: v for k, v in own.items() if np.shape(v) == np.shape(runs[1][k])}
            alternatives.append([feeds | own for feeds in runs])
        return alternatives

    def cases(self) -> list[Case]:
        cases = self.all.usual()
        if any(role.padding is not None for role in self.roles):
            for name in ("left padding", "holes", "an empty row"):
                cases.append(Case(name, self._remasked(cases[0].feeds, name), generated=True))
        return cases if self.sample is None else [Case("given inputs", self.sample), *cases]

    def typical(self) -> Feeds:
        return self.sample or self._batch(sentence_lengths(self.signature, 32, 0), 0)

    def _runs(self, batches: Sequence[Sequence[int]]) -> list[Feeds]:
        *runs, last = (self._batch(lengths, seed) for seed, lengths in enumerate(batches))
        return [*runs, self._remasked(last, "holes")]

    def _batch(self, lengths: Sequence[int], seed: int) -> Feeds:
        return generate(self.signature, self.roles, list(lengths), seed)

    def _unlike(self, feeds: Feeds) -> Feeds:
        """Axes with different names get different sizes, or they would be taken for one."""
        changed = dict(feeds)
        extra: dict[object, int] = {}
        for role in self.roles:
            name, shape = role.port.name, role.port.shape or ()
            for axis in [] if role.port.ragged else role.time_axes():
                more = extra.setdefault(shape[axis] or (name, axis), 6 * len(extra))
                widths = [(0, more * (i == axis)) for i in range(len(shape))]
                changed[name] = np.pad(changed[name], widths, "edge")
        return changed

    def _remasked(self, feeds: Feeds, how: str) -> Feeds:
        changed = dict(feeds)
        for role in (role for role in self.roles if role.padding is not None):
            changed[role.port.name] = feeds[role.port.name].copy()
            rows = role.rows(changed[role.port.name])
            if how == "left padding":
                rows[:] = rows[:, ::-1].copy()
            elif how == "holes":
                # The longest row stays whole, for models that count it and expect all the steps.
                longest = (rows != role.padding).sum(1).argmax()
                rows[(np.arange(len(rows)) != longest) | (len(rows) == 1), 1::3] = role.padding
            else:
                rows[-1] = role.padding
        return changed
