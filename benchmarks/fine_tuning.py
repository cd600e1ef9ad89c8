"""A step of fine-tuning MiniLM with AdamW, and its peak memory, against PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np
from encoder_sources import ENCODERS, WORK, module_of, padded, texts_of, tokenizer_of
from results import Table, at_their_best, markdown
from training import import_torch
from training_memory import megabytes

import onnxseq
from onnxseq.checking.timing import time_interleaved

NAME, BATCH, BATCHES, RATE = "MiniLM", 32, 4, 2e-5
LABELS, DROPOUT, PAIRS = "32 sentences, labels", "The same with dropout", "32 pairs, contrastive"
CLASSIFIERS = {LABELS: WORK / NAME / "classifier.onnx", DROPOUT: WORK / NAME / "dropping.onnx"}
Step = Callable[[Any], float]


def encoder(case: str, attention: str) -> Any:
    """The mean of the tokens' states. For labels, a linear layer follows."""
    torch, ratio = import_torch(1), 0.1 * (case == DROPOUT)
    options = {"hidden_dropout_prob": ratio, "attention_probs_dropout_prob": ratio}

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module_of(
                NAME, attn_implementation=attention, add_pooling_layer=False, **options
            )
            torch.manual_seed(0)
            self.head = torch.nn.Identity() if case == PAIRS else torch.nn.Linear(384, 2)

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            mask = attention_mask.unsqueeze(-1)
            states = self.model(input_ids, attention_mask)[0]
            return self.head((states * mask).sum(1) / mask.sum(1).clamp(min=1))

    return Encoder().train()


def batches_of(case: str, text: str | None) -> list[Any]:
    """Each has one or two sides, as texts and as padded tokens, and labels."""
    sentences, tokenizer, found = iter(texts_of(text)[0]), tokenizer_of(NAME), []
    for _ in range(BATCHES):
        texts = [[next(sentences) for _ in range(BATCH)] for _ in range(1 + (case == PAIRS))]
        rows = [tokenizer(side, truncation=True, max_length=256)["input_ids"] for side in texts]
        tokens = [list(padded(side).values())[:2] for side in rows]
        found.append((texts, tokens, np.array([len(text) % 2 for text in texts[0]])))
    return found


def ours(case: str) -> Step:
    if case == PAIRS:
        model = onnxseq.TextModel(ENCODERS[NAME][0], threads=1)
        trainer = onnxseq.Trainer(model, "contrastive", learning_rate=RATE)
        return lambda batch: trainer.step(*batch[0])
    trainer = onnxseq.Trainer(CLASSIFIERS[case], learning_rate=RATE, threads=1)
    return lambda batch: trainer.step(*batch[1][0], batch[2])


def theirs(case: str, attention: str = "sdpa") -> Step:
    torch, module = import_torch(1), encoder(case, attention)
    optimizer = torch.optim.AdamW(module.parameters(), RATE, fused=True)
    functional = torch.nn.functional

    def step(batch: Any) -> float:
        results = [module(*map(torch.from_numpy, side)) for side in batch[1]]
        if case == PAIRS:
            first, second = map(functional.normalize, results)
            loss = functional.cross_entropy(20 * first @ second.T, torch.arange(BATCH))
        else:
            loss = functional.cross_entropy(results[0], torch.from_numpy(batch[2]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def peak(make: Callable[[str], Step], case: str, batches: list[Any]) -> float:
    step = make(case)
    for batch in batches:
        step(batch)
    return megabytes("VmHWM")


def export_classifiers() -> None:
    ids, mask, _ = map(
        import_torch(1).tensor, padded([[101, 5, 6, 7, 102], [101, 8, 102]]).values()
    )
    for case, path in CLASSIFIERS.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        onnxseq.export(encoder(case, "sdpa"), (ids, mask), path)


def measure_case(case: str, text: str | None) -> list[str]:
    batches = batches_of(case, text)
    steps = {"native": ours(case)} | {f"PyTorch: {a}": theirs(case, a) for a in ("sdpa", "eager")}
    for batch in batches[:2] * (case != DROPOUT):  # Each draws masks of its own.
        losses = [step(batch) for step in steps.values()]
        np.testing.assert_allclose(losses, losses[0], rtol=1e-3)
    times = at_their_best(time_interleaved({name: (f, batches) for name, f in steps.items()}))
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = [pool.submit(peak, make, case, batches).result() for make in (ours, theirs)]
    speed = f"{times['native'] * 1e3:.0f}", f"{times['PyTorch'] / times['native']:.2f}x"
    return [case, *speed, *(f"{size:.0f}" for size in peaks)]


def measure(text: str | None = None) -> Table:
    header = ["Batch", "Native, ms", "Against PyTorch", "Peak, MB", "PyTorch's peak, MB"]
    export_classifiers()
    return header, [measure_case(case, text) for case in (LABELS, DROPOUT, PAIRS)]


if __name__ == "__main__":
    print(markdown(*measure(*sys.argv[1:])))
