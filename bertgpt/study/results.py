"""Reads runs and sweeps back, decides which of their metrics are comparable, and tests a sweep's variants."""

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt.checkpoints import runs
from bertgpt.data import tokenizers
from bertgpt.evaluate import during_training
from bertgpt.settings import FREE_KEYS
from bertgpt.study import grids, manifest, significance
from bertgpt.study.transfer_findings import Findings
from bertgpt.study.trials import trial_path
from bertgpt.training import metrics
from bertgpt.utils import schema, scores, storage
from bertgpt.utils.errors import UserError, nearest, require

_MAX_SEARCH_DEPTH = 4  # Folders below the one that the user names.
_BITS_PER_BYTE = "valid/bits_per_byte"


@dataclass
class Entry:
    """A run, or a sweep's trial, which may have pretrained nothing. Its files are read when first needed."""

    name: str
    path: Path
    variant: str | None = None
    seed: int | None = None
    tags: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """Its `run.json`, or an empty dict."""
        run = runs.Run(self.path)
        return run.record() if run.exists() else {}

    @functools.cached_property
    def history(self) -> list[metrics.Line]:
        """The lines of its `metrics.jsonl`."""
        return metrics.read(self.path)

    @functools.cached_property
    def result(self) -> dict[str, Any] | None:
        """A finished trial's `result.json`."""
        return manifest.read_result(self.path)

    @functools.cached_property
    def settings(self) -> schema.Flat:
        """Its config keys, and for a trial also its variant, seed and tags."""
        trial_settings = {"variant": self.variant, "seed": self.seed, **self.tags} if self.variant else {}
        horizon = {"horizon": self.record["horizon"]} if self.record.get("horizon") else {}
        return trial_settings | schema.flatten(self.record.get("config", {})) | horizon

    @functools.cached_property
    def final_metrics(self) -> dict[str, Any]:
        """The latest value of each metric. For a run that keeps its best checkpoint, the latest at that step."""
        best_step = None
        if self.settings.get("eval.best") and self.is_trained:
            best_step = runs.best_step(self.path / "checkpoints")
        latest: dict[str, Any] = {}
        for line in self.history:
            if best_step is None or line["step"] <= best_step:
                latest.update(line)
        if self.result:
            latest.update(self.result["metrics"])
        return latest

    def conditions(self, step_name: str) -> dict[str, Any]:
        """What `steps.conditions` recorded for a downstream step."""
        return (self.result or {}).get("steps", {}).get(step_name, {})

    @property
    def is_trained(self) -> bool:
        return bool(self.history) and self.history[-1]["step"] >= self.record["steps"]

    @property
    def has_diverged(self) -> bool:
        """Whether its training ended far worse than it began."""
        return self.is_trained and metrics.has_diverged(self.history)

    @property
    def state(self) -> str:
        """`finished`, `diverged`, `unfinished`, or `failed: ` and the error message."""
        if self.result or (self.variant is None and self.is_trained):
            return "diverged" if self.has_diverged else "finished"
        failure = storage.read(self.path / manifest.FAILURE)
        return f"failed: {failure.decode(errors='replace')}" if failure else "unfinished"


class Comparison(NamedTuple):
    """The outcome of a sweep's significance tests."""

    rows: list[significance.Row]  # One for each metric and variant.
    notes: list[str]


@dataclass
class Sweep:
    name: str
    record: dict[str, Any]  # Its manifest.
    entries: list[Entry]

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

    def grid(self) -> grids.Grid:
        return grids.of_verdicts(self.comparison.rows, self.record["baseline"], self.comparison.notes)

    def lower_is_better(self, metric: str) -> bool:
        declared = self.record["lower_is_better"]
        if declared is not None and is_named(metric, self.primary_metric):
            return declared
        return scores.lower_is_better(metric)


def read_sweep(root: Path, name: str) -> Sweep:
    record = manifest.read(root)
    entries = []
    for variant in record["variants"]:
        for seed in range(record["seeds"]):
            path = trial_path(root, variant, seed)
            entry_name = f"{name}/{path.parent.name}/{path.name}"
            entries.append(Entry(entry_name, path, variant, seed, record["tags"][variant]))
    return Sweep(name, record, entries)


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
    return begun, sweeps


def _walk(path: Path, name: str, depth: int) -> Iterator[Entry | Sweep]:
    children = storage.names(path) if path.is_dir() else []
    if manifest.MANIFEST in children:
        yield read_sweep(path, name)
    elif "run.json" in children:
        yield Entry(name, path)
    elif depth < _MAX_SEARCH_DEPTH:
        for child in children:
            if not child.startswith("."):
                yield from _walk(path / child, f"{name}/{child}", depth + 1)


