"""An exported module trains as it does in PyTorch: dropout, frozen weights, padding_idx, detach."""

import copy
import warnings

import numpy as np
import onnx
import pytest
import torch
from support import assert_close
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import onnxseq

IDS = torch.tensor([[3, 1, 0, 2], [2, 4, 1, 0], [0, 3, 0, 0]])
LENGTHS = torch.tensor([4, 3, 2])


def ratios(model):
    """Of the Dropout nodes, and of the operators that stand for some."""
    values = {n.output[0]: n.attribute[0] for n in model.graph.node if n.op_type == "Constant"}
    found = []
    for node in model.graph.node:
        found += [(node.op_type, a.f) for a in node.attribute if a.name.endswith("dropout")]
        if node.op_type == "Dropout":
            given = values[node.input[1]]
            found.append(("Dropout", given.f or onnx.numpy_helper.to_array(given.t).item()))
    return sorted((name, round(ratio, 3)) for name, ratio in found)


class Stopping(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4, padding_idx=0)
        self.frozen, self.shared, self.teacher = (nn.Linear(4, 4) for _ in range(3))
        self.gru = nn.GRU(4, 2, batch_first=True, bidirectional=True)
        self.register_buffer("offset", torch.randn(4))
        nn.init.normal_(self.embedding.weight)
        self.frozen.requires_grad_(False)
        self.gru.weight_hh_l0.requires_grad = self.gru.weight_hh_l0_reverse.requires_grad = False
        self.gru.bias_hh_l0.requires_grad = False

    def forward(self, ids):
        h = self.gru(self.frozen(self.embedding(ids)) + self.offset)[0]
        with torch.no_grad():
            target = self.teacher(self.shared(h)).chunk(2, -1)[0].repeat(1, 1, 2)
        target += self.shared(h)
        rounded = h + (h.square() - h).detach()
        scores = h * self.shared.bias.data
        scores.data.clamp_(min=-100)  # It changes `scores`, and stops nothing.
        return rounded * target + scores + h.data * h, h.detach()


@pytest.fixture(scope="module")
def stopping():
    torch.manual_seed(0)
    module = Stopping()
    return module, onnxseq.export(module, (IDS,))


def test_steps_follow_pytorch_past_frozen_weights_padding_and_detach(stopping):
    module, model = copy.deepcopy(stopping[0]), stopping[1]
    trainer = onnxseq.Trainer(model, "squared_error", "sgd", 0.3, weight_decay=0.1)
    optimizer = torch.optim.SGD(module.parameters(), 0.3, momentum=0.9, weight_decay=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := (module(IDS)[0] - 1).square().mean()).backward()
        optimizer.step()
        assert trainer.step(IDS, np.ones((3, 4, 4))) == pytest.approx(loss.item(), rel=1e-4)
    assert not {"frozen.weight", "offset", "teacher.bias", "gru.R_l0"} & trainer.weights().keys()
    assert_close(trainer.weights()["embedding.weight"], module.embedding.weight.detach().numpy())


def test_gradients_stop_too_and_pass_their_check(stopping, tmp_path):
    module, model = copy.deepcopy(stopping[0]).requires_grad_(), stopping[1]
    names = ["embedding.weight", "frozen.weight", "shared.bias"]
    backward = onnxseq.grad(model, [*names, "teacher.bias"], tmp_path / "gradients.onnx")
    got = onnxseq.Session(backward)(IDS, tuple(np.ones((2, 3, 4, 4))))[-1]
    sum(y.sum() for y in module(IDS)).backward()
    for name in names:
        assert_close(got[name], module.get_parameter(name).grad.numpy(), 1e-4)
    assert not got["teacher.bias"].any() and not got["embedding.weight"][0].any()


def test_a_checkpoint_from_before_anything_was_frozen_goes_on_as_it_began(stopping, tmp_path):
    earlier = copy.deepcopy(stopping[1])
    onnx.helper.set_model_props(
        earlier, {e.key: e.value for e in earlier.metadata_props if e.key != "onnxseq.training"}
    )
    first, second = (onnxseq.Trainer(m, "squared_error") for m in (earlier, stopping[1]))
    first.step(IDS, np.ones((3, 4, 4)))
    first.save_checkpoint(tmp_path / "run.npz")
    second.load_checkpoint(tmp_path / "run.npz")
    for trainer in first, second:
        trainer.step(IDS, np.ones((3, 4, 4)))
    assert_close(second.weights()["frozen.weight"], first.weights()["frozen.weight"], 0)


class Guarded(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5) if self.training else x


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.mean.data.add_(1)
            x = x + torch.randn_like(x)
        return x - self.mean


