"""The recorded Torch7 and BigDL results, with each model built by hand."""

import json
import re
from pathlib import Path

import numpy as np

from onnxseq import nn

ORACLE = Path(__file__).parents[1] / "oracle"
TORCH7 = json.loads((ORACLE / "torch7" / "index.json").read_text())
BIGDL = {case["name"]: case for case in json.loads((ORACLE / "bigdl" / "index.json").read_text())}


def recorded(framework, name, key):
    """A tensor, or nested tuples for a table."""
    with np.load(ORACLE / framework / name / "case.npz") as arrays:

        def read(prefix):
            if prefix in arrays:
                return arrays[prefix]
            below = {
                k[len(prefix) + 1 :].split(".")[0] for k in arrays if k.startswith(prefix + ".")
            }
            return tuple(read(f"{prefix}.{i}") for i in sorted(map(int, below)))

        return read(key)


def axis_of(dim):
    return dim - 1 if dim > 0 else dim


def single_layer(framework, name):
    """The layer of a case that is one of ours alone, by the rules in docs/layers.md."""
    source = TORCH7[name]["lua"] if framework == "torch7" else BIGDL[name]["model"]
    match = re.fullmatch(
        r"(?:nn\.)?(Narrow|NarrowTable|Replicate|PaddingReshape)\(([^()]*)\)", source
    )
    if match is None:
        return None
    kind, args = match[1], [int(n) for n in re.findall(r"-?\d+", match[2])]
    if kind == "PaddingReshape":
        return lambda: nn.PaddingReshape(*args)
    if kind == "NarrowTable":
        return lambda: nn.NarrowTable(args[0] - 1, *args[1:])
    if kind == "Replicate":
        count, dim, sample_rank = args + [1, None][len(args) - 1 :]
        return lambda: nn.Replicate(count, dim - 1, sample_rank)
    dim, offset, length = [*args, 1][:3]
    if offset > 0:
        return lambda: nn.Narrow(axis_of(dim), offset - 1, length)
    return lambda: nn.Narrow(axis_of(dim), 0, -length - 1 if length > 0 else offset - length - 2)


SINGLE_LAYERS = [
    (framework, name)
    for framework, index in (("torch7", TORCH7), ("bigdl", BIGDL))
    for name, case in index.items()
    if single_layer(framework, name) and not (case.get("error") or case.get("upstream_wrong"))
]


def _recurrent(cell, params, **options):
    """Torch7 stacks input and recurrent weights, with gates i, f, o, c or r, z, h."""
    weight, bias, *projection = params
    order = [0, 2, 1, 3] if cell is nn.LSTM else [1, 0, 2]
    hidden = len(bias) // len(order)
    output = projection[0].shape[1] if projection else hidden
    weight, bias = (
        np.concatenate([np.split(a.T, len(order))[i] for i in order]) for a in (weight, bias)
    )
    weights = {
        "W_l0": weight[None, :, :-output],
        "R_l0": weight[None, :, -output:],
        "B_l0": np.concatenate([bias, 0 * bias])[None],
    }
    if projection:
        weights["P_l0"], options["proj_size"] = projection[0].T[None], output
    if cell is nn.GRU:
        options["linear_before_reset"] = False
    layer = cell(weight.shape[1] - output, hidden, **options)
    layer.set_weights(weights)
    return layer


def _with_weights(layer, *params):
    layer.set_weights(dict(zip(layer.weights(), params, strict=True)))
    return layer


def _lstm(params, **options):
    return _recurrent(nn.LSTM, params, **options)


def _gru(params, **options):
    return _recurrent(nn.GRU, params, **options)


VARIABLE_LENGTH = {
    "varlen_seqlstm_all": _lstm,
    "varlen_seqlstm_last": _lstm,
    "varlen_seqlstm_projection_all": _lstm,
    "varlen_zero_steps_all": _lstm,
    "varlen_skewed_float_all": _lstm,
    "varlen_ties_last": _lstm,
    "varlen_seqgru_all": _gru,
    "varlen_length_one_last": _gru,
    "varlen_seqlstm_stacked_last": lambda p: nn.Sequential(_lstm(p[:2]), _lstm(p[2:])),
    "varlen_seqblstm_last": lambda p: nn.Sequential(
        nn.Branch(_lstm(p[:2]), _lstm(p[2:], reverse=True)), nn.Add()
    ),
    "varlen_seqblstm_join_all": lambda p: nn.Sequential(
        nn.Branch(_lstm(p[:2]), _lstm(p[2:], reverse=True)), nn.Join()
    ),
    "varlen_narrow_inside_last": lambda p: nn.Sequential(nn.Narrow(1, 1, 2), _gru(p)),
    "varlen_maskzero_linear_all": lambda p: _with_weights(nn.Linear(3, 4), *p),
    "varlen_matrix_steps_all": lambda p: nn.Tanh(),
    "varlen_scalar_steps_all": lambda p: nn.Sigmoid(),
}


def variable_length(name):
    module = VARIABLE_LENGTH[name](recorded("torch7", name, "param"))
    return nn.VariableLength(module, last_only=name.endswith("_last"))
