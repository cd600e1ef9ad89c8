"""How far apart two right results of a model can be.

| The model                    | Its results may differ by                                       |
|------------------------------|-----------------------------------------------------------------|
| Any                          | `TOLERANCE`, absolute plus relative                             |
| Has a float16 output         | One unit in its last place                                      |
| Quantises a batch as a whole | What a sequence alone differs from itself in a batch            |
| Has our int8 recurrences     | What rounding every activation down changes; for labels also up |
| Has our int8 products        | Three times that                                                |
| Rounds in other ways         | What moving its scales and weights by a thousandth changes      |

A model that quantises a batch as a whole, and has no batch, is held as in the last row.
A value that differs in its last bit may round to the next integer, and later layers carry that on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.analysis.cases import Cases
from onnxseq.analysis.rounding import quantises_by_batch, rounds_otherwise, step_roundings
from onnxseq.checking.alone import compare_alone
from onnxseq.checking.compare import TOLERANCE, Difference, compare
from onnxseq.errors import Error
from onnxseq.model.protos import all_graphs, all_nodes, copied, walk
from onnxseq.model.weight_store import array_of, stored
from onnxseq.runtime.feeds import Feeds
from onnxseq.runtime.runner import Runner

_NUDGE = 2**-10  # One unit in float16's last place.
# Through a stack of products, one value that rounds the other way changes most later roundings. Two
# right results then differ by nearly what rounding down does, and one sample of that is no bound.
_CASCADE = 3


class Tolerance:
    def __init__(self, model: onnx.ModelProto, base: float = TOLERANCE, sides: int = 1) -> None:
        """`sides` is 2 for two noisy models, whose results may lie on either side of the truth."""
        if not (isinstance(base, int | float) and 0 <= base < np.inf):
            raise Error(f"expected a tolerance that is a number, not negative, got {base!r}")
        self._model, self.base, self._sides = model, base, sides
        self.by_batch = quantises_by_batch(model)
        self._rounds_steps = any(step_roundings(model))
        self._rounds_otherwise = rounds_otherwise(model)
        is_recurrent = any(node.op_type == "Scan" for node in all_nodes(model))
        self._margin = (1 if is_recurrent else _CASCADE) if self._rounds_steps else 2
        self.batch_spread = self.rounding_spread = 0.0
        self.is_settled = False
        #: By output: the largest gap of floats, or how many entries of another type changed.
        self._gaps: defaultdict[str, float] = defaultdict(float)

    @property
    def is_quantised(self) -> bool:
        return self.by_batch or self._rounds_steps or self._rounds_otherwise

    @property
    def widest(self) -> float:
        """One bound for every float output."""
        return max(self.base, self._sides * self.batch_spread, self.rounding_spread)

    def measure(self, batches: Iterable[Feeds]) -> None:
        for feeds in batches if self.is_quantised and not self.is_settled else ():
            with suppress(Error):  # The comparison itself reports it.
                self._measure(feeds)
        for session in ("_runner", "_downwards", "_upwards"):  # Each holds all the weights.
            vars(self).pop(session, None)

    def compare(self, name: str, got: Any, expected: Any) -> Difference:
        last_place = _NUDGE * (getattr(expected, "dtype", None) == np.float16)
        allowed = max(self.base, last_place, self._sides * self.batch_spread)
        found = compare(name, got, expected, allowed)
        if found.problem and 0 < _gap(got, expected) <= self._gaps[name]:
            return Difference(found.largest if _is_float(expected) else 0.0)
        return found

    def notes(self) -> Iterator[str]:
        if self.by_batch:
            yield (
                "dynamic quantisation makes a result depend on its batch, so the backends are "
                "held to the spread under `alone`"
            )
        if self._rounds_steps:
            times = f"{self._margin} times " * (self._margin > 1)
            yield (
                f"an int8 step may round either way, so results are held to {times}what rounding "
                f"every step down would change, {self.rounding_spread:.2g}"
            )
        elif self._rounds_otherwise:
            yield f"results are held to the model's own rounding, {self.rounding_spread:.2g}"

    def _measure(self, feeds: Feeds) -> None:
        results = self._runner.results(feeds)
        if self.by_batch:
            cases = self._cases
            found = compare_alone(self._runner.results, cases, feeds, results, self.base)
            if found and np.isfinite(found.largest):
                self.batch_spread = max(self.batch_spread, found.largest)
        # Without a batch, no sequence can be compared with itself alone.
        is_lone = self.by_batch and all(role.batch_axis is None for role in self._cases.roles)
        if not (self._rounds_steps or self._rounds_otherwise or is_lone):
            return
        for name, other in self._downwards.results(feeds).items():
            gap = _gap(results[name], other)
            if not _is_float(other):  # A label near a tie tips in only one direction.
                gap = max(gap, _gap(results[name], self._upwards.results(feeds)[name]))
            if np.isfinite(gap := gap * self._margin):
                self._gaps[name] = max(self._gaps[name], gap)
                self.rounding_spread = max(self.rounding_spread, gap * _is_float(other))

    @cached_property
    def _runner(self) -> Runner:
        return _opened(self._model)

    @cached_property
    def _cases(self) -> Cases:
        return Cases(self._model)

    @cached_property
    def _downwards(self) -> Runner:
        return self._twin("Floor", -1)

    @cached_property
    def _upwards(self) -> Runner:
        return self._twin("Ceil", 1)

    def _twin(self, op_type: str, sign: int) -> Runner:
        """The model, rounding a little differently."""
        twin = copied(self._model)
        for node in list(step_roundings(twin)):
            node.op_type = op_type
        if not self._rounds_steps:
            _nudge(twin, sign)
        return _opened(twin)


def _opened(model: onnx.ModelProto) -> Runner:
    try:
        return Runner(model, "portable")
    except Error:  # onnxruntime lacks some operators in float16.
        return Runner(model, "reference")


def _nudge(model: onnx.ModelProto, sign: int) -> None:
    """Scalars other than scales stay, since masks are made with them."""
    nodes = list(walk(model.graph.node))
    quantised = (
        n for n in nodes if "uantizeLinear" in n.op_type or n.op_type.startswith("QLinear")
    )
    scales = {name for node in quantised for name in node.input}
    tensors = [(t.name, t) for graph in all_graphs(model) for t in graph.initializer]
    tensors += [(n.output[0], a.t) for n in nodes if n.op_type == "Constant" for a in n.attribute]
    rng = np.random.default_rng(0)
    for name, tensor in tensors:
        is_weight = np.prod(tensor.dims) > 1 or name in scales
        if is_weight and tensor.data_type in (tensor.FLOAT, tensor.FLOAT16):
            array = array_of(tensor)
            factors = 1 + sign * _NUDGE * rng.choice(
                np.array([-1, 1], np.float32), array.shape[-1:]
            )
            with np.errstate(over="ignore"):  # A mask may hold the lowest float.
                nudged = np.asarray(array * factors, array.dtype)
            nudged = np.where(np.isfinite(nudged), nudged, array)
            tensor.CopyFrom(ir.to_proto(stored(ir.tensor(nudged, name=tensor.name))))


def _gap(a: Any, b: Any) -> float:
    if _is_float(a) or _is_float(b) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return compare("", a, b).largest
    return float(np.count_nonzero(a != b))


def _is_float(array: object) -> bool:
    return not isinstance(array, np.ndarray) or array.dtype.kind == "f"
