"""What a config means. It is resolved in three parts, each once and in this order:

1. `Start`: where the run starts (fresh, `init`, `branch` or a resume).
2. `Data`: the tokenizer, and the training and validation batches. Pretraining and fine-tuning differ only here.
3. `ModelSpec`: the architecture, its heads and its cost.

Nothing here compiles, or writes to a run.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bertgpt import parts
from bertgpt.checkpoints import formats, runs
from bertgpt.checkpoints.stored import Finetuning
from bertgpt.config import Resolved, resolve
from bertgpt.data import stages
from bertgpt.data.stages import Stage
from bertgpt.evaluate import during_training
from bertgpt.model.stacking import Params
from bertgpt.pretrained import Model
from bertgpt.settings import Optim, Settings
from bertgpt.tasks import Labelled, Task
from bertgpt.training import transfer
from bertgpt.training.job import budget
from bertgpt.training.job.data import Batches, Data
from bertgpt.training.job.labelled import LabelledData
from bertgpt.training.job.model import ModelSpec, resolve_model
from bertgpt.training.job.start import Start, find_start
from bertgpt.training.job.text import TextData
from bertgpt.utils import storage
from bertgpt.utils.errors import require
from bertgpt.utils.usercode import Code

_ROUNDING = 1e-9  # So that a length of exactly 10 steps does not come out as 11.


@dataclass
class Job:
    """Each part is resolved on first use, so that a config can be refused before a bucket or a corpus is read."""

    config: Resolved
    """As the user gave it. `settled` has its `batch_size` filled in."""
    existing: runs.Run | None = None
    """The run that this resumes."""
    shared_cache: Path | None = None
    """Takes the place of this machine's own cache, unless the config names one."""
    code: Code = ()
    """The files that `--code` names."""

    @property
    def code_files(self) -> Code:
        """All the files that the user has named, and so may be run."""
        return (*self.code, *parts.files(self.config.flat).values())

    @property
    def data_names(self) -> list[str]:
        """Every source, file and data set that the config names."""
        settings = self.config.settings
        return [*settings.data.sources, *during_training.files(settings.eval.tasks)]

    @property
    def model_names(self) -> list[str]:
        """The model and the tokenizer that the config starts from, if it names any."""
        settings = self.config.settings
        return [name for name in (settings.init, settings.tokenizer.path) if name]

    @property
    def settled(self) -> Resolved:
        settings, task, flat = self.config
        if settings.batch_size:
            return self.config
        batch_size = self._derived_batch_size
        return Resolved(dataclasses.replace(settings, batch_size=batch_size), task, flat | {"batch_size": batch_size})

    @functools.cached_property
    def _derived_batch_size(self) -> int:
        settings = self.config.settings
        require(not isinstance(self.task, Labelled), "fine-tuning needs a batch_size")
        if earlier := self.start.run or self.start.trunk:
            return earlier.config()["batch_size"]
        return budget.batch_size(settings.tokens or self._tokens_for_model, settings.seq_len)

    @functools.cached_property
    def _tokens_for_model(self) -> int:
        tokens_per_parameter = self.config.settings.tokens_per_parameter
        assert tokens_per_parameter
        # The model does not depend on the batch size, which may be waiting for this.
        module = resolve_model(self.config, self.start, self._data_of(self.config)).module
        return budget.tokens(module, tokens_per_parameter)

    @property
    def settings(self) -> Settings:
        return self.settled.settings

    @property
    def task(self) -> Task:
        return self.config.task

    @functools.cached_property
    def start(self) -> Start:
        return find_start(self.config.settings, self.existing, self.code_files)

    @functools.cached_property
    def data(self) -> Data:
        return self._data_of(self.settled)

    def _data_of(self, config: Resolved) -> Data:
        if isinstance(self.task, Labelled):
            return LabelledData(config, self.start)
        return TextData(config, self.start, self.shared_cache)

    @functools.cached_property
    def model(self) -> ModelSpec:
        return resolve_model(self.settled, self.start, self.data)

    @property
    def tokens(self) -> int | None:
        """The run's length in corpus tokens, unless it is given in steps or epochs."""
        settings = self.config.settings
        if settings.tokens or settings.epochs or settings.steps or not settings.tokens_per_parameter:
            return settings.tokens
        return self._tokens_for_model

    @functools.cached_property
    def steps(self) -> int:
        """The step at which the run ends."""
        settings = self.settings
        if self.tokens:
            tokens = self.tokens - self.data.pace.offset
        elif settings.steps and not self.counts_epochs:
            return settings.steps
        else:
            loader = self.data.loader
            epochs = settings.epochs or _default_epochs(loader.steps_per_epoch)
            tokens = epochs * loader.steps_per_epoch * self.data.tokens_per_step(Stage.of(settings))
        return math.ceil(self.steps_for(tokens, self.data.tokens_per_step) - _ROUNDING)

    @property
    def estimated_steps(self) -> int:
        """`steps`, without reading the corpus where the length is in tokens."""
        if not self.tokens:
            return self.steps
        return math.ceil(self.steps_for(self.tokens, self.estimated_tokens_per_step))

    def steps_for(self, amount: float, per_step: Callable[[Stage], float]) -> float:
        """The length that the run would need for that many tokens, or FLOPs."""
        return stages.steps_for(amount, self.data.stages_of, _by_shape(per_step))

    def total(self, per_step: Callable[[Stage], float], steps: int, first_step: int = 0) -> float:
        """The tokens, or FLOPs, from `first_step` on in a run of that length."""
        stages.check_order(self.settings, steps)
        return stages.total(self.data.stages_of(steps), per_step, first_step, steps)

    def estimated_tokens_per_step(self, stage: Stage) -> int:
        return self.data.in_stage(stage).dummy_batch().tokens * stage.batch_size

    def flops_per_step(self, stage: Stage) -> float:
        return self.flops_per_token(stage) * stage.batch_size * stage.seq_len

    def flops_per_token(self, stage: Stage) -> float:
        if stage.seq_len == self.settings.seq_len:
            return self.model.flops_per_token
        return self.data.in_stage(stage).flops_per_token(self.model.module)

    @property
    def stages(self) -> list[Stage]:
        stages.check_order(self.settings, self.steps)
        return self.data.stages_of(self.steps)

    @property
    def largest_stage(self) -> Stage:
        return Stage.of(self.data.largest.settings)

    @functools.cached_property
    def loader(self) -> Batches:
        return self.data.staged_loader(self.stages)

    @property
    def counts_epochs(self) -> bool:
        """Whether the run's length depends on the size of its data."""
        settings = self.config.settings
        return not settings.tokens and bool(settings.epochs or not (settings.steps or settings.tokens_per_parameter))

    @functools.cached_property
    def horizon(self) -> int | None:
        """The tokens that the transfer rules take the run to have. A run that grows, or a branch, keeps its first."""
        settings = self.settings
        if not settings.optim.base_tokens:
            return None
        return self.start.earlier_record.get("horizon") or self.tokens or self.positions

    @property
    def positions(self) -> int:
        """In all the run's batches."""
        return int(self.total(lambda stage: stage.positions, self.steps))

    @property
    def optim(self) -> Optim:
        """With the learning rate and the weight decay that the transfer rules give this batch size and length."""
        settings = self.settings
        if settings.init and (settings.optim.base_batch or settings.optim.base_tokens):
            require(
                self.model.arch.base_width,
                f"this config's optimizer is tuned for the transfer rules, and {settings.init} was trained without "
                "them: use a size that is not on the dial, or `finetune`",
            )
        return transfer.for_run(settings.optim, settings.batch_rows * settings.seq_len, self.horizon)

    @property
    def eval_every(self) -> int:
        return self.settings.eval.every or math.ceil(self.data.loader.steps_per_epoch)

    def to_model(self, params: Params, step: int) -> Model:
        """The model with these parameters, as `bertgpt.load` would give it."""
        record = self.start.record
        return Model(
            arch=self.model.arch,
            params=params,
            tokenizer=self.data.tokenizer,
            heads=self.model.heads,
            framing=self.data.template,
            generation=formats.generation(record) if record else self.data.generation,
            step=step,
            finetuning=Finetuning(self.config.flat["task.name"], self.task)
            if isinstance(self.task, Labelled)
            else None,
        )

    def with_config(self, config: Resolved) -> "Job":
        """The same job under a config that differs only in `FREE_KEYS`. What is resolved already is shared."""
        other = copy.copy(self)
        other.config = config
        return other

    def without_bucket(self) -> "Job":
        """For planning with no cloud account: `tokenizer.vocab_size` stands for a tokenizer that is in a bucket."""
        flat = dict(self.config.flat)
        settings = self.config.settings
        if any(storage.is_remote(source) for source in settings.data.sources):
            require(not self.counts_epochs, "a length in epochs depends on the corpus, which a dry run does not read")
            flat |= {"data.train": [], "data.valid": [], "data.held_out_of": [], "data.weights": []}
            flat["data.stages"] = [entry | {"weights": []} for entry in flat["data.stages"]]
        if storage.is_remote(settings.tokenizer.path or ""):
            flat["tokenizer.path"] = None
        return Job(resolve(flat), code=self.code)


def _by_shape(per_step: Callable[[Stage], float]) -> Callable[[Stage], float]:
    """The same function, which is worked out only once for a stage, wherever that begins."""
    cached = functools.cache(per_step)
    return lambda stage: cached(stage._replace(first_step=0))


def _default_epochs(steps_per_epoch: float) -> int:
    """3, or up to 20 where a small set needs them to fill 200 steps."""
    needed = math.ceil(200 / steps_per_epoch)
    return min(max(3, needed), 20)
