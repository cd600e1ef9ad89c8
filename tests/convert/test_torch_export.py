"""What `export` makes of the things that PyTorch code does, and what it refuses."""

import collections
import inspect
import io
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from support import assert_close
from support.torch_models import Net, Tagger, ids_and_lengths
from torch import nn
from torch.autograd import Variable
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
    unpack_sequence,
    unpad_sequence,
)

import onnxseq
from onnxseq.cli import main

slow = pytest.mark.slow
LENGTHS = [3, 9, 1, 9, 4, 2, 4, 7, 3, 3, 6, 1]  # PyTorch orders ties anyhow beyond 16 rows.


def arrays(value):
    if isinstance(value, PackedSequence):
        value = unpack_sequence(value)
    return value.detach().numpy() if torch.is_tensor(value) else [arrays(v) for v in value]


def as_list(lengths):
    return ([torch.randint(1, 50, (n,)) for n in lengths],)


def fields_of_a_packed_sequence(self, x, lengths):
    packed = pack_padded_sequence(x.T, lengths, enforce_sorted=False)
    without_indices = PackedSequence(self.embed(packed.data), packed.batch_sizes)
    state = torch.ones(1, int(packed.batch_sizes[0]), 4)
    copied = PackedSequence(packed.data, packed.batch_sizes.clone(), packed.sorted_indices)
    changed = pack_padded_sequence(x, lengths, True, False)
    changed.data.mul_(2)
    return *packed, self.gru(without_indices, state), pad_packed_sequence(copied), changed


def sorting_in_numpy(self, x, lengths):
    lengths = lengths.numpy()
    ordered, order = np.sort(lengths)[::-1].copy(), np.argsort(-lengths)
    x = self.embed(x).index_select(0, Variable(torch.from_numpy(order)))
    y = pad_packed_sequence(self.gru(pack_padded_sequence(x, ordered, True))[0], True)[0]
    y = y.index_select(0, torch.from_numpy(np.argsort(order)))
    return y.sum(1) / torch.FloatTensor(lengths.astype(np.float32)).unsqueeze(1)


def lengths_as_python_numbers(self, x, lengths):
    y = self.encode(x[:, : max(lengths)], list(lengths.data.cpu().numpy()))
    mask = torch.arange(int(lengths.max())).expand(len(x), -1) < lengths[:, None]
    last = y[range(len(y)), lengths - 1], y[np.arange(len(y)), np.array(lengths.tolist()) - 1]
    return y * mask.unsqueeze(2), last, torch.ones(len(x), lengths.max())


def pooling_over_time(self, x, lengths):
    y = self.conv(self.encode(x, lengths).transpose(1, 2))
    whole = F.max_pool1d(y, y.size(2)), F.avg_pool1d(y, y.shape[-1]), F.adaptive_max_pool1d(y, 1)
    return whole, F.max_pool1d(y, 3, 2, 1)


def checks_and_padding_again(self, x, lengths):
    assert lengths.max() <= x.size(1)
    if (lengths < 1).any():
        raise ValueError("empty")
    y = self.encode(x, lengths)
    if y.size(1) < x.size(1):
        y = torch.cat([y, y.new_zeros(len(y), x.size(1) - y.size(1), 4)], 1)
    return y


def splitting_and_unpadding(self, x, lengths):
    steps = self.embed(x[x != 0])
    return pad_sequence(steps.split(lengths.tolist()), True), unpad_sequence(x, lengths, True)


def list_of_sequences(self, batch):
    lengths = torch.LongTensor([len(sequence) for sequence in batch])
    packed = pack_sequence([self.embed(sequence) for sequence in batch], enforce_sorted=False)
    left = pad_sequence(batch, padding_value=7, padding_side="left")
    return self.encode(pad_sequence(batch, True), lengths), self.gru(packed), left


