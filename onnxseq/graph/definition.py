"""How an operator is defined, once, and found again from a node."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, dataclass_transform

import numpy as np

from onnxseq.errors import Error, InputError

ANY_TYPE = ("float32", "float64", "int32", "int64", "bool")
LARGEST = 2**31 - 1  # of an integer attribute, and of a length in a plan
INDEX_INPUTS = ("lengths", "rows", "offsets")

_T = TypeVar("_T")
_definitions: dict[tuple[str, str], dict[int, type[Operator]]] = {}


class Operator:
    """What `@operator` makes of a class. An instance holds one node's attributes."""

    domain: ClassVar[str]
    since: ClassVar[int]
    pools: ClassVar[bool]
    inputs: ClassVar[tuple[str, ...]]
    required_inputs: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[str, ...]] = ANY_TYPE
    #: Whether training runs `for_training` in its place, which keeps what the gradient needs.
    trains_by_body: ClassVar[bool] = False

    reference: Callable[..., Any]
    lower: Callable[..., Any]

    def label(self) -> str:
        """How errors name this layer."""
        return repr(self)

    def expect(self, holds: Any, expected: str, got: object = None) -> None:
        if not holds:
            came = "" if got is None else f", got {got}"
            raise InputError(f"{self.label()}: expected {expected}{came}")

    def expect_integers(self, *names: str, least: int = -LARGEST) -> None:
        for name in names:
            value = getattr(self, name)
            whole = isinstance(value, int | np.integer) and least <= value <= LARGEST
            self.expect(whole, f"{name} to be an integer from {least} to {LARGEST}")
            object.__setattr__(self, name, int(value))

    def resolve_axis(self, axis: int, rank: int) -> int:
        self.expect(-rank <= axis < rank, f"an axis from {-rank} to {rank - 1}", axis)
        return axis % rank

    def for_backward(self) -> Operator:
        """This operator, with any further outputs that its `vjp` needs."""
        return self

    def for_training(self, op: Any, *values: Any) -> Any:
        """If it `trains_by_body`: its results by nodes that have gradients, or None to stay."""
        return self.lower(op, *values)

    def attributes(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in _fields(type(self))}
        return {name: value for name, value in values.items() if value is not None}

    def check_types(self, dtypes: Sequence[str | None]) -> None:
        """Refuses element types that some backend would crash on. None is absent or unknown."""
        self.expect(len(dtypes) <= len(self.inputs), f"inputs {self.inputs}", len(dtypes))
        for name, dtype in zip(self.inputs, dtypes, strict=False):
            allowed = ("int64",) if name in INDEX_INPUTS else self.dtypes
            self.expect(dtype in (None, *allowed), f"{name} of type {' or '.join(allowed)}", dtype)

    def evaluate(self, *arrays: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Runs the reference on checked inputs."""
        self.check_types([None if a is None else a.dtype.name for a in arrays])
        given = {name for name, a in zip(self.inputs, arrays, strict=False) if a is not None}
        self.expect(given.issuperset(self.required_inputs), f"inputs {self.required_inputs}")
        return self.compute(*arrays)

    def compute(self, *arrays: np.ndarray | None) -> tuple[np.ndarray, ...]:
        with np.errstate(all="ignore"):
            results = self.reference(*arrays)
        return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))


@dataclass_transform(frozen_default=True)
def operator(domain: str, since: int = 1, *, pools: bool = False) -> Callable[[type[_T]], type[_T]]:
    """Defines an operator, which is also a layer, from a class.

    The class's fields are the attributes. `reference(self, *arrays)` computes it in numpy, and
    `lower(self, op, *values)` spells it out in standard ONNX operators. To be trained, it also has
    `vjp(self, op, dy, *values)`, which returns each input's gradient. A parameter named `lengths`
    receives the lengths of a ragged batch. `pools` says that the result has one row per sequence,
    rather than one per step.
    """
    if not isinstance(domain, str) or not re.fullmatch(r"[A-Za-z_][\w.]*", domain, re.ASCII):
        raise Error(f'operator: expected a domain such as "acme.layers", got {domain!r}')
    if re.match(r"(ai\.onnx|com\.microsoft)\b", domain):
        raise Error(f"operator: the domain {domain} belongs to ONNX or onnxruntime")

    def define(cls: Any) -> Any:
        for method in ("reference", "lower"):
            if not callable(getattr(cls, method, None)):
                raise Error(f"operator: {cls.__name__} needs a method `{method}`")
        cls.__qualname__ = cls.__name__  # What repr shows, and so errors.
        cls = dataclasses.dataclass(frozen=True)(cls)
        if not issubclass(cls, Operator):
            kept = {"__doc__": cls.__doc__, "__module__": cls.__module__}
            cls = type(cls.__name__, (cls, Operator), kept)
        parameters = list(inspect.signature(cls.reference).parameters.values())[1:]
        cls.domain, cls.since, cls.pools = domain, since, pools
        cls.inputs = tuple(p.name for p in parameters)
        cls.required_inputs = tuple(p.name for p in parameters if p.default is p.empty)
        versions = _definitions.setdefault((domain, cls.__name__), {})
        if since in versions and is_built_in(versions[since]):
            raise Error(f"operator: {domain}::{cls.__name__} is built in, so pick another domain")
        versions[since] = cls
        return cls

    return define


def is_built_in(definition: type[Operator]) -> bool:
    return definition.__module__.startswith("onnxseq.")


def definitions() -> Iterator[type[Operator]]:
    """The newest version of each operator."""
    return (versions[max(versions)] for versions in _definitions.values())


def find(domain: str, name: str, opsets: Mapping[str, int]) -> type[Operator] | None:
    """The definition that a model means, or None if it is unknown or newer than ours."""
    versions = _definitions.get((domain, name))
    if not versions:
        return None
    wanted = opsets.get(domain, 1)
    newest = max(max(known) for (other, _), known in _definitions.items() if other == domain)
    older = [since for since in versions if since <= wanted <= newest]
    return versions[max(older)] if older else None


def instantiate(definition: type[Operator], attributes: Mapping[str, Any]) -> Operator:
    """An operator from a node's attributes, which are untrusted."""
    flags = {field.name for field in _fields(definition) if field.type in (bool, "bool")}
    try:
        return definition(
            **{
                name: bool(value) if name in flags else _plain(value)
                for name, value in attributes.items()
            }
        )
    except (TypeError, UnicodeError) as error:
        raise Error(f"a {definition.__name__} node has wrong attributes: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _fields(definition: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(definition)
