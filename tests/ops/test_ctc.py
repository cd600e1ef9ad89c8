"""CTC on every backend, against enumeration and PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, numbers
from support.enumeration import alignments, collapsed, log_total, marginals
from support.node_sessions import on_backends, results_of

import onnxseq
from onnxseq import Ragged
from onnxseq.ops.ctc import CTCAlign, CTCBeamSearch, CTCGreedy, CTCLoss, CTCLossGrad

SERVING = ("portable", "native")
seeds = st.integers(0, 999).map(np.random.default_rng)
tiny = st.lists(st.tuples(st.integers(0, 5), st.lists(st.integers(1, 2), max_size=3)), max_size=4)


def batch_of(rng, pairs, classes=3, scale=1):
    """From each sequence's number of frames and its target."""
    lengths = np.array([frames for frames, _ in pairs], np.int64)
    x = torch.from_numpy(scale * numbers(rng, (lengths.sum(), classes))).log_softmax(-1).numpy()
    targets = np.array([label for _, target in pairs for label in target], np.int64)
    return x, lengths, targets, np.array([len(target) for _, target in pairs], np.int64)


@given(tiny, seeds, st.booleans())
def test_the_loss_its_gradient_and_the_alignment_against_every_path(pairs, rng, has_zeros):
    inputs = x, lengths, _, _ = batch_of(rng, pairs)
    x[has_zeros & (rng.random(x.shape) < 0.15)] = -np.inf
    dy, losses, dx, best = numbers(rng, len(pairs)), [], [x[:0]], []
    for frames, (_, target), factor in zip(Ragged(x, lengths), pairs, dy, strict=True):
        paths = alignments(frames, 0)[tuple(target)]
        losses.append(-log_total(paths))
        fits = np.isfinite(losses[-1])
        dx.append(-factor * marginals(paths, frames.shape) if fits else frames * np.nan)
        best += max(paths, key=paths.get) if fits else [-1] * len(frames)
    for operator, more, expected in (
        (CTCLoss(), [], np.array(losses)),
        (CTCLossGrad(), [dy], np.concatenate(dx)),
        (CTCAlign(), [], np.array(best, np.int64)),
    ):
        for (got,) in results_of(operator, *inputs, *more):
            assert_close(got, expected)


def pytorchs(inputs, **options):
    """In float64. Its gradient is that of the logits, so it exceeds ours by the probabilities."""
    x, lengths, targets, target_lengths = map(torch.from_numpy, inputs)
    x = x.double().requires_grad_()
    padded = torch.nn.utils.rnn.pad_sequence(x.split(lengths.tolist()))
    losses = torch.nn.functional.ctc_loss(
        padded, targets, lengths, target_lengths, reduction="none", **options
    )
    losses.sum().backward()
    dx = torch.where((x.grad == 0).all(1, keepdim=True), 0, x.grad - x.exp())
    return losses.detach().numpy(), dx.detach().numpy()


@pytest.mark.parametrize(("blank", "zero_infinity"), [(0, False), (-1, True)])
def test_as_pytorch_also_where_a_target_does_not_fit(blank, zero_infinity, rng):
    pairs = [
        (40, rng.integers(0, 6, 17)),
        (3, [2, 2, 2]),
        (5, [2, 2, 2]),
        (4, []),
        (0, []),
        (0, [1]),
    ]
    inputs = batch_of(rng, pairs, classes=6)
    losses, dx = pytorchs(inputs, blank=blank % 6, zero_infinity=zero_infinity)
    assert losses[1] == (0 if zero_infinity else np.inf)
    for got in results_of(CTCLoss(blank, zero_infinity), *inputs):
        assert_close(got, [losses])
    for got in results_of(CTCLossGrad(blank, zero_infinity), *inputs, np.ones(6, np.float32)):
        assert_close(got, [dx])


@pytest.mark.parametrize("scale", [1, 100])
def test_stable_at_10_000_frames(scale, rng):
    inputs = batch_of(rng, [(10_000, rng.integers(1, 5, 30)), (3, [1])], 5, scale)
    losses, dx = pytorchs(inputs)
    for got in results_of(CTCLoss(), *inputs, backends=SERVING):
        assert_close(got, [losses], 1e-6)
    for got in results_of(CTCLossGrad(), *inputs, np.ones(2, np.float32), backends=SERVING):
        assert_close(got, [dx], 1e-5)


