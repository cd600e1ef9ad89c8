"""From a saved model and example inputs to an ONNX model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnxseq.convert.bigdl import layers as bigdl
from onnxseq.convert.saved import examples, sizes, tables
from onnxseq.convert.saved.layer import Build, Rule, SavedLayer, Slices, shared
from onnxseq.convert.saved.module import Saved
from onnxseq.convert.saved.weights import Weights
from onnxseq.convert.torch7 import layers, recurrent, sequences
from onnxseq.errors import Error, InputError
from onnxseq.graph.building import dims
from onnxseq.nn.build import Built, build
from onnxseq.nn.flow import Flow, Flows, flows
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import Scope

RULES: dict[str, dict[str, Rule]] = {
    "Torch7": {**shared, **layers.rules, **sequences.rules, **recurrent.rules},
    "BigDL": {**shared, **bigdl.rules},
}
_PLACES_SHOWN = 5


@dataclass(frozen=True)
class Translation:
    built: Built
    args: tuple[Any, ...]  # with each list as the table or the batch that it turned out to be
    warnings: list[str]
    narrowed: bool  # whether the weights were float64


def unknown_classes(saved: Saved) -> dict[str, list[str]]:
    """The places of the layers that have no rule, by class."""
    places: dict[str, list[str]] = {}
    for place, module in saved.model.walk() if saved.model else ():
        if module.kind not in RULES[saved.framework]:
            places.setdefault(module.kind, []).append(place or "the top")
    return places


def translate(saved: Saved, name: str, args: Any, hold_back: int | None) -> Translation:
    if unknown := unknown_classes(saved):
        lines = [f"{name} has {saved.framework} classes that onnxseq does not know:"]
        for kind, places in unknown.items():
            more = f" and {extra} more" if (extra := len(places) - _PLACES_SHOWN) > 0 else ""
            lines.append(f"  {kind[:200]} at {', '.join(places[:_PLACES_SHOWN])}{more}")
        raise Error(*lines)
    if saved.problem or saved.model is None:
        raise Error(f"cannot export {name}: {saved.problem}")
    if not isinstance(args, tuple) or not args:
        raise Error(
            f"{name} does not record what its model takes, so give example inputs: "
            "a tuple such as (x,), or on the command line --input or --shape"
        )
    weights = Weights(saved.size)
    model = _Model(SavedLayer(saved.model, RULES[saved.framework], weights))
    errors = []
    for nested_arrays in (False, True):
        batches: set[examples.Place] = set()
        while True:
            try:
                x = examples.read(args[0] if len(args) == 1 else args, batches, nested_arrays)
                given = x if len(args) > 1 and isinstance(x, tuple) else (x,)
                built = build(model, given, hold_back)
            except examples.WantsBatch as request:
                batches.add(request.place)
            except InputError as error:
                errors.append(error)
                break
            else:
                warnings = list(model.top.build.warnings.values())
                return Translation(built, given, warnings, weights.narrowed)
    raise errors[0]


class _Model(Layer):
    def __init__(self, top: SavedLayer) -> None:
        super().__init__()
        self.top = top
        self._adopt({"": top})

    def _label(self) -> str:
        return "the model's output"

    def _build(self, scope: Scope, x: Flows) -> Flows:
        self.top.build = Build(scope, examples.tables_of(x))
        y = self._published(scope.apply(self.top, x))
        for flow in flows(y):
            batch = dims(flow.value if flow.lengths is None else flow.lengths)[:1]
            if scope.batch_sizes and not {str(dim) for dim in batch} & scope.batch_sizes:
                scope.mixes_batch = True
        return y

    def _published(self, y: Flows) -> Flows:
        """A table with an entry for each sequence is a ragged batch, and any other is fixed."""
        top = self.top
        if isinstance(y, Slices):
            if sizes.symbols(y.shape[y.axis]) & top.scope.batch_sizes:
                return sequences.as_ragged(top, y)
            return tables.entries(top, y)
        return y if isinstance(y, Flow) else tuple(map(self._published, y))
