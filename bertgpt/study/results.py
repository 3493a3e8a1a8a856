"""Finds runs and sweeps, reads them back, and judges a sweep's variants."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from scipy import stats

from bertgpt.study import grids, manifest, suites, verdicts
from bertgpt.study.comparable import mixed_precision_notes, mixed_seed_notes, why_not_comparable
from bertgpt.study.entries import Entry, full_metric_name, is_named
from bertgpt.study.transfer_findings import Findings
from bertgpt.study.trials import TUNING_SEED, trial_path, tuning_path
from bertgpt.utils import console, editions, records, storage
from bertgpt.utils import metric as declarations
from bertgpt.utils.errors import UserError, require
from bertgpt.utils.metric import Metric

_MAX_SEARCH_DEPTH = 4  # Folders below the one that the user names.


class Comparison(NamedTuple):
    """The outcome of a sweep's significance tests."""

    rows: list[verdicts.Row]  # One for each metric and variant.
    notes: list[str]


class TuningCost(NamedTuple):
    runs: int
    flops: float
    seconds: float

    def __str__(self) -> str:
        return f"Tuning took {self.runs} runs, {self.flops:.3g} FLOPs and {self.seconds / 60:.1f} minutes."


@dataclass
class Sweep:
    name: str
    root: Path
    record: dict[str, Any]  # Its manifest.
    entries: list[Entry]
    tunings: dict[str, dict[str, Any]]  # The `tuning.json` of each variant that has been tuned.

    @property
    def finished(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.result]

    @property
    def primary_metric(self) -> str:
        """The experiment's first metric, as the user wrote it."""
        return self.record["metrics"][0]

    @functools.cached_property
    def comparison(self) -> Comparison:
        return _compare_variants(self)

    @functools.cached_property
    def tuning_cost(self) -> TuningCost:
        folders = [tuning_path(self.root, variant) for variant in self.tunings]
        candidates = [(folder, name) for folder in folders for name in storage.names(folder) if name != manifest.TUNING]
        trials = [Entry(name, trial_path(folder, name, TUNING_SEED)) for folder, name in candidates]
        finetunings = [
            Entry(name, trial.path / "then" / name) for trial in trials for name in storage.names(trial.path / "then")
        ]
        flops = sum(run.history[-1].get("flops") or 0 for run in (*trials, *finetunings) if run.history)
        seconds = sum(trial.result["seconds"] for trial in trials if trial.result)
        return TuningCost(len(trials), flops, seconds)

    def grid(self) -> grids.Grid:
        return grids.of_verdicts(self.comparison.rows, self.record["baseline"], self.comparison.notes)

    def summary(self, variant: str, metric: str) -> verdicts.Row:
        """The variant's mean and interval for any metric, with no test."""
        samples = {variant: _sample(self, variant, metric)}
        (row,) = verdicts.judge([verdicts.Measured(self.metric(metric), samples, controls={})])
        return row

    def metric(self, name: str) -> Metric:
        return declared_metric(self.record, name) or declarations.of(name)


def declared_metric(record: dict[str, Any], name: str) -> Metric | None:
    """The metric of this full name, if the sweep's manifest declares it or it is a standard one."""
    declared = declarations.standard(name)
    for own in manifest.declared_metrics(record):
        if is_named(name, own.name):
            declared = dataclasses.replace(own, name=name)
    if record["lower_is_better"] is not None and is_named(name, record["metrics"][0]):
        declared = dataclasses.replace(declared or declarations.of(name), lower_is_better=record["lower_is_better"])
    return declared


def read_sweep(root: Path, name: str) -> Sweep:
    record = manifest.read(root)
    entries = []
    tunings = {}
    for variant, described in record["variants"].items():
        tags = record["tags"][variant]
        if tuning := manifest.read_tuning(tuning_path(root, variant)):
            tunings[variant] = tuning
            tags = tags | {key: value for key, value in tuning["chosen"].items() if key.startswith("then.")}
        owner = described.get("pretrained_by")
        downstream = {key: value for key, value in described.items() if key == "model" or key.startswith("then.")}
        for seed in range(manifest.seeds_of(record, variant)):
            path = trial_path(root, variant, seed)
            shared_run = trial_path(root, str(owner), seed) if owner else None
            entries.append(
                Entry(f"{name}/{path.parent.name}/{path.name}", path, variant, seed, tags, shared_run, downstream)
            )
    return Sweep(name, root, record, entries, tunings)


