"""Reads runs and sweeps back, and says which of their figures can be compared."""

import collections
import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt.checkpoints import runs
from bertgpt.data import tokenizers
from bertgpt.settings import FREE_KEYS
from bertgpt.study import grids, manifest, significance
from bertgpt.study.trials import trial_path
from bertgpt.training import metrics
from bertgpt.utils import schema, storage
from bertgpt.utils.errors import UserError, nearest, require
from bertgpt.utils.scores import lower_is_better

_DEEPEST = 4  # Folders below the one named.


@dataclass
class Entry:
    """A run; or a sweep's trial, which may have pretrained nothing."""

    name: str
    path: Path
    variant: str | None = None
    seed: int | None = None
    tags: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        run = runs.Run(self.path)
        return run.record() if run.exists() else {}

    @functools.cached_property
    def lines(self) -> list[metrics.Line]:
        return metrics.read(self.path)

    @functools.cached_property
    def result(self) -> dict[str, Any] | None:
        return manifest.result(self.path)

    @functools.cached_property
    def settings(self) -> schema.Flat:
        own = {"variant": self.variant, "seed": self.seed, **self.tags} if self.variant else {}
        return own | schema.flatten(self.record.get("config", {}))

    @functools.cached_property
    def final(self) -> dict[str, Any]:
        """The latest of each metric; in a run that keeps its best checkpoint, as they stood there."""
        best = runs.best_step(self.path / "checkpoints") if self.settings.get("eval.best") and self.is_trained else None
        found = {
            key: value for line in self.lines if best is None or line["step"] <= best for key, value in line.items()
        }
        return found | (self.result["metrics"] if self.result else {})

    def basis(self, step: str) -> dict[str, Any]:
        return (self.result or {}).get("steps", {}).get(step, {})

    @property
    def is_trained(self) -> bool:
        return bool(self.lines) and self.lines[-1]["step"] >= self.record["steps"]

    @property
    def state(self) -> str:
        if self.result or (self.variant is None and self.is_trained):
            return "finished"
        failure = storage.read(self.path / manifest.FAILURE)
        return f"failed: {failure.decode(errors='replace')}" if failure else "unfinished"


class Judgement(NamedTuple):
    rows: list[dict[str, Any]]  # One for each metric and variant.
    notes: list[str]


@dataclass
class Sweep:
    name: str
    record: dict[str, Any]
    entries: list[Entry]

    @property
    def done(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.result]

    @functools.cached_property
    def judged(self) -> Judgement:
        return _judge(self)

    def grid(self) -> grids.Grid:
        return grids.of_verdicts(self.judged.rows, self.record["baseline"], self.judged.notes)

    def wants_less(self, metric: str) -> bool:
        said, first = self.record["lower_is_better"], self.record["metrics"][0]
        return said if said is not None and f"/{metric}".endswith(f"/{first}") else lower_is_better(metric)


def read_sweep(root: Path, name: str) -> Sweep:
    record = manifest.read(root)
    places = [
        (variant, seed, trial_path(root, variant, seed))
        for variant in record["variants"]
        for seed in range(record["seeds"])
    ]
    tags = record["tags"]
    entries = [Entry(f"{name}/{path.parent.name}/{path.name}", path, v, seed, tags[v]) for v, seed, path in places]
    return Sweep(name, record, entries)


def gather(names: Sequence[str]) -> tuple[list[Entry], list[Sweep]]:
    """The runs at or below each folder, and the sweeps among them."""

    def walk(path: Path, name: str, depth: int) -> Iterator[Entry | Sweep]:
        inside = storage.names(path) if path.is_dir() else []
        if manifest.RECORD in inside:
            yield read_sweep(path, name)
        elif "run.json" in inside:
            yield Entry(name, path)
        elif depth < _DEEPEST:
            for child in (child for child in inside if not child.startswith(".")):
                yield from walk(path / child, f"{name}/{child}", depth + 1)

    found = []
    for name in names:
        require(storage.exists(storage.to_path(name)), f"{name}: no such directory")
        own = list(walk(storage.to_path(name), name.rstrip("/"), 0))
        require(own, f"{name} holds no run and no sweep")
        found += own
    sweeps = [item for item in found if isinstance(item, Sweep)]
    entries = {e.path: e for item in found for e in (item.entries if isinstance(item, Sweep) else [item])}
    return [entry for entry in entries.values() if entry.record or entry.state != "unfinished"], sweeps


def short_names(entries: Sequence[Entry]) -> list[str]:
    """Without the folders that all share."""
    parts = [entry.name.split("/") for entry in entries]
    shared = min(len(os.path.commonprefix(parts)), min(map(len, parts)) - 1)  # noqa: RUF071
    return ["/".join(own[shared:]) for own in parts]


def differing(entries: Sequence[Entry]) -> list[str]:
    """The settings that are not the same in all, and that can change a result. A key that a run lacks is no change."""
    keys = dict.fromkeys(key for entry in entries for key in entry.settings if not key.startswith(FREE_KEYS))
    return [key for key in keys if len({repr(entry.settings[key]) for entry in entries if key in entry.settings}) > 1]


def full_name(metric: str, entries: Sequence[Entry]) -> str:
    """`f1` is `tag/f1`, if only that ends so."""
    known = list(dict.fromkeys(key for entry in entries for key in entry.final))
    found = [key for key in known if key == metric] or [key for key in known if key.endswith(f"/{metric}")]
    found = [key for key in found if key != "train/loss"] or found
    if known and len(found) != 1:
        raise UserError(
            f"{metric} could be {' or '.join(found)}"
            if found
            else f"no run has {metric}: the nearest is {nearest(metric, known)}"
        )
    return next(iter(found), metric)


