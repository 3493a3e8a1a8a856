"""Works out an experiment's runs. Nothing here trains or writes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bertgpt import config
from bertgpt.data.sources import held_out_text
from bertgpt.settings import FREE_KEYS
from bertgpt.study import steps
from bertgpt.study.experiment import Experiment, Finetune, Source, Step, Variant, folder_name
from bertgpt.training import record
from bertgpt.training.job import Job
from bertgpt.utils import console, schema
from bertgpt.utils.errors import naming, require

_SHARED = ("data.tfds_dir", "data.cache")  # What fine-tuning takes from the pretraining's command line.


@dataclass(frozen=True)
class Arm:
    """A variant, with everything settled but the seed."""

    name: str
    then: tuple[Step, ...]
    model: str | None = None
    recipe: record.Recipe | None = None
    flat: schema.Flat = field(default_factory=dict)
    steps: int = 0
    """Where a length in tokens depends on the text, an estimate."""
    flops_per_step: float = 0
    trunk: str | None = None
    first_step: int = 0

    @property
    def flops(self) -> float:
        """Of pretraining."""
        return (self.steps - self.first_step) * self.flops_per_step

    def describe(self) -> dict[str, Any]:
        """All that decides its results, for `sweep.json`."""
        keys = {key: value for key, value in self.flat.items() if not key.startswith((*FREE_KEYS, "seed"))}
        then = schema.flatten({f"then.{steps.name_of(step)}": steps.describe(step) for step in self.then})
        return {**keys, **then, "model": self.model, "branch": self.trunk}


@dataclass(frozen=True)
class Trial:
    arm: Arm
    seed: int
    root: Path

    @property
    def path(self) -> Path:
        return trial_path(self.root, self.arm.name, self.seed)

    @property
    def config(self) -> config.Resolved:
        trunk = self.arm.trunk and f"{trial_path(self.root, self.arm.trunk, self.seed)}@{self.arm.first_step}"
        return config.resolve(
            config.override(self.arm.flat, {"seed": self.seed} | ({"branch": trunk} if trunk else {}))
        )  # type: ignore[operator]

    def held_out(self) -> Iterator[str]:
        require(self.arm.recipe, f"{self.arm.name} is not pretrained here, so it has no validation text")
        return held_out_text(self.config.settings.data)


def trial_path(root: Path, variant: str, seed: int) -> Path:
    return root / folder_name(variant) / f"seed-{seed}"


def arms(source: Source, overrides: schema.Flat, recipes: Mapping[str, schema.Flat]) -> list[Arm]:
    """`overrides` are the command line's. `recipes` are the built-in configs' values, as this sweep first saw them."""
    experiment = source.experiment
    asked = {key.removeprefix("then."): value for key, value in overrides.items() if key.startswith("then.")}
    keys = {key: value for key, value in overrides.items() if not key.startswith("then.")}
    require("seed" not in keys, "a sweep sets each run's seed: choose how many with --seeds")
    for key in asked:
        require(".config." not in f".{key}", f"write --then.{key} as --then.{key.replace('config.', '', 1)}")
    found = {}
    for name, variant in experiment.each.items():
        with naming(f"variant {name}"):
            found[name] = _arm(source, name, variant, keys, asked, recipes)
    for key in asked:
        require(
            any(steps.takes(step, key) for arm in found.values() for step in arm.then),
            f"no step of this experiment takes --then.{key}",
        )
    baseline = found[experiment.baseline or next(iter(found))]
    found = {name: _budgeted(experiment, arm, baseline) for name, arm in found.items()}
    for name, variant in experiment.each.items():
        if variant.branch:
            found[name], found[variant.branch] = _branched(found[name], found[variant.branch])
    return list(found.values())


def _arm(
    source: Source,
    name: str,
    variant: Variant,
    keys: schema.Flat,
    asked: schema.Flat,
    recipes: Mapping[str, schema.Flat],
) -> Arm:
    experiment = source.experiment
    base = None if variant.model else variant.base or experiment.base
    then = experiment.then if variant.then is None else variant.then
    if not base:
        common = {**experiment.config, **keys}
        if any(
            (v.base or experiment.base) and not v.model for v in experiment.each.values()
        ):  # Then they are pretraining's.
            common = {key: value for key, value in common.items() if key in _SHARED}
        settled = steps.settle(then, asked, {**common, **variant.config})
        unused = [*variant.config, *(common.keys() - {*_SHARED})]
        if unused and not any(isinstance(step, Finetune) for step in settled):
            tuned = any(
                isinstance(step, Finetune)
                for v in experiment.each.values()
                for step in steps.listed(v.then or experiment.then)
            )
            require(
                tuned and not variant.config,
                f"nothing is trained, so {unused[0]} would do nothing: give Evaluate options",
            )
        require(settled, "a model that is not trained needs something to be done with it: set `then`")
        return Arm(name, settled, variant.model or experiment.model)
    if source.file and (source.file.parent / base.partition(":")[0]).is_file():  # Beside the experiment's file.
        base = str(source.file.parent / base)
    file = config.user_file(base)
    values = flat = recipes[base] if base in recipes and not file else config.to_flat(config.get_config(base))
    for key in keys.keys() & variant.config.keys():
        console.say_once(f"warning: --config.{key} does not apply to the variants that set {key} themselves")
    for layer in (experiment.config, keys, variant.config):
        flat = config.override(flat, schema.flatten(layer))
    resolved = config.resolve(flat)
    shared = {key: resolved.flat[key] for key in _SHARED if resolved.flat[key]}
    return _measured(
        Arm(name, steps.settle(then, asked, shared), None, record.Recipe(base, values, file), resolved.flat)
    )


def _job(arm: Arm) -> Job:
    return Job(config.resolve(arm.flat)).without_bucket()


def _tokens_per_step(job: Job) -> int:
    return job.data.dummy_batch().tokens * job.settings.batch_size


def _measured(arm: Arm) -> Arm:
    job = _job(arm)
    settings = job.settings
    count = math.ceil(settings.tokens / _tokens_per_step(job)) if settings.tokens else job.steps
    return dataclasses.replace(
        arm, steps=count, flops_per_step=job.model.flops_per_token * settings.batch_size * settings.seq_len
    )


def _budgeted(experiment: Experiment, arm: Arm, baseline: Arm) -> Arm:
    variant = experiment.each[arm.name]
    sets_own = variant.config.keys() & {*config.LENGTH_KEYS} or not (experiment.equal and baseline.recipe)
    if not arm.recipe or (sets_own and variant.length == 1):
        return arm
    if sets_own or (experiment.equal == "steps" and not baseline.flat["tokens"]):
        key, amount = "steps", float((arm if sets_own else baseline).steps)
    elif experiment.equal != "flops":
        key, amount = "tokens", baseline.flat["tokens"] or baseline.steps * _tokens_per_step(_job(baseline))
    else:
        key, amount = "steps", baseline.flops / arm.flops_per_step
    return _measured(
        dataclasses.replace(arm, flat=config.override(arm.flat, {key: max(1, round(amount * variant.length))}))
    )


def _branched(arm: Arm, trunk: Arm) -> tuple[Arm, Arm]:
    """The branch, and the trunk, which now keeps the checkpoint that the branch starts from."""

    def cool_down(arm: Arm) -> int:
        decay = arm.flat["optim.decay"]
        return int(arm.steps - (decay if decay >= 1 else round(decay * arm.steps)))

    usable = all(each.flat.get("optim.schedule") == "wsd" and not each.flat["tokens"] for each in (arm, trunk))
    require(usable, f"variant {arm.name}: a branch and its trunk need optim.schedule=wsd, and a length in steps")
    first = cool_down(arm)
    require(
        0 < first <= cool_down(trunk),
        f"variant {arm.name}: it must be shorter than {trunk.name}, and longer than its cool-down",
    )
    kept = {"checkpoint.keep_steps": sorted({first, *trunk.flat["checkpoint.keep_steps"]})}
    return dataclasses.replace(arm, trunk=trunk.name, first_step=first), dataclasses.replace(
        trunk, flat=trunk.flat | kept
    )


def trials(all_arms: list[Arm], seeds: int, root: Path, shard: tuple[int, int] = (0, 1)) -> list[Trial]:
    """Seed by seed, so that an unfinished sweep has whole pairs. A branch goes to the same shard as its trunk."""
    roots: dict[str, str] = {}
    for arm in all_arms:
        roots[arm.name] = roots[arm.trunk] if arm.trunk else arm.name
    groups = list(dict.fromkeys(roots.values()))
    index, count = shard
    return [
        Trial(arm, seed, root)
        for seed in range(seeds)
        for arm in all_arms
        if (seed * len(groups) + groups.index(roots[arm.name])) % count == index % count
    ]
