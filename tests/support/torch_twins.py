"""PyTorch's layers with the weights of ours."""

import numpy as np
import torch
import torchcrf
from torch.nn.utils.rnn import pack_sequence, pad_sequence, unpack_sequence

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


def crf_twin(weights):
    module = torchcrf.CRF(len(weights["transitions"]), batch_first=True)
    module.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})
    return module


def padded(batch):
    """The sequences as one tensor, and its mask."""
    x = pad_sequence([torch.as_tensor(sequence) for sequence in batch], batch_first=True)
    return x, torch.arange(x.shape[1]) < torch.tensor([[len(sequence)] for sequence in batch])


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


class TorchTagger(torch.nn.Module):
    """The twin of Sequential(embedding=..., encoder=a BiLSTM, scores=...), never padded."""

    def __init__(self, weights):
        super().__init__()
        table, head = weights["embedding.weight"], weights["scores.weight"]
        self.embedding = torch.nn.Embedding(*table.shape)
        self.encoder = torch.nn.LSTM(table.shape[1], head.shape[1] // 2, bidirectional=True)
        self.scores = torch.nn.Linear(*head.shape[::-1])
        own = {
            k.removeprefix("encoder."): w for k, w in weights.items() if k.startswith("encoder.")
        }
        state = {f"encoder.{name}": w for name, w in torch_state("LSTM", own).items()}
        self.load_state_dict(
            state | {k: torch.tensor(w) for k, w in weights.items() if "_l0" not in k}
        )

    def forward(self, words, tags):
        """Scores and tags, both in PyTorch's packed order."""
        pairs = [torch.from_numpy(np.stack(pair, 1)) for pair in zip(words, tags, strict=True)]
        packed = pack_sequence(pairs, enforce_sorted=False)
        encoded, _ = self.encoder(packed._replace(data=self.embedding(packed.data[:, 0])))
        return self.scores(encoded.data), packed.data[:, 1]

    def loss(self, words, tags):
        return torch.nn.functional.cross_entropy(*self(words, tags))
