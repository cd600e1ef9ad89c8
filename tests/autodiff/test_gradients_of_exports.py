"""Models as PyTorch's own exporters write them, against its autograd."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from support import assert_close
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import onnxseq


class Recurrent(torch.nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.before = torch.nn.Linear(6, 6)
        self.rnn = cell(6, 4, num_layers=2, bidirectional=True, batch_first=True)
        self.after = torch.nn.Linear(8, 3)

    def forward(self, x, lengths):
        y, state = self.rnn(pack_padded_sequence(self.before(x), lengths, True, False))
        h = state[0] if isinstance(state, tuple) else state
        return self.after(pad_packed_sequence(y, True)[0] + torch.cat([h[-2], h[-1]], 1)[:, None])


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.norm = torch.nn.Linear(6, 18), torch.nn.LayerNorm(6)
        self.after = torch.nn.Linear(6, 3)

    def forward(self, x, lengths):
        real = torch.arange(x.shape[1]) < lengths[:, None]
        q, k, v = self.before(x).unflatten(2, (3, 2, 3)).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, real[:, None, None])
        h = torch.nn.functional.gelu(self.norm(x + mixed.transpose(1, 2).flatten(2)))
        pooled = (h * real[..., None]).sum(1) / lengths[:, None]
        return self.after(torch.nn.functional.normalize(pooled))


class Convolving(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = torch.nn.Linear(6, 6), torch.nn.Linear(4, 3)
        self.layers = torch.nn.Sequential(
            torch.nn.Conv1d(6, 8, 3, padding=2, groups=2, padding_mode="reflect"),
            torch.nn.GroupNorm(2, 8),
            torch.nn.GLU(1),
            torch.nn.MaxPool1d(2),
            torch.nn.SiLU(),
        )

    def forward(self, x, lengths):
        h = self.layers(self.before(x).transpose(1, 2))
        return self.after(h.amax(2) + h[:, :, -1] * lengths[:, None]).log_softmax(-1)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: Recurrent(torch.nn.LSTM), {"opset_version": 11}),
        (lambda: Recurrent(torch.nn.GRU), {"opset_version": 17}),
        (Attending, {"opset_version": 14}),
        (Convolving, {"opset_version": 13}),
        pytest.param(Attending, {"dynamo": True, "opset_version": 23}, marks=pytest.mark.slow),
        pytest.param(Attending, {"dynamo": True}, marks=pytest.mark.slow),
    ],
)
def test_against_autograd(make, options, tmp_path):
    torch.manual_seed(0)
    module, path = make().eval(), tmp_path / "m.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (torch.randn(2, 5, 6), torch.tensor([5, 3])),
            path,
            input_names=["x", "lengths"],
            dynamic_axes={"x": {0: "batch", 1: "steps"}, "lengths": {0: "batch"}},
            **{"dynamo": False} | options,
        )
    model = onnxseq.grad(path, ["x", "before.bias", "after.bias"])
    onnx.checker.check_model(model, full_check=True)
    x, lengths = torch.randn(4, 7, 6, requires_grad=True), torch.tensor([2, 7, 1, 4])
    dy = torch.randn_like(y := module(x, lengths))
    expected = torch.autograd.grad(y, (x, module.before.bias, module.after.bias), dy)
    for backend in ("portable", "native"):
        got = onnxseq.Session(model, backend)(x.detach().numpy(), lengths.numpy(), dy.numpy())
        assert_close([got.inputs[0], *got.weights.values()], [g.numpy() for g in expected], 1e-4)

    trainer = onnxseq.Trainer(path, "squared_error", learning_rate=0.01)
    losses = [trainer.step(x.detach(), lengths, np.zeros(y.shape)) for _ in range(5)]
    assert losses[0] == pytest.approx(y.square().mean().item(), rel=1e-4)
    assert losses[-1] < losses[0]
