"""Modules that end in CTC or a CRF export unchanged."""

import inspect
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchcrf
from support import assert_close
from support.pack_checks import count
from support.torch_models import Net
from support.torch_twins import to_numpy
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import onnxseq
from onnxseq import Ragged

slow = pytest.mark.slow
LENGTHS = (17, 131, 1, 64)


def net(forward, crf=torchcrf.CRF):
    module = Net(forward)
    module.scores, module.crf = nn.Linear(8, 4), crf(4, batch_first=True)
    module.loss = nn.CTCLoss(blank=3, zero_infinity=True)
    module.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    for weight in module.crf.parameters():
        nn.init.normal_(weight)
    return module.eval()


def mask_of(lengths):
    return torch.arange(max(lengths)) < torch.as_tensor(lengths)[:, None]


def frames(lengths):
    return torch.randn(len(lengths), max(lengths), 8), torch.tensor(lengths)


def tagged(lengths):
    mask = mask_of(lengths)
    return frames(lengths)[0], torch.randint(0, 4, mask.shape) * mask, mask


def transcribed(lengths):
    counts = torch.tensor(lengths) // 3
    labels = torch.randint(1, 3, (len(counts), max(counts))).masked_fill(~mask_of(counts), -100)
    return *frames(lengths), labels, counts


def plain(result):
    """As nested lists, with a number in the place of each tensor of rank 0."""
    if isinstance(result, tuple | list | Ragged):
        return [plain(entry) for entry in result]
    return result.tolist() if hasattr(result, "tolist") else result


def exported(module, inputs):
    return onnxseq.export(module, inputs((20, 11)))


def assert_same_gradients(model, module, args):
    names = [name for name in dict(module.named_parameters()) if name.startswith(("scores", "crf"))]
    names = [name for name in names if name in {w.name for w in model.graph.initializer}]
    loss = module(*args)
    expected = torch.autograd.grad(loss.sum(), [*map(module.get_parameter, names)])
    y, _, got = onnxseq.Session(onnxseq.grad(model, names))(*args, np.ones(loss.shape, np.float32))
    assert_close(y, loss.detach().numpy(), 1e-4)
    assert_close([got[name] for name in names], [own.numpy() for own in expected], 1e-4)


def likelihood(self, x, tags, mask):
    return self.crf(self.scores(x), tags, mask, reduction="token_mean")


def test_the_likelihood_of_pytorch_crf_and_its_gradients_also_with_holes():
    model, (x, tags, mask) = exported(module := net(likelihood), tagged), tagged(LENGTHS)
    assert model.graph.input[2].type.tensor_type.shape.dim[0].dim_param == "batch"
    mask[:2, 1::3] = False
    assert_same_gradients(model, module, (x, tags, mask))
    session = onnxseq.Session(model)
    for args, expected in ((tags + 4, mask), "tags below 4"), ((tags, ~mask), "the first step"):
        with pytest.raises(onnxseq.Error, match=f"CRF: expected .*{expected}"):
            session(x, *args)


def decoding(self, x, mask):
    paths = self.crf.decode(self.scores(self.layer(x, src_key_padding_mask=~mask)), mask=mask)
    filled = torch.tensor([path + [-1] * (x.size(1) - len(path)) for path in paths])
    return paths, filled, pad_sequence([torch.tensor(path) for path in paths], True, -1)


@slow
def test_decode_after_an_encoder_which_is_packed_and_can_be_trained():
    model = exported(module := net(decoding), lambda lengths: tagged(lengths)[::2])
    session, (x, tags, mask) = onnxseq.Session(model), tagged(LENGTHS)
    assert count(model, "Attention") == 1
    assert plain(session(x, mask)) == plain(module(x, mask))

    loss = -module.crf(module.scores(module.layer(x, None, ~mask)), tags, mask, "mean")
    targets = Ragged(tags[mask].numpy(), LENGTHS)
    assert onnxseq.Trainer(model, "crf").step(x, mask, targets) == pytest.approx(loss.item(), 1e-4)
    mask[1, 5] = False
    with pytest.raises(onnxseq.Error, match="CRF: expected a mask with all of its padding at the"):
        session(x, mask)


