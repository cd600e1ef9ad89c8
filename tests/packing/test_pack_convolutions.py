"""Speech models run on real frames only, and keep what their padding leaks into those."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close
from support.conformers import Conformer, DeepSpeech, clips, exported, mask_of
from support.pack_checks import assert_same
from support.product_rows import nodes_run, rows_of, squares_of
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import onnxseq
from onnxseq.api.pack import pack_and_report

slow = pytest.mark.slow
UNEVEN = [800, 40, 41, 42, 43]
FRONT = ["convs.0", "convs.1"]


def assert_same_on(source, packed, lengths, steps=None):
    feeds = clips(lengths, steps=steps)
    scores, counts = onnxseq.Session(source, "portable", 1).run(None, feeds)
    assert_same(source, packed, feeds, np.arange(scores.shape[1]) < counts[:, np.newaxis])


@pytest.mark.parametrize(
    ("kind", "options", "leaks"),
    [
        (Conformer, ("valid", "padded", "masked"), []),
        (DeepSpeech, (False,), ["stages.0", "stages.1", "MaxPool"]),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (Conformer, ("masked", "joined", "causal"), []),
                (Conformer, ("padded", "as a mask", "masked early"), [*FRONT, "depthwise"]),
                (Conformer, ("valid", "gathered", "unmasked"), ["depthwise"]),
                (Conformer, ("valid", "clipped", "masked"), []),
                (Conformer, ("valid", "unshifted", "masked"), []),
                (DeepSpeech, (True,), ["stages.0"]),
            ]
        ),
    ],
)
def test_only_real_frames_are_computed(kind, options, leaks):
    torch.manual_seed(0)
    source = exported(kind(*options), "torchscript")
    packed, report = pack_and_report(source)
    assert len(report.left) == len(leaks)
    for (node, reason), name in zip(report.left, leaks, strict=True):
        assert name in node and "padding leak" in reason
    assert_same_on(source, packed, [200, 7, 90, 33, 34, 35, 36])
    assert_same_on(source, packed, [20, 0, 3], steps=41)

    feeds = clips(UNEVEN)
    before, after = (nodes_run(model, feeds) for model in (source, packed))
    entries = [sum(np.prod(x[0]) for name, x in own if name == "Conv") for own in (before, after)]
    assert entries[1] < 0.3 * entries[0]  # The real frames are 24%.
    assert max(rows_of(after)) < 0.45 * max(rows_of(before))  # A table has two rows for each step.
    assert not squares_of(after, 199, 200)


def test_any_lengths_give_the_sources_result():
    torch.manual_seed(0)
    source = exported(Conformer("padded", "none", "masked early"), "torchscript")
    sessions = [onnxseq.Session(model, threads=1) for model in (source, onnxseq.pack(source))]

    @settings(max_examples=40, deadline=None, derandomize=True)
    @given(st.lists(st.integers(0, 50), min_size=1, max_size=5), st.integers(1, 9))
    def check(lengths, more):
        feeds = clips(lengths, steps=max(lengths) + more)
        (expected, counts), (got, _) = (session.run(None, feeds) for session in sessions)
        real = np.arange(expected.shape[1]) < counts[:, np.newaxis]
        np.testing.assert_allclose(got[real], expected[real], rtol=1e-4, atol=1e-4)

    check()
    with pytest.raises(onnxseq.Error, match="no convolution shortens"):
        onnxseq.pack(source, ragged=True)


@slow
def test_a_shift_that_wraps_round_the_padding_is_left():
    source = exported(Conformer(attention="wrapped"), "torchscript")
    packed, report = pack_and_report(source)
    assert ["Softmax" in node for node, _ in report.left] == [True]
    assert_same_on(source, packed, [90, 33])


class SlicedMask(DeepSpeech):
    """ESPnet's way to follow two strides, and then a BiLSTM."""

    def __init__(self):
        super().__init__()
        self.front = torch.nn.Sequential(*(torch.nn.Conv1d(8, 8, 3, 2) for _ in range(2)))

    def forward(self, x, lengths):
        real = mask_of(lengths, x.size(1))[:, None, :-2:2][:, :, :-2:2]
        x, lengths = (self.front(x.transpose(1, 2)) * real).permute(2, 0, 1), real.sum((1, 2))
        y = self.layers[0](pack_padded_sequence(x, lengths, enforce_sorted=False))[0]
        return pad_packed_sequence(y, batch_first=True)[0]


@slow
def test_export_packs_the_convolutions_before_a_recurrence():
    module = SlicedMask().eval()
    model = onnxseq.export(module, tuple(map(torch.from_numpy, clips([60, 33]).values())))
    feeds = clips(UNEVEN)
    expected = module(*map(torch.from_numpy, feeds.values())).detach().numpy()
    assert_close(onnxseq.Session(model)(**feeds), expected, 1e-4)
    first = next(shapes[0] for name, shapes in nodes_run(model, feeds) if name == "Conv")
    assert np.prod(first) < 0.3 * feeds["x"].size
    assert onnxseq.pack(model).graph.node == model.graph.node
