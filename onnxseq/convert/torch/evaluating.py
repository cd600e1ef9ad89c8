"""Borrows a module for inference, and gives it and PyTorch back as they were."""

from __future__ import annotations

import copy
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

from onnxseq.convert.torch import internals, user_code
from onnxseq.convert.torch.arguments import INSTEAD_OF_NESTED
from onnxseq.errors import Error

_LARGEST_FILE = 2**31  # bytes, in protobuf


def as_float32_on_cpu(module: torch.nn.Module) -> torch.nn.Module:
    name, tensors = type(module).__name__, [*module.parameters(), *module.buffers()]
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise Error(f"cannot export {name}: expected a module in Python, got TorchScript")
    if any(map(torch.nn.parameter.is_lazy, tensors)) or any(x.is_meta for x in tensors):
        raise Error(f"cannot export {name}: some of its weights have no values yet")
    types = {weight.dtype for weight in module.parameters()}
    if types & {torch.float16, torch.bfloat16}:
        raise Error(f"cannot export {name}: expected float32 weights. Call .float() on it first")
    if torch.float64 not in types and all(x.device.type == "cpu" for x in tensors):
        _refuse_too_large(name, module.buffers())  # These are copied. `Screening` weighs the rest.
        return module
    _refuse_too_large(name, tensors)
    if torch.float64 in types:
        warnings.warn(f"{name} has float64 weights, which are exported as float32", stacklevel=5)
    return copy.deepcopy(module).cpu().float()


class Screening(TorchFunctionMode):
    """Stops a run of the module as soon as it shows that there can be no file."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.name = type(module).__name__
        self.unused = {id(x): x for x in (*module.parameters(), *module.buffers())}
        self.used: list[torch.Tensor] = []  # Only these are stored.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = internals.tree_leaves((args, kwargs))
        if weights := [self.unused.pop(id(x)) for x in given if id(x) in self.unused]:
            self.used += weights
            _refuse_too_large(self.name, self.used)
        result = func(*args, **kwargs or {})
        if any(isinstance(x, torch.Tensor) and x.is_nested for x in (result, *given)):
            place = user_code.current_line() or "it"
            raise Error(f"cannot export {self.name}: {place} makes {INSTEAD_OF_NESTED}")
        return result


def _refuse_too_large(name: str, weights: Iterable[torch.Tensor]) -> None:
    size = sum(x.numel() * (4 if x.is_floating_point() else x.element_size()) for x in weights)
    if size >= _LARGEST_FILE:
        raise Error(f"cannot export {name}: its weights exceed the 2 GiB that fit in one ONNX file")


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[Callable[[], None]]:
    """Yields a function that undoes what a call has left in the module, such as a last state."""
    before = _snapshot(module)
    generators = random.getstate(), np.random.get_state()
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        module.eval()
        # It is never traced, and it gives other values at padded positions.
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
            yield _snapshot(module)
    finally:
        before()
        torch.backends.mha.set_fastpath_enabled(fast_path)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


@contextmanager
def keeping_tensors(module: torch.nn.Module) -> Iterator[None]:
    """Undoes what training mode does to parameters, as a moving average or a merged LoRA does."""
    plain = (x for part in module.modules() for x in vars(part).values() if torch.is_tensor(x))
    unread = {id(x): x for x in (*module.parameters(), *plain) if x.layout == torch.strided}
    saved = []

    class Saving(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            for x in internals.tree_leaves((args, kwargs)):
                if unread.pop(id(x), None) is not None:
                    saved.append((x, x.requires_grad, x.data, x.data.clone()))
            return func(*args, **kwargs or {})

    try:
        with Saving():
            yield
    finally:
        for x, requires_grad, data, values in saved:
            if not torch.equal(data, values):
                data.copy_(values)
            if not x.is_set_to(data):
                x.data = data
            if x.requires_grad != requires_grad:
                x.requires_grad = requires_grad


@contextmanager
def checking_packed_sizes() -> Iterator[None]:
    """PyTorch trusts the sizes around a PackedSequence, and wrong ones can corrupt its memory."""

    def check_pack(input: Any, lengths: Any, batch_first: bool = False, *_: Any, **__: Any) -> None:
        steps, rows = input.shape[1::-1] if batch_first else input.shape[:2]
        if len(lengths) != rows or max(lengths) > steps:
            raise ValueError(f"expected {rows} lengths of at most {steps}")

    def check_rows(sequence: Any, *_: Any, **__: Any) -> None:
        if len(sequence.data) != (rows := int(sequence.batch_sizes.sum())):
            raise ValueError(f"expected a PackedSequence with {rows} rows of data")

    def check_layer(layer: Any, input: Any, hx: Any = None) -> None:
        if isinstance(input, rnn.PackedSequence):
            check_rows(input)
            layer.check_input(input.data, input.batch_sizes)
            if hx is not None:
                layer.check_forward_args(input.data, hx, input.batch_sizes)

    with ExitStack() as stack:
        stack.enter_context(internals.preceded(rnn.pack_padded_sequence, check_pack))
        stack.enter_context(internals.preceded(rnn.pad_packed_sequence, check_rows))
        for layer in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
            stack.enter_context(internals.preceded(layer.forward, check_layer))
        yield


class StableSorts(TorchFunctionMode):
    """PyTorch leaves the order of ties open. This gives them ONNX's, so that results compare."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and func in (torch.sort, torch.argsort, torch.Tensor.sort, torch.Tensor.argsort):
            named = dict(zip(("dim", "descending"), args[1:], strict=False))
            return func(args[0], **named | (kwargs or {}) | {"stable": True})
        return func(*args, **kwargs or {})


def _snapshot(module: torch.nn.Module) -> Callable[[], None]:
    attributes = [vars(part) for part in module.modules()]
    inner = [x for own in attributes for x in own.values() if type(x) in (dict, list)]
    containers = [(x, copy.copy(x)) for x in (*attributes, *inner)]
    buffers = [(x, x.clone()) for x in module.buffers()]

    def restore() -> None:
        for container, saved in containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(saved)
        for buffer, saved in buffers:
            if not torch.equal(buffer, saved):
                buffer.detach().copy_(saved)

    return restore
