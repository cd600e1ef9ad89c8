"""The layers against PyTorch and numpy, their weights, and the graphs they build."""

import numpy as np
import onnx
import pytest
import torch
from support import BACKENDS, assert_close, numbers, sequences, serve
from torch.nn import functional

import onnxseq
from onnxseq import nn
from onnxseq.model.signature import Signature


def conv(**options):
    def apply(x, weight, bias):
        return functional.conv1d(x.T[None], weight, bias, **options)[0].T

    return lambda: nn.Conv1d(4, 3, 4, **options), apply


TWINS = {
    "linear": (lambda: nn.Linear(4, 3), functional.linear),
    "no bias": (lambda: nn.Linear(4, 3, bias=False), functional.linear),
    "norm": (lambda: nn.LayerNorm(4), lambda x, *w: functional.layer_norm(x, [4], *w)),
    "valid": conv(),
    "same": conv(padding="same", dilation=2),
    "strided": conv(stride=3, padding=2),
    "tanh": (nn.Tanh, torch.tanh),
    "sigmoid": (nn.Sigmoid, torch.sigmoid),
    "relu": (nn.ReLU, torch.relu),
    "gelu": (nn.GELU, functional.gelu),
    "softmax": (nn.Softmax, lambda x: x.softmax(-1)),
    "log softmax in time": (lambda: nn.LogSoftmax(0), lambda x: x.log_softmax(0)),
    "sum": (nn.Sum, lambda x: x.sum(0)),
    "mean": (nn.Mean, lambda x: x.mean(0)),
    "max": (nn.Max, lambda x: x.amax(0)),
    "last": (nn.Last, lambda x: x[-1]),
    "max of features": (lambda: nn.Max(-1), lambda x: x.amax(-1)),
    "trim": (lambda: nn.Narrow(0, 1, -2), lambda x: x[1:-1]),
    "differences": (
        lambda: nn.Sequential(nn.Branch(nn.Narrow(0, 1, -1), nn.Narrow(0, 0, -2)), nn.Multiply()),
        lambda x: x[1:] * x[:-1],
    ),
    "pooled, then shaped": (
        lambda: nn.Sequential(nn.Mean(), nn.Narrow(0, 1, 2), nn.Replicate(3), nn.PaddingReshape()),
        lambda x: x.mean(0)[1:3].expand(1, 3, 2),
    ),
    "attention pooling": (
        lambda: nn.Sequential(
            nn.Branch(nn.Identity(), nn.Sequential(nn.Linear(4, 1), nn.Softmax(0))),
            nn.Multiply(),
            nn.Sum(),
        ),
        lambda x, *w: (x * functional.linear(x, *w).softmax(0)).sum(0),
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_matches_pytorch_alone_and_in_a_batch(name, rng):
    make, function = TWINS[name]
    layer, batch = make(), sequences([4, 9, 5], 4)
    layer.set_weights({key: numbers(rng, w.shape) for key, w in layer.weights().items()})
    weights = [torch.tensor(w) for w in layer.weights().values()]
    expected = [function(torch.tensor(s), *weights).numpy() for s in batch]
    ragged, alone = (
        onnxseq.export(nn.VariableLength(layer), (batch,)),
        onnxseq.export(layer, (batch[0],)),
    )
    for backend in BACKENDS:
        assert_close(list(onnxseq.Session(ragged, backend)(batch)), expected)
        assert_close(onnxseq.Session(alone, backend)(batch[1]), expected[1])


@pytest.mark.parametrize("pool", [nn.Sum, nn.Mean, nn.Max, nn.Last])
def test_an_empty_sequence_pools_to_zeros(pool, backend):
    batch = sequences([0, 2], 3)
    assert_close(serve(nn.VariableLength(pool()), batch, backend=backend)[0], np.zeros(3), 0)
    assert_close(serve(pool(), batch[0], backend=backend), np.zeros(3), 0)


def test_a_value_per_sequence_reaches_each_step(backend):
    batch = sequences([2, 0, 3], 4)
    spread = nn.Sequential(nn.Branch(nn.Max(), nn.Identity()), nn.Replicate(None))
    layer = nn.VariableLength(nn.Sequential(nn.Branch(nn.Identity(), spread), nn.Add()))
    assert_close(serve(layer, batch, backend=backend), [s + s.max(0, initial=-9) for s in batch])


def test_a_decoder_on_a_replicated_summary(backend):
    body = nn.Sequential(
        nn.GRU(4, 3), nn.Last(), nn.Replicate(5), nn.LSTM(3, 2), nn.Conv1d(2, 2, 2)
    )
    batch = sequences([2, 6, 1], 4)
    assert_close(
        serve(nn.VariableLength(body), batch, backend=backend), np.stack([body(s) for s in batch])
    )


def test_replicate_is_not_copied_for_a_consumer_that_broadcasts(backend, rng):
    layer = nn.Sequential(nn.Parallel(nn.Replicate(5, 1), nn.Identity()), nn.Multiply())
    a, b = numbers(rng, (2, 3)), numbers(rng, (2, 5, 3))
    model = onnxseq.export(layer, (a, b))
    assert "Expand" not in {node.op_type for f in model.functions for node in f.node}
    session = onnxseq.Session(model, backend)
    assert_close(session(a, b), a[:, None] * b)
    with pytest.raises(onnxseq.Error):
        session(a, b[:, :4])


def test_two_replicas_keep_their_size(rng):
    x = numbers(rng, (2, 3))
    layer = nn.Sequential(nn.Branch(nn.Replicate(4), nn.Replicate(4)), nn.Add())
    assert_close(layer(x), np.stack([2 * x] * 4))


def shapes(ports):
    return [[d.dim_param or d.dim_value for d in p.type.tensor_type.shape.dim] for p in ports]


def test_only_weights_fix_sizes(rng):
    x = numbers(rng, (1, 1, 5))
    assert shapes(onnxseq.export(nn.Narrow(2, 1, 2), (x,)).graph.input) == [
        ["x_dim0", "x_dim1", "x_dim2"]
    ]
    graph = onnxseq.export(nn.Sequential(nn.Narrow(2, 1, -1), nn.Linear(4, 7)), (x,)).graph
    assert shapes([*graph.input, *graph.output]) == [
        ["x_dim0", "x_dim1", 5],
        ["x_dim0", "x_dim1", 7],
    ]


def test_the_examples_sizes_leave_no_trace():
    layer = nn.VariableLength(nn.Sequential(nn.Narrow(0, 1, -1), nn.GRU(4, 2)))
    assert onnxseq.export(layer, (sequences([2], 4),)) == onnxseq.export(
        layer, (sequences([3, 8], 4),)
    )


def test_float64_stays_until_it_meets_a_weight(rng):
    x = numbers(rng, (2, 3), "float64")
    moved, weighed = nn.Branch(nn.Narrow(0, 1), nn.Linear(3, 2))(x)
    assert (moved.dtype, weighed.dtype) == (np.float64, np.float32)


def test_weights_are_seeded():
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).weights()

    nn.seed(5)
    first, second = build(), build()
    nn.seed(5)
    assert_close(list(build().values()), list(first.values()), 0)
    assert (first["0.weight"] != second["0.weight"]).all()
    assert (first["0.weight"] != first["1.weight"]).all()
    assert_close(nn.GRU(2, 2, seed=1).weights()["R_l0"], nn.GRU(2, 2, seed=1).weights()["R_l0"], 0)


def test_weights_keep_their_names_and_ties_in_the_model():
    encoder = nn.VariableLength(nn.Sequential(nn.Embedding(9, 2), rnn=nn.GRU(2, 2)), last_only=True)
    net = nn.Sequential(
        nn.Parallel(encoder, encoder), nn.Multiply(), head=nn.Linear(2, 1, bias=False)
    )
    names = ["0.0.0.weight", "0.0.rnn.W_l0", "0.0.rnn.R_l0", "0.0.rnn.B_l0", "head.weight"]
    assert list(net.weights()) == names
    model = onnxseq.export(net, ([[1, 2], [3]], [[4], [5, 6, 7]]))
    stored = {
        t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.data_type == 1
    }
    assert list(stored) == names
    assert_close(list(stored.values()), list(net.weights().values()), 0)
    assert onnxseq.validate(model).ok


@pytest.mark.parametrize(
    ("wrong", "message"), [({"bias": [1]}, r"float32\[2\]"), ({"b": 0}, "weight, bias")]
)
def test_setting_weights_is_all_or_nothing(wrong, message):
    layer = nn.Linear(1, 2)
    with pytest.raises(onnxseq.Error, match=message):
        layer.set_weights({"weight": [[7], [7]]} | wrong)
    assert (layer.weights()["weight"] != 7).all()


def test_printing_shows_the_tree():
    body = nn.Sequential(
        nn.Branch(nn.Narrow(0, 1, -2), nn.LSTM(3, 4, reverse=True)), pick=nn.Select(1)
    )
    assert str(nn.VariableLength(body, last_only=True)).splitlines() == [
        "VariableLength(last_only=True)",
        "└─ Sequential",
        "   ├─ 0: Branch",
        "   │  ├─ 0: Narrow(0, 1, -2)",
        "   │  └─ 1: LSTM(3, 4, reverse=True)",
        "   └─ pick: Select(1)",
    ]


def test_strides_in_branches_do_not_multiply():
    branches = (nn.Sequential(nn.Conv1d(3, 1, 3, stride=4), nn.Max()) for _ in range(5))
    model = onnxseq.export(nn.VariableLength(nn.Branch(*branches)), (sequences([3], 3),))
    assert Signature.of(model).ample_sizes["steps"] <= 5 * 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Sequential(nn.Tanh(), **{"0": nn.ReLU()}), "name"),
        (lambda: nn.Branch(**{"a.b": nn.ReLU()}), "name"),
        (lambda: nn.Conv1d(1, 1, 3, padding=(1,)), "padding"),
        (lambda: nn.LayerNorm(3, eps=-1), "eps"),
        (lambda: nn.Linear(1, 1, seed=-1), "seed"),
        (lambda: nn.VariableLength(nn.Tanh(), gap=2), "gap"),
    ],
)
def test_wrong_arguments_are_named(make, message):
    with pytest.raises(onnxseq.Error, match=message):
        make()


def test_layers_show_nothing_but_their_weights():
    layers = (getattr(nn, name) for name in nn.__all__ if name != "seed")
    names = {name for layer in layers for name in dir(layer) if not name.startswith("_")}
    assert names == {"weights", "set_weights"}
