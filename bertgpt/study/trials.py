"""Expands an experiment into arms (resolved variants) and trials (an arm at a seed), without training or writing."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt import config, parts
from bertgpt.data.sources import held_out_text
from bertgpt.settings import FREE_KEYS
from bertgpt.study import steps
from bertgpt.study.experiment import Experiment, Finetune, Keys, Source, Step, Variant, folder_name
from bertgpt.training import record
from bertgpt.training.job import Job
from bertgpt.utils import console, schema
from bertgpt.utils.errors import UserError, naming, nearest, require
from bertgpt.utils.usercode import Code

_INHERITED_KEYS = ("data.tfds_dir", "data.cache")  # Fine-tuning takes these from the pretraining config.


@dataclass(frozen=True)
class Arm:
    """A variant with everything resolved but the seed. It has a `recipe` to pretrain, or else an existing `model`."""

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

    @property
    def code_files(self) -> Code:
        return (*self.code, *parts.files(self.flat).values())

    @property
    def job(self) -> Job:
        return Job(config.resolve(self.flat), code=self.code)

    @property
    def flops(self) -> float:
        """The FLOPs of its pretraining."""
        return (self.steps - self.first_step) * self.flops_per_step

    def describe(self) -> dict[str, Any]:
        """Everything that decides its results, for `sweep.json`."""
        keys = {key: value for key, value in self.flat.items() if not key.startswith((*FREE_KEYS, "seed"))}
        then = schema.flatten({f"then.{steps.name_of(step)}": steps.describe(step) for step in self.then})
        return {**keys, **then, "model": self.model, "branch": self.trunk}


@dataclass(frozen=True)
class Trial:
    """One arm at one seed, in the sweep whose workdir is `root`."""

    arm: Arm
    seed: int
    root: Path

    @property
    def path(self) -> Path:
        return trial_path(self.root, self.arm.name, self.seed)

    @property
    def config(self) -> config.Resolved:
        overrides: schema.Flat = {"seed": self.seed}
        if self.arm.trunk:
            trunk_path = trial_path(self.root, self.arm.trunk, self.seed)
            overrides["branch"] = f"{trunk_path}@{self.arm.first_step}"
        return config.resolve(config.override(self.arm.flat, overrides))

    def held_out(self) -> Iterator[str]:
        """The documents of the pretraining run's validation split."""
        require(self.arm.recipe, f"{self.arm.name} is not pretrained here, so it has no validation text")
        return held_out_text(self.config.settings.data)


class Shard(NamedTuple):
    """One of `total` parts of a sweep, numbered from 0."""

    number: int
    total: int


def trial_path(root: Path, variant: str, seed: int) -> Path:
    return root / folder_name(variant) / f"seed-{seed}"


def make_trials(arms: Sequence[Arm], seeds: int, root: Path, shard: Shard) -> list[Trial]:
    """The shard's trials, seed by seed, so that an unfinished sweep has complete pairs to test."""
    # A branch needs its trunk's checkpoint, so the two form a group, which goes to one shard.
    group_of: dict[str, int] = {}
    group_count = 0
    for arm in arms:
        if arm.trunk:
            group_of[arm.name] = group_of[arm.trunk]
        else:
            group_of[arm.name] = group_count
            group_count += 1

    trials = []
    for seed in range(seeds):
        for arm in arms:
            position = seed * group_count + group_of[arm.name]
            if position % shard.total == shard.number:
                trials.append(Trial(arm, seed, root))
    return trials


class _Overrides(NamedTuple):
    """The command line's `--config.KEY` and `--then.KEY` values, by KEY."""

    config: schema.Flat
    then: schema.Flat