@given(st.lists(st.integers(0, 5), max_size=4), seeds)
def test_decoding_against_every_path(lengths, rng):
    x, lengths, *_ = batch_of(rng, [(n, []) for n in lengths])
    sequences = list(Ragged(x, lengths))
    best = [collapsed(frames.argmax(1), 2) for frames in sequences]
    spelled = [alignments(frames, 2) for frames in sequences]
    likeliest = [max(own, key=lambda labels: log_total(own[labels])) for own in spelled]
    for operator, expected in (CTCGreedy(-1), best), (CTCBeamSearch(2, width=32), likeliest):
        for tokens, _, counts in results_of(operator, x, lengths):
            assert [tuple(own) for own in Ragged(tokens, counts)] == expected


@given(st.lists(st.integers(0, 25), max_size=4), st.integers(1, 7), seeds)
def test_a_narrow_beam_is_the_same_on_every_backend(lengths, classes, rng):
    x, lengths, *_ = batch_of(rng, [(n, []) for n in lengths], classes, scale=2)
    x[rng.random(x.shape) < 0.05] = -np.inf
    expected, *others = results_of(CTCBeamSearch(width=3), x, lengths)
    for got in others:
        assert_close(got, expected)


def test_a_token_has_the_frame_at_which_it_starts():
    x = 9 * np.eye(3, dtype=np.float32)[[0, 1, 1, 0, 0, 1, 2, 2, 2, 0]]
    for operator in CTCGreedy(-1), CTCBeamSearch(2, width=32):
        for got in results_of(operator, x[:, ::-1].copy(), [8, 2]):
            assert [array.tolist() for array in got] == [[1, 1, 0, 0], [1, 5, 6, 0], [3, 1]]


@pytest.mark.parametrize("wild", [np.nan, np.inf])
def test_a_spoiled_sequence_spoils_no_other(wild, rng):
    x, *rest = batch_of(rng, [(2, [1]), (3, [1, 2]), (2, [2]), (9, [1, 1])])
    spoiled, dy = x.copy(), np.ones(4, np.float32)
    spoiled[3, 1] = wild
    for operator, more, rows, fill in (
        (CTCLoss(), [], 1, np.nan),
        (CTCLossGrad(), [dy], slice(2, 5), np.nan),
        (CTCAlign(), [], slice(2, 5), -1),
    ):
        (expected,) = operator.evaluate(x, *rest, *more)
        expected[rows] = fill
        for got in results_of(operator, spoiled, *rest, *more):
            assert_close(got, [expected])
    for operator in CTCGreedy(-1), CTCBeamSearch(width=3):
        for got in results_of(operator, spoiled, rest[0]):
            assert_close(got, operator.evaluate(spoiled, rest[0]))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({1: [2, 2]}, "lengths that add up"),
        ({2: [1, 3]}, "labels from 0 to the last class"),
        ({2: [-1, 1]}, "labels from 0 to the last class"),
        ({2: [0, 1]}, "targets without the blank"),
        ({3: [3, -1]}, "target_lengths that are not negative"),
        ({3: [2**62, 1]}, "target_lengths that are not negative, and add up"),
        ({3: [1, 1, 0]}, "targets of rank 1, and target_lengths with one entry per sequence"),
        ({0: np.ones((5, 0), "f"), 2: np.ones(0, int), 3: [0, 0]}, "a blank that is one of"),
        (
            {0: np.ones((2**15, 3), "f"), 1: [2**15], 2: [1] * 2**15, 3: [2**15]},
            "at most 536870912 frames times labels",
        ),
    ],
)
def test_wrong_input_is_named(changes, expected, rng):
    inputs = dict(enumerate(batch_of(rng, [(2, [1]), (3, [2])]))) | changes
    for run in on_backends(CTCAlign(), *inputs.values()):
        with pytest.raises(onnxseq.Error, match=f"CTCAlign: expected {expected}"):
            run()