def comprehensions_over_lengths(self, x, lengths):
    halves = [max(int(n) // 2, 1) for n in lengths]
    capped = torch.tensor([min(3, 1 + n.item() - 1) for n in lengths])
    return self.encode(x, halves), capped, torch.tensor(sorted(lengths.tolist(), reverse=True))


def time_first(self, x, lengths):
    packed = pack_padded_sequence(self.embed(x.T), lengths, enforce_sorted=False)
    return F.linear(pad_packed_sequence(self.gru(packed)[0])[0], self.cell.weight_hh)


def two_lists(self, words, tags):
    pairs = zip(words, tags, strict=False)
    steps = [self.embed(torch.tensor(a)) + self.embed(b) for a, b in pairs]
    return self.gru(pack_sequence(steps, enforce_sorted=False))


def one_sequence(self, words):
    return self.gru(self.embed(words)), self.gru(self.embed(words).view(1, len(words), -1))


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        (fields_of_a_packed_sequence, ids_and_lengths),
        (list_of_sequences, as_list),
        pytest.param(sorting_in_numpy, ids_and_lengths, marks=slow),
        pytest.param(lengths_as_python_numbers, ids_and_lengths, marks=slow),
        pytest.param(pooling_over_time, ids_and_lengths, marks=slow),
        pytest.param(checks_and_padding_again, ids_and_lengths, marks=slow),
        pytest.param(splitting_and_unpadding, ids_and_lengths, marks=slow),
        pytest.param(time_first, ids_and_lengths, marks=slow),
        pytest.param(two_lists, lambda n: ([[7] * k for k in n], *as_list(n)), marks=slow),
        pytest.param(comprehensions_over_lengths, ids_and_lengths, marks=slow),
        pytest.param(one_sequence, lambda lengths: (torch.arange(len(lengths)),), marks=slow),
    ],
)
def test_idioms(forward, inputs):
    module = Net(forward)
    session = onnxseq.Session(onnxseq.export(module, inputs([2, 2])))
    args = inputs(LENGTHS)
    assert_close(session(*args), arrays(module(*args)))


@slow
@settings(max_examples=8)
@given(
    kind=st.sampled_from(
        [
            (nn.LSTM, {}),
            (nn.LSTM, {"proj_size": 2}),
            (nn.GRU, {}),
            (nn.RNN, {"nonlinearity": "relu"}),
        ]
    ),
    layers=st.integers(1, 3),
    flags=st.tuples(*[st.booleans()] * 5),
)
def test_recurrent_layers_by_themselves(kind, layers, flags):
    bias, batch_first, both, packed, with_state = flags
    torch.manual_seed(0)
    layer = kind[0](3, 4, layers, bias=bias, batch_first=batch_first, bidirectional=both, **kind[1])

    def inputs(lengths):
        x = [torch.randn(n, 3) for n in lengths]
        h, c = (torch.randn(layers * (1 + both), len(x), n) for n in (layer.proj_size or 4, 4))
        state = [(h, c) if kind[0] is nn.LSTM else h] if with_state else []
        x = x if packed else pad_sequence(x, batch_first)
        return (x, *state), (pack_sequence(x, False) if packed else x, *state)

    session = onnxseq.Session(onnxseq.export(layer, inputs([3])[1]))
    ours, theirs = inputs(LENGTHS)
    assert_close(session(*ours), arrays(layer(*theirs)))


@slow
def test_computed_weights_and_inlining(tmp_path):
    module = Tagger(layers=1)
    nn.utils.parametrizations.weight_norm(module.lstm, "weight_hh_l0")
    model = onnxseq.export(module, ids_and_lengths([2]), tmp_path / "a.onnx", inline=True)
    assert not model.functions
    args = ids_and_lengths(LENGTHS)
    assert_close(onnxseq.Session(tmp_path / "a.onnx")(*args), arrays(module.eval()(*args)))


@slow
def test_equal_lengths_keep_their_order_in_a_large_batch():
    def forward(self, x, lengths):
        return pack_padded_sequence(x, lengths, True, enforce_sorted=False).sorted_indices

    args = ids_and_lengths(LENGTHS * 3)
    order = onnxseq.Session(onnxseq.export(Net(forward), args))(*args)
    assert_close(order, np.argsort(-args[1].numpy(), kind="stable"))


@slow
def test_a_masked_transformer_is_right_at_real_steps_and_zero_at_padding():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    example = {"src_key_padding_mask": torch.tensor([[False, False, True]])}
    model = onnxseq.export(layer, (torch.randn(1, 3, 8),), kwargs=example)
    x, padding = torch.randn(len(LENGTHS), 9, 8), torch.arange(9) >= torch.tensor(LENGTHS)[:, None]
    expected = layer(x, src_key_padding_mask=padding).masked_fill(padding[..., None], 0)
    assert_close(onnxseq.Session(model)(x, src_key_padding_mask=padding), arrays(expected))