def short_names(entries: Sequence[Entry]) -> list[str]:
    """The entries' names, without the leading folders that all of them share."""
    all_parts = [entry.name.split("/") for entry in entries]
    shared_count = len(os.path.commonprefix(all_parts))  # noqa: RUF071
    shortest = min(len(parts) for parts in all_parts)
    dropped = min(shared_count, shortest - 1)
    return ["/".join(parts[dropped:]) for parts in all_parts]


def differing_settings(entries: Sequence[Entry]) -> list[str]:
    """The settings that vary among the entries and can change a result. A key that a run lacks is no difference."""
    values_by_key = collections.defaultdict(set)
    for entry in entries:
        for key, value in entry.settings.items():
            if not key.startswith(FREE_KEYS):
                values_by_key[key].add(repr(value))
    return [key for key, values in values_by_key.items() if len(values) > 1]


def is_named(metric: str, name: str) -> bool:
    """Whether `name` is the metric's full name or its last parts, as `f1` is of `tag/f1`."""
    return metric == name or metric.endswith(f"/{name}")


def full_metric_name(name: str, entries: Sequence[Entry]) -> str:
    """Expands `f1` to `tag/f1`, if no other metric of the entries ends that way."""
    known = list(dict.fromkeys(metric for entry in entries for metric in entry.final_metrics))
    if not known or name in known:
        return name
    matches = [metric for metric in known if is_named(metric, name)]
    if not matches:
        raise UserError(f"no run has {name}: the nearest is {nearest(name, known)}")
    if len(matches) > 1 and "train/loss" in matches:
        matches.remove("train/loss")
    require(len(matches) == 1, f"{name} could be {' or '.join(matches)}")
    return matches[0]


def why_not_comparable(metric: str, entries: Sequence[Entry]) -> str | None:
    """A note for the user if the entries' values of the metric do not measure the same thing, or else None."""
    entries = [entry for entry in entries if entry.final_metrics.get(metric) is not None]
    confounds = _confounds(metric, entries)
    if not confounds:
        return None
    all_have_bits_per_byte = all(entry.final_metrics.get(_BITS_PER_BYTE) for entry in entries)
    if metric != _BITS_PER_BYTE and all_have_bits_per_byte and not _confounds(_BITS_PER_BYTE, entries):
        remedy = f"{_BITS_PER_BYTE}, which is comparable here"
    else:
        remedy = "a downstream score, or bits per byte on one text (for decoders with lossless tokenizers)"
    differences = " and ".join(confounds)
    return f"{metric} is not comparable, so it is not ranked: the runs differ in {differences}. Compare {remedy}."


def _confounds(metric: str, entries: Sequence[Entry]) -> list[str]:
    """The conditions of measurement that the metric depends on, and that vary among the entries."""

    def varies(condition: Callable[[Entry], Any]) -> bool:
        return len({repr(condition(entry)) for entry in entries}) > 1

    confounds = []
    prefix, _, quantity = metric.partition("/")
    if prefix == "eval":
        name, _, _ = quantity.partition("/")
        if varies(lambda entry: during_training.parse(entry.settings.get("eval.tasks", ())).get(name)):
            confounds.append("eval.tasks")
        if quantity.endswith(("/loss", "/perplexity")) and varies(lambda entry: entry.record["tokenizer"]):
            confounds.append("tokenizer")
        return confounds
    if prefix not in ("train", "valid"):  # Then it names a downstream step.
        if varies(lambda entry: entry.conditions(prefix).get("data")):
            confounds.append("the data scored")
        if quantity in ("loss", "perplexity") and varies(lambda entry: entry.conditions(prefix).get("tokenizer")):
            confounds.append("tokenizer")
        return confounds

    split = prefix
    tokenizer_varies = varies(lambda entry: entry.record["tokenizer"])
    is_per_byte = "bits_per_byte" in quantity and all(_has_lossless_tokenizer(entry) for entry in entries)
    if scores.lower_is_better(quantity):
        if tokenizer_varies and not is_per_byte:
            confounds.append("tokenizer")
        if varies(lambda entry: _objective(entry, split)):
            confounds.append("objective")
    if varies(lambda entry: _data_identity(entry, split, tokenizer_varies)):
        confounds.append("validation set" if split == "valid" else "training set")
    return confounds


def _has_lossless_tokenizer(entry: Entry) -> bool:
    return tokenizers.load(runs.Run(entry.path).tokenizer).lossless


