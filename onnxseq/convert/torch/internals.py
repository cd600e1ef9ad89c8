"""All that reaches into PyTorch's private parts, and the means to change it for a while."""

from __future__ import annotations

import functools
import importlib
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir
import sympy
import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental import _config, symbolic_shapes
from torch.utils import _pytree

from onnxseq.convert.torch.formulas import Term, formula
from onnxseq.errors import Error

TESTED_VERSION = (2, 13)
TracedTensor = FakeTensor  # It has a `tolist` of its own, which no TorchFunctionMode sees.
READ_DATA = vars(torch._C.TensorBase)["data"].__get__  # what a mode sees of `tensor.data`
tree_leaves = _pytree.tree_leaves
_MISSING = object()
_LINE = "module's line: "

# The classes of PyTorch's symbolic sizes, as our formulas.
_RENAMED = {
    **{name: name for name in ("Add", "Mul", "Pow", "Mod", "Min", "Max", "Abs", "And", "Or")},
    **dict.fromkeys(("PowByNatural", "FloatPow"), "Pow"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "Div"),
    "PythonMod": "Mod",
    "Equality": "Equal",
    "LessThan": "LessOrEqual",
    "GreaterThan": "GreaterOrEqual",
    "StrictLessThan": "Less",
    "StrictGreaterThan": "Greater",
    "FloorToInt": "Floor",
    "CeilToInt": "Ceil",
    "RoundToInt": "Round",
    "OpaqueUnaryFn_sqrt": "Sqrt",
}
_COMPOSED: dict[str, Callable[..., Term]] = {
    "Unequality": lambda a, b: formula("Not", formula("Equal", a, b)),
    "FloorDiv": lambda a, b: formula("Floor", formula("Div", a, b)),
    "CleanDiv": lambda a, b: formula("Div", a, b),
    "ToFloat": lambda a: a,
    "TruncToInt": lambda a: formula("Mul", formula("Sign", a), formula("Floor", formula("Abs", a))),
}
_SYMBOLIC = ("torch.fx.experimental.", __name__)  # the modules that pass a question about sizes on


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


