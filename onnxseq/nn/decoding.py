"""Layers that read labels from a score for each class at each step."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import INT64, cast, constant, dims, reshape, shaped
from onnxseq.nn.flow import Flow, Flows, Refusal, one_tensor
from onnxseq.nn.layer import Layer, generator, uniform
from onnxseq.nn.scope import Scope
from onnxseq.nn.sequences import Sequences
from onnxseq.ops.crf import CRFLikelihood, CRFMarginals, CRFViterbi
from onnxseq.ops.ctc import CTCAlign, CTCBeamSearch, CTCGreedy
from onnxseq.ops.ctc.operators import WIDEST_BEAM


class CRF(Layer):
    """A conditional random field: from `[steps, tags]` scores to the tags of the best path.

    `marginals` gives each tag's probability at each step instead. The table `(scores, tags)` gives
    the log likelihood of those tags. `forbidden` are pairs `(from, to)` that no path may have, with
    None for the start or the end. The weights are named and laid out as in pytorch-crf.
    """

    def __init__(
        self,
        tags: int,
        *,
        forbidden: Iterable[tuple[int | None, int | None]] = (),
        marginals: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(tags, marginals=(marginals, False))
        self._expect_integers(1, tags=tags)
        self._tags, self._marginals, rng = tags, marginals, generator(seed)
        shut = self._table_of(forbidden)
        self._shut = {
            "transitions": shut[:-1, :-1],
            "start_transitions": shut[-1, :-1],
            "end_transitions": shut[:-1, -1],
        }
        self._weights = {key: uniform(rng, 100, *own.shape) for key, own in self._shut.items()}

    def _table_of(self, pairs: Iterable[tuple[int | None, int | None]]) -> np.ndarray:
        """Its last row is for the start, and its last column for the end."""
        places = {tag: -1 if tag is None else tag for tag in (*range(self._tags), None)}
        shut = np.zeros((self._tags + 1, self._tags + 1), bool)
        try:
            for before, after in pairs:
                shut[places[before], places[after]] = True
        except (KeyError, TypeError, ValueError):
            raise Error(
                f"{self._label()}: expected forbidden to be pairs (from, to), "
                f"each a tag from 0 to {self._tags - 1} or None"
            ) from None
        return shut

    def _build(self, scope: Scope, x: Flows) -> Flows:
        scores, tags = _with_labels(scope, x, "tags")
        scores, op = scope.features(scores, self._tags), scope.op
        batch = Sequences(scope, scores)
        inputs = batch.values, batch.lengths, *(self._allowed(scope, key) for key in self._shut)
        if tags is not None:
            y = scope.emit(CRFLikelihood(), *inputs, _one_for_each_step(scope, tags, scores))
            if scores.lengths is not None:
                return Flow(y, stacked=True)
            return scores.holding(reshape(op, y, op.Shape(scores.value, end=-2), batch.batch_dims))
        if self._marginals:
            return batch.like_input(shaped(scope.emit(CRFMarginals(), *inputs), [None, self._tags]))
        return _by_step(scope, scope.emit(CRFViterbi(), *inputs), scores)

    def _allowed(self, scope: Scope, key: str) -> ir.Value:
        weight, shut = scope.weight(key), self._shut[key]
        return scope.op.Where(constant(scope.op, shut), -np.inf, weight) if shut.any() else weight


class CTCDecode(Layer):
    """From `[frames, classes]` logits or log probabilities to the tokens that they spell.

    It is greedy, or with `beam` a prefix beam search of that width. `frames` gives the table of the
    tokens and the frame at which each starts. The table `(scores, target)` gives the class of each
    frame on the target's best alignment.
    """

    def __init__(self, blank: int = 0, *, beam: int | None = None, frames: bool = False) -> None:
        super().__init__(blank=(blank, 0), beam=(beam, None), frames=(frames, False))
        self._expect_integers(blank=blank)
        if beam is not None and not (
            isinstance(beam, int | np.integer) and 0 < beam <= WIDEST_BEAM
        ):
            raise Error(f"{self._label()}: expected beam to be an integer from 1 to {WIDEST_BEAM}")
        self._search = CTCGreedy(blank) if beam is None else CTCBeamSearch(blank, beam)
        self._frames = frames

    def _build(self, scope: Scope, x: Flows) -> Flows:
        scores, target = _with_labels(scope, x, "target")
        scores, blank = scope.floats(scores), self._search.blank
        batch, is_ragged = Sequences(scope, scores), scores.lengths is not None
        if scope.inside and not is_ragged:
            raise Refusal("expected a sequence's own frames, got a row that has been pooled")
        classes, least = dims(scores.value)[-1], max(blank + 1, -blank)
        if isinstance(classes, int) and classes < least:
            raise Refusal(f"expected a blank that is one of the {classes} classes")
        scope.needs(classes, least)
        if target is not None:
            if target.rank != 1 or (target.lengths is not None) != is_ragged or scores.rank != 2:
                raise Refusal("expected [frames, classes] and [labels], or ragged batches of them")
            counts = target.lengths or shaped(scope.op.Shape(target.value), [1])
            path = scope.emit(CTCAlign(blank), batch.values, batch.lengths, target.value, counts)
            return _by_step(scope, path, scores)
        tokens, frames, counts = scope.emit(self._search, batch.values, batch.lengths)
        lengths = counts if is_ragged or scores.rank == 3 else None
        if self._frames:
            return Flow(tokens, lengths), Flow(frames, lengths)
        return Flow(tokens, lengths)


def _with_labels(scope: Scope, x: Flows, name: str) -> tuple[Flow, Flow | None]:
    if isinstance(x, Flow):
        return x, None
    if len(x) != 2:
        raise Refusal(f"expected scores or (scores, {name}), got a table of {len(x)}")
    scores, labels = map(one_tensor, x)
    if labels.dtype not in (ir.DataType.INT32, INT64):
        raise Refusal(f"expected {name} of type int32 or int64, got {labels.dtype.numpy()}")
    return scores, labels.holding(cast(scope.op, labels.value, INT64))


def _one_for_each_step(scope: Scope, tags: Flow, scores: Flow) -> ir.Value:
    """The tags as the operators take them, end to end."""
    op, expected = scope.op, "one tag for each step"
    is_alike = (tags.lengths is None, tags.stacked) == (scores.lengths is None, scores.stacked)
    if not is_alike or tags.rank != scores.rank - 1:
        raise Refusal(f"expected {expected}")
    if tags.lengths is not None and scores.lengths is not None:
        wrong = checks.differs(op, scope.same_lengths(scores.lengths, tags.lengths), tags.lengths)
    else:
        for pair in zip(dims(tags.value), dims(scores.value), strict=False):
            scope.link_sizes(*pair)
        wrong = checks.differs(op, op.Shape(tags.value), op.Shape(scores.value, end=-1))
    checked = checks.guard_tensor(op, tags.value, wrong, scope.label, expected)
    return shaped(op.Reshape(checked, [-1]), [None])


def _by_step(scope: Scope, labels: ir.Value, scores: Flow) -> Flow:
    op, shape = scope.op, dims(scores.value)[:-1]
    if len(shape) == 1:
        return scores.holding(shaped(labels, shape))
    return scores.holding(reshape(op, labels, op.Shape(scores.value, end=-1), shape))
