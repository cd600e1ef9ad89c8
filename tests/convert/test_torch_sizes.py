"""A file from `export` is right at every size, or it refuses that size and states its limit."""

import math
import re
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from support.torch_models import MaskedEncoder, Net, SpeechEncoder, ids_and_lengths
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import onnxseq
from onnxseq.errors import InputError
from onnxseq.graph.checks import failed_check

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*file takes only")


def steps(batch, count):
    return torch.randn(batch, count, 2)


def checks_in(model):
    return {check for node in model.graph.node if (check := failed_check(node.name))}


def assert_right(session, module, *args):
    assert_close(session(*args), module(*args).detach().numpy(), 1e-4)


def large_threshold(self, x):
    return x * 2 if x.size(1) > 5_000_000 else x + 1


def product_of_sizes(self, x):
    return x * 2 if x.size(0) * x.size(1) > 3_000_000 else x + 1


def behind_the_batch(self, x):
    return x * 2 if x.size(0) > 8 and x.size(1) > 6000 else x + 1


def behind_a_batch_of_one(self, x):
    return x * 2 if len(x) == 1 and x.size(1) > 6000 else x + 1


def divisibility(self, x):
    return x * 2 if x.size(1) % 2000 == 0 else x + 1


def in_floats(self, x):
    return x * 2 if x.size(1) ** 0.5 / 2 > 50 else x + 1


def alike_at_first(self, x):
    return x[:, :3000] + 1 if x.size(1) > 100 else x + 1


def own_assertion(self, x):
    assert x.size(1) <= 50
    return x + 1


def many_thresholds(self, x):
    bucket = sum(1 for limit in range(20, 620, 20) if x.size(1) > limit)
    return x * 2 if bucket == 30 and x.size(1) > 2000 else x + 1


@pytest.mark.parametrize(
    ("forward", "inside", "outside", "limit"),
    [
        (large_threshold, (1, 5_000_000), (1, 5_000_001), "x.shape[1] <= 5000000"),
        pytest.param(own_assertion, (1, 50), (1, 51), "x.shape[1] <= 50", marks=slow),
        pytest.param(product_of_sizes, (3000, 1000), (3001, 1000), "<= 3000000", marks=slow),
        pytest.param(
            behind_the_batch, (8, 7000), (9, 6001), "6000 where x.shape[0] > 8", marks=slow
        ),
        pytest.param(behind_a_batch_of_one, (1, 6000), (1, 6001), "6000", marks=slow),
        pytest.param(divisibility, (2, 4001), (2, 4000), "% 2000", marks=slow),
        pytest.param(in_floats, (2, 10_000), (2, 10_001), "<= 50", marks=slow),
        pytest.param(alike_at_first, (2, 1024), (2, 3001), "<= 1024", marks=slow),
        pytest.param(many_thresholds, (2, 2000), (2, 2001), "<= 2000", marks=slow),
    ],
)
def test_a_size_that_takes_another_path_is_an_error(forward, inside, outside, limit):
    module = Net(forward)
    session = onnxseq.Session(onnxseq.export(module, (steps(2, 9),)))
    for sizes in (inside, (1, 1)):
        assert_right(session, module, steps(*sizes))
    with pytest.raises(InputError, match=re.escape(limit)):
        session(steps(*outside))


def clamping_slices(self, x):
    head, tail = x[:, :3000], x[:, -2000:]
    return head.sum(1) / head.size(1) + tail.sum(1) / min(x.size(1), 2000)


def padding_to_a_multiple(self, x):
    if missing := -x.size(1) % 4:
        x = F.pad(x, (0, 0, 0, missing))
    return x.unflatten(1, (-1, 4)).mean(2)


def only_a_note(self, x):
    self.is_long = bool(x.size(1) > 2048)
    return x + 1


def positions_after_the_first(self, x):
    return x[:, 1:] * torch.arange(x.size(1) - 1)[:, None]


@pytest.mark.parametrize(
    "forward",
    [
        clamping_slices,
        positions_after_the_first,
        pytest.param(padding_to_a_multiple, marks=slow),
        pytest.param(only_a_note, marks=slow),
    ],
)
def test_what_holds_at_every_size_needs_no_check(forward):
    module = Net(forward)
    model = onnxseq.export(module, (steps(2, 9),))
    assert not checks_in(model)
    for sizes in ((1, 1), (3, 8), (1, 7000), (2, 7001)):
        assert_right(onnxseq.Session(model), module, steps(*sizes))


@slow
@pytest.mark.parametrize("kind", [MaskedEncoder, SpeechEncoder])
def test_ordinary_models_get_no_limit(kind):
    assert not any(
        "sizes" in check for check in checks_in(onnxseq.export(kind(), kind.inputs([4])))
    )


@slow
def test_padding_again_holds_at_any_length():
    def forward(self, x, lengths):
        y = self.encode(x, lengths)
        return F.pad(y, (0, 0, 0, x.size(1) - y.size(1))) if y.size(1) < x.size(1) else y

    module = Net(forward)
    session = onnxseq.Session(onnxseq.export(module, ids_and_lengths([3, 4])))
    assert_right(session, module, *ids_and_lengths([2000, 3]))


