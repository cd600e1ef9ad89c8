"""Applies a rewrite of whole models to what is inside a model's Ifs too."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import onnx

from onnxseq.analysis.cases import Cases
from onnxseq.analysis.facts import Facts
from onnxseq.errors import CheckFailed, Error
from onnxseq.model.editor import drop_unused
from onnxseq.model.finishing import finished
from onnxseq.model.normalise import normalised_for_later
from onnxseq.model.protos import nodes_outside_bodies, walk
from onnxseq.packing.branches.conditions import BRANCHES, settle
from onnxseq.packing.branches.fork import Fork, fork_of
from onnxseq.packing.branches.join import joined
from onnxseq.runtime.feeds import Feeds

# A fork repeats the nodes around its If, so Ifs in a row would multiply the model without end.
_MOST_FORKS, _MOST_GROWTH = 31, 8


class Job(NamedTuple):
    model: onnx.ModelProto
    cases: Cases
    sample: Feeds | None
    #: Whether it is one way through a model. A check of the whole may miss it, so it needs its own.
    is_path: bool = False
    is_head: bool = False  # Then what is inside its If comes next.


class Paths:
    def __init__(self, rewrite: Callable[[Job], onnx.ModelProto]) -> None:
        """`rewrite` gives the job's model itself if it has nothing to do."""
        self._rewrite, self._forks = rewrite, 0
        self._spare_nodes = 0
        self.split: list[str] = []  # the Ifs with a branch that changed
        self.left: list[tuple[str, str]] = []

    def rewritten(self, job: Job) -> onnx.ModelProto:
        if not job.is_path:
            self._spare_nodes = _MOST_GROWTH * _node_count(job.model)
        plain, fork = self._forked(job)
        if fork is None or fork.is_late:  # What the condition needs stays outside the branches.
            result = self._rewrite(job._replace(model=plain, is_head=fork is not None))
            if result is not plain:
                job = job._replace(model=result)
                fork = fork and self._forked(job)[1]
        if fork is None:
            return job.model
        self._forks += 1
        self._spare_nodes -= sum(map(_node_count, fork.paths.values())) - _node_count(job.model)
        paths = {verdict: self._path(fork, verdict, job) for verdict in BRANCHES}
        if all(paths[verdict] is fork.paths[verdict] for verdict in BRANCHES):
            return job.model
        self.split += [fork.name] * (fork.name not in self.split)
        return joined(fork, paths, job.model)

    def _forked(self, job: Job) -> tuple[onnx.ModelProto, Fork | None]:
        """The model without the Ifs that always go one way, and the next one to look into."""
        source = job.model
        if all(node.op_type != "If" for node in nodes_outside_bodies(source)):
            return source, None

        def learn(strict: bool = True) -> Facts:
            return Facts(model, job.cases.probes(job.sample), strict)

        try:
            model, is_changed = normalised_for_later(source), False
        except Error:  # The rewrite meets the same obstacle, and reports it.
            return source, None
        drop_unused(model)
        with suppress(Error):  # It takes no generated input, and yet one of its paths may.
            is_changed = bool(settle(model, learn))
        plain = (
            finished(model.clone(), source, [None] * len(model.graph.outputs))
            if is_changed
            else source
        )
        fork = fork_of(model, source, lambda: learn(strict=False))
        if fork is not None and (self._forks >= _MOST_FORKS or self._spare_nodes < 0):
            self.left.append((fork.name, "the model has too many paths through its Ifs"))
            return plain, None
        return plain, fork

    def _path(self, fork: Fork, verdict: bool, whole: Job) -> onnx.ModelProto:
        model = fork.paths[verdict]
        try:
            cases = Cases(model)
            # A branch may be for a batch of one.
            sample = whole.sample if whole.sample and not fork.is_late else cases.batch([53])
            return self.rewritten(Job(model, cases, sample, True))
        except CheckFailed:
            raise
        except Error as error:
            self.left.append((f"the {BRANCHES[verdict]} of {fork.name}", str(error)))
            return model


def _node_count(model: onnx.ModelProto) -> int:
    return sum(1 for _ in walk(model.graph.node))
