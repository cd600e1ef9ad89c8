"""Users' own operators as layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxseq.errors import Error
from onnxseq.graph.building import INT64, dims, dtype_of, rank, shaped, size
from onnxseq.graph.definition import Operator
from onnxseq.nn.flow import Flow, Flows, Refusal, flows
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import FixSizes, Scope

_SOME_STEPS = 8


def as_layer(candidate: Any) -> Layer:
    if isinstance(candidate, Layer):
        return candidate
    if isinstance(candidate, Operator):
        return _Custom(candidate)
    hint = f": write {candidate.__name__}(...)" if isinstance(candidate, type) else ""
    raise Error(
        f"expected a layer of onnxseq.nn or an operator, got {type(candidate).__name__}{hint}"
    )


class _Custom(Layer):
    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self._operator = operator

    def _label(self) -> str:
        return self._operator.label()

    def _build(self, scope: Scope, x: Flows) -> Flows:
        operator, given = self._operator, list(flows(x))
        names = [name for name in operator.inputs if name != "lengths"]
        fewest = len(set(operator.required_inputs) - {"lengths"})
        if not max(fewest, 1) <= len(given) <= len(names):
            raise Refusal(f"expected the tensors {', '.join(names)}, got {len(given)}")
        first = next((flow for flow in given if flow.lengths is not None), given[0])
        inputs: dict[str, Any] = dict(zip(names, (flow.value for flow in given), strict=False))
        takes_lengths = "lengths" in operator.inputs
        if first.lengths is not None:
            scope.runs_user_code = True
            for other in given:
                if other.lengths is not None:
                    first = Flow(first.value, scope.same_lengths(first.lengths, other.lengths))
            inputs["lengths"] = first.lengths
        elif first.stacked:
            scope.runs_user_code = True
            if "lengths" in operator.required_inputs:
                raise Refusal("expected a sequence, got a value that has been pooled already")
        elif "lengths" in operator.required_inputs:
            inputs["lengths"] = size(scope.op, first.value)  # A batch of one.
        else:
            scope.mixes_batch = True  # It may, for all we know.

        self._fix_what_it_demands(scope, inputs)
        results = scope.emit(operator, *(inputs.get(name) for name in operator.inputs))
        results = list(results) if isinstance(results, tuple) else [results]
        lengths = first.lengths
        last = results[-1]
        if takes_lengths and len(results) == 2 and last.dtype == INT64 and rank(last) == 1:
            results.pop()
            lengths = None if lengths is None else last

        def wrap(value: Any) -> Flow:
            if operator.pools and first.lengths is not None:
                return Flow(
                    shaped(value, dims(first.lengths) + dims(value)[1:]), stacked=scope.inside
                )
            if operator.pools and "lengths" in inputs:
                return Flow(scope.op.Squeeze(value, [0]))
            if rank(value) == 0 and scope.inside:
                raise Refusal("expected a result for each step or sequence, got a single number")
            return Flow(value, lengths, first.stacked)

        return wrap(results[0]) if len(results) == 1 else tuple(map(wrap, results))

    def _fix_what_it_demands(self, scope: Scope, inputs: dict[str, Any]) -> None:
        """Tries the reference with each axis a little longer, and fixes those that it refuses."""
        tensors = {name: x for name, x in inputs.items() if name != "lengths" and x is not None}

        def accepts(grown: frozenset[str]) -> bool:
            sizes = {symbol: n + (symbol in grown) for symbol, n in scope.free_sizes.items()}
            arrays = {}
            for name, x in tensors.items():
                shape = [d if isinstance(d, int) else d.evaluate(sizes) for d in dims(x)]
                known = [d if isinstance(d, int) else _SOME_STEPS for d in shape]
                arrays[name] = np.ones(known, dtype_of(x).numpy())
            if "lengths" in inputs:
                arrays["lengths"] = np.array(next(iter(arrays.values())).shape[:1], np.int64)
            try:
                self._operator.evaluate(*map(arrays.get, self._operator.inputs))
            except Exception:
                return False
            return True

        for axis in range(max(map(rank, tensors.values()))):
            along = [dims(x)[axis] for x in tensors.values() if axis < rank(x)]
            symbols = frozenset(
                s for d in along if not isinstance(d, int) for s in d.free_symbols()
            )
            symbols &= frozenset(scope.free_sizes)
            if symbols and not accepts(symbols) and accepts(frozenset()):
                raise FixSizes(symbols)