@slow
def test_tied_weights_are_stored_once_and_constants_are_not_trained():
    def forward(self, x):
        return self.decode(self.embed(x) * self.scale + torch.tensor([1.0, 2, 3, 4, 5, 6]))

    module = Net(forward)
    module.scale, module.decode = torch.rand(6), nn.Linear(6, 50, bias=False)
    module.decode.weight = module.embed.weight
    backward = onnxseq.grad(onnxseq.export(module, (torch.tensor([[1, 2]]),)))
    (name,) = (y.name for y in backward.graph.output[1:])
    assert name.removesuffix("_grad") in module.state_dict()


@slow
def test_the_batch_is_found_where_time_comes_first():
    def forward(self, x):
        return self.gru(x.transpose(0, 1))[0], x + 1

    model = onnxseq.export(Net(forward), (torch.randn(2, 1, 6),))
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    assert [size.dim_param or size.dim_value for size in sizes] == ["steps", "batch", 6]


Ends = collections.namedtuple("Ends", "first last")


def test_keywords_and_results_keep_their_names():
    def forward(self, batch, unused=None, *, scale, state):
        y, h = self.gru(self.embed(batch["words"]), state[0] + state[1])
        return {"states": y * scale, "ends": Ends(y[:, 0], h), "loss": None}

    module, state = Net(forward), [torch.randn(1, 1, 4), torch.randn(1, 1, 4)]
    example = {"words": torch.tensor([[1, 2]])}
    model = onnxseq.export(module, (example, None), kwargs={"state": state, "scale": 2})
    assert [x.name for x in model.graph.input] == ["batch_words", "state_0", "state_1"]
    assert [y.name for y in model.graph.output] == ["states", "ends_first", "ends_last"]

    session = onnxseq.Session(model)
    batch, state = {"words": torch.randint(50, (3, 7))}, list(torch.randn(2, 1, 3, 4))
    got, expected = session(batch, state=state), module(batch, state=state, scale=2)
    assert list(got) == list(expected) and got["loss"] is None
    assert_close(got["states"], arrays(expected["states"]))
    assert_close(got["ends"].last, arrays(expected["ends"].last))
    assert_close(session(batch, None, scale=2, state=state)["states"], got["states"])
    with pytest.raises(onnxseq.Error, match="expected 2, which was built in"):
        session(batch, scale=3, state=state)
    with pytest.raises(onnxseq.Error, match="keys"):
        session({"tokens": batch["words"]}, state=state)


def size_as_a_number(self, x, lengths):
    return torch.stack([self.embed(x[:, 0])] * x.size(1))  # here


def branch_in_a_loop(self, x, lengths):
    h = torch.zeros(len(x), 4)
    for t in range(x.size(1)):  # here
        h = self.cell(self.embed(x[:, t]), h) if t % 2 else h
    return h


def float_that_changes(self, x, lengths):
    total, weight = x[:, 0], 1.0
    for ids in x.T:  # here
        total, weight = total + weight * ids, weight * 0.9
    return total


def list_of_steps(self, x, lengths):
    return [self.embed(x[:, t]) for t in range(x.size(1))]  # here


def mistranslated(self, x, lengths):
    return torch.ops.aten.adaptive_avg_pool2d(self.embed(x)[:, None, :, :2], (3, 2))  # here


def branch_on_values(self, x, lengths):
    if (lengths > 2).all():  # here
        x = x // 2
    return self.embed(x)


def branch_on_a_size(self, x, lengths):
    if x.size(1) > 300:  # here
        x = x[:, :300]
    return self.embed(x).sum(1)


def branch_on_the_longest(self, x, lengths):
    y = self.encode(x, lengths)
    if y.size(1) < x.size(1):  # here
        y = -y
    return y


def mean_of_each(self, batch):
    means = [self.embed(sequence).mean(0) for sequence in batch]  # here
    return torch.stack(means)


def no_onnx_form(self, x, lengths):
    return torch.special.zeta(x + 2.0, 2.0)  # here


