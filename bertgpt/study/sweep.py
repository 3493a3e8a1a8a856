"""Checks an experiment against the sweep in its workdir, and runs its trials."""

import functools
import json
import time
import traceback
from pathlib import Path
from typing import Any

import jax

from bertgpt import config, tasks
from bertgpt.checkpoints import formats, runs
from bertgpt.devices import hosts
from bertgpt.pretrained import load
from bertgpt.study import manifest, results, steps, trials
from bertgpt.study.experiment import Source
from bertgpt.study.trials import Arm, Trial
from bertgpt.training import loop, metrics
from bertgpt.training.job import Job
from bertgpt.utils import console, records, schema, storage
from bertgpt.utils.errors import Diverged, Failed, UserError, as_text, require


def plan(source: Source, overrides: schema.Flat, root: Path | None) -> list[Arm]:
    """With the built-in recipes as the sweep in `root` first saw them."""
    recorded = manifest.read(root).get("recipes", {}) if root else {}
    recipes = {name: config.stored(schema.flatten(values), root) for name, values in recorded.items() if root}
    arms = trials.arms(source, overrides, recipes)
    for step in _distinct_steps(arms):
        steps.check(step, read=False)
    return arms


def _distinct_steps(arms: list[Arm]) -> list[Any]:
    return list({repr(step): step for arm in arms for step in arm.then}.values())


def user_files(source: Source, arms: list[Arm]) -> list[Path]:
    configs = (arm.recipe.file for arm in arms if arm.recipe)
    named = [source.file, *configs, *(tasks.file_of(arm.flat["task.name"]) for arm in arms if arm.recipe)]
    return list(dict.fromkeys(filter(None, named)))


def check_resume(source: Source, arms: list[Arm], root: Path, allow_code_change: bool) -> None:
    """Variants and seeds may be added. One that has begun may not change."""
    runs.check_workdir(root)
    earlier = manifest.read(root)
    require(
        earlier or storage.is_vacant(root), f"the workdir {root} is not empty and holds no sweep: name a new folder"
    )
    known = manifest.ever_planned(earlier)
    begun = [arm for arm in arms if arm.name in known and _has_begun(root, arm.name, earlier)]
    for file in user_files(source, arms) if begun else ():
        now = storage.digest(file)
        advice = "(its copy is in code/): pass --allow-code-change to go on"
        require(
            allow_code_change or earlier["code"].get(file.name, now) == now,
            f"{file} has changed since {root} began {advice}",
        )
    for arm in begun:
        old, new = known[arm.name], json.loads(metrics.to_json(arm.describe()))
        keys = [key for key in new | old if old.get(key) != new.get(key) and (key in old or key.startswith("then."))]
        changes = ", ".join(f"{key} (was {old.get(key)}, now {new.get(key)})" for key in keys[:4])
        require(not keys, f"{root} holds a different sweep: in variant {arm.name}, {changes}. Use a new workdir")


def _has_begun(root: Path, variant: str, record: dict[str, Any]) -> bool:
    return not all(storage.is_vacant(trials.trial_path(root, variant, seed)) for seed in range(record["seeds"]))


def check_data(arms: list[Arm]) -> None:
    by_text = {repr([arm.flat["data.train"], arm.flat["data.valid"]]): arm for arm in arms if arm.recipe}
    for arm in by_text.values():
        Job(config.resolve(arm.flat)).data.check()
    for step in _distinct_steps(arms):
        try:
            steps.check(step, read=True)
        except UserError as error:
            name = steps.name_of(step)
            raise UserError(
                f"{error}. For other data, pass --then.{name}.train=FILE --then.{name}.valid=FILE"
            ) from None


def write(source: Source, arms: list[Arm], seeds: int, root: Path) -> None:
    experiment, earlier, files = source.experiment, manifest.read(root), user_files(source, arms)
    storage.make_directory(root, "choose another workdir")
    recipes = {arm.recipe.name: schema.nest(arm.recipe.values) for arm in arms if arm.recipe and not arm.recipe.file}
    record = {
        "experiment": source.name,
        "question": source.question,
        "baseline": (experiment.baseline or arms[0].name) if experiment.verdicts else None,
        "metrics": experiment.metrics,
        "lower_is_better": experiment.lower_is_better,
        "seeds": max(seeds, earlier.get("seeds", 0)),
        "variants": {arm.name: json.loads(metrics.to_json(arm.describe())) for arm in arms},
        "removed": {name: keys for name, keys in manifest.ever_planned(earlier).items() if name not in experiment.each},
        "against": {name: variant.against for name, variant in experiment.each.items() if variant.against},
        "tags": {name: dict(variant.tags) for name, variant in experiment.each.items()},
        "recipes": earlier.get("recipes", {}) | recipes,
        "code": {file.name: storage.digest(file) for file in files},
    }
    records.write(root / manifest.RECORD, manifest.FORMAT, record)
    for file in files:  # Code that has changed goes beside the original.
        copy = root / "code" / file.name
        changed = storage.read(copy) not in (None, file.read_bytes())
        storage.write_whole(
            copy.with_name(f"{storage.digest(file)[:8]}-{file.name}") if changed else copy, file.read_bytes()
        )


def run(chosen: list[Trial], allow_code_change: bool) -> dict[str, str]:
    """Does those that are not finished, and returns why each that failed did."""
    failures, checked = {}, False
    for number, trial in enumerate(chosen, 1):
        title = f"{trial.arm.name}, seed {trial.seed}"
        if hosts.announce(storage.exists(trial.path / manifest.RESULT)):
            continue
        console.say(f"\n[{number}/{len(chosen)}] {title}")
        try:
            _run_one(trial, allow_code_change)
        except Exception as error:
            # Only a divergence is sure to have reached every host at the same point.
            if jax.process_count() > 1 and not isinstance(error, Diverged):
                raise
            if not isinstance(error, UserError | Failed):
                traceback.print_exc()
            failures[title] = as_text(error)
            console.warn(f"{title} failed: {failures[title]}")
            if hosts.is_first():
                storage.write_whole(trial.path / manifest.FAILURE, failures[title].encode(errors="replace"))
        if not checked and title not in failures and hosts.is_first():  # So a typing error does not wait for the end.
            checked = True
            try:
                results.check_metric(results.read_sweep(trial.root, ""))
            except UserError as error:
                console.warn(f"so far, {error}")
    return failures


def _run_one(trial: Trial, allow_code_change: bool) -> None:
    arm, began, found = trial.arm, time.monotonic(), {}
    if arm.recipe:
        model = loop.run_job(trial.config, runs.Run(trial.path), arm.recipe, allow_code_change)
        hosts.gather()
        require(not (lost := metrics.lost_end(trial.path, runs.Run(trial.path).record()["steps"])), str(lost))
        found = metrics.read(trial.path)[-1]
    loaded = functools.cache(lambda: load(arm.model) if arm.model else model)
    for step in arm.then:
        values = steps.run(step, arm.model or str(trial.path), loaded, trial)
        found |= {f"{steps.name_of(step)}/{key}": value for key, value in values.items()}
    if hosts.is_first():
        tokenizer = formats.find_tokenizer(arm.model or str(trial.path)).fingerprint
        record = {"metrics": json.loads(metrics.to_json(found)), "seconds": time.monotonic() - began}
        record["steps"] = {steps.name_of(step): steps.basis(step, tokenizer) for step in arm.then}
        records.write(trial.path / manifest.RESULT, manifest.FORMAT, record)
