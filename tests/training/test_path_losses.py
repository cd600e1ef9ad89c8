"""The losses `crf` and `ctc`: one step of plain descent against PyTorch's."""

import numpy as np
import pytest
import torch
from support import assert_close, numbers, parse, sequences
from support.torch_twins import crf_twin, padded

import onnxseq
from onnxseq import nn

X = sequences([9, 3, 5, 4], 3)
TARGETS = [[1, 1, 2], [], [3, 1], [2, 2]]


def trainer_of(model, loss, **options):
    if isinstance(model, list):
        model = onnxseq.export(nn.VariableLength(nn.Sequential(*model)), (X,))
    return onnxseq.Trainer(model, loss, "sgd", 1.0, **options)


def assert_descends(trainer, batch, loss, weights):
    loss.backward()
    assert trainer.step(*batch) == pytest.approx(loss.item(), rel=1e-5)
    assert trainer.weights().keys() == weights.keys()
    for name, weight in weights.items():
        assert_close(trainer.weights()[name], (weight - weight.grad).detach().numpy(), 1e-4)


def ctc_loss(logits, lengths, targets, **options):
    flat, counts = torch.tensor([n for own in targets for n in own]), [*map(len, targets)]
    scores = logits.log_softmax(-1).transpose(0, 1)
    return torch.nn.functional.ctc_loss(scores, flat, lengths, counts, **options)


@pytest.mark.parametrize("marginals", [False, True])
def test_crf(marginals, rng, tmp_path):
    linear, crf = nn.Linear(3, 4, bias=False), nn.CRF(4, marginals=marginals)
    trainer, tags = trainer_of([linear, crf], "crf"), [rng.integers(0, 4, len(x)) for x in X]
    weight = torch.tensor(linear.weights()["weight"], requires_grad=True)
    twin, (x, mask) = crf_twin(crf.weights()), padded(X)
    loss = -twin(x @ weight.T, padded(tags)[0], mask, reduction="mean")
    weights = {"0.weight": weight, **dict(twin.named_parameters("1"))}
    assert_descends(trainer, (X, tags), loss, weights)
    trainer.export(tmp_path / "trained.onnx")


@pytest.mark.parametrize("ending", [[], [nn.Softmax(), nn.CTCDecode(-4, frames=True)]])
def test_ctc_on_a_ragged_batch(ending):
    linear, targets = nn.Linear(3, 4, bias=False), [*TARGETS[:3], [2, 2, 2]]
    trainer = trainer_of([linear, *ending], "ctc", zero_infinity=True)
    weight, (x, mask) = torch.tensor(linear.weights()["weight"], requires_grad=True), padded(X)
    loss = ctc_loss(x @ weight.T, mask.sum(1).tolist(), targets, zero_infinity=True)
    assert trainer.evaluate(X, targets, batch_size=3) == pytest.approx(loss.item(), rel=1e-5)
    assert_descends(trainer, (X, targets), loss, {"0.weight": weight})


@pytest.mark.parametrize(
    ("second", "outputs", "ending", "counts"),
    [
        ("n", "float[B, T, 5] y", "y = Softmax(logits)", False),
        ("lengths", "float[B, T, 5] y", "y = Softmax(logits)", True),
        (
            "n",
            "float[T, B, 5] y, int64[B] m",
            "y = Transpose<perm=[1,0,2]>(logits) m = Abs(n)",
            True,
        ),
    ],
)
def test_ctc_on_a_padded_batch(second, outputs, ending, counts, rng):
    inputs = f"float[B, T, 3] x, int64[B] {second}"
    text = f"m ({inputs}) => ({outputs}) {{ logits = MatMul(x, w) {ending} }}"
    weight, (x, mask) = torch.tensor(numbers(rng, (3, 5)), requires_grad=True), padded(X)
    trainer = trainer_of(parse(text, w=weight.detach().numpy()), "ctc", blank=-1)
    lengths = mask.sum(1).tolist()
    loss = ctc_loss(x @ weight, lengths if counts else [9] * 4, TARGETS, blank=4)
    assert_descends(trainer, (x.numpy(), lengths, TARGETS), loss, {"w": weight})


def test_ctc_does_not_guess_which_frames_are_padding_after_a_stride(rng):
    text = """m (float[B, T, 3] x, bool[B, T] mask) => (float[B, F, 5] y) {
        halved = Slice(x, zero, end, one, two) y = MatMul(halved, w) }"""
    weight, (x, mask) = numbers(rng, (3, 5)), padded(X)
    trainer = trainer_of(parse(text, w=weight, zero=[0], end=[99], one=[1], two=[2]), "ctc")
    with pytest.raises(onnxseq.Error, match="an output that counts the frames"):
        trainer.step(x.numpy(), mask.numpy(), TARGETS)
    loss = ctc_loss(x[:, ::2] @ torch.tensor(weight), [5] * 4, TARGETS).item()
    assert trainer.step(x.numpy(), np.ones((4, 9), bool), TARGETS) == pytest.approx(loss, rel=1e-5)


def test_a_batch_that_cannot_be_learned_is_named():
    ctc = trainer_of([nn.Linear(3, 4)], "ctc")
    crf = trainer_of([nn.CRF(3, forbidden=[(1, 1)])], "crf")
    for trainer, targets, expected in (
        (ctc, [[1], [2, 2, 2], [], []], "targets that fit their frames, or zero_infinity=True"),
        (ctc, [[1, 0]] * 4, "targets without the blank"),
        (ctc, [[4]] * 4, "labels from 0 to the last class"),
        (crf, [np.ones(len(x), int) for x in X], "no forbidden transition in the tags"),
        (crf, [np.zeros(len(x), int) for x in X[::-1]], "the lengths of y"),
    ):
        with pytest.raises(onnxseq.Error, match=expected):
            trainer.step(X, targets)


@pytest.mark.parametrize(
    ("layer", "loss", "options", "expected"),
    [
        (nn.Tanh(), "crf", {}, "the result of nn.CRF"),
        (nn.Mean(), "ctc", {}, r"\[batch, frames, classes\]"),
        (nn.CTCDecode(), "ctc", {"blank": 2}, "decodes with the blank 0"),
        (nn.Tanh(), "cross_entropy", {"zero_infinity": True}, "for ctc only"),
    ],
)
def test_a_model_that_does_not_suit_the_loss_is_refused(layer, loss, options, expected):
    with pytest.raises(onnxseq.Error, match=expected):
        trainer_of([nn.Linear(3, 4), layer], loss, **options)