def gather(folders: Sequence[str]) -> tuple[list[Entry], list[Sweep]]:
    """The runs that have begun at or below the folders, and the sweeps there."""
    by_path: dict[Path, Entry] = {}
    sweeps = []
    for folder in folders:
        path = storage.to_path(folder)
        require(storage.exists(path), f"{folder}: no such directory")
        items = list(_walk(path, folder.rstrip("/"), depth=0))
        require(items, f"{folder} holds no run and no sweep")
        for item in items:
            if isinstance(item, Sweep):
                sweeps.append(item)
                by_path.update({entry.path: entry for entry in item.entries})
            else:
                by_path[item.path] = item
    begun = [entry for entry in by_path.values() if entry.record or entry.state != "unfinished"]
    if begun and all(entry.damage for entry in begun):
        raise records.Damaged(begun[0].damage)
    return begun, sweeps


def _walk(path: Path, name: str, depth: int) -> Iterator[Entry | Sweep]:
    children = storage.names(path) if path.is_dir() else []
    if manifest.MANIFEST in children:
        try:
            yield read_sweep(path, name)
        except records.Damaged as error:
            if depth == 0:
                raise
            console.warn(f"leaving out {name}: {error}")
    elif "run.json" in children:
        yield Entry(name, path)
    elif depth < _MAX_SEARCH_DEPTH:
        for child in children:
            if not child.startswith("."):
                yield from _walk(path / child, f"{name}/{child}", depth + 1)


def check_primary_metric(sweep: Sweep) -> None:
    """Refuses a sweep whose finished trials lack its primary metric."""
    try:
        full_metric_name(sweep.primary_metric, sweep.finished)
    except UserError as error:
        raise UserError(f"{error}. Correct `metric` and pass --allow-code-change: no run will be repeated") from None


def _compare_variants(sweep: Sweep) -> Comparison:
    finished = sweep.finished
    metric_names, notes = _full_metric_names(sweep)
    measured = []
    for name in metric_names:
        controls, reasons = _controls(sweep, name)
        samples = {variant: _sample(sweep, variant, name) for variant in sweep.record["variants"]}
        measured.append(verdicts.Measured(sweep.metric(name), samples, controls))
        notes += reasons
        notes += mixed_seed_notes(name, finished)
        if controls and finished and not declared_metric(sweep.record, name):
            direction = "lower" if sweep.metric(name).lower_is_better else "higher"
            notes.append(f"{name} declares no direction, so {direction} is taken to be better: give it as a Metric.")

    rows = verdicts.judge(measured, manifest.until(sweep.record))
    primary_metric = metric_names[0]
    rows = [row for row in rows if row["seeds"] or row["metric"] == primary_metric]
    for row in rows:
        tuning = sweep.tunings.get(row["variant"], {})
        row["tuned"] = tuning.get("chosen", {})
        row["tuned_at_edge"] = any(search["at_edge"] for search in tuning.get("searches", ()))

    published = sweep.record.get("published") or {}
    for row in rows:
        if row["metric"] == primary_metric and row["variant"] in published:
            row["published"] = published[row["variant"]]
    if (agreement := rank_agreement(rows)) is not None:
        notes.append(f"Rank agreement with the published scores (Spearman): {agreement:.2f}.")

    notes += _suite_notes(sweep, metric_names)
    notes += _truncation_notes(finished)
    notes += _bootstrap_notes(rows)
    notes += Findings(sweep.entries).notes()
    notes += mixed_precision_notes(finished)
    notes += _mixed_code_notes(finished)
    if len({(entry.result or {}).get("edition", editions.FIRST) for entry in finished}) > 1:
        notes.append("Some runs read their data by an earlier edition of the rules, which docs/reference.md describes.")
    notes += _tuning_notes(sweep)
    notes += _lost_seed_notes(sweep, metric_names)
    notes += _missing_verdict_notes(sweep, rows)
    notes += _text_metric_notes(finished)
    return Comparison(rows, notes)


