"""What quantising does to a model's vectors and labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxseq.analysis.cases import Cases
from onnxseq.analysis.roles import markers_among
from onnxseq.checking.compare import Results
from onnxseq.errors import CannotCheck, Error
from onnxseq.model.signature import LENGTHS_SUFFIX
from onnxseq.ragged import Ragged
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.runner import Runner

_GENERATED = 32  # sequences
_MOST_CLASSES = 64  # A float output with no more entries than this in a row is taken for scores.


@dataclass(frozen=True)
class Accuracy:
    """Each figure is that of the worst output, and None without one of its kind."""

    mean_cosine: float | None
    least_cosine: float | None
    changed_labels: float | None
    measured_on: str

    def __str__(self) -> str:
        figures = []
        if self.mean_cosine is not None:
            figures.append(
                f"cosine with float32 {self.mean_cosine:.5f}, least {self.least_cosine:.5f}"
            )
        if self.changed_labels is not None:
            figures.append(f"{self.changed_labels:.2%} of labels changed")
        return f"{'; '.join(figures) or 'nothing to compare'}, on {self.measured_on}"


class Judge:
    """Compares models with one source, on the user's samples if it takes any."""

    def __init__(self, source: onnx.ModelProto, cases: Cases, samples: Sequence[Feeds]) -> None:
        self._markers, runner = markers_among(cases.roles), Runner(source, "auto")
        self._on, self._truths = "the given inputs", list(_taken(runner, samples))
        self.is_on_random_ids = not self._truths and any(role.id_limit for role in cases.roles)
        if not self._truths:
            self._on = (
                "random ids, which may overstate the loss"
                if self.is_on_random_ids
                else "generated inputs"
            )
            self._truths = list(_taken(runner, [cases.sentences(_GENERATED)]))
        if not self._truths:
            self._truths = list(_taken(runner, [case.feeds for case in cases.usual()]))
        if not self._truths:
            raise CannotCheck(
                "could not check, give sample inputs: the model refuses generated ones"
            )

    def accuracy(self, run: Callable[[Feeds], Results]) -> Accuracy:
        cosines: dict[str, list[float]] = {}
        changes: dict[str, list[bool]] = {}
        for feeds, truth in self._truths:
            got = run(feeds)
            for name, wanted in truth.items():
                is_count = name.endswith(LENGTHS_SUFFIX) or not isinstance(wanted, np.ndarray)
                if is_count or not wanted.size or wanted.shape != got[name].shape:
                    continue
                pair = [
                    self._sequences(y, feeds, truth.get(name + LENGTHS_SUFFIX))
                    for y in (got[name], wanted)
                ]
                a, b = (np.concatenate(sequences) for sequences in pair)
                if wanted.dtype.kind != "f":
                    changes.setdefault(name, []).extend((a != b).flat)
                elif b.shape[1] > _MOST_CLASSES:
                    vectors = ([rows.sum(0, np.float64) for rows in side] for side in pair)
                    cosines.setdefault(name, []).extend(_cosines(*vectors))
                else:  # One row of scores may lie near zero, and then has no direction.
                    cosines.setdefault(name, []).extend(_cosines([a.ravel()], [b.ravel()]))
                    if b.shape[1] > 1:
                        changes.setdefault(name, []).extend(a.argmax(1) != b.argmax(1))
        measured = [values for values in cosines.values() if values]
        return Accuracy(
            min((float(np.mean(values)) for values in measured), default=None),
            min(map(min, measured), default=None),
            max((float(np.mean(flags)) for flags in changes.values() if flags), default=None),
            self._on,
        )

    def _sequences(
        self, y: np.ndarray, feeds: Feeds, lengths: np.ndarray | None
    ) -> list[np.ndarray]:
        """The rows of each sequence's real steps."""
        y = y if y.ndim > 1 and y.dtype.kind == "f" else y.reshape(*np.atleast_1d(y).shape, 1)
        parts = list(y[:, np.newaxis])
        if lengths is not None and lengths.ndim == 1 and lengths.sum() == len(y):
            parts = list(Ragged(y, lengths))
        for marker in self._markers[: y.ndim > 2]:
            if (real := marker.real(feeds[marker.port.name], y.shape[1])).shape == y.shape[:2]:
                parts = [rows[flags] for rows, flags in zip(y, real, strict=True)]
        return [rows.reshape(-1, y.shape[-1]) for rows in parts]


def _taken(runner: Runner, batches: Sequence[Feeds]) -> Iterator[tuple[Feeds, Results]]:
    for feeds in batches:
        try:
            yield feeds, runner.results(feeds)
        except Error:
            continue


def _cosines(got: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> Iterator[float]:
    for pair in zip(got, wanted, strict=True):
        a, b = (x[np.isfinite(pair[1])].astype(np.float64) for x in pair)
        if b.any():
            with np.errstate(all="ignore"):
                yield float(np.nan_to_num(a @ b / np.linalg.norm(a) / np.linalg.norm(b)))
