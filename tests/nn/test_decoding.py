"""nn.CRF against pytorch-crf, and nn.CTCDecode."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from support import assert_close, numbers, sequences
from support.torch_twins import crf_twin, padded

import onnxseq
from onnxseq import nn


def test_the_crf_and_its_gradients_are_those_of_pytorch_crf(rng):
    crf, lengths = nn.CRF(5), [7, 1, 30]
    crf.set_weights({name: numbers(rng, w.shape) for name, w in crf.weights().items()})
    x, tags = sequences(lengths, 5), [rng.integers(0, 5, n) for n in lengths]
    twin, (emissions, mask) = crf_twin(crf.weights()), padded(x)
    expected = twin(emissions.requires_grad_(), padded(tags)[0], mask, reduction="none")
    expected.backward(torch.tensor([1.0, -2, 3]))

    assert [own.tolist() for own in nn.VariableLength(crf)(x)] == twin.decode(emissions, mask)
    model = onnxseq.export(nn.VariableLength(crf), (x, tags))
    session = onnxseq.Session(onnxseq.grad(model, ["x0", *crf.weights()]))
    y, (dx, _), dw = session(x, tags, [1, -2, 3])
    assert_close([y, dx.values], [expected.detach().numpy(), emissions.grad[mask].numpy()], 1e-4)
    for name, weight in twin.named_parameters():
        assert_close(dw[name], weight.grad.numpy(), 1e-4)


def test_no_path_has_a_forbidden_transition():
    forbidden = [(0, 2), (None, 2), (1, None)]
    x = [9 * own for own in sequences([40, 0, 1, 1, 1, 2], 3)]
    layers = nn.Branch(*(nn.CRF(3, forbidden=forbidden, marginals=m) for m in (False, True)))
    paths, marginals = nn.VariableLength(layers)(x)
    assert {*paths.values} == {0, 1, 2}
    assert not {pair for path in paths for pair in pairwise([None, *path, None])} & {*forbidden}
    assert marginals[0][0, 2] == marginals[0][-1, 1] == 0
    assert_close(marginals.values.sum(1), np.ones(45))


def test_a_sequence_or_a_full_batch_gives_what_a_ragged_one_gives(rng):
    x, tags, crf = numbers(rng, (2, 6, 4)), rng.integers(0, 4, (2, 6)), nn.CRF(4)
    decoders = nn.Sequential(nn.Select(0), nn.Branch(crf, nn.CTCDecode()))
    layers = nn.Branch(crf, decoders)
    likelihoods, (paths, tokens) = nn.VariableLength(layers)(list(x), list(tags))
    assert_close(layers(x, tags), (likelihoods, (np.stack(list(paths)), tokens)))
    assert_close(layers(x[1], tags[1]), (likelihoods[1], (paths[1], tokens[1])))


def test_the_beam_finds_what_greedy_decoding_misses_and_a_target_is_aligned(tmp_path):
    x = [np.log(np.float32([[0.6, 0.39, 0.01], [0.6, 0.39, 0.01], [0.1, 0.1, 0.8]]))]
    searches = nn.Branch(nn.CTCDecode(), nn.CTCDecode(beam=4, frames=True))
    model = onnxseq.export(nn.VariableLength(searches), (x,), tmp_path / "model.onnx")
    greedy, (tokens, frames) = onnxseq.Session(model)(x)
    assert [own.values.tolist() for own in (greedy, tokens, frames)] == [[2], [1, 2], [0, 2]]
    assert nn.VariableLength(nn.CTCDecode())(x, [[1, 1]]).values.tolist() == [1, 0, 1]
    assert nn.CTCDecode()(x[0], np.int32([2])).tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (lambda x: nn.CRF(3, forbidden=[(0, 3)]), "forbidden to be pairs"),
        (lambda x: nn.CRF(3, forbidden=np.eye(3, dtype=bool)), "forbidden to be pairs"),
        (lambda x: nn.CRF(4)(x[0]), "4 features"),
        (lambda x: nn.CRF(3)(x[0], x[0][:, 0]), "tags of type int32 or int64"),
        (lambda x: nn.VariableLength(nn.CRF(3))(x, [[0], [1, 1]]), "sequences of the same lengths"),
        (lambda x: nn.CTCDecode(beam=0), "beam to be an integer from 1 to 1024"),
        (lambda x: nn.CTCDecode(3)(x[0]), "a blank that is one of the"),
    ],
)
def test_wrong_input_is_named(action, expected):
    with pytest.raises(onnxseq.Error, match=f"expected {expected}"):
        action(sequences([2, 1], 3))
