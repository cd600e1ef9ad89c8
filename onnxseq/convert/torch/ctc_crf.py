"""Stand-ins for PyTorch's CTC loss and for pytorch-crf, which leave our operators in the trace."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onnxseq.convert.torch import internals
from onnxseq.convert.torch.packed import Sequences, placeholder

_CTC_LOSSES = (functional.ctc_loss, torch.ctc_loss)
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}  # as `torch.ctc_loss` takes them
_CRF_WEIGHTS = ("transitions", "start_transitions", "end_transitions")


@contextmanager
def summing_paths(module: torch.nn.Module, sequences: Sequences) -> Iterator[None]:
    with ExitStack() as stack:
        for method, stand_in in _crf_methods(module).items():
            stack.enter_context(internals.redirected(method, partial(stand_in, sequences)))
        stack.enter_context(_CtcLosses(sequences))
        yield


class CheckedLabels(TorchFunctionMode):
    """PyTorch trusts a CTC target, and reads beyond its scores for a label that is no class."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CTC_LOSSES:
            _check_labels(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _check_labels(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, *_: Any, **__: Any
) -> None:
    if targets.ndim == 2:
        counts = torch.as_tensor(target_lengths).reshape(-1, 1)
        targets = targets[torch.arange(targets.shape[1]) < counts]
    if ((targets < 0) | (targets >= log_probs.shape[-1])).any():
        raise ValueError(f"expected CTC's labels to be from 0 to {log_probs.shape[-1] - 1}")


class _CtcLosses(TorchFunctionMode):
    def __init__(self, sequences: Sequences) -> None:
        super().__init__()
        self.sequences = sequences

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._loss if func in _CTC_LOSSES else func)(*args, **kwargs or {})

    def _loss(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Any,
        target_lengths: Any,
        blank: int = 0,
        reduction: Any = "mean",
        zero_infinity: bool = False,
    ) -> Tensor:
        sequences, is_batch = self.sequences, log_probs.ndim == 3
        lengths, counts = (
            sequences.as_lengths(n).flatten() for n in (input_lengths, target_lengths)
        )
        (x,) = sequences.unpad_sequence(log_probs if is_batch else log_probs[:, None], lengths)
        labels = targets.long()
        if labels.ndim == 2:
            (labels,) = sequences.unpad_sequence(labels, counts, batch_first=True)
        inputs, options = [x.float(), lengths, labels, counts], {"zero_infinity": zero_infinity}
        (losses,) = placeholder(
            "CTCLoss", inputs, torch.float32, [lengths.shape], blank=blank, **options
        )
        losses, reduction = losses.to(x.dtype), _REDUCTIONS.get(reduction, reduction)
        if reduction == "none":
            return losses if is_batch else losses[0]
        return losses.sum() if reduction == "sum" else (losses / counts.clamp(min=1)).mean()


def _crf_methods(module: torch.nn.Module) -> dict[Any, Callable[..., Any]]:
    """The methods that loop over time, in pytorch-crf and in the copies that projects keep of it.

    A subclass's own methods run as they are, and may call these.
    """
    found = {}
    crfs = (m for m in module.modules() if all(hasattr(m, name) for name in _CRF_WEIGHTS))
    for crf in crfs:
        for name, stand_in in _CRF_METHODS.items():
            owners = [kind for kind in type(crf).__mro__ if name in vars(kind)]
            method = vars(owners[-1])[name] if owners else None
            is_plain = inspect.isfunction(method) and not method.__closure__
            if is_plain and _parameters(method)[1:] == _parameters(stand_in)[2:]:
                found[method] = stand_in
    return found


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _score(sequences: Sequences, crf: Any, emissions: Tensor, tags: Tensor, mask: Tensor) -> Tensor:
    """Across a hole, pytorch-crf moves on from the masked tag. It finds the last tag by count."""
    count, is_on = emissions.shape[2], _checked_mask(mask, _takes_holes(crf))
    tags = _checked(tags.long(), (tags < -count) | (tags >= count), f"tags below {count}")
    moves = crf.transitions[torch.cat([tags[:1], tags[:-1]]), tags]
    is_first = torch.arange(tags.shape[0])[:, None] == 0
    entering = torch.where(is_first, crf.start_transitions[tags], moves)
    terms = torch.where(is_on, entering + emissions.gather(2, tags[..., None])[..., 0], 0)
    lasts = tags.gather(0, is_on.sum(0, keepdim=True) - 1)[0]
    return terms.sum(0) + torch.where(is_on[0], crf.end_transitions[lasts], 0)


def _normaliser(sequences: Sequences, crf: Any, emissions: Tensor, mask: Tensor) -> Tensor:
    x, lengths = _real_steps(emissions, _checked_mask(mask, _takes_holes(crf)))
    return -placeholder("CRFLikelihood", [x, lengths, *_weights(crf)], x.dtype, [lengths.shape])[0]


def _best_paths(sequences: Sequences, crf: Any, emissions: Tensor, mask: Tensor) -> list[Tensor]:
    """With a hole, pytorch-crf goes back through the wrong steps, and gives no best path."""
    x, lengths = _real_steps(emissions, _checked_mask(mask, takes_holes=False))
    (tags,) = placeholder("CRFViterbi", [x, lengths, *_weights(crf)], torch.int64, [x.shape[:1]])
    return sequences.as_list(tags, lengths)


_CRF_METHODS: dict[str, Callable[..., Any]] = {
    "_compute_score": _score,
    "_compute_normalizer": _normaliser,
    "_viterbi_decode": _best_paths,
}


def _real_steps(emissions: Tensor, is_on: Tensor) -> tuple[Tensor, Tensor]:
    steps = is_on.T.flatten().nonzero()[:, 0]
    return emissions.transpose(0, 1).flatten(0, 1).index_select(0, steps), is_on.sum(0)


def _weights(crf: Any) -> list[Tensor]:
    return [getattr(crf, name) for name in _CRF_WEIGHTS]


def _takes_holes(crf: Any) -> bool:
    """A copy is compared with its stand-in on masks without holes, and may have mended the rest."""
    return any(kind.__module__ == "torchcrf" for kind in type(crf).__mro__)


def _checked_mask(mask: Tensor, takes_holes: bool) -> Tensor:
    """As `bool[steps, batch]`. Unlike pytorch-crf, we take an empty sequence."""
    is_on = mask.bool()
    if mask.dtype != torch.bool:
        is_on = _checked(is_on, mask != is_on.to(mask.dtype), "a mask of 0 and 1")
    if takes_holes:
        return _checked(is_on, is_on & ~is_on[:1], "a mask that is on at the first step")
    leading = torch.arange(is_on.shape[0])[:, None] < is_on.sum(0)
    return _checked(is_on, is_on ^ leading, "a mask with all of its padding at the end")


def _checked(x: Tensor, wrong: Tensor, expected: str) -> Tensor:
    words = {"label": "CRF", "expected": expected}
    return placeholder("Checked", [x.long(), wrong], torch.int64, [x.shape], **words)[0].to(x.dtype)
