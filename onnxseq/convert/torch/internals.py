"""All that reaches into PyTorch's private parts, and the means to change it for a while."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental import symbolic_shapes

from onnxseq.errors import Error

TESTED_VERSION = (2, 13)
TracedTensor = FakeTensor  # It has a `tolist` of its own, which no TorchFunctionMode sees.
READ_DATA = vars(torch._C.TensorBase)["data"].__get__  # what a mode sees of `tensor.data`
_MISSING = object()


def check_version() -> None:
    """A later release is let through if it has what we use, since every export is checked."""
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if version < TESTED_VERSION or not (
        hasattr(symbolic_shapes.ShapeEnv, "evaluate_expr")
        and hasattr(symbolic_shapes.ShapeEnv(), "backed_var_to_val")
    ):
        wanted = ".".join(map(str, TESTED_VERSION))
        raise Error(f"export works with PyTorch {wanted}, and this is {torch.__version__}")


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute of a class or module, or an entry of a dict."""
    is_dict = isinstance(owner, dict)
    before = (owner if is_dict else vars(owner)).get(name, _MISSING)
    put, remove = (dict.__setitem__, dict.__delitem__) if is_dict else (setattr, delattr)
    put(owner, name, value)
    try:
        yield
    finally:
        if before is _MISSING:
            remove(owner, name)
        else:
            put(owner, name, before)


@contextmanager
def redirected(function: Any, stand_in: Callable[..., Any]) -> Iterator[Any]:
    """Changes the function's code, which reaches every name it was imported under.

    Other threads go on running the original, which is also yielded.
    """
    before = function.__code__, function.__defaults__, function.__kwdefaults__
    original = types.FunctionType(before[0], function.__globals__, None, before[1])
    original.__kwdefaults__ = before[2]
    thread = threading.get_ident()

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if threading.get_ident() == thread else original)(*args, **kwargs)

    function.__kwdefaults__ = {"_target": choose}
    function.__code__ = _forward.__code__
    try:
        yield original
    finally:
        function.__code__, function.__defaults__, function.__kwdefaults__ = before


def _forward(*args: Any, _target: Any, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


@dataclass(frozen=True)
class Assumption:
    """What the trace took to be true of the inputs' sizes, each known by its traced value."""

    condition: Any
    symbols: Mapping[Any, int]
    place: str | None
    freezes: bool

    def holds(self, sizes: Mapping[int, int]) -> bool:
        values = {symbol: sizes.get(traced, traced) for symbol, traced in self.symbols.items()}
        try:
            return bool(self.condition.subs(values))
        except (TypeError, ZeroDivisionError):
            return True

    def numbers(self) -> set[int]:
        return {abs(int(atom)) for atom in self.condition.atoms() if atom.is_Integer}


@contextmanager
def watching_assumptions(
    locate: Callable[[], str | None],
    report: Callable[[Assumption], None],
    decide: Callable[[Any], bool | None],
) -> Iterator[None]:
    """`decide` may settle a condition on tensors' values, at which PyTorch would give up."""
    evaluate, thread = symbolic_shapes.ShapeEnv.evaluate_expr, threading.get_ident()

    def watched(self: Any, expression: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return evaluate(self, expression, *args, **kwargs)
        known = len(self.guards)
        try:
            result = evaluate(self, expression, *args, **kwargs)
        except symbolic_shapes.GuardOnDataDependentSymNode:
            is_condition = expression.is_Relational or expression.is_Boolean
            if not is_condition or (outcome := decide(expression)) is None:
                raise
            return sympy.true if outcome else sympy.false
        for guard in self.guards[known:]:
            traced, symbols = self.backed_var_to_val, guard.expr.free_symbols
            if all(symbol in traced for symbol in symbols):
                freezes = any(self.replace(symbol).is_number for symbol in symbols)
                values = {symbol: int(traced[symbol]) for symbol in symbols}
                report(Assumption(guard.expr, values, locate(), freezes))
        return result

    with replaced(symbolic_shapes.ShapeEnv, "evaluate_expr", watched):
        yield


def outcome_if_shorter(condition: Any, sizes: Sequence[Any]) -> bool | None:
    """If `condition` compares one of `sizes` with an input's size, its value when ours is less."""
    if not (condition.is_Relational and condition.lhs.is_Symbol and condition.rhs.is_Symbol):
        return None
    for node in (size.node for size in sizes if isinstance(size, torch.SymInt)):
        others = condition.free_symbols - {node.expr}
        if len(others) == 1 and (other := others.pop()) in node.shape_env.backed_var_to_val:
            return bool(condition.subs({node.expr: 1, other: 2}))
    return None


def depends_on_data(error: BaseException) -> bool:
    return isinstance(error, symbolic_shapes.GuardOnDataDependentSymNode)


def same_size(a: Any, b: Any) -> bool:
    """Whether two sizes are known to be equal, without assuming anything."""
    return symbolic_shapes.statically_known_true(a == b)


def counted(number: torch.Tensor, least: int = 0) -> Any:
    """A tensor's one integer, as a size."""
    size = number.item()
    torch._check(size >= least)
    return size


def edits(tensor: torch.Tensor) -> int:
    """How often the tensor was changed in place."""
    return tensor._version


def weights_of(layer: torch.nn.RNNBase) -> list[torch.Tensor]:
    """By layer, then direction: input and hidden weights, the biases, the projection."""
    return [getattr(layer, name) for name in layer._flat_weights_names]