@slow
def test_a_threshold_that_only_a_full_batch_reaches():
    def forward(self, x, lengths):
        y = self.encode(x, lengths)
        return -y if y.size(1) >= x.size(1) and x.size(1) > 3000 else y

    session = onnxseq.Session(onnxseq.export(Net(forward), ids_and_lengths([3, 4])))
    with pytest.raises(InputError, match="<= 3000"):
        session(*ids_and_lengths([3001]))


@slow
def test_a_relation_between_two_inputs():
    def forward(self, a, b):
        return a.sum(1) * (2 if a.size(1) > b.size(1) + 2000 else 1) + b.sum(1)

    module = Net(forward)
    session = onnxseq.Session(onnxseq.export(module, (steps(2, 9), steps(2, 4))))
    assert_right(session, module, steps(1, 2010), steps(1, 10))
    with pytest.raises(InputError, match="2000"):
        session(steps(1, 2011), steps(1, 10))


@slow
def test_linked_axes_that_the_module_broadcasts():
    def forward(self, a, b):
        return (a + b).sum(1) / a.size(1) + (a * b).sum(1) / b.size(1)

    session = onnxseq.Session(onnxseq.export(Net(forward), (steps(2, 9), steps(2, 9))))
    with pytest.raises(InputError, match=r"shape\[1\] == "):
        session(steps(2, 5), steps(2, 1))


def branch_on_each(self, batch):
    return pad_sequence([s * 2 if len(s) > 6000 else s + 1 for s in batch], True)


def floor_on_each(self, batch):
    return pad_sequence([s / max(len(s), 6000) for s in batch], True)


@slow
@pytest.mark.parametrize("forward", [branch_on_each, floor_on_each])
def test_the_lengths_of_a_ragged_input(forward):
    module = Net(forward)
    session = onnxseq.Session(onnxseq.export(module, ([torch.randn(3, 2), torch.randn(5, 2)],)))
    assert_right(session, module, [torch.randn(2000, 2), torch.randn(1, 2)])
    with pytest.raises(InputError, match="6000"):
        session([torch.randn(6001, 2), torch.randn(1, 2)])


def caught_assertion(self, x):
    try:
        assert x.max() < 100
    except AssertionError:
        x = x / 100
    return x + 1


def narrow_band(self, x):
    return x * 2 if 500 < x.size(1) < 510 else x + 1


def logarithm(self, x):
    return x * 2 if math.log2(x.size(1)) > 14 else x + 1


@pytest.mark.parametrize("forward", [caught_assertion, narrow_band, logarithm])
def test_what_no_check_can_mend_is_refused_with_its_line(forward):
    with pytest.raises(onnxseq.Error, match=r"test_torch_sizes\.py, line \d+"):
        onnxseq.export(Net(forward), (steps(2, 9),))


@slow
def test_left_padding_and_empty_rows_under_a_causal_mask():
    def forward(self, x, mask):
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        for _ in range(2):
            x = self.attention(x, x, x, mask == 0, need_weights=False, attn_mask=future)[0]
        return x * mask[..., None]

    module, mask = Net(forward), torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 0]])
    module.attention = nn.MultiheadAttention(2, 1, batch_first=True)
    model = onnxseq.export(module, (steps(1, 4), mask[2:]))
    assert_right(onnxseq.Session(model), module, steps(3, 4), mask)


class Chunked(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 4, batch_first=True)

    def forward(self, x):
        return self.gru(x[:, ::2] if x.size(1) > 6000 else x)[1][0]


@cache
def chunked(**options):
    with pytest.warns(UserWarning, match=r"takes only x.shape\[1\] <= 6000, since .*, line \d+"):
        return onnxseq.export(Chunked(), (steps(2, 9),), **options)


@slow
def test_a_limit_holds_on_every_backend(backend):
    with pytest.raises(InputError, match="6000"):
        onnxseq.Session(chunked(), backend)(steps(1, 6001))


@slow
@pytest.mark.parametrize("options", [{"inline": True}, {"int8": True}])
def test_a_limit_outlasts_the_options(options):
    with pytest.raises(InputError, match="6000"):
        onnxseq.Session(chunked(**options))(steps(1, 6001))


@slow
def test_a_limit_outlasts_pack_and_grad(tmp_path):
    def forward(self, ids, mask):
        y = self.encoder(ids, mask)
        return -y if ids.size(0) > 2000 else y

    module = Net(forward)
    module.encoder = MaskedEncoder()
    model = onnxseq.export(module, MaskedEncoder.inputs([4]))
    assert "onnxseq.attention" in {node.domain for node in model.graph.node}
    args = MaskedEncoder.inputs([1] * 2001)
    with pytest.raises(InputError, match="2000"):
        onnxseq.Session(onnxseq.pack(model))(*args)
    backward = onnxseq.Session(onnxseq.grad(chunked(), path=tmp_path / "grad.onnx"))
    feeds = {"x": steps(1, 6001).numpy(), "y_grad": np.ones((1, 4), "f4")}
    with pytest.raises(InputError, match="6000"):
        backward.run(["gru.W_l0_grad"], feeds)


@slow
def test_a_branch_for_one_step_sets_no_limit():
    class Shortcut(nn.Module):
        def forward(self, x):
            return x.cumsum(1) if x.size(1) > 1 else x + 0

    assert not checks_in(onnxseq.export(Shortcut(), (steps(2, 5),)))
