"""An exported PyTorch tagger against the module itself.

Both take the same padded ids and lengths, so sorting and packing are in their time.
"""

from __future__ import annotations

import argparse

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from workload import batch_lengths, machine

import onnxseq
from onnxseq.checking.report import table
from onnxseq.checking.timing import time_interleaved

WORDS, TAGS = 5000, 17


class Tagger(nn.Module):
    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, hidden)
        self.lstm = nn.LSTM(hidden, hidden, layers, batch_first=True, bidirectional=True)
        self.scores = nn.Linear(2 * hidden, TAGS)

    def forward(self, words: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        packed = pack_padded_sequence(self.embedding(words), lengths, True, enforce_sorted=False)
        return self.scores(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def measure(hidden: int, layers: int, seconds: float) -> list[str]:
    rng = np.random.default_rng(0)
    batches = [
        (rng.integers(1, WORDS, (len(n), n.max())) * (np.arange(n.max()) < n[:, None]), n)
        for n in batch_lengths(32, most=64 if hidden == 128 else 24)
    ]
    tensors = [tuple(map(torch.from_numpy, batch)) for batch in batches]
    torch.manual_seed(0)
    module = Tagger(hidden, layers).eval()
    model = onnxseq.export(module, tensors[0])
    native, portable = (onnxseq.Session(model, name, 1) for name in ("native", "portable"))
    with torch.inference_mode():
        for session in (native, portable):
            np.testing.assert_allclose(session(*batches[1]), module(*tensors[1]), atol=1e-5)
        times = time_interleaved(
            {
                "native": (lambda batch: native(*batch), batches),
                "portable": (lambda batch: portable(*batch), batches),
                "module": (lambda batch: module(*batch), tensors),
            },
            seconds,
        )
    return [
        f"H {hidden}, {layers} layer{'s' * (layers > 1)}",
        *(f"{times[name] * 1e3:.2f}" for name in ("module", "native")),
        *(f"{times['module'] / times[name]:.2f}x" for name in ("native", "portable")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each case, at least")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    rows = [measure(*case, seconds) for case in ((128, 1), (128, 2), (256, 1))]
    header = ["tagger", "module ms", "native ms", "native vs module", "portable vs module"]
    print(f"{machine()}, PyTorch {torch.__version__}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