class Dropping(nn.Module):
    """Each output is its weight, dropped in another way."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(50, 40) for _ in range(6))
        self.plain, self.channels = nn.Dropout(0.2), nn.Dropout1d(0.4)
        self.in_place, self.guarded, self.other = nn.Dropout(0.3, True), Guarded(), Averaging()

    def forward(self, x):
        plain, channels, in_place, guarded, never, twice = (x * w for w in self.weights)
        self.in_place(in_place)
        never = self.other(functional.dropout(never, 0.9, training=False))
        twice = self.plain(twice) + self.plain(twice)
        return (
            self.plain(plain)
            + self.channels(channels)
            + in_place
            + self.guarded(guarded)
            + never
            + twice
        )


def test_each_spelling_of_dropout_is_off_when_served_and_on_in_training():
    module, x = Dropping(), np.ones((1, 50, 40), np.float32)
    model = onnxseq.export(module, (torch.ones(2, 50, 40),))
    assert module.training and module.other.mean == 0
    assert_close(onnxseq.Session(model)(x), 7 * x)
    loss = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        l (float[N, 50, 40] {model.graph.output[0].name}) => (float total) {{
            total = ReduceSum<keepdims = 0>({model.graph.output[0].name}) }}"""
    )
    with pytest.warns(UserWarning, match="also calls randn_like, and this model does not"):
        trainer = onnxseq.Trainer(model, loss, "sgd", 1.0)
    trainer.step(x)
    slopes = [1 - trainer.weights()[f"weights.{i}"] for i in range(6)]
    zeros = [(slope == 0).mean() for slope in slopes]
    assert zeros.pop(1) == pytest.approx(0.4, abs=0.15)
    assert zeros == pytest.approx([0.2, 0.3, 0.5, 0, 0.04], abs=0.03)
    assert_close(np.unique(slopes[0]), np.float32([0, 1.25]))
    assert (slopes[1] == slopes[1][:, :1]).all()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.scores = nn.Embedding(5, 4, padding_idx=0), nn.Linear(3, 2)
        self.lstm = nn.LSTM(4, 3, num_layers=2, dropout=0.2, batch_first=True)

    def forward(self, ids, lengths):
        x = functional.dropout(self.embedding(ids), 0.1, self.training)
        packed = self.lstm(pack_padded_sequence(x, lengths, True))[0]
        packed = packed._replace(data=functional.dropout(packed.data, 0.3, self.training))
        y = pad_packed_sequence(packed, True)[0]
        return self.scores(functional.dropout(y, 0.4, self.training))


@pytest.mark.slow
def test_a_tagger_drops_on_real_steps_only():
    model = onnxseq.export(Tagger().eval(), (IDS, LENGTHS))
    assert ratios(model) == [("Dropout", ratio) for ratio in (0.1, 0.2, 0.3, 0.4)]
    kinds = [node.op_type for node in model.graph.node]
    inner = kinds[kinds.index("FromPadded") : kinds.index("ToPadded")]
    assert inner.count("Dropout") == 4 and "TopK" not in kinds
    trainer = onnxseq.Trainer(model, "cross_entropy", "sgd", 1.0)
    trainer.step(IDS, LENGTHS, IDS % 2)
    assert trainer.weights()["embedding.weight"].any(1).tolist() == [False, *[True] * 4]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 8, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.25, batch_first=True)

    def forward(self, ids, lengths):
        padding = torch.arange(ids.shape[1]) >= lengths[:, None]
        states = self.layer(self.embedding(ids), src_key_padding_mask=padding)
        return states.masked_fill(padding[..., None], 0).sum(1)


@pytest.mark.slow
def test_fused_layers_drop_as_much_as_pytorchs():
    torch.manual_seed(0)
    module = Encoder()
    with warnings.catch_warnings(action="error"):
        model = onnxseq.export(module, (IDS, LENGTHS))
        trainer = onnxseq.Trainer(model, "squared_error", learning_rate=0)
    assert ratios(model) == [
        (n, 0.25) for n in ("Attention", "Dense", "FeedForward", "FeedForward")
    ]
    batch = IDS.repeat(2000, 1), LENGTHS.repeat(2000)
    with torch.no_grad():
        served = module.eval()(*batch)
        noise = (module.train()(*batch) - served).square().mean().item()
    assert trainer.evaluate(*batch, served) < 1e-8
    assert trainer.step(*batch, served) == pytest.approx(noise, rel=0.04)


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.ones(1))
        self.embedding = nn.Embedding(5, 1, padding_idx=0)
        self.drop = nn.Dropout(0.5)

    def forward(self, ids):
        state = torch.zeros(1)
        for token in ids:
            state = state.detach() * self.decay + self.drop(self.embedding(token))
        return state


@pytest.fixture(scope="module")
def stepping():
    torch.manual_seed(0)
    module = Stepping().eval()
    return module, onnxseq.export(module, (torch.tensor([3, 1, 2, 4, 1]),))


def test_a_loop_stops_gradients_at_its_state_and_at_the_padding_row(stepping, tmp_path):
    (module, model), ids = stepping, torch.tensor([2, 4, 1, 3])
    names = ["decay", "embedding.weight"]
    backward = onnxseq.Session(onnxseq.grad(model, names, path=tmp_path / "grad.onnx"))
    for ids[-1] in 3, 0:
        got = backward(ids, np.ones(1))[-1]
        expected = torch.autograd.grad(module(ids), [*map(module.get_parameter, names)])
        assert_close([got[name] for name in names], [x.numpy() for x in expected])


def test_the_trainer_says_that_a_loop_does_not_drop(stepping):
    with pytest.warns(UserWarning, match="dropout inside a loop"):
        onnxseq.Trainer(stepping[1], "squared_error")