def _objective(entry: Entry, side: str) -> Any:
    fields = {key: value for key, value in entry.settings.items() if key.startswith("task.")}
    return entry.record["arch"]["causal"], fields if side == "train" else entry.record.get("validation_task", fields)


def _text(entry: Entry, side: str, one_tokenizer: bool) -> Any:
    """A corpus's fingerprint is of its ids, so under several tokenizers its size must stand for it."""
    streams = entry.record["data"][side]
    known = [s["fingerprint"] if one_tokenizer or "bytes" not in s else (s["documents"], s["bytes"]) for s in streams]
    return known, side == "valid" and entry.settings["eval.tokens"]


def _differences(metric: str, entries: Sequence[Entry]) -> list[str]:
    side, _, kind = metric.partition("/")
    aspects: dict[str, Callable[[Entry], Any]] = {}
    if side not in ("train", "valid"):  # A step's.
        aspects["the data scored"] = lambda entry: entry.basis(side).get("data")
        if kind in ("loss", "perplexity"):
            aspects["tokenizer"] = lambda entry: entry.basis(side).get("tokenizer")
    else:
        one_tokenizer = len({entry.record["tokenizer"] for entry in entries}) == 1
        in_bytes = "bits_per_byte" in kind and all(
            tokenizers.load(runs.Run(e.path).tokenizer).lossless for e in entries
        )
        if lower_is_better(kind):
            aspects = {
                "tokenizer": lambda e: in_bytes or e.record["tokenizer"],
                "objective": lambda e: _objective(e, side),
            }
        aspects["validation set" if side == "valid" else "training set"] = lambda e: _text(e, side, one_tokenizer)
    return [name for name, of in aspects.items() if len({repr(of(entry)) for entry in entries}) > 1]


def why_not_comparable(metric: str, entries: Sequence[Entry]) -> str | None:
    entries = [entry for entry in entries if entry.final.get(metric) is not None]
    if not (found := _differences(metric, entries)):
        return None
    other = "valid/bits_per_byte"
    in_bytes = metric != other and all(entry.final.get(other) for entry in entries) and not _differences(other, entries)
    remedy = (
        f"{other}, which is comparable here"
        if in_bytes
        else "a downstream score, or bits per byte on one text (for decoders with lossless tokenizers)"
    )
    return (
        f"{metric} is not comparable, so it is not ranked: the runs differ in {' and '.join(found)}. Compare {remedy}."
    )


def _known_metrics(record: dict[str, Any], done: Sequence[Entry]) -> tuple[list[str], list[str]]:
    """The full names of the sweep's metrics, and why any has none. The first stays, as it is if need be."""
    names, notes = [], []
    for metric in record["metrics"]:
        try:
            names.append(full_name(metric, done))
        except UserError as error:
            names += [metric] * (not names)
            notes.append(f"Of the finished runs, {error}.")
    return names, notes


def check_metric(found: Sweep) -> None:
    """Refuses a sweep whose finished runs lack the metric that it is judged by."""
    try:
        full_name(found.record["metrics"][0], found.done)
    except UserError as error:
        raise UserError(f"{error}. Mend `metric` and pass --allow-code-change: no run will be repeated") from None


def mixed_precisions(entries: Sequence[Entry]) -> list[str]:
    """A note, if `auto` meant two things for one stage of training, as it can on two machines."""
    chosen = collections.defaultdict(set)
    for entry in entries:
        for stage in ("", *(f"then/{name}" for name in storage.names(entry.path / "then"))):
            with contextlib.suppress(UserError):  # A trial that pretrains nothing has no record of its own.
                record = runs.Run(entry.path / stage).record()
                if record["config"].get("precision") == "auto":
                    chosen[stage].add(record["precision"])
    note = "precision=auto chose bfloat16 for some runs and float32 for others, which may account for a difference."
    return [note] if any(len(found) > 1 for found in chosen.values()) else []


def _judge(found: Sweep) -> Judgement:
    record, done = found.record, found.done
    names, notes = _known_metrics(record, done)
    values: dict[str, dict[str, dict[int, float]]] = {name: {v: {} for v in record["variants"]} for name in names}
    for name, entry in itertools.product(names, done):
        if isinstance(value := entry.final.get(name), int | float) and abs(value) <= sys.float_info.max:
            values[name][str(entry.variant)][entry.seed or 0] = float(value)
    reasons = {name: reason for name in names if (reason := why_not_comparable(name, done))}
    lower = {name: found.wants_less(name) for name in names}
    rows = significance.judge(values, record["baseline"], lower, list(reasons), record.get("against"))
    rows = [row for row in rows if row["seeds"] or row["metric"] == names[0]]

    notes += [
        *reasons.values(),
        *mixed_precisions(done),
        *(f"{e.variant}, seed {e.seed} {e.state}" for e in found.entries if e.state.startswith("failed")),
    ]
    if waiting := sum(entry.state == "unfinished" for entry in found.entries):
        notes.append(f"{waiting} of {len(found.entries)} runs are unfinished, and are left out.")
    if record["baseline"] is not None and record["seeds"] == 1:
        notes.append("One seed gives no verdict: it shows nothing of the noise.")
    if any(row.get("difference_interval") and not row["verdict"] for row in rows):
        notes.append(
            "Where every seed gives the same difference there is no verdict: `eval` has intervals over examples."
        )
    texts = ((e, key, value) for e in done if e.seed == 0 for key, value in e.final.items() if isinstance(value, str))
    return Judgement(rows, notes + [f"{entry.variant}, {key}: {value!r}" for entry, key, value in texts])
