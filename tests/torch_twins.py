"""PyTorch's recurrent layers with the weights of ours."""

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}  # ONNX's block for each of PyTorch's


def torch_state(cell, weights):
    """A state_dict from weights, or gradients, under the names of onnxseq.nn."""
    state = {}
    for name, array in weights.items():
        kind, layer = name.split("_")
        for part, suffix in zip(array, (layer, f"{layer}_reverse"), strict=False):
            pieces = {
                "W": {"weight_ih": part},
                "R": {"weight_hh": part},
                "B": {"bias_ih": part[: len(part) // 2], "bias_hh": part[len(part) // 2 :]},
                "P": {"weight_hr": part},
            }[kind]
            for key, piece in pieces.items():
                if kind != "P":
                    blocks = np.split(piece, len(GATES[cell]))
                    piece = np.concatenate([blocks[i] for i in GATES[cell]])
                state[f"{key}_{suffix}"] = torch.tensor(piece)
    return state


def twin(cell, layer, *sizes, **options):
    module = getattr(torch.nn, cell)(*sizes, **options)
    module.load_state_dict(torch_state(cell, layer.weights()))
    return module


def run_packed(module, batch, state=None):
    """Outputs and final state. States have the batch first, as in onnxseq.nn."""

    def each(function, states):
        return tuple(map(function, states)) if isinstance(states, tuple) else function(states)

    if state is not None:
        state = each(lambda s: torch.as_tensor(s).transpose(0, 1).contiguous(), state)
    y, final = module(
        pack_sequence([torch.as_tensor(s) for s in batch], enforce_sorted=False), state
    )
    return unpack_sequence(y), each(lambda s: s.transpose(0, 1), final)


def to_numpy(tree):
    return tree.detach().numpy() if torch.is_tensor(tree) else [to_numpy(entry) for entry in tree]
