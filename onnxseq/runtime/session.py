"""`Session`: one way to call a model on any backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxseq.model.reading import ModelSource
from onnxseq.runtime.runner import Runner
from onnxseq.runtime.shortcuts import flattener, unflattener


class Session:
    """A loaded model. Call it with arrays, ragged batches and tables, from any number of threads.

    `backend` is `auto` (native where it is built, else portable), `native`, `portable`,
    `extensions` or `reference`. `threads` and `providers` go to onnxruntime. A session pickles,
    with its model.
    """

    def __init__(
        self,
        model: ModelSource,
        backend: str = "auto",
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
    ) -> None:
        self.__setstate__(Runner(model, backend, threads, providers))

    def __getstate__(self) -> Runner:
        return self._runner

    def __setstate__(self, runner: Runner) -> None:
        self._runner, self.backend = runner, runner.backend
        self._flatten = flattener(runner.signature)
        self._unflatten = unflattener(runner.signature.outputs, runner.output_names)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        runner = self._runner
        if runner.gradients is None:
            return self._unflatten(runner.run_all(self._flatten(args, named)))
        feeds, lengths = runner.gradients.flatten(args, named)
        results = dict(zip(runner.output_names, runner.run_all(feeds), strict=True))
        return runner.gradients.unflatten(feeds, lengths, results)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """onnxruntime's `run`: flat tensors, of exactly the model's types, by name."""
        return self._runner.run(output_names, feeds)

    def __repr__(self) -> str:
        return f"<onnxseq.Session on the {self.backend} backend>"
