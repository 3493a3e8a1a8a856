"""Runs a sweep: plans its arms, checks them against the workdir, writes the manifest, and runs the trials."""

import contextlib
import dataclasses
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax

from bertgpt import config
from bertgpt.checkpoints import formats, runs
from bertgpt.checkpoints.hf.files import Files
from bertgpt.data import hub
from bertgpt.devices import hosts
from bertgpt.evaluate import during_training
from bertgpt.study import manifest, results, running, steps, trials, verdicts
from bertgpt.study.arm import Arm
from bertgpt.study.experiment import MOST_SEEDS, Source, Step, Variant
from bertgpt.study.significance import Until
from bertgpt.study.suites import SuiteEvaluation, SuiteStep
from bertgpt.study.trials import Shard, Trial
from bertgpt.study.tuning import Tuner
from bertgpt.training import setup
from bertgpt.utils import console, records, schema, storage, usercode
from bertgpt.utils.errors import Diverged, Failed, Fatal, UserError, as_text, is_launched, naming, require

_DEFAULT_MOST_SEEDS = 8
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

    for arm in arms:
        if arm.trunk and arm.name not in recorded_variants:
            _check_branch_point(arm, arm.trunk, root)
    for name, file in _by_name(user_files(source, arms)).items():
        recorded = earlier["code"].get(name)
        require(
            allow_code_change or recorded is None or usercode.has_digest(file, recorded),
            f"{file} has changed since {root} began, or a module that it imports has (the copies are in code/): "
            "pass --allow-code-change to resume",
        )
    for arm in begun:
        changes = _changes(recorded_variants[arm.name], manifest.as_stored(arm.describe()))
        listing = ", ".join(changes[:_MAX_CHANGES_SHOWN])
        require(not changes, f"{root} holds a different sweep: in variant {arm.name}, {listing}. Use a new workdir")
        _check_same_checkpoint(arm, root)


def _check_branch_point(arm: Arm, trunk: str, root: Path) -> None:
    """A trunk keeps only the checkpoints of the cool-downs that it had when it ran."""
    saved_steps = runs.saved_steps(runs.Run(trials.trial_path(root, trunk, seed=0)).checkpoints)
    require(
        arm.first_step in saved_steps or arm.first_step > max(saved_steps, default=0),
        f"{arm.name} would branch at step {arm.first_step} of {trunk}, which has not kept that checkpoint: "
        "leave it out, or use a new workdir",
    )


def _check_same_checkpoint(arm: Arm, root: Path) -> None:
    """A run that has trained on since it was scored has the same name, and its old scores would pass for new."""
    if not arm.model or not formats.is_run(arm.model):
        return
    scored_step = latest_step = None
    with contextlib.suppress(UserError):  # The scores may outlive the run.
        result = manifest.read_result(trials.trial_path(root, arm.name, seed=0)) or {}
        scored_step = result.get("model_step")
        latest_step = formats.find_model(arm.model, arm.code).step if scored_step else None
    require(
        latest_step in (None, scored_step),
        f"{root} has the scores of {arm.name} at step {scored_step}, and it is now at {latest_step}: use a new workdir",
    )


def _by_name(files: list[Path]) -> dict[str, Path]:
    """A file whose name is taken goes by its folder's too."""
    named: dict[str, Path] = {}
    for file in files:
        named[f"{file.parent.name}-{file.name}" if file.name in named else file.name] = file
    return named


def _has_begun(root: Path, variant: str, seeds: int) -> bool:
    paths = [trials.tuning_path(root, variant), *(trials.trial_path(root, variant, seed) for seed in range(seeds))]
    return not all(map(storage.is_vacant, paths))


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A config key that the record lacks is no change, but a new downstream step or search is one."""
    changes = []
    for key in new | old:
        is_compared = key in old or key.startswith(("then.", "tune.", "pretrained_by", "tuned_by"))
        if is_compared and not config.has_same_value(key, old.get(key), new.get(key)):
            changes.append(f"{key} (was {old.get(key)}, now {new.get(key)})")
    return changes


def check_data(arms: list[Arm]) -> None:
    """Opens each corpus and each downstream step's files, and tries each layer, to refuse a bad one before training."""
    by_corpus = {repr([arm.flat["data.train"], arm.flat["data.valid"]]): arm for arm in arms if arm.recipe}
    for arm in by_corpus.values():
        arm.job.data.check()
    for arm in arms:
        is_prompted = any(isinstance(step, SuiteEvaluation) for step in arm.then)
        if is_prompted and (arm.model or arm.recipe):
            arch = formats.find_model(arm.model, arm.code).arch if arm.model else arm.job.model.arch
            with naming(arm.name):
                steps.check_promptable(arch)
        elif arm.model and not arm.model.startswith("hf:"):
            formats.find_model(arm.model, arm.code)
        if arm.recipe and not arm.trunk:
            with naming(f"variant {arm.name}"):
                setup.check_layers(arm.job)
                during_training.check_files(arm.job.data.evaluations)
    for step in _distinct_steps(arms):
        try:
            steps.check(step, read_data=True)
        except UserError as error:
            name = steps.name_of(step)
            advice = f"For other data, pass --then.{name}.train=FILE --then.{name}.valid=FILE"
            if isinstance(step, SuiteStep):
                advice = "A sweep's --then.data=DIR names a folder of tasks, and --then.tasks=A,B chooses among them"
            raise UserError(f"{error}. {advice}") from None


