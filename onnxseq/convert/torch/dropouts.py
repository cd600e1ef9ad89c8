"""Keeps a module's dropout, although the trace is of `eval()` mode.

A rehearsal in `train()` mode shows which calls drop, and by what ratio. The trace turns those on,
and they end as Dropout nodes that do nothing until a Trainer has them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode

from onnxseq.checking.compare import compare
from onnxseq.convert.torch import internals, user_code
from onnxseq.convert.torch.evaluating import keeping_tensors
from onnxseq.convert.torch.packed import Sequences


class _Argument(NamedTuple):
    position: int
    name: str

    def read(self, args: Any, kwargs: dict[str, Any], default: Any) -> Any:
        return args[self.position] if self.position < len(args) else kwargs.get(self.name, default)

    def set(self, args: list[Any], kwargs: dict[str, Any], value: Any) -> None:
        if self.position < len(args):
            args[self.position] = value
        else:
            kwargs[self.name] = value


_BY_CHANNEL = {functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}
_USUAL = _Argument(1, "p"), _Argument(2, "training")
#: Where each function takes its ratio, and the flag that turns it on.
_DROPPING: dict[Any, tuple[_Argument, _Argument | None]] = {
    **dict.fromkeys((functional.dropout, *_BY_CHANNEL), _USUAL),
    torch.dropout: (_USUAL[0], _Argument(2, "train")),
    functional.scaled_dot_product_attention: (_Argument(4, "dropout_p"), None),
    functional.multi_head_attention_forward: (
        _Argument(10, "dropout_p"),
        _Argument(13, "training"),
    ),
}


@dataclass
class Dropouts:
    """What the rehearsal showed. A site is a function, and the lines that led to its call."""

    ratios: dict[Hashable, list[float]] = field(default_factory=dict)  # of each call at a site
    training: list[Module] = field(default_factory=list)  # to be traced in training mode
    left_out: list[str] = field(default_factory=list)  # other functions that draw numbers

    @contextmanager
    def turned_on(self, sequences: Sequences) -> Iterator[None]:
        with _in_training(self.training), _TurningOn(self.ratios, sequences):
            yield


def rehearse(module: Module, run: Callable[[], Any]) -> Dropouts:
    """`run` calls the module on the example, and then puts it back in `eval()` mode."""
    found, trained, trains = Dropouts(), _Rehearsal(), []
    # A module may need more than the example to train. What it did until then still counts.
    with suppress(Exception), keeping_tensors(module):
        try:
            module.train()
            trains = [part for part in module.modules() if part.training]
            for part in trains:  # The first says its ratio itself, and the second draws nothing.
                if isinstance(part, torch.nn.RNNBase) or hasattr(part, "track_running_stats"):
                    part.training = False
        finally:
            with trained:
                run()
    found.ratios = dict(trained.ratios)
    if trained.owners:
        _reach_every_site(found, trained, trains, module, run)
    found.left_out = sorted(trained.drawing)
    return found


def _reach_every_site(
    found: Dropouts, trained: _Rehearsal, trains: list[Module], module: Module, run: Any
) -> None:
    """A call under `if self.training` needs that flag, which is set if it changes nothing else."""
    with _Rehearsal() as served:
        expected = run()
    reached, kinds, tried = set(served.ratios), set[type](), set()
    for site, owners in trained.owners.items():
        for count in range(1, len(owners) + 1):
            if site in reached or (more := frozenset({*kinds, *owners[:count]})) in tried:
                continue
            tried.add(more)
            parts = [part for part in trains if type(part) in more]
            with suppress(Exception), keeping_tensors(module), _in_training(parts):
                with _Rehearsal() as trial:
                    result = run()
                is_same = trial.calls == served.calls and not compare("", expected, result).problem
                if is_same and site in trial.ratios:
                    reached, kinds = set(trial.ratios), set(more)
        if site not in reached:
            trained.drawing.add("dropout")
    found.training = [part for part in trains if type(part) in kinds]


@contextmanager
def _in_training(parts: list[Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(internals.replaced(part, "training", True))
        yield


class _Rehearsal(TorchFunctionMode):
    """Notes each dropout and skips it."""

    def __init__(self) -> None:
        super().__init__()
        self.ratios: dict[Hashable, list[float]] = defaultdict(list)
        self.owners: dict[Hashable, list[type]] = {}  # of the sites that drop, from the innermost
        self.calls: list[Any] = []  # all that is computed, dropout aside
        self.drawing: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPPING:
            site, (ratio, is_on) = (func, *user_code.running_lines()), _setting(func, args, kwargs)
            self.ratios[site].append(ratio * is_on)
            if ratio and is_on and site not in self.owners:
                self.owners[site] = [type(x) for x in user_code.running_objects(Module)]
            return _called(func, args, kwargs, 0.0)
        before = torch.get_rng_state()
        result = func(*args, **kwargs)
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            given = internals.tree_leaves((args, kwargs))
            self.calls.append([func, *(x for x in given if isinstance(x, int | float))])
            if not torch.equal(before, torch.get_rng_state()):
                self.drawing.add(getattr(func, "__name__", str(func)))
        return result


class _TurningOn(TorchFunctionMode):
    def __init__(self, ratios: dict[Hashable, list[float]], sequences: Sequences) -> None:
        super().__init__()
        self.ratios, self.sequences, self.counts = ratios, sequences, Counter[Hashable]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _DROPPING:
            return func(*args, **kwargs)
        ratio, is_alone = self._ratio(func, args, kwargs), _DROPPING[func][0] == _USUAL[0]
        if not 0 < ratio < 1 or not is_alone:
            return _called(func, args, kwargs, ratio * (ratio < 1))
        x = _Argument(0, "input").read(args, kwargs, None)
        if func in _BY_CHANNEL:
            y = x * functional.dropout(x.new_ones(_channels(x, _BY_CHANNEL[func])), ratio)
        else:
            y = self.sequences.mapped(x, lambda steps: functional.dropout(steps, ratio))
        return x.copy_(y) if kwargs.get("inplace") else y

    def _ratio(self, func: Any, args: Any, kwargs: dict[str, Any]) -> float:
        """Layers that training skips at random may have left fewer calls than there are."""
        site, own = (func, *user_code.running_lines()), _setting(func, args, kwargs)[0]
        rehearsed = self.ratios.get(site, [own])
        ratio = rehearsed[min(self.counts[site], len(rehearsed) - 1)]
        self.counts[site] += 1
        return ratio and (own or ratio)


def _channels(x: Tensor, axes: int) -> list[Any]:
    """The shape of a mask over whole channels. `dropout2d` takes 3 axes to include a batch."""
    leading = 2 if x.ndim == axes + 2 or axes == 2 else 1
    return [*x.shape[:leading], *[1] * (x.ndim - leading)]


def _setting(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[float, bool]:
    ratio, flag = _DROPPING[func]
    return float(ratio.read(args, kwargs, 0)), flag is None or bool(flag.read(args, kwargs, True))


def _called(func: Any, args: Any, kwargs: dict[str, Any], ratio: float) -> Any:
    args, kwargs, (place, flag) = list(args), dict(kwargs), _DROPPING[func]
    place.set(args, kwargs, ratio)
    if flag:
        flag.set(args, kwargs, ratio > 0)
    return func(*args, **kwargs)
