"""Runs a sweep: plans its arms, checks them against the workdir, writes the manifest, and runs the trials."""

import functools
import json
import time
import traceback
from pathlib import Path
from typing import Any

import jax

from bertgpt import config
from bertgpt.checkpoints import formats, runs
from bertgpt.devices import hosts
from bertgpt.evaluate import during_training
from bertgpt.pretrained import Model, load
from bertgpt.study import manifest, results, steps, trials
from bertgpt.study.experiment import Source, Step
from bertgpt.study.trials import Arm, Trial
from bertgpt.training import loop, metrics, setup
from bertgpt.utils import console, records, schema, storage, usercode
from bertgpt.utils.errors import Diverged, Failed, UserError, as_text, naming, require

_MAX_CHANGES_SHOWN = 4


def plan(source: Source, overrides: schema.Flat, root: Path | None) -> list[Arm]:
    """The experiment's arms. If `root` holds a sweep, the built-in recipes are as that sweep first saw them.

    With no `root`, it reads no bucket.
    """
    recipes = {}
    if root:
        for name, values in manifest.read(root).get("recipes", {}).items():
            recipes[name] = config.stored(schema.flatten(values), root, source.code)
    arms = trials.make_arms(source, overrides, recipes, reads_buckets=root is not None)
    for step in _distinct_steps(arms):
        steps.check(step, read_data=False)
    return arms


def _distinct_steps(arms: list[Arm]) -> list[Step]:
    by_repr = {repr(step): step for arm in arms for step in arm.then}
    return list(by_repr.values())


def user_files(source: Source, arms: list[Arm]) -> list[Path]:
    """The user's own Python files that the sweep runs: the experiment, configs, and the parts that they name."""
    config_files = [arm.recipe.file for arm in arms if arm.recipe]
    part_files = [file for arm in arms for file in arm.code_files]
    files = [file for file in (source.file, *config_files, *part_files) if file]
    return list(dict.fromkeys(files))


def check_resume(source: Source, arms: list[Arm], root: Path, allow_code_change: bool) -> None:
    """Variants and seeds may be added to a sweep, but a variant that has begun may not change."""
    runs.check_workdir(root)
    earlier = manifest.read(root)
    require(
        earlier or storage.is_vacant(root), f"the workdir {root} is not empty and holds no sweep: name a new folder"
    )
    recorded_variants = manifest.all_variants(earlier)
    begun = [arm for arm in arms if arm.name in recorded_variants and _has_begun(root, arm.name, earlier["seeds"])]
    if not begun:
        return

    for name, file in _by_name(user_files(source, arms)).items():
        recorded = earlier["code"].get(name)
        require(
            allow_code_change or recorded is None or usercode.has_digest(file, recorded),
            f"{file} has changed since {root} began, or a module that it imports has (the copies are in code/): "
            "pass --allow-code-change to resume",
        )
    for arm in begun:
        changes = _changes(recorded_variants[arm.name], _as_stored(arm.describe()))
        listing = ", ".join(changes[:_MAX_CHANGES_SHOWN])
        require(not changes, f"{root} holds a different sweep: in variant {arm.name}, {listing}. Use a new workdir")


def _by_name(files: list[Path]) -> dict[str, Path]:
    """A file whose name is taken goes by its folder's too."""
    named: dict[str, Path] = {}
    for file in files:
        named[f"{file.parent.name}-{file.name}" if file.name in named else file.name] = file
    return named


def _has_begun(root: Path, variant: str, seeds: int) -> bool:
    return not all(storage.is_vacant(trials.trial_path(root, variant, seed)) for seed in range(seeds))


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A config key that the record lacks is no change, but a new downstream step is one."""
    changes = []
    for key in new | old:
        is_compared = key in old or key.startswith("then.")
        if is_compared and not config.has_same_value(key, old.get(key), new.get(key)):
            changes.append(f"{key} (was {old.get(key)}, now {new.get(key)})")
    return changes


def _as_stored(values: dict[str, Any]) -> dict[str, Any]:
    """The values as they would be read back from JSON."""
    return json.loads(metrics.to_json(values))


def check_data(arms: list[Arm]) -> None:
    """Opens each corpus and each downstream step's files, and tries each layer, to refuse a bad one before training."""
    by_corpus = {repr([arm.flat["data.train"], arm.flat["data.valid"]]): arm for arm in arms if arm.recipe}
    for arm in by_corpus.values():
        arm.job.data.check()
    for arm in arms:
        if arm.recipe and not arm.trunk:
            with naming(f"variant {arm.name}"):
                setup.check_layers(arm.job)
                during_training.check_files(arm.job.settings.eval.tasks)
    for step in _distinct_steps(arms):
        try:
            steps.check(step, read_data=True)
        except UserError as error:
            name = steps.name_of(step)
            advice = f"For other data, pass --then.{name}.train=FILE --then.{name}.valid=FILE"
            raise UserError(f"{error}. {advice}") from None


