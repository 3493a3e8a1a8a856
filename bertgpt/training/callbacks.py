"""Callbacks: everything that the loop does at a line of metrics, apart from writing it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from bertgpt import evaluate
from bertgpt.checkpoints import runs
from bertgpt.devices import hosts
from bertgpt.evaluate import during_training
from bertgpt.model import lora
from bertgpt.model.stacking import Params
from bertgpt.pretrained import Model
from bertgpt.training import metrics, trackers
from bertgpt.training.job import Job
from bertgpt.training.state import State
from bertgpt.training.step import Trainer
from bertgpt.utils import schema, usercode
from bertgpt.utils.errors import UserError, naming, require

HOOKS = ("start", "measure", "write", "close")


@dataclass
class Progress:
    """What a callback is given. The next step overwrites the parameters, so copy any that you keep."""

    step: int
    line: metrics.Line
    """This step's metrics."""
    validates: bool
    """Whether this is a step of `eval.every`, or the last."""
    _run: runs.Run = field(repr=False)
    _job: Job = field(repr=False)
    _trainer: Trainer = field(repr=False)
    _state: State = field(repr=False)

    @property
    def steps(self) -> int:
        """The step at which the run ends."""
        return self._job.steps

    @property
    def workdir(self) -> Path:
        return self._run.path

    @property
    def config(self) -> schema.Flat:
        """The run's config, by dotted keys."""
        return self._run.config()

    @property
    def history(self) -> list[metrics.Line]:
        """The lines in `metrics.jsonl` so far."""
        return [line for line in metrics.read(self.workdir) if line["step"] <= self.step]

    @property
    def is_first_host(self) -> bool:
        return hosts.is_first()

    @functools.cached_property
    def params(self) -> Params:
        return lora.merge(self._trainer.adapter, self._state.params, self._state.frozen)

    @functools.cached_property
    def model(self) -> Model:
        """The model at this step, as `bertgpt.load` would give it."""
        return self._job.to_model(self.params, self.step)


class Callbacks:
    """Calls whichever of `HOOKS` each callback has. Every host makes the same calls."""

    def __init__(self, job: Job) -> None:
        settings = job.settings
        self._evaluations = [Evaluation(*entry) for entry in job.data.evaluations.items()]
        self._callbacks: list[Any] = [Validation(), *self._evaluations]
        self._callbacks += [_load(name) for name in settings.log.callbacks]
        if hosts.is_first():
            self._callbacks += [trackers.make(name) for name in settings.log.to]

    def try_evaluations(self, model: Callable[[], Model]) -> None:
        """Runs each of `eval.tasks` on a little data, so that a fault does not wait for the first validation."""
        for evaluation in self._evaluations:
            with naming(f"eval.tasks ({evaluation.name}), whose keys are the flags of eval"):
                evaluate.score(model(), during_training.shortened(evaluation.options))

    def call(self, hook: str, progress: Progress) -> None:
        for callback in self._callbacks:
            if hasattr(callback, hook):
                getattr(callback, hook)(progress)

    def measure(self, progress: Progress) -> metrics.Line:
        """Adds what each callback measures to `progress.line`, and returns those additions."""
        added: metrics.Line = {}
        for callback in self._callbacks:
            if hasattr(callback, "measure"):
                with naming(f"the callback {type(callback).__name__}"):
                    added |= _as_metrics(callback.measure(progress), taken=progress.line)
                progress.line.update(added)
        return added


def _as_metrics(measured: Any, taken: metrics.Line) -> metrics.Line:
    require(measured is None or isinstance(measured, Mapping), "`measure` must return a dict of numbers, or None")
    line = {}
    for name, value in jax.device_get(dict(measured or {})).items():
        require(name not in taken, f"the metric {name} is taken: choose another name")
        try:
            line[str(name)] = float(value)
        except (TypeError, ValueError):
            raise UserError(f"the metric {name} must be one number, not {value!r:.80}") from None
    return line


def _load(name: str) -> Any:
    require(usercode.file_of(name), f"log.callbacks must list FILE.py:Object, not {name!r}")
    callback = usercode.find(name)
    if inspect.isfunction(callback):
        return type(callback.__name__, (), {"measure": staticmethod(callback)})()
    if inspect.isclass(callback):
        callback = callback()
    has_hook = any(hasattr(callback, hook) for hook in HOOKS)
    require(has_hook, f"log.callbacks: {name} is no function, and has none of the methods {', '.join(HOOKS)}")
    return callback


class Validation:
    """The `valid/` metrics. With `optim.ema`, the average has its own, such as `valid/ema_loss`."""

    def measure(self, progress: Progress) -> metrics.Line:
        if not progress.validates:
            return {}
        data = progress._job.data
        trainer = progress._trainer
        state = progress._state
        line = data.validate(trainer, progress.params)
        if state.ema:
            of_average = data.validate(trainer, lora.merge(trainer.adapter, state.ema, state.frozen))
            line |= {f"valid/ema_{name}": of_average[f"valid/{name}"] for name in data.valid_metrics}
        return line


@dataclass
class Evaluation:
    """One of `eval.tasks`."""

    name: str
    options: evaluate.Options

    def measure(self, progress: Progress) -> metrics.Line:
        if not progress.validates:
            return {}
        scores = evaluate.score(progress.model, self.options)
        return {f"eval/{self.name}/{metric}": value for metric, value in scores.metrics().items()}