def make_arms(
    source: Source, overrides: schema.Flat, recipes: Mapping[str, schema.Flat], reads_buckets: bool = True
) -> list[Arm]:
    """`overrides` are the command line's. `recipes` are the built-in configs' values, as this sweep first saw them."""
    experiment = source.experiment
    command_line = _split_overrides(overrides)

    arms = {}
    for name, variant in experiment.each.items():
        with naming(f"variant {name}"):
            if _is_pretrained(experiment, variant):
                arm = _pretrained_arm(source, name, variant, command_line, recipes)
            else:
                arm = _existing_model_arm(experiment, name, variant, command_line)
            arm = dataclasses.replace(arm, code=source.code, reads_buckets=reads_buckets)
            arms[name] = _with_cost(arm) if arm.recipe else arm
    variants_keys = {key for arm in arms.values() for key in arm.flat}
    for key in filter(_is_key_of_part, schema.flatten(experiment.config) | command_line.config):
        if variants_keys and key not in variants_keys:
            raise UserError(f"no variant has the config key {key}: the nearest is {nearest(key, variants_keys)}")
    all_steps = [step for arm in arms.values() for step in arm.then]
    for key in command_line.then:
        require(any(steps.takes(step, key) for step in all_steps), f"no step of this experiment takes --then.{key}")

    baseline = arms[experiment.baseline or next(iter(arms))]
    arms = {name: _match_budget(experiment, arm, baseline) for name, arm in arms.items()}
    for name, variant in experiment.each.items():
        if variant.branch:
            arms[name], arms[variant.branch] = _link_branch(arms[name], arms[variant.branch])
    return list(arms.values())


def _split_overrides(overrides: schema.Flat) -> _Overrides:
    config_keys = {key: value for key, value in overrides.items() if not key.startswith("then.")}
    then_keys = {key.removeprefix("then."): value for key, value in overrides.items() if key.startswith("then.")}
    require("seed" not in config_keys, "a sweep sets each run's seed: choose how many with --seeds")
    for key in then_keys:
        require(".config." not in f".{key}", f"write --then.{key} as --then.{key.replace('config.', '', 1)}")
    return _Overrides(config_keys, then_keys)


def _is_pretrained(experiment: Experiment, variant: Variant) -> bool:
    """Whether the sweep pretrains this variant, and does not take an existing model for it."""
    return bool(variant.base or experiment.base) and not variant.model


def _downstream_steps(experiment: Experiment, variant: Variant) -> Step | Sequence[Step]:
    return experiment.then if variant.then is None else variant.then


def _pretrained_arm(
    source: Source, name: str, variant: Variant, overrides: _Overrides, recipes: Mapping[str, schema.Flat]
) -> Arm:
    experiment = source.experiment
    recipe = _base_recipe(source, str(variant.base or experiment.base), recipes)
    for key in overrides.config.keys() & variant.config.keys():
        console.say_once(f"warning: --config.{key} does not apply to the variants that set {key} themselves")
    shared = [_from_file(source, experiment.config), overrides.config]
    own = _from_file(source, variant.config)

    # The parts are named first, so that a shared key such as `model.mlp.experts` reaches the variants that have it.
    names = {key: value for layer in (*shared, own) for key, value in layer.items() if key in parts.SECTIONS}
    flat = config.override(recipe.values, names)
    known_keys = config.default_values(flat)
    for layer in shared:
        applying = {key: value for key, value in layer.items() if key in known_keys or not _is_key_of_part(key)}
        flat = config.override(flat, applying | names)
    flat = config.override(flat, own)
    flat = config.resolve(flat).flat

    inherited = {key: flat[key] for key in _INHERITED_KEYS if flat[key]}
    then = steps.resolve(_downstream_steps(experiment, variant), overrides.then, inherited)
    return Arm(name, then, recipe=recipe, flat=flat)


def _from_file(source: Source, keys: Keys) -> schema.Flat:
    flat = schema.flatten(keys)
    return config.beside(flat, source.file) if source.file else flat


def _is_key_of_part(key: str) -> bool:
    return key.startswith(tuple(parts.SECTIONS.values()))


def _base_recipe(source: Source, base: str, recipes: Mapping[str, schema.Flat]) -> record.Recipe:
    file_name, _, _size = base.partition(":")
    if source.file and (source.file.parent / file_name).is_file():  # A config beside the experiment's file.
        base = str(source.file.parent / base)
    file = config.user_file(base)
    if base in recipes and not file:
        return record.Recipe(base, recipes[base], file)
    return record.Recipe(base, config.to_flat(config.get_config(base, code=source.code)), file)