def write_manifest(source: Source, arms: list[Arm], seeds: int, root: Path) -> None:
    """Writes `sweep.json`, and copies the user's files to `code/`."""
    experiment = source.experiment
    variants = experiment.each
    earlier = manifest.read(root)
    files = _by_name(user_files(source, arms))
    storage.make_directory(root, "choose another workdir")

    baseline = experiment.baseline or arms[0].name
    built_in_recipes = [arm.recipe for arm in arms if arm.recipe and not arm.recipe.file]
    record = {
        "experiment": source.name,
        "question": source.question,
        "baseline": baseline if experiment.verdicts else None,
        "metrics": experiment.metrics,
        "lower_is_better": experiment.lower_is_better,
        "seeds": max(seeds, earlier.get("seeds", 0)),
        "variants": {arm.name: _as_stored(arm.describe()) for arm in arms},
        "removed": {name: keys for name, keys in manifest.all_variants(earlier).items() if name not in variants},
        "against": {name: variant.against for name, variant in variants.items() if variant.against},
        "tags": {name: dict(variant.tags) for name, variant in variants.items()},
        "recipes": earlier.get("recipes", {})
        | {recipe.name: schema.nest(recipe.values) for recipe in built_in_recipes},
        "code": {name: usercode.digest(file) for name, file in files.items()},
    }
    records.write(root / manifest.MANIFEST, manifest.FORMAT, record)
    for name, content in usercode.copies(files).items():
        _copy_code(root / "code" / name, content)


def _copy_code(copy: Path, content: bytes) -> None:
    """A file that has changed goes beside its first copy, under a name that starts with its digest."""
    if storage.read(copy) not in (None, content):
        copy = copy.with_name(f"{storage.fingerprint(content)[:8]}-{copy.name}")
    storage.write_whole(copy, content)


def run(all_trials: list[Trial], allow_code_change: bool) -> dict[str, str]:
    """Runs the unfinished trials, carrying on past failures. Returns the error message of each trial that failed."""
    failures = {}
    metric_is_checked = False
    for number, trial in enumerate(all_trials, 1):
        is_finished = hosts.broadcast(storage.exists(trial.path / manifest.RESULT))
        if is_finished:
            continue
        title = f"{trial.arm.name}, seed {trial.seed}"
        console.say(f"\n[{number}/{len(all_trials)}] {title}")
        try:
            _run_trial(trial, allow_code_change)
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
            continue
        if hosts.is_first() and not metric_is_checked:
            _warn_of_unknown_metric(trial.root)
            metric_is_checked = True
    return failures


def _warn_of_unknown_metric(root: Path) -> None:
    """Reports a misspelt metric after the first trial, so that the user need not wait for the last."""
    try:
        results.check_primary_metric(results.read_sweep(root, ""))
    except UserError as error:
        console.warn(f"so far, {error}")


def _run_trial(trial: Trial, allow_code_change: bool) -> None:
    """Pretrains if the arm has a recipe, runs the downstream steps, and writes `result.json`."""
    arm = trial.arm
    start_time = time.monotonic()
    scores: dict[str, Any] = {}
    if arm.recipe:
        trial_run = runs.Run(trial.path)
        pretrained = loop.run_job(trial.config, trial_run, arm.recipe, allow_code_change, code=arm.code)
        hosts.gather()
        if problem := metrics.lost_end(trial.path, trial_run.record()["steps"]):
            raise UserError(problem)
        scores = metrics.read(trial.path)[-1]

    @functools.cache
    def load_model() -> Model:
        return load(arm.model, code=arm.code) if arm.model else pretrained

    model_name = arm.model or str(trial.path)
    for step in arm.then:
        for metric, value in steps.run(step, model_name, load_model, trial).items():
            scores[f"{steps.name_of(step)}/{metric}"] = value

    if hosts.is_first():
        tokenizer = formats.find_tokenizer(model_name).fingerprint
        result = {
            "metrics": _as_stored(scores),
            "seconds": time.monotonic() - start_time,
            "steps": {steps.name_of(step): steps.conditions(step, tokenizer) for step in arm.then},
        }
        records.write(trial.path / manifest.RESULT, manifest.FORMAT, result)