def state_of_pytorch(module):
    functions = (pack_padded_sequence, pad_sequence, nn.LSTM.forward, nn.GRU.forward)
    return (
        [(f.__code__, f.__defaults__, f.__kwdefaults__) for f in functions],
        (torch.from_numpy, torch.LongTensor, Variable, np, sorted(vars(torch.Tensor))),
        sorted(name for name in globals() if name != "__warningregistry__"),
        (torch.get_rng_state().tolist(), torch.is_grad_enabled(), sys.getprofile()),
        torch.backends.mha.get_fastpath_enabled(),
        [(part.training, sorted(vars(part))) for part in module.modules()],
    )


@pytest.mark.parametrize(
    ("forward", "advice"),
    [
        (size_as_a_number, "as a Python number"),
        (branch_in_a_loop, "another path in some rounds"),
        (float_that_changes, "changes `weight`"),
        (list_of_steps, "torch.stack"),
        pytest.param(mistranslated, "other operations", marks=slow),
        (branch_on_values, "torch.where"),
        (branch_on_a_size, "another path"),
        pytest.param(branch_on_the_longest, "another path", marks=slow),
        pytest.param(mean_of_each, "pad_sequence", marks=slow),
        pytest.param(no_onnx_form, "zeta", marks=slow),
    ],
)
def test_refusals_name_the_line_and_leave_no_trace(forward, advice, tmp_path):
    lines, first = inspect.getsourcelines(forward)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    module, args = Net(forward), (as_list if forward is mean_of_each else ids_and_lengths)([3, 4])
    module.embed.eval()
    torch.onnx.ops  # noqa: B018
    before = state_of_pytorch(module)
    with pytest.raises(onnxseq.Error, match=rf"test_torch_export.py, line {line},.*{advice}"):
        onnxseq.export(module, args, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert state_of_pytorch(module) == before


def test_a_state_between_calls_is_refused_and_put_back():
    def forward(self, x):
        self.calls += 1
        return x * self.calls

    module = Net(forward)
    module.register_buffer("calls", torch.zeros(1))
    with pytest.raises(onnxseq.Error, match="keeps a state"):
        onnxseq.export(module, (torch.ones(2, 3),))
    assert module.calls == 0


def test_a_random_state_is_refused_and_what_the_module_stored_is_undone():
    def forward(self, x):
        y, self.hidden = self.gru(self.embed(x), torch.randn(1, len(x), 4))
        return y

    module = Net(forward)
    with pytest.raises(onnxseq.Error, match="random numbers"):
        onnxseq.export(module, (torch.tensor([[1, 2]]),))
    assert not hasattr(module, "hidden")


@slow
def test_float64_is_exported_as_float32_with_a_warning():
    module = nn.GRU(2, 3).double()
    with pytest.warns(UserWarning, match="float32"):
        model = onnxseq.export(module, (torch.randn(4, 1, 2).double(),))
    x = torch.randn(6, 3, 2).double()
    assert_close(onnxseq.Session(model)(x), arrays(module(x)))


@pytest.mark.parametrize(
    ("module", "args", "message"),
    [
        (nn.GRU(2, 3), torch.ones(1, 1, 2), "as a tuple"),
        (nn.GRU(2, 3), (), "does not fit GRU.forward"),
        (nn.GRU(2, 3), (torch.ones(1, 1, 5),), "fails on the example"),
        (nn.GRU(2, 3), (torch.ones(0, 1, 2),), "not empty"),
        (nn.GRU(2, 3), (object(),), "expected tensors"),
        (nn.GRU(2, 3).half(), (torch.ones(1, 1, 2),), "float32"),
        (nn.LazyLinear(3), (torch.ones(1, 2),), "no values yet"),
    ],
)
def test_bad_examples(module, args, message):
    with pytest.raises(onnxseq.Error, match=message):
        onnxseq.export(module, args)


@slow
def test_learned_scalars_and_states_stay_weights():
    def forward(self, x):
        state = (self.h0.expand(-1, len(x), -1), self.c0.repeat(1, len(x), 1))
        y = self.lstm(x * self.one + self.zero, state)[0] * self.gain / self.twin
        return y.softmax(-1) ** self.power + self.shift

    module = Net(forward)
    module.lstm = nn.LSTM(2, 3, batch_first=True)
    values = {"one": 1.0, "zero": 0.0, "gain": [1.0], "twin": [1.0], "power": 1.0, "shift": [0.0]}
    values |= dict.fromkeys(("h0", "c0"), torch.zeros(1, 1, 3).tolist())
    for name, value in values.items():
        setattr(module, name, nn.Parameter(torch.tensor(value)))
    x, seed = torch.randn(3, 5, 2), torch.randn(3, 5, 3)
    model = onnxseq.export(module, (x,))
    module(x).backward(seed)
    feeds, wanted = {"x": x.numpy(), "y_grad": seed.numpy()}, [f"{name}_grad" for name in values]
    for wrt in (list(values), None):
        got = onnxseq.Session(onnxseq.grad(model, wrt)).run(wanted, feeds)
        assert_close(got, [getattr(module, name).grad.numpy() for name in values], 1e-4)

    trainer = onnxseq.Trainer(model, "squared_error")
    trainer.step(x.numpy(), seed.numpy())
    trained = {t.name: numpy_helper.to_array(t) for t in trainer.model.graph.initializer}
    assert all((trained[name] != np.array(value)).all() for name, value in values.items())


def test_keywords_out_of_order_keep_it_with_a_warning():
    def forward(self, a, b):
        return a - 2 * b

    a, b = torch.randn(2, 3), torch.randn(2, 3)
    with pytest.warns(UserWarning, match="follow kwargs, not forward: b, a"):
        model = onnxseq.export(Net(forward), (), kwargs={"b": b, "a": a})
    assert_close(onnxseq.Session(model)(b, a), arrays(a - 2 * b))


@slow
def test_wav2vec2_with_a_mask():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    front = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(num_hidden_layers=1, **sizes, **front, **positions)
    torch.manual_seed(0)
    module = transformers.Wav2Vec2ForCTC(config).eval()

    def inputs(*lengths):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return torch.randn(mask.shape) * mask, mask.long()

    session = onnxseq.Session(onnxseq.export(module, inputs(400, 300)))
    for args in (inputs(3000, 1200, 2222), inputs(25)):
        got, expected = session(*args)["logits"], arrays(module(*args).logits)
        for row, count in enumerate(args[1].sum(1) // 10 - 1):
            assert_close(got[row, :count], expected[row, :count], 1e-4)


def test_nested_tensors_are_refused_with_the_alternative():
    def forward(self, batch):
        return torch.nested.as_nested_tensor(batch, layout=torch.jagged).sum(1)

    batch = [torch.ones(2, 3), torch.ones(4, 3)]
    with pytest.raises(onnxseq.Error, match=r"line \d+.*nested tensor.*list of tensors"):
        onnxseq.export(Net(forward), (batch,))
    with pytest.raises(onnxseq.Error, match=r"nested tensor.*list of tensors"):
        onnxseq.export(nn.ReLU(), (torch.nested.nested_tensor(batch, layout=torch.jagged),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_past_2_gib_are_refused_before_they_are_read(dtype):
    module = nn.Embedding(1, 1)
    module.weight = nn.Parameter(torch.zeros(1, 1, dtype=dtype).expand(2**40, 8))
    with pytest.raises(onnxseq.Error, match="2 GiB"):
        onnxseq.export(module, (torch.tensor([[1]]),))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_progress(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    onnxseq.export(nn.ReLU(), (torch.ones(2, 3),))
    assert ("Exporting ReLU: tracing" in stream.getvalue()) == is_terminal


def test_an_older_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1")
    with pytest.raises(onnxseq.Error, match=r"works with PyTorch 2\.13"):
        onnxseq.export(nn.GRU(2, 3), (torch.ones(1, 1, 2),))


def tagger_factory():
    torch.manual_seed(0)
    return Tagger(), ids_and_lengths([3])


@slow
def test_command_line(tmp_path):
    assert main(["export", f"{__name__}:tagger_factory", "-o", str(tmp_path / "a.onnx")]) == 0
    args = ids_and_lengths(LENGTHS)
    expected = arrays(tagger_factory()[0].eval()(*args))
    assert_close(onnxseq.Session(tmp_path / "a.onnx")(*args), expected)
