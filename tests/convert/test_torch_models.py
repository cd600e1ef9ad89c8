"""Whole models, exported from an example of one row, against PyTorch."""

import re
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, assert_close, torch_models

import onnxseq

QUICK = ("Tagger", "SortingClassifier", "Projected", "ListTagger")
KINDS = [
    pytest.param(kind, marks=() if kind.__name__ in QUICK else pytest.mark.slow)
    for kind in torch_models.MODELS.values()
]
pytestmark = pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested tensors", "error:.*is exported without"
)
GATES = {4: [0, 3, 1, 2], 3: [1, 0, 2], 1: [0]}


@cache
def exported(kind):
    torch.manual_seed(0)
    module = kind()
    model = onnxseq.export(module, kind.inputs([4]))
    return module.eval(), model


@cache
def session(kind, backend):
    return onnxseq.Session(exported(kind)[1], backend)


def flat(value):
    """The tensors of arguments or results, with a list of sequences end to end."""
    if isinstance(value, list | onnxseq.Ragged):
        return [torch.cat(value) if isinstance(value, list) else value.values]
    if isinstance(value, tuple | dict):
        return [x for v in (value.values() if isinstance(value, dict) else value) for x in flat(v)]
    return [value]


def assert_agrees(kind, backend, lengths):
    torch.manual_seed(sum(lengths))
    args = kind.inputs(lengths)
    with torch.no_grad():
        expected = [x.numpy() for x in flat(exported(kind)[0](*args))]
    assert_close(flat(session(kind, backend)(*args)), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_other_batches_match_on_every_backend(kind, backend):
    for lengths in ([3, 11, 1, 7, 11, 2, 5, 3, 9], [1], [40, 2]):
        assert_agrees(kind, backend, lengths)


@pytest.mark.parametrize("kind", KINDS)
@given(lengths=st.lists(st.integers(1, 12), min_size=1, max_size=20))
def test_any_batch_matches(kind, lengths):
    assert_agrees(kind, "native", lengths)


def torch_gradient(module, name):
    """The gradient of one of the file's weights, in the file's layout."""
    found = re.fullmatch(r"(.*)\.([WRBP])_l(\d)", name)
    if not found:
        return module.get_parameter(name).grad
    layer = module.get_submodule(found[1])
    parts = {
        "W": ["weight_ih"],
        "R": ["weight_hh"],
        "B": ["bias_ih", "bias_hh"],
        "P": ["weight_hr"],
    }

    def reordered(gradient):
        gates = gradient.split(layer.hidden_size)
        return torch.cat([gates[i] for i in GATES[len(gates)]])

    return torch.stack(
        [
            torch.cat(
                [reordered(getattr(layer, f"{p}_l{found[3]}{end}").grad) for p in parts[found[2]]]
            )
            for end in ("", "_reverse")[: 1 + layer.bidirectional]
        ]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_match(kind):
    module, model = exported(kind)
    torch.manual_seed(1)
    args = kind.inputs([5, 2, 7, 3])
    module.zero_grad()
    results = [y for y in flat(module(*args)) if y.is_floating_point()]
    seeds = [torch.randn_like(y) for y in results]
    torch.autograd.backward(results, seeds)

    arrays = flat(args)
    if isinstance(args[0], list):
        arrays.append(torch.tensor([len(x) for x in args[0]]))
    backward = onnxseq.grad(model)
    names = [x.name for x in backward.graph.input]
    feeds = {name: x.contiguous().numpy() for name, x in zip(names, arrays + seeds, strict=True)}
    wanted = [y.name for y in backward.graph.output if y.name.endswith("_grad")]
    got = onnxseq.Session(backward).run(wanted, feeds)
    checked = 0
    for name, gradient in zip(wanted, got, strict=True):
        if "running_" not in name:
            assert_close(gradient, torch_gradient(module, name[:-5]).numpy(), 1e-4)
            checked += gradient.size
    assert checked == sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_is_valid_and_says_nothing_of_its_source(kind):
    model = exported(kind)[1]
    onnx.checker.check_model(model, full_check=True)
    content = model.SerializeToString()
    assert not any(text in content for text in (b".py", str(ROOT).encode(), b"site-packages"))


def test_axes_are_linked_and_weights_keep_their_names():
    module, model = exported(torch_models.Projected)
    shapes = {
        x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim]
        for x in model.graph.input
    }
    assert shapes == {
        "x": ["batch", "steps", 4],
        "lengths": ["batch"],
        "state_0": [2, "batch", 3],
        "state_1": [2, "batch", 7],
    }
    module, model = exported(torch_models.Tagger)
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    for name in ("embedding.weight", "scores.weight", "scores.bias"):
        np.testing.assert_array_equal(weights[name], module.state_dict()[name])


@pytest.mark.parametrize("kind", [torch_models.Tagger, torch_models.SortingClassifier])
def test_nothing_is_sorted_or_given_a_state_in_vain(kind):
    nodes = exported(kind)[1].graph.node
    assert [(len(n.input), len(n.output)) for n in nodes if n.op_type == "LSTM"] == [(5, 1)] * 2
    assert sum(n.op_type == "TopK" for n in nodes) == (0 if kind is torch_models.Tagger else 2)


def test_the_tagger_embeds_and_scores_real_steps_only():
    nodes = [node.op_type for node in exported(torch_models.Tagger)[1].graph.node]
    assert nodes.index("FromPadded") < nodes.index("Gather")
    assert nodes.index("Dense") < nodes.index("ToPadded")


@pytest.mark.slow
def test_a_transformer_comes_out_without_padding():
    domains = {node.domain for node in exported(torch_models.MaskedEncoder)[1].graph.node}
    assert "onnxseq.attention" in domains


def test_validate_accepts_the_tagger():
    assert onnxseq.validate(exported(torch_models.Tagger)[1]).ok


def test_empty_sequences_and_batches(backend):
    tagger = session(torch_models.ListTagger, backend)
    assert [y.shape for y in tagger([[], [1, 2], []])] == [(0, 4), (2, 4), (0, 4)]
    assert session(torch_models.Tagger, backend)(np.ones((0, 3), int), []).shape == (0, 0, 5)


def test_wrong_lengths_are_errors(backend):
    words = np.ones((2, 3), np.int64)
    for lengths, message in (([3, 4], "exceed"), ([3, -1], "negative"), ([3], "one row per")):
        with pytest.raises(onnxseq.Error, match=message):
            session(torch_models.Tagger, backend)(words, lengths)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch_models.Hierarchical, torch_models.AttentionPooling])
def test_validate_needs_no_samples_for_nested_lengths_or_a_padding_id(kind):
    report = onnxseq.validate(exported(kind)[1])
    assert report.ok, report