def _objective(entry: Entry, split: str) -> Any:
    task = {key: value for key, value in entry.settings.items() if key.startswith("task.")}
    task.pop("task.z_loss", None)  # It is logged apart.
    if split == "valid":
        task = entry.record.get("validation_task", task)
    return entry.record["arch"]["causal"], task


def _data_identity(entry: Entry, split: str, tokenizer_varies: bool) -> Any:
    """A corpus's fingerprint is of its token ids, so across tokenizers its size must identify it."""
    corpora = []
    for corpus in entry.record["data"][split]:
        if tokenizer_varies and "bytes" in corpus:
            corpora.append((corpus["documents"], corpus["bytes"]))
        else:
            corpora.append(corpus["fingerprint"])
    token_limit = entry.settings["eval.tokens"] if split == "valid" else None
    return corpora, token_limit


def mixed_precision_notes(entries: Sequence[Entry]) -> list[str]:
    """One note if `precision=auto` chose two precisions for the same stage of training, as it can on two machines."""
    precisions_by_stage = collections.defaultdict(set)
    for entry in entries:
        finetunings = [f"then/{name}" for name in storage.names(entry.path / "then")]
        for stage in ("", *finetunings):
            with contextlib.suppress(UserError):  # A trial that pretrains nothing has no record of its own.
                record = runs.Run(entry.path / stage).record()
                if record["config"].get("precision") == "auto":
                    precisions_by_stage[stage].add(record["precision"])
    if any(len(precisions) > 1 for precisions in precisions_by_stage.values()):
        return [
            "precision=auto chose bfloat16 for some runs and float32 for others, which may account for a difference."
        ]
    return []


def check_primary_metric(sweep: Sweep) -> None:
    """Refuses a sweep whose finished trials lack its primary metric."""
    try:
        full_metric_name(sweep.primary_metric, sweep.finished)
    except UserError as error:
        raise UserError(f"{error}. Correct `metric` and pass --allow-code-change: no run will be repeated") from None


def _compare_variants(sweep: Sweep) -> Comparison:
    finished = sweep.finished
    metric_names, notes = _full_metric_names(sweep)
    values = {metric: _values_by_variant(sweep, metric) for metric in metric_names}
    incomparable = {}
    for metric in metric_names:
        if reason := why_not_comparable(metric, finished):
            incomparable[metric] = reason

    rows = significance.compare_to_baseline(
        values,
        baseline=sweep.record["baseline"],
        lower_is_better={metric: sweep.lower_is_better(metric) for metric in metric_names},
        incomparable=list(incomparable),
        against=sweep.record.get("against"),
    )
    primary_metric = metric_names[0]
    rows = [row for row in rows if row["seeds"] or row["metric"] == primary_metric]
    for row in rows:
        row["diverged"] = sum(entry.has_diverged for entry in finished if entry.variant == row["variant"])

    notes += incomparable.values()
    notes += Findings(sweep.entries).notes()
    notes += mixed_precision_notes(finished)
    notes += _mixed_code_notes(finished)
    notes += _missing_verdict_notes(sweep, rows)
    notes += _text_metric_notes(finished)
    return Comparison(rows, notes)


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


def _values_by_variant(sweep: Sweep, metric: str) -> dict[str, dict[int, float]]:
    """The metric's finite values, by variant and seed."""
    values: dict[str, dict[int, float]] = {variant: {} for variant in sweep.record["variants"]}
    for entry in sweep.finished:
        value = entry.final_metrics.get(metric)
        if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
            values[str(entry.variant)][entry.seed or 0] = float(value)
    return values


def _missing_verdict_notes(sweep: Sweep, rows: Sequence[significance.Row]) -> Iterator[str]:
    for entry in sweep.entries:
        if entry.state.startswith("failed"):
            yield f"{entry.variant}, seed {entry.seed} {entry.state}"
        if entry.state == "diverged":
            yield f"{entry.variant}, seed {entry.seed} diverged: it ended far worse than it began, and counts as it is."
    if unfinished := sum(entry.state == "unfinished" for entry in sweep.entries):
        yield f"{unfinished} of {len(sweep.entries)} runs are unfinished, and are left out."
    if sweep.record["baseline"] is not None and sweep.record["seeds"] == 1:
        yield "One seed gives no verdict: it shows nothing of the noise."
    if any(row.get("difference_interval") and not row["verdict"] for row in rows):
        yield "Where every seed gives the same difference there is no verdict: `eval` has intervals over examples."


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