class Seeds(NamedTuple):
    """The flags that say how many seeds a sweep runs."""

    seeds: int | None
    until: float | None
    max_seeds: int | None


def plan_seeds(source: Source, asked: Seeds, earlier: dict[str, Any]) -> tuple[int, Until | None]:
    """The seeds that each variant starts with, and the design by which more are added, if any."""
    if trials.only_prompts_existing_models(source.experiment):
        require(not asked.until, "--until has no seeds to add: nothing is trained, so the test is over the examples")
        if asked.seeds not in (None, 1):
            console.say_once("warning: --seeds does not apply: nothing is trained, so each model is scored once")
        return 1, None
    seeds = asked.seeds or source.experiment.seeds
    if not asked.until:
        return seeds, None
    until = plan_looks(source, asked.until, seeds, asked.max_seeds, earlier)
    return until.looks[0], until


def plan_looks(source: Source, margin: float, seeds: int, most_seeds: int | None, earlier: dict[str, Any]) -> Until:
    """The design that `--until` and `--max-seeds` ask for. `earlier` is the manifest, if the sweep has begun."""
    seeds = max(seeds, earlier.get("seeds", 0))
    earlier_plan = manifest.until(earlier)
    if earlier_plan and not most_seeds and earlier_plan.looks[-1] >= seeds:
        most_seeds = earlier_plan.looks[-1]
    require(source.experiment.verdicts, "--until has nothing to decide: this experiment has verdicts=False")
    require(seeds >= 2, "--until must start from 2 seeds or more: pass --seeds 3")
    most_seeds = most_seeds or max(_DEFAULT_MOST_SEEDS, 2 * seeds)
    require(most_seeds >= seeds, f"--max-seeds is {most_seeds}, but the sweep starts with {seeds} seeds")
    return Until.planned(margin, seeds, min(most_seeds, MOST_SEEDS))


def write_manifest(
    source: Source, arms: list[Arm], seeds: int, until: Until | None, root: Path, unfinished: list[Arm]
) -> None:
    """Writes `sweep.json`, and copies the user's files to `code/`. It pins the hub models of the `unfinished` arms."""
    experiment = source.experiment
    variants = experiment.each
    earlier = manifest.read(root)
    files = _by_name(user_files(source, arms))
    model_commits = _hub_model_commits(unfinished) | manifest.hub_model_commits(earlier)
    storage.make_directory(root, "choose another workdir")

    earlier_plan = manifest.until(earlier)
    if not until and earlier_plan and seeds <= earlier_plan.looks[-1]:  # Seeds that a plan added are judged by it.
        until = earlier_plan
    baseline = experiment.baseline_of()
    built_in_recipes = [arm.recipe for arm in arms if arm.recipe and not arm.recipe.file]
    record = {
        "experiment": source.name,
        "question": source.question,
        "baseline": baseline if experiment.verdicts else None,
        "metrics": experiment.metrics,
        "lower_is_better": experiment.lower_is_better,
        "declared_metrics": [manifest.as_stored(vars(metric)) for metric in experiment.declared_metrics],
        "seeds": max(seeds, earlier.get("seeds", 0)),
        "until": until._asdict() if until else None,
        "added_seeds": earlier.get("added_seeds", {}),
        "variants": {arm.name: manifest.as_stored(arm.describe()) for arm in arms},
        "removed": {name: keys for name, keys in manifest.all_variants(earlier).items() if name not in variants},
        "against": {name: variant.against for name, variant in variants.items() if variant.against},
        "published": {name: variant.published for name, variant in variants.items() if variant.published is not None},
        "tags": {name: _tags(variant) for name, variant in variants.items()},
        "recipes": earlier.get("recipes", {})
        | {recipe.name: schema.nest(recipe.values) for recipe in built_in_recipes},
        "code": {name: usercode.digest(file) for name, file in files.items()},
        "hub_commits": _hub_commits(arms) | manifest.hub_commits(earlier),
        "hub_model_commits": model_commits,
    }
    records.write(root / manifest.MANIFEST, manifest.FORMAT, record)
    for name, content in usercode.copies(files).items():
        _copy_code(root / "code" / name, content)


def _hub_commits(arms: list[Arm]) -> dict[str, str]:
    names = [name for arm in arms for name in arm.data_names if name.startswith(hub.PREFIX)]
    return {hub.whole_set(name): hub.commit(name) for name in names}


