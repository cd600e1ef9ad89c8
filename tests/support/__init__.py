"""What several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxseq
from onnxseq.graph.emit import emit, finish, new_builder

ROOT = Path(__file__).parents[2]
HAS_EXTENSIONS = sys.version_info < (3, 14)  # onnxruntime-extensions has no later wheel.
BACKENDS = ("reference", *["extensions"] * HAS_EXTENSIONS, "portable", "native")
DTYPES = ("float32", "float64", "int32", "int64", "bool")
_WEIGHTS = ("W", "R", "B", "P", "signs", "hidden_signs", "norm_")


def need(available, what):
    """Skips, or in CI fails, without something from outside the checkout."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    need(path.exists(), f"the public data file ../shared/data/{name}")
    return path


def sequences(lengths, *step, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [numbers(rng, (n, *step), dtype) for n in lengths]


def numbers(rng, shape, dtype="float32"):
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(0, 2 if dtype == "bool" else 9, shape).astype(dtype)


def serve(layer, *args, backend="auto"):
    return onnxseq.Session(onnxseq.export(layer, args), backend)(*args)


def assert_close(got, expected, tolerance=1e-5):
    """Compares arrays, ragged batches and tables, structure included."""
    if isinstance(expected, np.ndarray | np.generic):
        assert np.shape(got) == expected.shape
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, expected)
        return
    assert not isinstance(got, np.ndarray)
    for a, b in zip(got, expected, strict=True):
        assert_close(a, b, tolerance)


def node_model(operator, *arrays):
    """One operator, whose inputs are dynamic but for its weights, and the feeds for `arrays`."""
    op, inputs, feeds = new_builder(), [], {}
    for name, array in zip(operator.inputs, arrays, strict=False):
        if array is None:
            inputs.append(None)
            continue
        feeds[name] = array = np.asarray(array)
        shape = array.shape if name.startswith(_WEIGHTS) else [None] * array.ndim
        if type(operator).__name__ == "Norm" and array.ndim:
            shape = [*shape[:-1], array.shape[-1]]
        inputs.append(op.builder.input(name, ir.DataType.from_numpy(array.dtype), shape))
    outputs = emit(op, operator, *inputs)
    for i, output in enumerate(outputs if isinstance(outputs, tuple) else (outputs,)):
        op.builder.add_output(output, f"output{i}")
    return finish(op), feeds


def run_node(operator, *arrays, backend):
    model, feeds = node_model(operator, *arrays)
    return onnxseq.Session(model, backend).run(None, feeds)


def parse(text, opset=21, imports="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{imports}]>{text}')
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def run_program(*command, **options):
    paths = filter(None, [str(ROOT / "tests" / "programs" / "site"), os.environ.get("PYTHONPATH")])
    options.setdefault("env", os.environ | {"PYTHONPATH": os.pathsep.join(paths)})
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_python(code, *args, **options):
    return run_program(sys.executable, "-c", code, *args, **options)
