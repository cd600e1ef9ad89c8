"""The files that Torch7 and BigDL saved, exported and held to their recorded results."""

import warnings

import numpy as np
import onnx

import onnxseq
from onnxseq.model.signature import Signature, leaves
from onnxseq.runtime.feeds import flatten
from support import assert_close
from support.oracle_cases import BIGDL, ORACLE, TORCH7, recorded

INDEX = {"torch7": TORCH7, "bigdl": BIGDL}
ERRORS = [("torch7", "narrowtable_past_end")]
ERRORS += [("bigdl", name) for name, case in BIGDL.items() if case["error"]]
CASES = [(f, name) for f, index in INDEX.items() for name in index if (f, name) not in ERRORS]


def files(framework, name):
    """A case's model, and its weight file or None."""
    folder = ORACLE / framework / name
    model = folder / ("model.t7" if framework == "torch7" else "model.bigdl")
    return model, folder / "model.bin" if (folder / "model.bin").exists() else None


def as_lists(value):
    return [as_lists(entry) for entry in value] if isinstance(value, tuple) else value


def example(framework, name):
    return as_lists(recorded(framework, name, "input"))


def export(framework, name, path=None, **options):
    """The model, and the messages of its warnings."""
    source, weights = files(framework, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = onnxseq.export(
            source, (example(framework, name),), path, weights=weights, **options
        )
    return model, [str(warning.message) for warning in caught]


def by_name(tree, value):
    """Recorded tensors by the name of their input or output. A ragged batch's are joined."""
    if not isinstance(tree, tuple):
        if isinstance(value, tuple):
            return {tree.name: np.concatenate(value)} if value else {}
        return {tree.name: value}
    pairs = zip(tree, value, strict=False)
    return {name: array for pair in pairs for name, array in by_name(*pair).items()}


def assert_recorded_gradients(model, framework, name):
    signature = Signature.of(model)
    outputs = by_name(signature.outputs, recorded(framework, name, "grad_output"))
    with np.load(ORACLE / framework / name / "case.npz") as arrays:
        stored = dict(arrays)
    expected = {}
    for port, key in _input_keys(signature.inputs[0], "grad_input"):
        if key in stored or f"{key}.0" in stored:
            expected |= by_name(port, recorded(framework, name, key))
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    matched = set()
    for key in (key for key in stored if key.startswith("grad_param.")):
        weight = stored[key.removeprefix("grad_")].astype(np.float32)
        names = [n for n, array in weights.items() if np.array_equal(array, weight)]
        # A weight that reaches no output is left out, and a tied one is there once.
        assert len(names) == 1 or not (names or stored[key].any()), (key, names)
        expected |= dict.fromkeys(names, stored[key])
        matched |= set(names)
    if not (expected and outputs):
        return matched
    feeds = flatten(signature, (example(framework, name),))
    for port in leaves(signature.outputs):
        feeds[f"{port.name}_grad"] = outputs[port.name].astype(port.dtype)
    session = onnxseq.Session(onnxseq.grad(model, list(expected)))
    got = session.run([f"{name}_grad" for name in expected], feeds)
    assert_close(got, list(expected.values()), 1e-4)
    return matched


def _input_keys(tree, key):
    if isinstance(tree, tuple):
        for index, entry in enumerate(tree):
            yield from _input_keys(entry, f"{key}.{index}")
    else:
        yield tree, key
