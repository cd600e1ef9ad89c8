"""`Trainer`."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tqdm import tqdm

from onnxseq.analysis.roles import roles_of
from onnxseq.autodiff.stored_elsewhere import with_weights_gathered
from onnxseq.errors import Error, InputError
from onnxseq.files import PathLike
from onnxseq.model.for_training import Notes
from onnxseq.model.protos import copied, serialize
from onnxseq.model.reading import ModelSource, external_data_of, read_model
from onnxseq.model.saving import spare_weights
from onnxseq.model.signature import Signature
from onnxseq.runtime.feeds import Feeds, flatten
from onnxseq.runtime.runner import Runner
from onnxseq.text.model import TextModel
from onnxseq.training import checkpoint as checkpoints
from onnxseq.training.checkpoint import Progress
from onnxseq.training.data import DataSet, Examples
from onnxseq.training.dropout import drops_in_subgraphs
from onnxseq.training.exporting import write_trained
from onnxseq.training.losses import CONTRASTIVE
from onnxseq.training.options import number, optimizer_of, patterns, whole
from onnxseq.training.step_graph import (
    COUNT,
    LOSS,
    LOSSES,
    NEXT,
    RATE,
    STEP,
    Recipe,
    loss_graph,
    step_graph,
)
from onnxseq.training.texts import Texts


class Trainer:
    """Trains the weights of an ONNX model, on onnxruntime.

    `loss` is `cross_entropy`, `binary_cross_entropy`, `squared_error`, `contrastive`, `crf`, `ctc`,
    or an ONNX graph of your own. `optimizer` is `adamw` or `sgd`. `learning_rate` is a number, or a
    function of the number of steps taken. `frozen` are names of weights, which may have `*` in
    them. With a `TextModel`, the methods take texts in place of the model's inputs.
    """

    def __init__(
        self,
        model: ModelSource | TextModel,
        loss: str | ModelSource = "cross_entropy",
        optimizer: str = "adamw",
        learning_rate: float | Callable[[int], float] = 1e-3,
        *,
        weight_decay: float | None = None,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        clip_norm: float | None = None,
        frozen: Sequence[str] | str = (),
        output: str | None = None,
        ignore_label: int | None = None,
        seed: int = 0,
        backend: str = "auto",
        threads: int | None = None,
        blank: int | None = None,
        zero_infinity: bool = False,
    ) -> None:
        own_loss = None if isinstance(loss, str) and loss in LOSSES else loss
        if isinstance(own_loss, str) and not Path(own_loss).exists():
            raise Error(f"expected a loss of {', '.join(LOSSES)} or an ONNX model, got {loss!r}")
        if ignore_label is not None and loss != "cross_entropy":
            raise Error("ignore_label is for cross_entropy only")
        if (blank is not None or zero_infinity) and loss != "ctc":
            raise Error("blank and zero_infinity are for ctc only")
        if not callable(learning_rate):
            number("learning_rate", learning_rate)
        self._schedule = learning_rate if callable(learning_rate) else lambda _: learning_rate
        self._texts = None
        if isinstance(model, TextModel):
            texts = self._texts = Texts(model, loss)
            model, output = texts.path, output or texts.output
            ignore_label, threads = texts.ignore_label or ignore_label, threads or texts.threads
        self._recipe = Recipe(
            loss,
            output,
            None if ignore_label is None else whole("ignore_label", ignore_label, least=None),
            optimizer_of(optimizer, weight_decay, momentum, betas, eps),
            None if clip_norm is None else number("clip_norm", clip_norm, positive=True),
            patterns("frozen", frozen),
            whole("seed", seed, least=0),
            joins_sides=self._texts is not None,
            blank=None if blank is None else whole("blank", blank, least=None),
            zero_infinity=bool(zero_infinity),
        )
        source, self._options = with_weights_gathered(read_model(model)), (backend, threads)
        if self._texts:
            self._texts.ready(source)
        self._files = [] if isinstance(model, onnx.ModelProto) else [Path(model).absolute()]
        self._weight_files = [*external_data_of(model).files, *external_data_of(own_loss).files]
        self._roles = roles_of(source, Signature.of(source))
        self._notes = Notes.of({entry.key: entry.value for entry in source.metadata_props})
        if left_out := ", ".join(self._notes.left_out):
            message = (
                f"in training, the PyTorch module also calls {left_out}, and this model does not"
            )
            warnings.warn(message, stacklevel=2)
        if drops_in_subgraphs(source):
            warnings.warn("dropout inside a loop or a branch stays off in training", stacklevel=2)
        self._start(source)

    def _start(self, source: onnx.ModelProto) -> None:
        self._graph = step_graph(source, self._recipe)
        # The model less the weights that the state holds. Only a fresh copy frees their memory.
        self._outline = copied(_with_data(source, dict.fromkeys(self._graph.weights, np.empty(0))))
        self._state, self._graph.state = self._graph.state, {}
        self._runner = Runner(self._graph.model, *self._options)
        self._outputs = [LOSS, COUNT, *(name + NEXT for name in self._state)]
        self._last_batch: Feeds | None = None

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return int(self._state[STEP])

    def step(self, *args: Any, **named: Any) -> float:
        """Trains on one batch: the model's inputs, then the targets. Returns its loss."""
        if not self._texts:
            return self._step(flatten(self._graph.signature, self._spread(args), named))[0]
        if named:
            raise InputError(f"expected texts and targets by position, got {', '.join(named)}")
        data = self._data_set(args)
        return self._step(data.batch(np.arange(data.size)))[0]

    def evaluate(self, *args: Any, batch_size: int = 256) -> float:
        """The mean loss over a data set, without dropout."""
        return self._evaluate(self._data_set(args), whole("batch_size", batch_size))

    def fit(
        self,
        *args: Any,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        validation: tuple[Any, ...] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int = 500,
        progress: bool = True,
    ) -> list[dict[str, float]]:
        """Trains on a data set, and returns each epoch's `loss` and `validation_loss`.

        `checkpoint` is written every `checkpoint_every` steps and after each epoch. If it exists,
        the call goes on from there until `epochs` are done, as if it had never stopped.
        """
        data = self._data_set(args)
        held_out = None if validation is None else self._data_set(validation)
        every, epochs = (
            whole("checkpoint_every", checkpoint_every),
            whole("epochs", epochs, least=0),
        )
        plan = {"examples": data.size, "batch_size": whole("batch_size", batch_size)}
        done = self._resume(
            checkpoint, plan | {"shuffle": bool(shuffle), "seed": self._recipe.seed}
        )
        per_epoch = math.ceil(data.size / batch_size)
        behind = len(done.history) * per_epoch + done.batches
        hidden = None if progress else True
        with tqdm(
            total=epochs * per_epoch, initial=behind, unit=" steps", disable=hidden, leave=False
        ) as bar:
            while len(done.history) < epochs:
                rng = np.random.default_rng([self._recipe.seed, self.steps - done.batches])
                order = rng.permutation(data.size) if shuffle else np.arange(data.size)
                for feeds in data.batches(order, batch_size, skip=done.batches):
                    loss, count = self._step(feeds)
                    done.batches += 1
                    done.total, done.count = done.total + loss * count, done.count + count
                    bar.set_postfix(epoch=len(done.history) + 1, loss=f"{loss:.4f}", refresh=False)
                    bar.update()
                    if checkpoint is not None and self.steps % every == 0:
                        self._save(checkpoint, done)
                epoch = {"loss": done.total / max(done.count, 1)}
                if held_out is not None:
                    epoch["validation_loss"] = self._evaluate(held_out, batch_size)
                done = Progress(done.plan, [*done.history, epoch])
                if checkpoint is not None:
                    self._save(checkpoint, done)
        return done.history

    def weights(self) -> dict[str, np.ndarray]:
        """Copies of the weights that are being trained."""
        return {name: weight.copy() for name, weight in self._weights.items()}

    @property
    def model(self) -> Any:
        """The original model with the current weights: a `ModelProto`, or a new `TextModel`."""
        if self._texts:
            return self._texts.loaded(lambda path: path.write_bytes(serialize(self._proto())))
        return self._proto()

    def export(self, path: PathLike) -> None:
        """Checks `model` against the weights as they were trained, and writes it if it passes."""
        spare_weights(path, self._weight_files)
        model, backend = self._proto() if self._texts else self.model, self._runner.backend
        write_trained(model, path, self._outline, self._weights, self._last_batch, backend)

    def step_graph(self) -> onnx.ModelProto:
        """One whole step, for any onnxruntime. Its state inputs default to the current state."""
        model = copied(self._graph.model)
        defaults = self._state | {RATE: self._rate()}
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(a, n) for n, a in defaults.items()
        )
        return model

    def save_checkpoint(self, path: PathLike) -> None:
        """Writes the weights, the optimizer's state and the step number."""
        self._save(path, None)

    def load_checkpoint(self, path: PathLike) -> None:
        self._load(path)

    def _step(self, feeds: Feeds) -> tuple[float, float]:
        # Updates are written in place. The graph starts none before every check has passed and
        # every gradient is known.
        into = {name + NEXT: array for name, array in self._state.items() if name != STEP}
        try:
            loss, count, *state = self._runner.run(
                self._outputs, feeds, self._state | {RATE: self._rate()}, into
            )
        except Error as error:
            raise type(error)(
                f"step {self.steps + 1} was not taken, and the weights are as before it: {error}"
            ) from None
        self._state, self._last_batch = dict(zip(self._state, state, strict=True)), feeds
        return float(loss), float(count)

    def _proto(self) -> onnx.ModelProto:
        return _with_data(self._outline, self._weights)

    def _spread(self, args: Sequence[Any]) -> Sequence[Any]:
        """Each side of a contrastive loss may come as a tuple of its inputs."""
        is_nested = len(args) == 2 < len(self._graph.signature.inputs)
        if (
            self._recipe.loss == CONTRASTIVE
            and is_nested
            and all(isinstance(side, tuple) for side in args)
        ):
            return (*args[0], *args[1])
        return args

    def _data_set(self, args: Sequence[Any]) -> Examples:
        if self._texts:
            return self._texts.data_set(self._graph.signature, args)
        if others := [role.port.name for role in self._roles if role.batch_axis]:
            raise Error(
                f"a data set is cut along its first axis, which is not the batch of "
                f"{', '.join(others)}. Cut the batches yourself, and call `step`"
            )
        return DataSet(self._graph.signature, self._spread(args))

    def _evaluate(self, data: Examples, batch_size: int) -> float:
        batches = data.batches(np.arange(data.size), batch_size)
        losses, counts = np.array(
            [self._judge.run([LOSS, COUNT], b, self._weights) for b in batches], float
        ).T
        return float(losses @ counts / max(counts.sum(), 1))

    @property
    def _weights(self) -> dict[str, np.ndarray]:
        return {name: self._state[name] for name in self._graph.weights}

    @cached_property
    def _judge(self) -> Runner:
        return Runner(loss_graph(self._proto(), self._recipe, self._graph.weights), *self._options)

    def _rate(self) -> np.ndarray:
        return np.array(number("learning_rate", self._schedule(self.steps)), np.float32)

    def _save(self, path: PathLike, progress: Progress | None) -> None:
        spare_weights(path, [*self._files, *self._weight_files])
        checkpoints.save(path, self._state, progress)

    def _resume(self, path: PathLike | None, plan: dict[str, int]) -> Progress:
        done = self._load(path, plan) if path is not None and Path(path).exists() else None
        return done or Progress(plan)

    def _load(self, path: PathLike, plan: dict[str, int] | None = None) -> Progress | None:
        """A run that began on an export with nothing frozen goes on with the weights it had."""
        state, done = checkpoints.read(path)
        if plan and done and done.plan != plan:
            raise Error(f"{path} is of a run with {done.plan}, and this one has {plan}")
        loader = self
        if thawed := [name for name in self._notes.frozen if name in state.keys() - self._state]:
            loader = copy.copy(self)  # This one stays as it is, should the state not fit.
            loader._recipe = replace(self._recipe, thawed=[*self._recipe.thawed, *thawed])
            vars(loader).pop("_judge", None)
            loader._start(self._proto())
        loader._state = checkpoints.fitted(path, state, loader._state)
        self.__dict__ = vars(loader)
        return done


def _with_data(model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    copy = copied(model)
    for tensor in copy.graph.initializer:
        if tensor.name in weights:
            tensor.ClearField("float_data")
            tensor.raw_data = weights[tensor.name].astype("<f4", copy=False).tobytes()
    return copy