@contextmanager
def preceded(function: Any, first: Callable[..., object]) -> Iterator[None]:
    """`first` gets the arguments of each call before `function` does."""

    def both(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return original(*args, **kwargs)

    with redirected(function, both) as original:
        yield


def _forward(*args: Any, _target: Any, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


@dataclass(frozen=True)
class Assumption:
    """What the trace took to be true of the inputs' sizes."""

    condition: Term
    opposite: Term
    #: Who asked: the module's code, a PyTorch operator, or one's check that raises otherwise.
    origin: Literal["module", "operator", "check"]
    place: str | None = None
    is_implied: bool = False  # by earlier ones
    freezes: bool = False  # It leaves a size only one value.
    is_number: bool = False  # Python needed a size's value, not only a comparison.
    is_per_sequence: bool = False


def size_oblivious(is_on: bool) -> Any:
    """A context in which PyTorch takes no size to be at least 2, and slices of any size clamp."""
    return _config.patch(backed_size_oblivious=is_on)


def symbol_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else None


def term_of(size: Any, names: Mapping[Any, str]) -> Term:
    """A symbolic size, or a condition on some, as a formula in which symbols have these names."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    if expression.is_Symbol:
        return names.get(expression, str(expression))
    if expression.is_Atom:
        return float(bool(expression) if expression.is_Boolean else expression)
    kind, operands = type(expression).__name__, [term_of(x, names) for x in expression.args]
    if kind in _COMPOSED:
        return _COMPOSED[kind](*operands)
    operator = _RENAMED.get(kind, kind)
    if len(operands) == 1:
        return formula(operator, *operands)
    return functools.reduce(functools.partial(formula, operator), operands)


@contextmanager
def watching_assumptions(
    names: Mapping[Any, str],
    report: Callable[[Assumption], None],
    decide: Callable[[Any], bool | None] = lambda _: None,
) -> Iterator[None]:
    """`decide` may settle a condition on tensors' values, at which PyTorch would give up."""
    evaluate, thread = symbolic_shapes.ShapeEnv.evaluate_expr, threading.get_ident()

    def watched(self: Any, expression: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return evaluate(self, expression, *args, **kwargs)
        known, is_condition = len(self.guards), expression.is_Relational or expression.is_Boolean
        try:
            result = evaluate(self, expression, *args, **kwargs)
        except symbolic_shapes.GuardOnDataDependentSymNode:
            if not is_condition or (outcome := decide(expression)) is None:
                raise
            return sympy.true if outcome else sympy.false
        origin, conditions = _origin(), [guard.expr for guard in self.guards[known:]]
        # What an operator assumed for its strides may settle the module's own question.
        if is_implied := origin == "module" and is_condition and not conditions:
            conditions = [expression if result else sympy.Not(expression)]
        for condition in conditions:
            if (symbols := condition.free_symbols) and symbols <= names.keys():
                both = term_of(condition, names), term_of(sympy.Not(condition), names)
                freezes = any(self.replace(symbol).is_number for symbol in symbols)
                report(Assumption(*both, origin, None, is_implied, freezes, not is_condition))
        return result

    with (
        replaced(symbolic_shapes.ShapeEnv, "evaluate_expr", watched),
        # It only words advice, and it fails on sizes that have been through two strides.
        replaced(symbolic_shapes.DimConstraints, "solve", lambda _: None),
    ):
        yield


def _origin() -> Literal["module", "operator", "check"]:
    frame: Any = sys._getframe(1)
    while (name := frame.f_globals.get("__name__", "")) == "torch" or name.startswith(_SYMBOLIC):
        if frame.f_code.co_name == "expect_true":
            return "check"
        frame = frame.f_back
    return "operator" if name.startswith(("torch.", "onnxscript.")) else "module"


def compared_sizes(condition: Any, sizes: Sequence[Any], names: Mapping[Any, str]) -> Any:
    """If `condition` compares one of `sizes` with one that has a name: the symbols of the two."""
    if condition.is_Relational and condition.lhs.is_Symbol and condition.rhs.is_Symbol:
        for ours, other in (condition.args, condition.args[::-1]):
            if other in names and ours in map(symbol_of, sizes):
                return ours, other
    return None


def is_from(node: ir.Node, function: str) -> bool:
    """Whether the exporter made this node for a call of that one of PyTorch's functions."""
    return f"torch.ops.aten.{function}." in node.metadata_props.get("pkg.torch.onnx.fx_node", "")


def padding_idx_of(node: ir.Node) -> int | None:
    """If the exporter made this node for an embedding that has one."""
    call = node.metadata_props.get("pkg.torch.onnx.fx_node", "")
    found = re.search(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d+)", call)
    return int(found[1]) if found else None


def share_memory(a: torch.fx.Node, b: torch.fx.Node) -> bool:
    first, second = (tree_leaves(node.meta.get("val"))[:1] for node in (a, b))
    both = [x for x in (*first, *second) if isinstance(x, torch.Tensor)]
    return len(both) == 2 and torch._C._is_alias_of(*both)


def note_line(line: str | None) -> None:
    """Has the nodes that are traced from now on carry it, through to `line_of`.

    That takes `preserve_node_meta`, which `noting_no_grad` turns on.
    """
    torch.fx.traceback.set_stack_trace([f"{_LINE}{line or ''}"])


def line_of(node: ir.Node) -> str | None:
    return line_in(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))


def line_in(text: str) -> str | None:
    return text.partition(_LINE)[2].partition("\n")[0] or None


def changes_in_place(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def depends_on_data(error: BaseException) -> bool:
    return isinstance(error, symbolic_shapes.GuardOnDataDependentSymNode)


def same_size(a: Any, b: Any) -> bool:
    """Whether two sizes are known to be equal, without assuming anything."""
    return symbolic_shapes.statically_known_true(a == b)


def follows_from(size: Any, other: Any) -> bool:
    return all(isinstance(x, torch.SymInt) for x in (size, other)) and bool(
        symbol_of(size).has(symbol_of(other))
    )


def fixed(size: Any) -> int | None:
    """Its value, if it has only one."""
    if isinstance(size, int):
        return size
    expression = sympy.expand(symbol_of(size))
    return int(expression) if expression.is_Integer else None


def is_as_recent(size: Any, other: Any) -> bool:
    """Whether `size` depends on `other`, which was read from a tensor, or on one read since."""
    symbols = symbolic_shapes.free_unbacked_symbols(size)
    return any(int(symbol.name[1:]) >= int(str(other)[1:]) for symbol in symbols)


def counted(number: torch.Tensor, least: int = 0, below: Any = None) -> Any:
    """A tensor's one integer, as a size."""
    size = number.item()
    torch._check(size >= least)
    if below is not None:
        torch._check(size < below)
    return size


@contextmanager
def scanning_with(stand_in: Callable[..., Any] | None = None) -> Iterator[None]:
    """`scan` without its compiler: by PyTorch's plain loop, or else by `stand_in`."""
    module = importlib.import_module("torch._higher_order_ops.scan")

    def scan(combine: Any, init: Any, xs: Any, additional_inputs: Any) -> Any:
        structures = []

        def flat(*args: Any) -> list[Any]:
            leaves, structure = _pytree.tree_flatten(combine(*args, *additional_inputs))
            structures.append(structure)
            return leaves

        results = (stand_in or module.generic_scan)(flat, init, xs)
        return _pytree.tree_unflatten(results, structures[-1])

    with (
        replaced(module, "_maybe_compile_and_run_fn", lambda function, *args: function(*args)),
        replaced(module, "scan_op", scan),
    ):
        yield


def edits(tensor: torch.Tensor) -> int:
    """How often the tensor was changed in place."""
    return tensor._version


def weights_of(layer: torch.nn.RNNBase) -> list[torch.Tensor]:
    """By layer, then direction: input and hidden weights, the biases, the projection."""
    return [getattr(layer, name) for name in layer._flat_weights_names]