@slow
def test_a_subclass_of_a_copy_of_pytorch_crf(tmp_path):
    (tmp_path / "copied.py").write_text(inspect.getsource(torchcrf))

    class Sharpened(runpy.run_path(str(tmp_path / "copied.py"))["CRF"]):
        def _compute_normalizer(self, emissions, mask):
            return super()._compute_normalizer(2 * emissions, mask)

    model, args = exported(module := net(likelihood, Sharpened), tagged), tagged(LENGTHS)
    assert_close(onnxseq.Session(model)(*args), to_numpy(module(*args)), 1e-4)


def padded_targets(self, x, lengths, labels, counts):
    return self.loss(self.scores(x).log_softmax(-1).transpose(0, 1), labels, lengths, counts)


def test_ctc_loss_and_its_gradients_also_for_a_target_that_is_empty_or_does_not_fit():
    model, args = exported(module := net(padded_targets), transcribed), transcribed(LENGTHS)
    args[1][0] = 2
    assert_same_gradients(model, module, args)


def joined_targets(self, x, lengths, labels, counts):
    scores, batch = self.scores(x).log_softmax(-1).transpose(0, 1), x.size(0)
    every = torch.IntTensor([x.size(1)] * batch)
    return (
        F.ctc_loss(scores, labels, lengths, counts, reduction="none"),
        F.ctc_loss(scores, labels, every, counts, reduction="sum"),
    )


def with_joined_targets(lengths):
    x, lengths, labels, counts = transcribed(lengths)
    return x, lengths, labels[labels > 0], counts


def targets_under_a_mask(self, x, lengths, labels):
    scores, is_label = self.scores(x).log_softmax(-1).transpose(0, 1), labels >= 0
    return self.loss(scores, labels.masked_select(is_label), lengths, is_label.sum(-1))


@slow
@pytest.mark.parametrize(
    ("forward", "inputs"),
    [(joined_targets, with_joined_targets), (targets_under_a_mask, lambda n: transcribed(n)[:3])],
)
def test_other_forms_of_targets(forward, inputs):
    model, args = exported(module := net(forward), inputs), inputs(LENGTHS)
    assert_close(onnxseq.Session(model)(*args), to_numpy(module(*args)), 1e-4)


def collapsed(row):
    tokens = torch.unique_consecutive(row)
    return tokens[tokens != 0]


def one_clip(self, x, lengths):
    best = self.scores(x).argmax(-1)
    runs = torch.unique_consecutive(best[0], dim=-1)
    return (
        collapsed(best[0]),
        [token for token in runs if token != 0],
        best.unique_consecutive(True, True),
        torch.unique_consecutive(best, return_inverse=True, return_counts=True, dim=1),
    )


def loops_over_rows(self, x, lengths):
    best, counted = self.scores(x).argmax(-1), []
    for row, n in zip(self.scores(x), lengths, strict=False):
        counted.append(row[:n].argmax(-1).unique_consecutive(return_counts=True)[1].tolist())
    tokens = [collapsed(best[i, : lengths[i]]) for i in range(len(x))]
    return (
        counted,
        (pad_sequence(tokens, True, -1), torch.tensor([len(own) for own in tokens])),
        [collapsed(row[m]) for row, m in zip(best, x[..., 0] > 0, strict=True)],
        [
            [int(t) for t in row[: int(lengths[i])].unique_consecutive() if t > 0 and t != 2]
            for i, row in enumerate(best)
        ],
    )


def list_of_clips(self, clips):
    return [collapsed(x.argmax(-1)) for x in clips], collapsed(torch.cat(clips).argmax(-1))


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        pytest.param(loops_over_rows, frames, marks=slow),
        pytest.param(one_clip, frames, marks=slow),
        (list_of_clips, lambda lengths: ([torch.randn(n, 2) for n in lengths],)),
    ],
)
def test_greedy_decoding(forward, inputs):
    session = onnxseq.Session(exported(module := net(forward), inputs))
    for lengths in LENGTHS, (1,) * 9:
        args = inputs(lengths)
        assert plain(session(*args)) == plain(module(*args))


@slow
def test_a_loop_that_does_more_with_a_row_is_refused_with_its_line():
    def forward(self, x, lengths):
        return [collapsed(row).flip(0) for row in x.argmax(-1)]

    with pytest.raises(onnxseq.Error, match=r"\.flip\(0\) for row in"):
        exported(net(forward), frames)
