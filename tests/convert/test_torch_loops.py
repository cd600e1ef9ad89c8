"""Python loops over sizes become `Loop` nodes, and lengths go through strides and pools."""

import math

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from support.conformers import mask_of
from torch import nn
from torch._higher_order_ops import scan
from torch.utils._pytree import tree_leaves

import onnxseq

slow = pytest.mark.slow


class Cells(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.gru, self.lstm, self.rnn = nn.GRUCell(4, 4), nn.LSTMCell(4, 4), nn.RNNCell(4, 4)
        self.layer, self.conv = nn.GRU(4, 4, batch_first=True), nn.Conv1d(4, 4, 3, 2, 1)
        self.start = nn.Parameter(torch.randn(1, 4))
        self.forward = forward.__get__(self)


def batch(*lengths):
    return torch.randn(len(lengths), max(lengths), 4), torch.tensor(lengths)


def assert_exports(forward):
    module = Cells(forward).eval()
    model = onnxseq.export(module, batch(12, 7))
    onnx.checker.check_model(model, full_check=True)
    for backend in ("portable", "native"):
        session = onnxseq.Session(model, backend, 1)
        for args in (batch(17, 131, 64), batch(1), batch(2, 1)):
            results = zip(tree_leaves(session(*args)), tree_leaves(module(*args)), strict=True)
            for got, expected in results:
                assert_close(got, expected.detach().numpy(), 1e-4)
    return model


def states_and_lists(self, x, lengths):
    state, forwards, backwards = None, [], []
    for t in range(x.size(1)):
        state = self.lstm(x[:, t], state)
        forwards.append(state[0])
    h = self.start.expand(len(x), -1)
    for t in reversed(range(len(forwards))):
        h = torch.where((t < lengths)[:, None], self.rnn(forwards[t], h), h)
        backwards.insert(0, h[:, None])
    return torch.stack(forwards, 1), torch.cat(backwards, 1), state[1]


def changes_in_place(self, x, lengths):
    y, total, count = x.clone(), torch.zeros(len(x)), 0
    for t in range(1, lengths.max()):  # With one step, it has no rounds.
        y[:, t] += 0.5 * y[:, t - 1]
        total += y[torch.arange(len(x)), t, 0].tanh()
        count += 2
    return y, total + count


def zipped_steps_and_a_generator(self, x, lengths):
    def states():
        self.kept = {"h": torch.zeros(len(x), 4)}
        for i, (step, real) in enumerate(zip(x.unbind(1), mask.T, strict=True), 1):
            self.kept["h"] = self.rnn(step, self.kept["h"]) * real[:, None] / i
            yield self.kept["h"]

    mask = mask_of(lengths, x.size(1))
    return torch.stack(list(states()), 1), sum(step for step in x.split(1, 1))


def a_first_round_and_a_growing_tensor(self, x, lengths):
    history = [x[:, 0]]
    for t in range(x.size(1)):
        history.append(self.rnn(x[:, t], history[t]) - 0.5 * history[-1])
        y = history[-1][:, None] if t == 0 else torch.cat([y, history[-1][:, None]], 1)  # noqa: F821
    return y, torch.stack(history[1:])


def chunks_in_a_while(self, x, lengths):
    h, start, chunks = torch.zeros(1, len(x), 4), 0, []
    while start < x.size(1):
        y, h = self.layer(x[:, start : start + 5], h)
        chunks.append(y)
        start += 5
    return torch.cat(chunks, 1), h


def rows_and_their_steps(self, x, lengths):
    y = x.clone()
    for row, length in enumerate(lengths):
        y[row, length:] = 0
        for t in range(1, length.clamp(max=9)):
            y[row, t] += y[row, t - 1]
    return y


def scanned(self, x, lengths):
    def step(h, inputs):
        h = torch.where(inputs[1][:, None], self.rnn(inputs[0], h), h)
        return h, {"y": h.clone()}

    steps = x.transpose(0, 1), mask_of(lengths, x.size(1)).T
    h, results = scan(step, torch.zeros(len(x), 4), steps, reverse=True)
    return h, results["y"]


@pytest.mark.parametrize(
    ("forward", "loops"),
    [
        (states_and_lists, 2),
        (changes_in_place, 1),
        pytest.param(zipped_steps_and_a_generator, 2, marks=slow),
        pytest.param(a_first_round_and_a_growing_tensor, 1, marks=slow),
        pytest.param(chunks_in_a_while, 1, marks=slow),
        pytest.param(rows_and_their_steps, 1, marks=slow),
        pytest.param(scanned, 1, marks=slow),
    ],
)
def test_a_loop_over_a_size_becomes_a_node(forward, loops):
    model = assert_exports(forward)
    assert sum(node.op_type == "Loop" for node in model.graph.node) == loops


@slow
def test_an_exported_loop_validates_and_has_the_modules_gradients():
    def forward(self, x, lengths):
        h, states = self.start.expand(len(x), -1), []
        for t, step in enumerate(x.unbind(1)):
            h = torch.where((t < lengths)[:, None], self.gru(step, h), h)
            states.append(h)
        return torch.stack(states, 1)

    module, (x, lengths) = Cells(forward), batch(9, 4, 6)
    model = onnxseq.export(module, batch(12, 7))
    onnxseq.validate(model)
    module(x, lengths).sum().backward()
    feeds = {"x": x.numpy(), "lengths": lengths.numpy(), "y_grad": np.ones((3, 9, 4), np.float32)}
    session = onnxseq.Session(onnxseq.grad(model, ["start", "gru.weight_hh"]))
    *_, by_start, by_weight = session.run(None, feeds)
    assert_close(by_start, module.start.grad.numpy(), 1e-4)
    assert_close(by_weight, module.gru.weight_hh.grad.numpy(), 1e-4)


def test_adaptive_pools_and_lengths_worked_out_in_python():
    def forward(self, x, lengths):
        y = self.conv(x.transpose(1, 2))
        lengths = torch.tensor([math.ceil(n / 2) for n in lengths.tolist()])
        y = y * mask_of(lengths, y.size(2))[:, None]
        columns = F.adaptive_avg_pool2d(y[:, None], (1, None))
        return columns, F.adaptive_avg_pool1d(y, 5), F.adaptive_max_pool2d(y, (3, 2))

    assert_exports(forward)