def _existing_model_arm(experiment: Experiment, name: str, variant: Variant, overrides: _Overrides) -> Arm:
    """With nothing to pretrain, the config keys go to the arm's fine-tuning."""
    shared_keys = {**experiment.config, **overrides.config}
    if any(_is_pretrained(experiment, other) for other in experiment.each.values()):
        # Then the shared keys are meant for the other variants' pretraining.
        shared_keys = {key: value for key, value in shared_keys.items() if key in _INHERITED_KEYS}
    then = steps.resolve(_downstream_steps(experiment, variant), overrides.then, {**shared_keys, **variant.config})

    training_keys = [*variant.config, *(shared_keys.keys() - set(_INHERITED_KEYS))]
    if training_keys and not _has_finetuning(then):
        another_is_finetuned = any(
            _has_finetuning(steps.as_list(other.then or experiment.then)) for other in experiment.each.values()
        )
        require(
            another_is_finetuned and not variant.config,
            f"nothing is trained, so {training_keys[0]} would do nothing: give Evaluate options",
        )
    require(then, "a model that is not trained needs something to be done with it: set `then`")
    return Arm(name, then, model=variant.model or experiment.model)


def _has_finetuning(then: Sequence[Step]) -> bool:
    return any(isinstance(step, Finetune) for step in then)


def _job(arm: Arm) -> Job:
    return arm.job if arm.reads_buckets else arm.job.without_bucket()


def _tokens_per_step(job: Job) -> int:
    return job.data.dummy_batch().tokens * job.settings.batch_rows


def _with_cost(arm: Arm) -> Arm:
    """Fills in `steps` and `flops_per_step` from the arm's config."""
    job = _job(arm)
    settings = job.settings
    flops_per_step = job.model.flops_per_token * settings.batch_rows * settings.seq_len
    return dataclasses.replace(arm, steps=job.estimated_steps, flops_per_step=flops_per_step)


def _match_budget(experiment: Experiment, arm: Arm, baseline: Arm) -> Arm:
    """Gives the arm the baseline's steps, tokens or FLOPs, as `experiment.equal` says, times its variant's `length`."""
    if not arm.recipe:
        return arm
    variant = experiment.each[arm.name]

    def with_length(key: str, budget: float) -> Arm:
        length = max(1, round(budget * variant.length))
        return _with_cost(dataclasses.replace(arm, flat=config.override(arm.flat, {key: length})))

    sets_length = any(key in variant.config for key in config.LENGTH_KEYS)
    if sets_length or not experiment.equal or not baseline.recipe:
        return arm if variant.length == 1 else with_length("steps", arm.steps)
    if not arm.flat["batch_size"]:  # Left to follow, it would differ between the arms, and confound them.
        arm = _with_cost(dataclasses.replace(arm, flat=arm.flat | {"batch_size": _rows_like(baseline, arm)}))
    if experiment.equal == "flops":
        return with_length("steps", baseline.flops / arm.flops_per_step)
    if baseline.flat["tokens"]:
        return with_length("tokens", baseline.flat["tokens"])
    if experiment.equal == "tokens":
        return with_length("tokens", baseline.steps * _tokens_per_step(_job(baseline)))
    return with_length("steps", baseline.steps)


def _rows_like(baseline: Arm, arm: Arm) -> int:
    """The batch size that gives `arm` the baseline's positions in each step."""
    settings = _job(baseline).settings
    return max(1, settings.batch_rows * settings.seq_len // arm.flat["seq_len"])


def _link_branch(branch: Arm, trunk: Arm) -> tuple[Arm, Arm]:
    """Returns the branch, which starts at its decay phase, and the trunk, which keeps its checkpoint of that step."""
    for arm in (branch, trunk):
        require(
            arm.flat.get("optim.schedule") == "wsd" and not arm.flat["tokens"],
            f"variant {branch.name}: a branch and its trunk need optim.schedule=wsd, and a length in steps",
        )
    branch_point = _decay_start(branch)
    require(
        0 < branch_point <= _decay_start(trunk),
        f"variant {branch.name}: it must be shorter than {trunk.name}, and longer than its cool-down",
    )
    keep_steps = sorted({branch_point, *trunk.flat["checkpoint.keep_steps"]})
    branch = dataclasses.replace(branch, trunk=trunk.name, first_step=branch_point)
    trunk = dataclasses.replace(trunk, flat=trunk.flat | {"checkpoint.keep_steps": keep_steps})
    return branch, trunk


def _decay_start(arm: Arm) -> int:
    """The step at which the WSD schedule's decay phase (its cool-down) begins."""
    decay = arm.flat["optim.decay"]
    decay_steps = decay if decay >= 1 else round(decay * arm.steps)
    return int(arm.steps - decay_steps)
