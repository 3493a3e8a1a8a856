"""Expands an experiment into arms (resolved variants) and trials (an arm at a seed), without training or writing."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt import config, parts
from bertgpt.checkpoints import runs
from bertgpt.study import budgets, steps, suites
from bertgpt.study.arm import Arm
from bertgpt.study.experiment import (
    MOST_SEEDS,
    Benchmark,
    Experiment,
    Finetune,
    Keys,
    Source,
    Step,
    Steps,
    Variant,
    folder_name,
)
from bertgpt.study.suites import SuiteTask
from bertgpt.training import record
from bertgpt.training.job import Job
from bertgpt.utils import console, schema
from bertgpt.utils.errors import UserError, naming, nearest, require

TUNING_SEED = MOST_SEEDS  # The reported seeds are all below it.
_INHERITED_KEYS = ("data.tfds_dir", "data.cache")  # Fine-tuning takes these from the pretraining config.
_DEFINING_THE_LOSS = (
    "tokenizer.",
    "seq_len",
    "target_len",
    "data.",
    "task.",
    "eval.",
    "model.generator_share",
    *config.LENGTH_KEYS,
)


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
    def run_path(self) -> Path:
        """Where its pretraining run is."""
        return trial_path(self.root, self.arm.pretrained_by or self.arm.name, self.seed)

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
        job = Job(self.config, runs.Run(self.run_path), code=self.arm.code)
        return iter(job.data.test_set(files=()))


class Shard(NamedTuple):
    """One of `total` parts of a sweep, numbered from 0."""

    number: int
    total: int


def trial_path(root: Path, variant: str, seed: int) -> Path:
    return root / folder_name(variant) / f"seed-{seed}"


def tuning_path(root: Path, variant: str) -> Path:
    return root / "tuning" / folder_name(variant)


def make_trials(arms: Sequence[Arm], seeds: Mapping[str, int], root: Path, shard: Shard) -> list[Trial]:
    """The shard's trials, seed by seed, so that an unfinished sweep has complete pairs to test."""
    # An arm that needs another's run forms a group with it, which goes to one shard.
    group_of: dict[str, int] = {}
    group_count = 0
    for arm in arms:
        if needed := arm.needs:
            group_of[arm.name] = group_of[needed]
        else:
            group_of[arm.name] = group_count
            group_count += 1

    is_tuned = any(arm.tune for arm in arms)  # Then all of a group's seeds go to the shard that tunes it.
    trials = []
    for seed in range(max(seeds.values())):
        for arm in arms:
            position = group_of[arm.name] if is_tuned else seed * group_count + group_of[arm.name]
            if seed < seeds[arm.name] and position % shard.total == shard.number:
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
            own = _split_overrides(dict(variant.config))
            variant = dataclasses.replace(variant, config=own.config)
            given = command_line._replace(then=command_line.then | own.then)
            if _is_pretrained(experiment, variant):
                arm = _pretrained_arm(source, name, variant, given, recipes)
            else:
                arm = _existing_model_arm(experiment, name, variant, given)
            arm = _with_own_steps(arm, own.then)
            tune = _searches(
                _tune_of(experiment, variant),
                arm,
                chosen_keys={*given.config, *own.config, *(f"then.{key}" for key in given.then)},
            )
            arm = dataclasses.replace(arm, code=source.code, reads_buckets=reads_buckets, tune=tune)
            arms[name] = budgets.with_cost(arm) if arm.recipe else arm
    variants_keys = {key for arm in arms.values() for key in arm.flat}
    for key in filter(_is_key_of_part, schema.flatten(experiment.config) | command_line.config):
        if variants_keys and key not in variants_keys:
            raise UserError(f"no variant has the config key {key}: the nearest is {nearest(key, variants_keys)}")
    all_steps = [step for arm in arms.values() for step in arm.then]
    for key in command_line.then:
        require(any(steps.takes(step, key) for step in all_steps), f"no step of this experiment takes --then.{key}")

    for key in dict.fromkeys(key for variant in experiment.each.values() for key in _tune_of(experiment, variant)):
        is_searched = any(_tuned_keys(arm, key) for arm in arms.values())
        require(is_searched, f"tune: no variant has {key}, as a config key or a key of a fine-tuning step")

    arms = {name: budgets.match(experiment, arm, arms[experiment.baseline_of(name)]) for name, arm in arms.items()}
    if experiment.ladder:
        arms = budgets.on_ladder(experiment, arms)
    for name, variant in experiment.each.items():
        if variant.branch:
            arms[name], arms[variant.branch] = budgets.link_branch(arms[name], arms[variant.branch])
    for name, variant in experiment.each.items():
        if any(key.startswith("then.") for key in variant.config):
            arms[name] = _sharing_runs(arms[name], arms)
    return list(arms.values())


