"""The CRF against pytorch-crf, and CTC's loss against PyTorch's, on one thread.

PyTorch gets its batches padded beforehand, and both sides start from logits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import torch
import torchcrf
from results import Result, show
from torch.nn.utils.rnn import pad_sequence
from workload import batch_lengths, random_batches

import onnxseq
from onnxseq import Ragged, nn
from onnxseq.checking.timing import time_interleaved

TAGS, BATCH = 17, 32
#: Classes, and frames for each label: letters, and word pieces.
VOCABULARIES = ((32, 4), (1024, 10))


def padded(batch: Sequence[np.ndarray]) -> torch.Tensor:
    """With the steps first, which both peers prefer."""
    return pad_sequence([torch.from_numpy(x) for x in batch])


def lengths_of(batch: Sequence[np.ndarray]) -> torch.Tensor:
    return torch.tensor([len(x) for x in batch])


def mask_of(lengths: torch.Tensor) -> torch.Tensor:
    return torch.arange(int(lengths.max()))[:, None] < lengths


def unpadded(x: torch.Tensor, mask: torch.Tensor) -> np.ndarray:
    return x.transpose(0, 1)[mask.T].numpy()


def timed(
    case: str,
    model: onnx.ModelProto,
    ours: Sequence[tuple[Any, ...]],
    peer: Callable[..., Any],
    theirs: Sequence[tuple[Any, ...]],
    check: Callable[[Any, Any], None],
) -> Result:
    """`check` is given both sides' results for the first batch."""
    contenders = {"PyTorch": (lambda batch: peer(*batch), theirs)}
    for backend in ("native", "portable"):
        session = onnxseq.Session(model, backend, 1)
        check(session(*ours[0]), peer(*theirs[0]))
        contenders[backend] = (lambda batch, session=session: session(*batch), ours)
    return Result(case, time_interleaved(contenders, 4))


def close(got: Any, expected: Any) -> None:
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def crf() -> Iterator[Result]:
    rng, layer, peer = np.random.default_rng(0), nn.CRF(TAGS, seed=0), torchcrf.CRF(TAGS)
    peer.load_state_dict({name: torch.tensor(w) for name, w in layer.weights().items()})
    scores = random_batches(batch_lengths(BATCH, most=16), TAGS)
    tags = [[rng.integers(0, TAGS, len(x)) for x in batch] for batch in scores]
    pairs = list(zip(scores, tags, strict=True))
    ours = [(*map(Ragged.from_sequences, pair), np.ones(BATCH, np.float32)) for pair in pairs]
    theirs = [(padded(x), padded(y), mask_of(lengths_of(x))) for x, y in pairs]

    def gradients(x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor) -> Any:
        total = peer(x := x.detach().requires_grad_(), y, mask)
        return total.detach(), torch.autograd.grad(total, [x, *peer.parameters()])

    def same_gradients(got: Any, expected: Any) -> None:
        total, (dx, *dw) = expected
        close(got[0].sum(), total)
        close(got[1][0].values, unpadded(dx, theirs[0][2]))
        for (name, _), gradient in zip(peer.named_parameters(), dw, strict=True):
            close(got[2][name], gradient)

    model = onnxseq.export(nn.VariableLength(layer), pairs[0])
    model = onnxseq.grad(model, ["x0", *layer.weights()])
    yield timed("CRF loss and gradient", model, ours, gradients, theirs, same_gradients)
    yield timed(
        "Viterbi",
        onnxseq.export(nn.VariableLength(layer), (scores[0],)),
        [batch[:1] for batch in ours],
        torch.inference_mode()(peer.decode),
        [batch[::2] for batch in theirs],
        lambda got, expected: close(got.values, np.concatenate(expected)),
    )


class CtcLoss(torch.nn.Module):
    def forward(self, logits: list[torch.Tensor], targets: list[torch.Tensor]) -> torch.Tensor:
        scores = pad_sequence([x.log_softmax(-1) for x in logits])
        lengths = ([len(x) for x in batch] for batch in (logits, targets))
        return torch.nn.functional.ctc_loss(scores, torch.cat(targets), *lengths, reduction="sum")


def ctc(classes: int, frames_per_label: int) -> Result:
    rng = np.random.default_rng(0)
    logits = random_batches(list(rng.integers(200, 1001, (2, BATCH))), classes)
    targets = [[rng.integers(1, classes, len(x) // frames_per_label) for x in b] for b in logits]
    pairs = list(zip(logits, targets, strict=True))
    ours = [(*map(Ragged.from_sequences, pair), 1.0) for pair in pairs]
    theirs = [(padded(x), padded(y).T.contiguous(), lengths_of(x), lengths_of(y)) for x, y in pairs]

    def gradient(x: torch.Tensor, *rest: torch.Tensor) -> Any:
        scores = (x := x.detach().requires_grad_()).log_softmax(-1)
        loss = torch.nn.functional.ctc_loss(scores, *rest, reduction="sum")
        return loss.detach(), torch.autograd.grad(loss, x)[0]

    # At these lengths, PyTorch's gradient in float32 is off by more than the tolerance.
    loss, dx = gradient(theirs[0][0].double(), *theirs[0][1:])

    def same_gradient(got: Any, _: Any) -> None:
        close(got[0], loss)
        close(got[1][0].values, unpadded(dx, mask_of(theirs[0][2])))

    example = [x[:40] for x in logits[0][:3]], [y[:5] for y in targets[0][:3]]
    model = onnxseq.grad(onnxseq.export(CtcLoss(), example), ["logits"])
    case = f"CTC loss and gradient, {classes:,} classes"
    return timed(case, model, ours, gradient, theirs, same_gradient)


def measure() -> Iterator[Result]:
    torch.set_num_threads(1)
    yield from crf()
    yield from (ctc(*vocabulary) for vocabulary in VOCABULARIES)


if __name__ == "__main__":
    show(measure())
