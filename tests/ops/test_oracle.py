"""Our layers against what Torch7 and BigDL computed."""

import json

import numpy as np
import pytest
from support import BACKENDS, assert_close, node_model, serve
from support.oracle_cases import (
    ORACLE,
    SINGLE_LAYERS,
    VARIABLE_LENGTH,
    recorded,
    single_layer,
    variable_length,
)

import onnxseq
from onnxseq.ops.variable_length import FromSamples, Plan


def assert_on_every_backend(layer, x, expected, tolerance):
    model = onnxseq.export(layer, (x,))
    for backend in BACKENDS:
        assert_close(onnxseq.Session(model, backend)(x), expected, tolerance)


@pytest.mark.parametrize(("framework", "name"), SINGLE_LAYERS)
def test_single_layer(framework, name):
    x, y = (recorded(framework, name, key) for key in ("input", "output"))
    assert_on_every_backend(single_layer(framework, name)(), x, y, tolerance=0)


@pytest.mark.parametrize("name", ["narrowtable_2_3", "narrowtable_2_neg2", "narrowtable_empty"])
def test_a_list_is_a_ragged_batch_or_else_a_table(name):
    x, y = (recorded("bigdl", name, key) for key in ("input", "output"))
    assert_on_every_backend(single_layer("bigdl", name)(), list(x), y, tolerance=0)


@pytest.mark.parametrize(
    ("framework", "name", "message"),
    [
        ("bigdl", "narrowtable_past_end", "at least 6 entries"),
        ("bigdl", "narrow_past_end", "at least 6 entries on axis 1"),
        ("bigdl", "replicate_dim_too_large", "expected an axis from"),
        ("bigdl", "replicate_ndim_batched_rank_plus1", "expected an axis from"),
        ("torch7", "narrowtable_past_end", "at least 5 entries"),
    ],
)
def test_wrong_arguments_are_errors(framework, name, message, backend):
    with pytest.raises(onnxseq.Error, match=message):
        serve(single_layer(framework, name)(), recorded(framework, name, "input"), backend=backend)


@pytest.mark.parametrize("name", VARIABLE_LENGTH)
def test_variable_length(name):
    x, y = (recorded("torch7", name, key) for key in ("input", "output"))
    assert_on_every_backend(variable_length(name), list(x), y, tolerance=1e-5)


def test_plan_gives_torch7s_rows(backend):
    one = np.ones(1, np.int64)
    plan = onnxseq.Session(node_model(Plan(), one)[0], backend)
    pack = onnxseq.Session(node_model(FromSamples(), one, one, one, one)[0], backend)
    cases = json.loads((ORACLE / "torch7" / "packing.json").read_text())
    assert len(cases) == 26
    for case in cases:
        lengths = np.array(case["lengths"])
        rows, offsets = plan.run(None, {"lengths": lengths})
        in_order = np.lexsort((offsets, rows))
        assert [[i + 1 for i in in_order if rows[i] == r] for r in range(rows.max() + 1)] == case[
            "indexes"
        ]
        owners = np.repeat(np.arange(1, len(lengths) + 1), lengths)
        packed, mask = pack.run(
            None, {"x": owners, "lengths": lengths, "rows": rows, "offsets": offsets}
        )
        assert packed.tolist() == case["owner"]
        assert mask.astype(int).tolist() == case["mask"]