def _with_own_steps(arm: Arm, then_keys: Keys) -> Arm:
    """A variant's own `then.KEY` also wins over a flag that names the step."""
    for key in then_keys:
        require(any(steps.accepts(step, key) for step in arm.then), f"none of its steps takes then.{key}")
    return dataclasses.replace(arm, then=steps.resolve(arm.then, then_keys, {})) if then_keys else arm


def _sharing_runs(arm: Arm, arms: Mapping[str, Arm]) -> Arm:
    def pretraining(arm: Arm) -> Any:
        return arm.flat, arm.trunk, {key: start for key, start in arm.tune.items() if key in arm.flat}

    if arm.trunk and (owner := arms[arm.trunk].pretrained_by):  # The trunk's checkpoints are there.
        arm = dataclasses.replace(arm, trunk=owner)
    first_alike = next(other for other in arms.values() if pretraining(other) == pretraining(arm))
    if not arm.recipe or first_alike.name == arm.name:
        return arm
    return dataclasses.replace(arm, pretrained_by=first_alike.name)


def _tuned_keys(arm: Arm, key: str) -> list[str]:
    """What a key of `tune` means for the arm: itself, or `then.NAME.KEY` for each fine-tuning that it applies to."""
    if key in arm.flat:
        return [key]
    if arm.recipe and not key.startswith("then."):
        return []
    key = key.removeprefix("then.")  # With nothing to pretrain, a config key is the fine-tuning's.
    keys = []
    for step in arm.then:
        prefix = f"{steps.name_of(step)}."
        if isinstance(step, Finetune) and key.removeprefix(prefix) in steps.config_of(step):
            keys.append(f"then.{prefix}{key.removeprefix(prefix)}")
    return keys


def _tune_of(experiment: Experiment, variant: Variant) -> Keys:
    return experiment.tune if variant.tune is None else variant.tune


def _searches(tune: Keys, arm: Arm, chosen_keys: set[str]) -> dict[str, Any]:
    """Pretraining's keys come first. A number that the variant or a flag gives a key is where its search starts."""
    searches = {}
    for key in sorted(tune, key=lambda key: key.startswith("then.")):
        for full_key in _tuned_keys(arm, key):
            start = tune[key]
            if chosen_keys & {key, full_key} and not isinstance(start, list | tuple):
                start = None
            if full_key in arm.flat:
                require(
                    not key.startswith(_DEFINING_THE_LOSS),
                    f"{key} cannot be tuned, since its values give losses that do not compare: put it in `grid`",
                )
                if start is None:
                    start = arm.flat[key]
                    require(isinstance(start, int | float) and start > 0, f"tune cannot start from {key}={start}")
            searches[full_key] = start
    for step in arm.then:
        if isinstance(step, SuiteTask) and "optim.lr" not in step.config:
            searches.setdefault(f"then.{step.name}.optim.lr", None)
    return searches


def with_keys(arm: Arm, keys: Keys) -> Arm:
    """The arm with these tuned values. If they change the cost of a step, its length changes to keep its FLOPs."""
    split = _split_overrides(dict(keys))
    changed = dataclasses.replace(arm, then=steps.resolve(arm.then, split.then, {}) if split.then else arm.then)
    if not split.config:
        return changed
    flat = config.resolve(config.override(arm.flat, split.config)).flat
    changed = budgets.with_cost(dataclasses.replace(changed, flat=flat))
    if math.isclose(changed.flops, arm.flops, rel_tol=0.01):
        return changed
    require(not arm.trunk, f"variant {arm.name}: a branch cannot take tuned values that change the cost of a step")
    length = {"steps": budgets.steps_for_flops(changed, arm.flops)}
    return budgets.with_cost(dataclasses.replace(changed, flat=config.override(flat, length)))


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


def _downstream_steps(experiment: Experiment, variant: Variant) -> Steps:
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


def _has_finetuning(then: Sequence[Step | Benchmark]) -> bool:
    return any(isinstance(step, Finetune | Benchmark) and not suites.is_prompted(step) for step in then)


def only_prompts_existing_models(experiment: Experiment) -> bool:
    """Whether all that the experiment does is to prompt existing models with a suite, which needs no second seed."""
    for variant in experiment.each.values():
        then = steps.as_list(_downstream_steps(experiment, variant))
        if _is_pretrained(experiment, variant) or not all(map(suites.is_prompted, then)):
            return False
    return True