def rank_agreement(rows: Sequence[verdicts.Row]) -> float | None:
    """Spearman's correlation of the means with the published scores. None if either gives no order."""
    pairs = [(row["mean"], row["published"]) for row in rows if "published" in row and row["mean"] is not None]
    ours = [mean for mean, _ in pairs]
    theirs = [published for _, published in pairs]
    if len(set(ours)) < 2 or len(set(theirs)) < 2:
        return None
    return float(stats.spearmanr(ours, theirs).statistic)


def _controls(sweep: Sweep, metric: str) -> tuple[dict[str, str], list[str]]:
    """What each variant is compared with, and a note for those whose values do not compare with their control's."""
    controls = {}
    variants_by_reason = collections.defaultdict(list)
    for variant in sweep.record["variants"]:
        control = sweep.record["against"].get(variant, sweep.record["baseline"])
        if control == variant:
            continue
        pair = [entry for entry in sweep.finished if control is None or entry.variant in (variant, control)]
        if reason := why_not_comparable(metric, pair):
            variants_by_reason[reason].append(variant)
        elif control in sweep.record["variants"]:
            controls[variant] = control
    if sweep.record["baseline"] is None:
        return controls, list(variants_by_reason)
    return controls, [f"For {'; '.join(variants)}: {reason}" for reason, variants in variants_by_reason.items()]


def _full_metric_names(sweep: Sweep) -> tuple[list[str], list[str]]:
    """The full names of the sweep's metrics, and a note for each that has none. The primary metric is always kept."""
    names: list[str] = []
    notes = []
    for metric in sweep.record["metrics"]:
        try:
            names.append(full_metric_name(metric, sweep.finished))
        except UserError as error:
            if not names:
                names.append(metric)
            notes.append(f"Of the finished runs, {error}.")
    return names, notes


def _sample(sweep: Sweep, variant: str, metric: str) -> verdicts.Sample:
    values = {}
    diverged = set()
    over_examples = None
    for entry in sweep.entries:
        if entry.variant != variant:
            continue
        seed = entry.seed or 0
        if entry.result and _is_finite(entry.final_metrics.get(metric)):
            values[seed] = float(entry.final_metrics[metric])
            over_examples = over_examples or entry.bootstraps.get(metric)
        if entry.state == "diverged" or entry.has_blown_up or _is_not_a_number(entry, metric):
            diverged.add(seed)
        if entry.result and entry.has_diverged_downstream(metric):
            diverged.add(seed)
    seeds_matter = len(set(values.values())) > 1  # As they do when they draw a prompt's solved examples.
    return verdicts.Sample(values, frozenset(diverged), None if seeds_matter else over_examples)


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _is_not_a_number(entry: Entry, metric: str) -> bool:
    """Whether a finished trial has the metric, but with a value that is not finite."""
    if not entry.result or metric not in entry.final_metrics:
        return False
    value = entry.final_metrics[metric]
    return not isinstance(value, str) and not _is_finite(value)


def _suite_notes(sweep: Sweep, metric_names: Sequence[str]) -> list[str]:
    notes = []
    for metric in metric_names:
        suite, _, _quantity = metric.partition("/")
        if suite in suites.SUITES:
            for described in sweep.record["variants"].values():
                notes += suites.caveats(suite, described)
    return list(dict.fromkeys(notes))


