"""The base of all layers: weights, names and printing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from onnxseq.errors import Error
from onnxseq.graph.definition import LARGEST
from onnxseq.nn.flow import Flows
from onnxseq.ragged import as_array, describe
from onnxseq.runtime.session import Session

if TYPE_CHECKING:
    from onnxseq.nn.scope import Scope

MAX_DEPTH = 100
_generator = np.random.default_rng(0)


def seed(value: int) -> None:
    """Restarts the stream that new layers draw their weights from. It begins at seed 0."""
    global _generator
    _generator = _seeded(value)


def generator(own_seed: int | None) -> np.random.Generator:
    return _generator if own_seed is None else _seeded(own_seed)


def _seeded(value: int) -> np.random.Generator:
    if not isinstance(value, int | np.integer) or value < 0:
        raise Error(f"expected a seed that is an integer of at least 0, got {value!r}")
    return np.random.default_rng(value)


def uniform(rng: np.random.Generator, fan_in: int, *shape: int) -> np.ndarray:
    return (rng.random(shape, np.float32) * 2 - 1) * np.float32(fan_in**-0.5)


class Layer:
    """A part of a model. Using one object in several places ties its weights."""

    def __init__(self, *shown: object, **options: tuple[object, object]) -> None:
        """`options` maps a name to its value and its default, which is not printed."""
        changed = [
            f"{name}={value!r}" for name, (value, usual) in options.items() if value != usual
        ]
        self._arguments = ", ".join([*map(repr, shown), *changed])
        self._weights: dict[str, np.ndarray] = {}
        self._children: dict[str, Layer] = {}
        self._depth = 1

    def weights(self) -> dict[str, np.ndarray]:
        """The weights by name, as they are named in an exported model. They are not copies."""
        return {name: layer._weights[key] for name, layer, key in self._named_weights()}

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Copies in the given weights as float32: all of them, or on an error none."""
        slots = {name: (layer, key) for name, layer, key in self._named_weights()}
        accepted = []
        for name, value in weights.items():
            if name not in slots:
                raise Error(f"no weight is named {name!r}. The names are: {', '.join(slots)}")
            (layer, key), array = slots[name], as_array(value, f"weight {name}")
            if array.shape != (shape := layer._weights[key].shape) or array.dtype.kind not in "fiu":
                raise Error(f"weight {name}: expected float32{list(shape)}, got {describe(array)}")
            accepted.append((layer, key, array.astype(np.float32, order="C")))
        for layer, key, array in accepted:
            layer._weights[key] = array

    def __call__(self, *args: Any) -> Any:
        """Builds a model and runs it once, to try a layer out. To serve, export it."""
        from onnxseq.nn.build import build

        return Session(build(self, args).model)(*args)

    def __repr__(self) -> str:
        lines = [self._label()]
        for index, (name, child) in enumerate(self._children.items()):
            last = index == len(self._children) - 1
            first, *rest = repr(child).split("\n")
            lines.append(f"{'└─' if last else '├─'} {f'{name}: ' if name else ''}{first}")
            lines += [f"{'   ' if last else '│  '}{line}" for line in rest]
        return "\n".join(lines)

    def _build(self, scope: Scope, x: Flows) -> Flows:
        """Adds this layer's nodes to the graph."""
        raise NotImplementedError

    def _label(self) -> str:
        name = type(self).__name__
        return name if self._children and not self._arguments else f"{name}({self._arguments})"

    def _adopt(self, children: Mapping[str, Layer]) -> None:
        self._children = dict(children)
        self._depth = 1 + max((child._depth for child in children.values()), default=0)
        if self._depth > MAX_DEPTH:
            raise Error(f"{self._label()}: layers nest more than {MAX_DEPTH} deep")

    def _expect_integers(self, least: int = -LARGEST, **values: object) -> None:
        for name, value in values.items():
            if not (isinstance(value, int | np.integer) and least <= value <= LARGEST):
                bound = "" if least == -LARGEST else f" of at least {least}"
                raise Error(f"{self._label()}: expected {name} to be an integer{bound}")

    def _named_weights(
        self, prefix: str = "", seen: set[int] | None = None
    ) -> Iterator[tuple[str, Layer, str]]:
        seen = set() if seen is None else seen
        if id(self) in seen:
            return
        seen.add(id(self))
        for key in self._weights:
            yield prefix + key, self, key
        for name, child in self._children.items():
            yield from child._named_weights(f"{prefix}{name}." if name else prefix, seen)