def _hub_model_commits(arms: list[Arm]) -> dict[str, str]:
    names = {name for arm in arms for name in arm.model_names if name.startswith(hub.PREFIX)}
    commits = {}
    for name in sorted(names):
        with naming(name):
            commits[name] = Files(name).commit
    return commits


def _tags(variant: Variant) -> dict[str, Any]:
    """What a report shows beside the settings of its pretraining."""
    then_keys = {key: value for key, value in variant.config.items() if key.startswith("then.")}
    return manifest.as_stored(then_keys) | dict(variant.tags)


def _copy_code(copy: Path, content: bytes) -> None:
    """A file that has changed goes beside its first copy, under a name that starts with its digest."""
    if storage.read(copy) not in (None, content):
        copy = copy.with_name(f"{storage.fingerprint(content)[:8]}-{copy.name}")
    storage.write_whole(copy, content)


def trials_of(arms: list[Arm], record: dict[str, Any], seeds: int, root: Path, shard: Shard) -> list[Trial]:
    """The shard's trials: `seeds` of each arm, and those that `--until` has added to the manifest `record`."""
    added = record.get("added_seeds") or {}
    counts = {arm.name: max(seeds, added.get(arm.name, 0)) for arm in arms}
    for arm in reversed(arms):
        if arm.trunk:
            counts[arm.trunk] = max(counts[arm.trunk], counts[arm.name])
    return trials.make_trials(arms, counts, root, shard)


def seeds_wanted(root: Path) -> dict[str, int]:
    """The variants that need more seeds for a comparison that is still open, with how many in all."""
    sweep = results.read_sweep(root, "")
    wanted = verdicts.seeds_wanted(sweep.comparison.rows)
    return {name: count for name, count in wanted.items() if count > manifest.seeds_of(sweep.record, name)}


def _add_seeds(root: Path) -> bool:
    """Writes the seeds that are wanted into the manifest, and returns whether there are any."""
    wanted = seeds_wanted(root)
    if wanted:
        record = manifest.read(root)
        record["added_seeds"] = (record.get("added_seeds") or {}) | wanted
        records.write(root / manifest.MANIFEST, manifest.FORMAT, record)
    return bool(wanted)


@dataclass
class Runner:
    """Runs a sweep whose manifest is written, carrying on past failures."""

    arms: list[Arm]
    root: Path
    allow_code_change: bool
    failures: dict[str, str] = field(default_factory=dict)
    """The error message of each trial that failed."""
    seen: set[Path] = field(default_factory=set)
    _metric_is_checked: bool = False
    _retry_may_help: bool = False

    def run(self, seeds: int, shard: Shard, adds_seeds: bool) -> None:
        tuner = Tuner(self.arms, self.root, self.allow_code_change)
        while True:
            planned = trials_of(self.arms, manifest.read(self.root), seeds, self.root, shard)
            for number, trial in enumerate(planned, 1):
                if trial.path not in self.seen and not running.is_finished(trial):
                    self._attempt(trial, tuner, f"[{number}/{len(planned)}]")
                self.seen.add(trial.path)
            if not adds_seeds or not hosts.broadcast(hosts.is_first() and _add_seeds(self.root)):
                return
            console.say("\nAdding seeds to the comparisons that are still open.")

    def raise_failures(self) -> None:
        if self.failures:
            summary = f"{len(self.failures)} of {len(self.seen)} runs failed ({'; '.join(self.failures)})"
            kind = Failed if self._retry_may_help else Fatal
            first_cause = next(iter(self.failures.values()))
            raise kind(f"{summary}, and the same command would try them again. The first one's error: {first_cause}")

    def _attempt(self, trial: Trial, tuner: Tuner, position: str) -> None:
        title = f"{trial.arm.name}, seed {trial.seed}"
        try:
            if is_launched() and not self.allow_code_change and running.has_diverged(trial):
                raise Diverged("it diverged before, and would again")
            with storage.blaming_outages():
                tuned = dataclasses.replace(trial, arm=tuner.tuned(trial.arm))
                console.say(f"\n{position} {title}")
                running.run(tuned, self.allow_code_change)
        except Exception as error:
            # Only a divergence is sure to have reached every host at the same point.
            if jax.process_count() > 1 and not isinstance(error, Diverged):
                raise
            if not isinstance(error, UserError | Failed):
                traceback.print_exc()
            if not isinstance(error, UserError | Fatal):
                self._retry_may_help = True
            self.failures[title] = as_text(error)
            console.warn(f"{title} failed: {self.failures[title]}")
            if hosts.is_first():
                storage.write_whole(trial.path / manifest.FAILURE, self.failures[title].encode(errors="replace"))
            return
        if hosts.is_first() and not self._metric_is_checked:
            _warn_of_unknown_metric(self.root)
            self._metric_is_checked = True


def _warn_of_unknown_metric(root: Path) -> None:
    """Reports a misspelt metric after the first trial, so that the user need not wait for the last."""
    try:
        results.check_primary_metric(results.read_sweep(root, ""))
    except UserError as error:
        console.warn(f"so far, {error}")