def _truncation_notes(entries: Sequence[Entry]) -> Iterator[str]:
    """A share is that of the first seed that has one. Variants with the same shares get one note."""
    shares_by_variant: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for entry in entries:
        for metric, share in entry.final_metrics.items():
            step, _, quantity = metric.rpartition("/")
            if quantity == "truncated_prompts" and _is_finite(share) and share > 0:
                shares_by_variant[str(entry.variant)].setdefault(step, share)
    variants_by_listing = collections.defaultdict(list)
    for variant, shares in shares_by_variant.items():
        listing = ", ".join(f"{100 * share:.3g}% in {step}" for step, share in shares.items())
        variants_by_listing[listing].append(variant)
    for listing, variants in variants_by_listing.items():
        yield f"For {'; '.join(variants)}, prompts lost their start to fit the context: {listing}."


def _bootstrap_notes(rows: Sequence[verdicts.Row]) -> Iterator[str]:
    variants = dict.fromkeys(row["variant"] for row in rows if row.get("over_examples"))
    if variants and _are_all_over_examples(rows):
        yield "Intervals and tests are over the examples. They leave out the noise between training seeds."
    elif variants:
        yield f"For {'; '.join(variants)}, a prompted suite's intervals are over its examples, and not over seeds."


def _are_all_over_examples(rows: Sequence[verdicts.Row]) -> bool:
    measured = [row for row in rows if row["seeds"]]
    return bool(measured) and all(row.get("over_examples") for row in measured)


def _tuning_notes(sweep: Sweep) -> Iterator[str]:
    for variant, tuning in sweep.tunings.items():
        for search in tuning["searches"]:
            if len(set(search["scores"])) == 1:
                yield f"{variant}: {search['metric']} was the same at every {search['key']}, so the loss chose one."
            if search["at_edge"]:
                yield f"{variant}: the best {search['key']} is the last one tried, so it may be undertuned."
    if sweep.tunings:
        yield str(sweep.tuning_cost)


def _lost_seed_notes(sweep: Sweep, metric_names: Sequence[str]) -> Iterator[str]:
    for entry in sweep.entries:
        trial = f"{entry.variant}, seed {entry.seed}"
        if entry.state.startswith("failed"):
            yield f"{trial} {entry.state}"
        if entry.state == "diverged":
            yield f"{trial} diverged: it ended far worse than it began, and counts as it is."
        for metric in metric_names:
            if _is_not_a_number(entry, metric):
                yield f"{trial}: {metric} is not a number, so it is left out of the mean and counts as diverged."
    if unfinished := sum(entry.state == "unfinished" for entry in sweep.entries):
        yield f"{unfinished} of {len(sweep.entries)} runs are unfinished, and are left out."


def _missing_verdict_notes(sweep: Sweep, rows: Sequence[verdicts.Row]) -> Iterator[str]:
    if sweep.record["baseline"] is not None and sweep.record["seeds"] == 1 and not _are_all_over_examples(rows):
        yield "One seed gives no verdict: it shows nothing of the noise."
    for row in rows:
        if "withheld" in row:
            yield (
                f"{row['variant']} would be {row['withheld']} in {row['metric']}, but gets no verdict: "
                f"it and {row['against']} did not diverge equally often."
            )
    if any(row.get("is_noiseless") for row in rows):
        yield "Where every seed gives the same difference there is no verdict: `eval` has intervals over examples."
    if until := manifest.until(sweep.record):
        looks = ", ".join(map(str, until.looks))
        yield f"Tested at {looks} seeds, as far as needed. `equivalent` means within {until.margin:g}."


def _mixed_code_notes(entries: Sequence[Entry]) -> Iterator[str]:
    versions = collections.defaultdict(set)
    for entry in entries:
        for conditions in (*entry.record.get("earlier", ()), entry.record):
            for role, digest in (conditions.get("code") or {}).items():
                if role != "config" and not role.startswith("callback"):
                    versions[entry.variant, role].add(digest)
    for (variant, role), digests in versions.items():
        if len(digests) > 1:
            yield f"{variant} mixes {len(digests)} versions of the code of its {role}: each run's is in its code/."


def _text_metric_notes(entries: Sequence[Entry]) -> Iterator[str]:
    """The texts that probes returned at seed 0."""
    for entry in entries:
        for metric, value in entry.final_metrics.items():
            if entry.seed == 0 and isinstance(value, str):
                yield f"{entry.variant}, {metric}: {value!r}"
