"""One node on every backend, for inputs of any size."""

import numpy as np

import onnxseq
from support import BACKENDS, node_model

_sessions = {}


def on_backends(operator, *arrays, backends=BACKENDS):
    """Yields a function for each backend, which runs the node on `arrays`."""
    arrays = [np.asarray(array) for array in arrays]
    if (key := (operator, len(arrays))) not in _sessions:
        model = node_model(operator, *arrays)[0]
        _sessions[key] = {backend: onnxseq.Session(model, backend, 1) for backend in BACKENDS}
    feeds = dict(zip(operator.inputs, arrays, strict=False))
    for backend in backends:
        yield lambda session=_sessions[key][backend]: session.run(None, feeds)


def results_of(operator, *arrays, backends=BACKENDS):
    return [run() for run in on_backends(operator, *arrays, backends=backends)]
