"""Time a model on each backend, taking turns."""

from __future__ import annotations

import argparse
from functools import partial

import numpy as np
import onnx

from onnxseq.analysis.cases import Cases
from onnxseq.checking.compare import TOLERANCE, compare, worst
from onnxseq.checking.gradients import forward_part, random_gradient
from onnxseq.checking.loop import serving_backends
from onnxseq.checking.report import table
from onnxseq.checking.timing import time_interleaved
from onnxseq.checking.tolerance import Tolerance
from onnxseq.cli import common
from onnxseq.datasets.sample import read_sample
from onnxseq.errors import printable
from onnxseq.model.reading import read_model
from onnxseq.model.signature import Signature
from onnxseq.model.weight_store import WeightStore
from onnxseq.runtime.feeds import Feeds, flatten, summarise
from onnxseq.runtime.gradient_io import SUFFIX, GradientPorts
from onnxseq.runtime.runner import Runner
from onnxseq.runtime.session import Session

_GENERATED_BATCHES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_samples(parser, "--batch-size")
    parser.add_argument("--batch-size", type=common.positive, default=32, help="default: 32")
    parser.add_argument("--seconds", type=common.positive, default=2, help="default: 2")
    common.add_backend(parser, None, "time only this one; default: portable and native")
    common.add_threads(parser)


def main(options: argparse.Namespace) -> int:
    model = read_model(options.model, external_data=False)
    signature = Signature.of(model)
    if ports := GradientPorts.of(model):
        forward = forward_part(read_model(options.model), ports)
        batches = _batches(forward, options)
        _add_output_gradients(forward, ports, batches)
    else:
        batches = _batches(model, options)

    tolerance = _tolerance(options.model, model, batches[0])
    backends = [options.backend] if options.backend else serving_backends()
    sessions = [Session(options.model, backend, options.threads) for backend in backends]
    runs = {session.backend: partial(session.run, None) for session in sessions}
    first, *others = (run(batches[0]) for run in runs.values())
    agreement = worst(compare("the result", other, first, tolerance) for other in others)
    with common.progress(total=options.seconds, bar_format="{l_bar}{bar}|") as bar:
        times = time_interleaved(
            {name: (run, batches) for name, run in runs.items()},
            options.seconds,
            lambda spent: bar.update(min(spent, options.seconds) - bar.n),
        )

    slowest = max(times.values())
    rows = [
        [name, f"{t * 1e3:.3f}", f"{1 / t:,.0f}", f"{slowest / t:.2f}x"]
        for name, t in times.items()
    ]
    origin = "Given" if options.inputs else "Generated"
    lines = [
        printable(f"{origin} inputs: {summarise(signature, batches[0])}"),
        "",
        table(["backend", "ms per batch", "batches per second", "speed"], rows),
    ]
    if others:
        lines += ["", f"FAILED: {agreement.problem}" if agreement.problem else "The results agree."]
    facts = {
        "ms_per_batch": {name: np.round(t * 1e3, 4) for name, t in times.items()},
        "results_agree": not agreement.problem,
    }
    common.show(options, facts, "\n".join(lines))
    return 1 if agreement.problem else 0


def _tolerance(path: str, model: onnx.ModelProto, feeds: Feeds) -> float:
    if not Tolerance(model).is_quantised:
        return TOLERANCE
    with WeightStore() as store:
        tolerance = Tolerance(store.read(path))
        tolerance.measure([feeds])
        return tolerance.widest


def _batches(model: onnx.ModelProto, options: argparse.Namespace) -> list[Feeds]:
    signature = Signature.of(model)
    if options.inputs is not None:
        sample = read_sample(options.inputs, model, signature, options.batch_size)
        return [flatten(signature, (), sample)]
    cases = Cases(model)
    return [cases.sentences(options.batch_size, seed) for seed in range(_GENERATED_BATCHES)]


def _add_output_gradients(
    forward: onnx.ModelProto, ports: GradientPorts, batches: list[Feeds]
) -> None:
    """Only running the model shows their shapes."""
    runner, rng = Runner(forward, "portable"), np.random.default_rng(0)
    for feeds in batches:
        outputs = zip(ports.outputs, runner.run(list(ports.outputs), feeds), strict=True)
        feeds |= {name + SUFFIX: random_gradient(rng, y) for name, y in outputs}
