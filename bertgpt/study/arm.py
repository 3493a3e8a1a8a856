"""An arm: a variant with everything resolved but the seed."""

from dataclasses import dataclass, field
from typing import Any

from bertgpt import config, parts
from bertgpt.settings import FREE_KEYS
from bertgpt.study import steps
from bertgpt.study.experiment import Keys, Step
from bertgpt.training import record
from bertgpt.training.job import Job
from bertgpt.utils import schema
from bertgpt.utils.usercode import Code


@dataclass(frozen=True)
class Arm:
    """It has a `recipe` to pretrain, or else an existing `model`."""

    name: str
    then: tuple[Step, ...]
    model: str | None = None
    recipe: record.Recipe | None = None
    flat: schema.Flat = field(default_factory=dict)
    """The pretraining config."""
    steps: int = 0
    """An estimate, where the length is in tokens and so depends on the text."""
    flops_per_step: float = 0
    trunk: str | None = None
    """The arm that this one branches from, at `first_step`."""
    first_step: int = 0
    code: Code = ()
    """The files that `--code` names."""
    reads_buckets: bool = True
    """False in a launch's dry run, where `tokenizer.vocab_size` stands for a tokenizer that is in a bucket."""
    pretrained_by: str | None = None
    """The arm whose pretraining runs this one shares."""
    tuned_by: str | None = None
    """The arm whose tuned values this one takes, as a ladder's larger sizes do."""
    tune: Keys = field(default_factory=dict)
    """Where each search starts, or the values that it tries. A downstream step's key is `then.NAME.KEY`."""

    @property
    def needs(self) -> str | None:
        """The arm that must run first."""
        return self.trunk or self.pretrained_by or self.tuned_by

    @property
    def code_files(self) -> Code:
        return (*self.code, *parts.files(self.flat).values())

    @property
    def data_names(self) -> list[str]:
        """Every source, file and data set that its trials read."""
        names = [name for step in self.then for name in steps.files(step)]
        if self.recipe:
            names += self.job.data_names
        return names

    @property
    def model_names(self) -> list[str]:
        """Every existing model and tokenizer that its trials start from."""
        return [self.model] if self.model else self.job.model_names

    @property
    def job(self) -> Job:
        return Job(config.resolve(self.flat), code=self.code)

    @property
    def flops(self) -> float:
        """The FLOPs of its pretraining."""
        return (self.steps - self.first_step) * self.flops_per_step

    @property
    def own_flops(self) -> float:
        return 0 if self.pretrained_by else self.flops

    def describe(self) -> dict[str, Any]:
        """Everything that decides its results, for `sweep.json`."""
        keys = {key: value for key, value in self.flat.items() if not key.startswith((*FREE_KEYS, "seed"))}
        then = schema.flatten({f"then.{steps.name_of(step)}": steps.describe(step) for step in self.then})
        keys |= {f"tune.{key}": start for key, start in self.tune.items()}
        if self.pretrained_by:
            keys["pretrained_by"] = self.pretrained_by
        if self.tuned_by:
            keys["tuned_by"] = self.tuned_by
        return {**keys, **then, "model": self.model, "branch": self.trunk}
