"""Torch7 and BigDL classes in options and combinations that the recorded cases lack."""

import numpy as np
import pytest
import torch
from support import assert_close, numbers, sequences
from support.saved_writers import Storage, Tensor, lua, scala, write_t7

import onnxseq

functional = torch.nn.functional


@pytest.fixture
def convert(tmp_path):
    """Gives a session. With `check`, the model is validated too."""

    def convert(model, x, check=False):
        path = tmp_path / "model"
        path.write_bytes(model) if isinstance(model, bytes) else write_t7(path, model)
        return onnxseq.Session(onnxseq.export(path, (x,), tmp_path / "y.onnx" if check else None))

    return convert


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(weights, steps, h=0, c=0):
    """Torch7's, along the first axis. Gives every `h`, and the last `c`."""
    results, width = [], len(weights["bias"]) // 4
    for x in steps:
        both = np.concatenate([x, h + np.zeros((*x.shape[:-1], width))], -1)
        i, f, o, g = np.split(both @ weights["weight"] + weights["bias"], 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        results.append(h := sigmoid(o) * np.tanh(c))
    return np.array(results), c


@pytest.fixture
def cell(rng):
    return {"weight": numbers(rng, (3 + 2, 8)), "bias": numbers(rng, 8)}


def stepwise(cell, *after):
    inner = lua("Sequential", lua("RecLSTM", lua("StepLSTM", **cell)), *after)
    return lua("Sequencer", lua("Recursor", inner))


def test_steps_that_are_split_and_joined_stay_dynamic(convert, cell, rng):
    split, last = lua("SplitTable", dimension=1, nInputDims=2), lua("SelectTable", index=-1)
    ends = lua("ConcatTable", last, lua("JoinTable", dimension=2), lua("CAddTable"))
    model = lua("Sequential", split, lua("ReverseSequence"), stepwise(cell), ends)
    session, x = convert(model, numbers(rng, (2, 4, 3)), check=True), numbers(rng, (3, 6, 3))
    h, _ = lstm(cell, x.swapaxes(0, 1)[::-1])
    assert_close(session(x), (h[-1], np.concatenate(h, 1), h.sum(0)))


def test_a_sequencer_takes_and_gives_tables(convert, cell, rng):
    both = lua("ConcatTable", lua("Identity"), lua("SoftMax"))
    model = lua(
        "Sequencer", lua("Sequential", lua("CAddTable"), *stepwise(cell, both).fields["modules"])
    )
    x = numbers(rng, (4, 2, 5, 3))
    steps = [list(step) for step in x]
    h, _ = lstm(cell, x.sum(1))
    expected = [(y, np.exp(y) / np.exp(y).sum(1, keepdims=True)) for y in h]
    assert_close(convert(model, steps)(steps), expected)


def test_a_bare_step_and_a_given_state(convert, cell, rng):
    x, h, c = numbers(rng, (5, 4, 3)), numbers(rng, (5, 2)), numbers(rng, (5, 2))
    y, last = lstm(cell, [x[:, 0]], h, c)
    assert_close(
        convert(lua("StepLSTM", **cell), [x[:, 0], h, c], True)([x[:, 0], h, c]), (y[0], last)
    )
    y, _ = lstm(cell, x.swapaxes(0, 1), h, c)
    assert_close(convert(lua("LSTM", **cell), [c, h, x])([c, h, x]), y.swapaxes(0, 1))


def test_vanilla_rnn(convert, rng):
    weight, bias, x = numbers(rng, (5, 2)), numbers(rng, 2), numbers(rng, (4, 2, 3))
    first = np.tanh(x[:, 0] @ weight[:3] + bias)
    second = np.tanh(x[:, 1] @ weight[:3] + first @ weight[3:] + bias)
    session = convert(lua("VanillaRNN", weight=weight, bias=bias), x)
    assert_close(session(x), np.stack([first, second], 1))


def test_the_first_version_of_masking_resets_at_zero_steps(convert, cell, rng):
    x = numbers(rng, (5, 2, 3))
    x[2, 0] = x[0, 1] = 0
    expected = np.zeros((5, 2, 2))
    for steps, row in ((slice(0, 2), 0), (slice(3, 5), 0), (slice(1, 5), 1)):
        expected[steps, row] = lstm(cell, x[steps, row])[0]
    session = convert(lua("SeqLSTM", maskzero=True, v2=False, **cell), x, check=True)
    assert_close(session(x), expected)
    shifted = lua("MaskZero", lua("AddConstant", constant_scalar=1), v2=False)
    assert_close(convert(lua("Sequencer", shifted), x)(x), (x + 1) * x.any(-1, keepdims=True))


AFTER_A_BATCH = {
    "pooled": ([lua("MapTable", lua("Max", dimension=1))], lambda ys: [y.max(0) for y in ys]),
    "stepped": ([lua("Sequencer", lua("Recursor", lua("Abs")))], lambda ys: list(map(abs, ys))),
    "joined": ([lua("JoinTable", dimension=1)], np.concatenate),
    "flat": (
        [lua("MapTable", lua("Select", dimension=1, index=-1)), lua("JoinTable", dimension=1)],
        lambda ys: np.concatenate([y[-1] for y in ys]),
    ),
    "summed": (
        [lua("MapTable", lua("Sum", dimension=1)), lua("CAddTable")],
        lambda ys: sum(y.sum(0) for y in ys),
    ),
    "selected": ([lua("SelectTable", index=-2)], lambda ys: ys[-2]),
}


@pytest.mark.parametrize("name", AFTER_A_BATCH)
def test_a_batch_is_a_table_of_any_length(name, convert, cell):
    layers, expected = AFTER_A_BATCH[name]
    model = lua("Sequential", lua("VariableLength", lua("SeqLSTM", v2=True, **cell)), *layers)
    session, xs = (
        convert(model, sequences([2, 3], 3), check=name == "pooled"),
        sequences([4, 1, 2], 3),
    )
    assert_close(session(xs), expected([lstm(cell, x)[0] for x in xs]))


def test_a_batch_becomes_a_fixed_table_where_it_must(convert):
    turned = lua("MapTable", lua("Transpose", permutations=[[1, 2]]))
    model = lua("Sequential", lua("VariableLength", lua("Tanh")), turned)
    session, xs = convert(model, sequences([2, 3], 3), check=True), sequences([4, 1], 3)
    assert_close(session(xs), [np.tanh(x).T for x in xs])
    with pytest.raises(onnxseq.Error, match="a batch of 2 sequences"):
        session(xs[:1])


def test_lists_are_batches_only_for_variable_length(convert, rng):
    weight = numbers(rng, (5, 2))
    words = lua("VariableLength", lua("LookupTable", weight=weight), lastOnly=True)
    model = lua("ParallelTable", words, lua("CAddTable"))
    a, b = sequences([3, 3], 2)
    session = convert(model, [[[1, 2], [3]], [a, b]])
    assert_close(session([[[5], [1, 4], [2, 2, 3]], [a, b]]), (weight[[4, 3, 2]], a + b))
    assert_close(convert(lua("LookupTable", weight=weight), [[1, 2]])([[5]]), weight[None, 4:])


def test_variable_length_on_part_of_a_table(convert, cell):
    tail = lua("NarrowTable", offset=2, length=2)
    model = lua("Sequential", tail, lua("VariableLength", lua("SeqLSTM", v2=True, **cell)))
    xs = sequences([4, 1, 2], 3)
    assert_close(convert(model, xs)(xs), [lstm(cell, x)[0] for x in xs[1:]])


def test_steps_are_reshaped_inside_variable_length(convert, rng):
    weight, xs = numbers(rng, (4, 3)), sequences([4, 1, 2], 6)
    inner = lua(
        "Sequential",
        lua("Sequencer", lua("View", size=Storage([2, 3]))),
        lua("Bottle", lua("Linear", weight=weight)),
        lua("Sequencer", lua("Reshape", size=Storage([8]))),
    )
    session = convert(lua("VariableLength", inner), xs, check=True)
    assert_close(session(xs), [(x.reshape(-1, 3) @ weight.T).reshape(-1, 8) for x in xs])


@pytest.mark.parametrize(
    ("layer", "given", "shape"),
    [
        (lua("View", size=Storage([6])), (2, 3), (6,)),
        (lua("View", size=Storage([6])), (4, 2, 3), (4, 6)),
        (lua("View", size=Storage([3])), (4, 6), (8, 3)),
        (lua("View", size=Storage([6]), numInputDims=2), (1, 2, 3), (1, 6)),
        (lua("View", size=Storage([2, -1]), numInputDims=1), (2, 3, 4), (6, 2, 2)),
        (lua("Reshape", size=Storage([6])), (1, 6), (1, 6)),
        (lua("Reshape", size=Storage([6])), (2, 3), (6,)),
        (lua("Reshape", size=Storage([3, 2]), batchMode=False), (1, 6), (3, 2)),
        (lua("Squeeze"), (1, 3, 1), (3,)),
        (lua("Squeeze", numInputDims=2), (1, 3, 1), (1, 3)),
        (lua("Squeeze", dim=1), (2, 1), (2, 1)),
        (lua("Unsqueeze", pos=1, numInputDims=1), (2, 3), (2, 1, 3)),
    ],
)
def test_shapes(layer, given, shape, convert, rng):
    x = numbers(rng, given)
    assert_close(convert(layer, x)(x), x.reshape(shape))


def test_other_options(convert, rng):
    x, table = numbers(rng, (3, 4, 2)), numbers(rng, (4, 3))
    slopes, ids = numbers(rng, 4), np.array([1, 4, 2])
    norms = np.linalg.norm(table[ids - 1], axis=1, keepdims=True)
    for layer, given, expected in [
        (lua("SoftMax"), x, np.exp(x) / np.exp(x).sum(0)),
        (lua("Dropout", p=0.25, v2=False), x, 0.75 * x),
        (lua("Min", dimension=-1), x, x.min(-1)),
        (lua("Sum", dimension=1, nInputDims=2, squeeze=False), x, x.sum(1, keepdims=True)),
        (lua("Sum", dimension=1), slopes, slopes.sum(keepdims=True)),
        (lua("PReLU", weight=slopes), x, np.where(x > 0, x, x * slopes[:, None])),
        (lua("MM", transA=True), [x, x], x.swapaxes(1, 2) @ x),
        (lua("CAddTable"), [x, x.reshape(3, 8)], 2 * x),
        (lua("PairwiseDistance", norm=1), [x[0], x[1]], np.abs(x[0] - x[1]).sum(1)),
        (lua("LookupTable", weight=table, maxNorm=1), ids, table[ids - 1] / np.maximum(norms, 1)),
        (scala("CMulTable"), [x, x[:, :1]], x * x[:, :1]),
        (scala("Reshape", size=[24], batchMode=1), x, x.ravel()),
        (scala("Dropout", initP=0.25, scale=False), x, 0.75 * x),
    ]:
        assert_close(convert(layer, given)(given), expected)


def test_a_transposed_weight_stays_tied(tmp_path, rng):
    weight, x = numbers(rng, (2, 3)), numbers(rng, (4, 3))
    turned, flat = Tensor(weight, (3, 2), (1, 3)), Tensor(weight, (1, 6), (6, 1))
    layers = lua("Linear", weight=weight), lua("Linear", weight=turned)
    model = lua("Sequential", *layers, lua("View", size=Storage([6])), lua("Linear", weight=flat))
    model = onnxseq.export(write_t7(tmp_path / "model", model), (x,))
    assert [t.name for t in model.graph.initializer if "weight" in t.name] == ["0.weight"]
    expected = (x @ weight.T @ weight).reshape(2, 6) @ weight.reshape(6, 1)
    assert_close(onnxseq.Session(model)(x), expected)


@pytest.mark.parametrize("ceil", [False, True])
@pytest.mark.parametrize("kind", ["max", "average", "average without padding"])
def test_pooling(kind, ceil, convert, rng):
    window = {"kH": 3, "kW": 2, "dH": 2, "dW": 3, "padH": 1, "padW": 1, "ceil_mode": ceil}
    options = {} if kind == "max" else {"count_include_pad": kind == "average"}
    layer = lua(f"Spatial{'Average' if options else 'Max'}Pooling", **window, **options)
    session = convert(layer, numbers(rng, (2, 5, 6)), check=ceil)
    pool = functional.avg_pool2d if options else functional.max_pool2d
    for shape in ((2, 5, 6), (1, 6, 7), (3, 4, 8)):
        x = numbers(rng, shape)
        expected = pool(torch.tensor(x), (3, 2), (2, 3), 1, ceil_mode=ceil, **options)
        assert_close(session(x), expected.numpy())


def test_bigdl_convolution_and_pooling(convert, rng):
    weight, bias, x = numbers(rng, (2, 3, 2, 3, 2)), numbers(rng, 6), numbers(rng, (2, 4, 7, 8))
    window = {"kernelH": 3, "kernelW": 2, "strideH": 2, "strideW": 1, "padH": 1, "padW": 0}
    planes = {"nInputPlane": 4, "nOutputPlane": 6}
    convolution = scala("SpatialConvolution", weights=[weight, bias], nGroup=2, **planes, **window)
    pooling = scala("SpatialMaxPooling", kW=2, kH=2, dW=2, dH=2, padW=0, padH=0, ceil_mode=True)
    tensors = map(torch.tensor, (x, weight.reshape(6, 2, 3, 2), bias))
    y = functional.max_pool2d(functional.conv2d(*tensors, (2, 1), (1, 0), 1, 2), 2, ceil_mode=True)
    assert_close(convert(scala("Sequential", convolution, pooling), x, True)(x), y.numpy())

    weight, same = numbers(rng, (1, 3, 2, 4, 6)), {"padH": -1, "padW": -1, "format": "NHWC"}
    convolution = scala("SpatialConvolution", weights=[weight], **planes, **window | same)
    pooling = scala("SpatialMaxPooling", kW=3, kH=3, dW=1, dH=1, **same)
    padded = functional.pad(torch.tensor(x), (0, 1, 1, 1))
    y = functional.conv2d(padded, torch.tensor(weight[0]).permute(3, 2, 0, 1), stride=(2, 1))
    x, y = x.transpose(0, 2, 3, 1), functional.max_pool2d(y, 3, 1, 1).permute(0, 2, 3, 1)
    assert_close(convert(scala("Sequential", convolution, pooling), x, True)(x), y.numpy())


def test_several_leaks_give_one_warning(convert):
    twice = lua("Sequential", lua("ReverseSequence"), lua("ReverseSequence"))
    with pytest.warns(UserWarning, match="ReverseSequence at 0.0: .* leak") as caught:
        convert(lua("VariableLength", twice), sequences([2, 3], 3))
    assert len(caught) == 1
