"""Collects ladders (runs of several sizes and lengths) from folders of runs, or from a table."""

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bertgpt import config
from bertgpt.checkpoints import formats
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.data.tables.numbers import Notation
from bertgpt.data.tables.numbers import read as read_numbers
from bertgpt.model import cost
from bertgpt.model.transformer import Transformer
from bertgpt.study import comparable, results
from bertgpt.study.entries import Entry, differing_settings, full_metric_name
from bertgpt.study.experiment import RUNG
from bertgpt.study.grids import format_value
from bertgpt.study.scaling.points import Ladder, Points, cell_keys, slope
from bertgpt.utils import console, storage
from bertgpt.utils import metric as declarations
from bertgpt.utils.errors import UserError, nearest, require
from bertgpt.utils.metric import Metric

# The settings that a ladder varies by its nature. Any other that varies would confound the fit.
_SIZE_FIELDS = "width heads kv_heads head_size mlp_width encoder_layers decoder_layers".split()
_LADDER_KEYS = {
    *(f"model.{name}" for name in _SIZE_FIELDS),
    *config.LENGTH_KEYS,
    "horizon",
    "branch",
    "seed",
    "data.seed",
    "variant",
    RUNG,
    "budget",
}
_CONFOUND_ADVICE = "fit each value apart with --by, or take the best with --best-of"

_USUAL_COLUMN_NAMES = {
    "parameters": "parameters params model_size n size".split(),
    "non-embedding": "non_embedding_parameters params_no_embed non_embedding_params".split(),
    "tokens": "tokens training_tokens train_tokens d".split(),
    "flops": "flops training_flop training_flops flop compute c".split(),
    "loss": "loss valid_loss val_loss validation_loss".split(),
    "seconds": "seconds training_seconds wall_seconds".split(),
}
# Columns that are read only to warn of a ladder's pitfalls.
_SETUP_COLUMN_NAMES = {
    "all_parameters": ["parameters", "params", "total_parameters"],
    "warmup_tokens": ["warmup_tokens"],
    "rate": ["lr", "learning_rate"],
    "epochs": ["epochs"],
}
_FLOPS_PER_PARAMETER_AND_TOKEN = 6  # C = 6 N D, for a table that lacks either C or D.


@dataclass(frozen=True)
class Choice:
    """The flags of `bertgpt scaling` that choose and group the runs."""

    by: Sequence[str] = ()
    best_of: Sequence[str] = ()
    metric: str | None = None
    count: str = "total"
    columns: str = ""
    drop_highest: int = 0
    within: Sequence[str] = ()
    baseline: str | None = None
    cost: str = "flops"
    score: str | None = None
    only: Sequence[str] = ()
    compares: bool = True
    """False leaves out the baseline that a ladder's sweep names."""


class Study(NamedTuple):
    ladders: list[Ladder]
    baseline: str | None
    score: Metric | None
    entries: dict[str, list[Entry]]
    """Each ladder's runs, by its name. A table has none."""


class _Run(NamedTuple):
    group: str | None  # Its values of the `--by` settings.
    within: str | None
    candidate: tuple[Any, ...]  # Its values of the `--best-of` settings.
    point: tuple[float, ...]  # The fields of `Points`.
    extras: dict[str, float]
    is_cool_down: bool = False


def read(sources: Sequence[str], choice: Choice) -> Study:
    usage = "give either one table, or runs without --columns"
    if storage.to_path(sources[0]).is_file():
        require(len(sources) == 1, usage)
        return _from_table(sources[0], choice)
    require(not choice.columns, usage)
    return _from_runs(sources, choice)


def _group_name(keys: Sequence[str], values: Sequence[Any]) -> str | None:
    if len(keys) == 1:
        return format_value(values[0]) or None
    return ", ".join(f"{key}={format_value(value)}" for key, value in zip(keys, values, strict=True)) or None


def _from_runs(folders: Sequence[str], choice: Choice) -> Study:
    begun, sweeps = results.gather(folders)
    entries = _finished_pretraining_runs(begun, folders)
    metric = full_metric_name(choice.metric or "valid/loss", entries)
    is_ladder = len(sweeps) == 1 and all(RUNG in entry.tags for entry in entries)
    if is_ladder and list(choice.by) in ([], ["variant"]) and "variant" not in choice.best_of:
        baseline = choice.baseline or _own_baseline(sweeps[0], entries, metric, choice)
        choice = replace(choice, by=["variant"], baseline=baseline)
    score = full_metric_name(choice.score, entries) if choice.score else None
    settings = {key for entry in entries for key in entry.settings}
    for key in (*choice.by, *choice.within, *choice.best_of):
        require(key in settings, f"no run has the setting {key}: the nearest is {nearest(key, settings)}")

    groups = collections.defaultdict(list)
    for entry in entries:
        names = (_group_name(keys, [entry.settings.get(key) for key in keys]) for keys in (choice.by, choice.within))
        groups[tuple(names)].append(entry)

    kept = _kept_groups([group for group, _within in groups], choice)
    kept_entries = [entry for (group, _within), members in groups.items() if group in kept for entry in members]
    runs = []
    for (group, within), members in groups.items():
        if group not in kept:
            continue
        differing = confounds(members, choice.best_of)
        require(not differing, f"the runs also differ in {', '.join(differing)}: {_CONFOUND_ADVICE}")
        _check_comparable(kept_entries if choice.baseline else members, [metric, score], choice.cost)
        for entry in members:
            candidate = tuple(entry.settings.get(key) for key in choice.best_of)
            final = entry.final_metrics
            require(
                isinstance(final.get(metric), float) and final[metric] > 0, f"{entry.name} has no positive {metric}"
            )
            point = parameters_of(entry, choice.count), final["tokens"], final["flops"], final[metric]
            runs.append(
                _Run(group, within, candidate, point, _extras(entry, score), bool(entry.settings.get("branch")))
            )

    ladders = _to_ladders(runs, choice)
    entries_of = {ladder.name: groups[ladder.group, ladder.within] for ladder in ladders}
    if not score:
        return Study(ladders, choice.baseline, None, entries_of)
    declared = results.declared_metric(sweeps[0].record, score) if sweeps else declarations.standard(score)
    return Study(ladders, choice.baseline, _score_metric(score, declared, ladders), entries_of)


def _own_baseline(sweep: results.Sweep, entries: Sequence[Entry], metric: str, choice: Choice) -> str | None:
    """The baseline of an `Experiment(ladder=...)`, if there is something to compare with it."""
    baseline = sweep.record["tags"][sweep.record["baseline"]]["variant"]
    compared = [entry for entry in entries if not choice.only or entry.tags["variant"] in (baseline, *choice.only)]
    if not choice.compares or all(entry.tags["variant"] == baseline for entry in compared):
        return None
    if reason := comparable.why_not_comparable(metric, compared):
        console.warn(f"there are no multipliers: {reason}")
        return None
    return baseline


def _kept_groups(groups: Sequence[str | None], choice: Choice) -> list[str | None]:
    names = list(dict.fromkeys(map(str, groups)))
    for name in choice.only:
        require(name in names, f"--only {name} is none of: {', '.join(names)}")
    return [group for group in groups if not choice.only or group in (*choice.only, choice.baseline)]


def _score_metric(name: str, declared: Metric | None, ladders: Sequence[Ladder]) -> Metric:
    """A score that nothing declares, or that is outside its range as percentages are, gets no bounds."""
    scores = np.concatenate([ladder.extras["score"] for ladder in ladders])
    if declared and declared.low <= scores.min() and scores.max() <= declared.high:
        return declared
    console.warn(f"the range of {name} is not known, so nothing keeps its forecast inside it")
    losses = np.concatenate([ladder.runs.loss for ladder in ladders])
    return Metric(name, lower_is_better=declared.lower_is_better if declared else slope(losses, scores) > 0)


def confounds(entries: Sequence[Entry], may_vary: Sequence[str] = ()) -> list[str]:
    """The settings that differ, besides those of size and length."""
    if all(RUNG in entry.tags for entry in entries) and len({entry.path.parent.parent for entry in entries}) == 1:
        return (
            ["variant"] if len({entry.tags["variant"] for entry in entries}) > 1 and "variant" not in may_vary else []
        )
    allowed = {*_LADDER_KEYS, *may_vary}
    if all(entry.settings.get("optim.base_batch") for entry in entries):  # The transfer rules fit the rate to it.
        allowed.add("batch_size")
    return [key for key in differing_settings(entries) if key not in allowed]


def _check_comparable(entries: Sequence[Entry], metrics: Sequence[str | None], cost: str) -> None:
    for metric in filter(None, metrics):
        if reason := comparable.why_not_comparable(metric, entries):
            raise UserError(reason)
    if cost == "seconds":
        machines = {repr(entry.record.get("devices")) for entry in entries}
        require(len(machines) == 1, "the runs were timed on different devices, so their seconds do not compare")


def _finished_pretraining_runs(entries: Sequence[Entry], folders: Sequence[str]) -> list[Entry]:
    entries = [entry for entry in entries if entry.record]
    require(entries, f"{', '.join(folders)} holds no pretraining run")
    for entry in entries:
        require(not entry.has_lost_metrics, f"{entry.name} has lost its final loss: get it back, or name the others")
    unfinished = [entry.name for entry in entries if not entry.is_trained]
    require(
        not unfinished,
        f"{', '.join(unfinished[:3])} is unfinished, and a loss from before the end of its schedule "
        "would bias the fit: finish it, or name the others",
    )
    for entry in entries:
        if entry.has_diverged:
            console.warn(f"{entry.name} diverged, and is left out")
    return [entry for entry in entries if not entry.has_diverged]


def parameters_of(entry: Entry, count: str = "total") -> int:
    parameters_by_part = entry.record.get("parameters")
    if not parameters_by_part:  # Format 1 does not record them.
        arch, heads, _template = formats.shape(entry.record)
        parameters_by_part = cost.parameters(Transformer(arch, heads))
    return sum(size for part, size in parameters_by_part.items() if count == "total" or part != "embeddings")


def _extras(entry: Entry, score: str | None) -> dict[str, float]:
    final = entry.final_metrics
    settings = entry.settings
    warmup = settings["optim.warmup"]
    warmup_share = warmup if warmup < 1 else warmup / entry.record["steps"]
    extras = {"seconds": final["seconds"], "warmup_tokens": warmup_share * final["tokens"]}
    if corpus_tokens := sum(corpus.get("tokens", 0) for corpus in entry.record["data"]["train"]):
        extras["epochs"] = final["tokens"] / corpus_tokens
    extras["rate"] = settings["optim.lr"]
    extras["has_transfer_rules"] = bool(settings.get("model.base_width"))
    if score:
        require(isinstance(final.get(score), int | float), f"{entry.name} has no {score}")
        extras["score"] = final[score]
    return extras


def _from_table(file: str, choice: Choice) -> Study:
    """The table has a row for each run."""
    requested = _requested_columns(choice)
    usual_names = [name for names in _USUAL_COLUMN_NAMES.values() for name in names]
    table = Wanted([file]).open(also=[*requested.values(), *usual_names])
    column_of = _find_columns(file, table, requested, choice)
    by, within, best_of = ([table.exactly(key) for key in keys] for keys in (choice.by, choice.within, choice.best_of))
    length_column = column_of.get("tokens", column_of.get("flops", ""))
    _refuse_confounds(
        table,
        fixed=[column_of["parameters"], length_column, *by, *within],
        may_vary=[*best_of, *column_of.values()],
    )

    roles = {role: [column] for role, column in column_of.items()}
    settings_roles = {"by": by, "within": within, "best of": best_of}
    rows = list(table.rows(roles | settings_roles, markers=table.no_number(*column_of.values())))
    numbers = _read_numbers(rows, list(roles), table.table.notation)
    extras = {role: values for role, values in numbers.items() if role not in Points._fields}
    extras |= _setup_columns(table, [place for place, _cells in rows])
    runs = []
    for index, (_place, cells) in enumerate(rows):
        settings = iter(cells[len(roles) :])
        group, within_value = (_group_name(keys, [next(settings) for _ in keys]) for keys in (by, within))
        point = tuple(numbers[role][index] for role in Points._fields)
        runs.append(_Run(group, within_value, tuple(settings), point, {role: extras[role][index] for role in extras}))
    kept = set(_kept_groups([run.group for run in runs], choice))
    ladders = _to_ladders([run for run in runs if run.group in kept], choice)
    score = _score_metric(choice.score, declarations.standard(choice.score), ladders) if choice.score else None
    return Study(ladders, choice.baseline, score, entries={})


def _setup_columns(table: Columns, places: Sequence[str]) -> dict[str, np.ndarray]:
    """Those that the table has, with a number in every row."""
    found = {}
    for role, names in _SETUP_COLUMN_NAMES.items():
        for column in table.usual(names)[:1]:
            cell_at = dict(zip(table.table.places, table.table.columns[column], strict=True))
            with contextlib.suppress(UserError):
                found[role] = np.array(
                    read_numbers([(place, cell_at[place]) for place in places], table.table.notation)
                )
    return found


def _requested_columns(choice: Choice) -> dict[str, str]:
    """The columns that `--columns` and `--metric` name, by role. A role is a field of `Points`."""
    requested = {}
    for assignment in filter(None, choice.columns.split(",")):
        role, _, column = assignment.partition("=")
        requested[role.strip()] = column
    if choice.metric:
        requested["loss"] = choice.metric
    require(
        requested.keys() <= {*Points._fields, "seconds"} and all(requested.values()),
        "--columns is like parameters=COL,tokens=COL,flops=COL,loss=COL,seconds=COL",
    )
    if choice.score:
        requested["score"] = choice.score
    return requested


def _find_columns(file: str, table: Columns, requested: dict[str, str], choice: Choice) -> dict[str, str]:
    """The column of each role. Either tokens or FLOPs may be missing."""
    roles = [*Points._fields]
    if choice.cost == "seconds":
        roles.append("seconds")
    if choice.score:
        roles.append("score")
    matches = {}
    for role in roles:
        is_named = role in requested
        matches[role] = [table.exactly(requested[role])] if is_named else _usual_columns(table, role, choice.count)

    has_length = bool(matches["tokens"] or matches["flops"])
    column_of = {}
    for role, names in matches.items():
        if not names and role in ("tokens", "flops") and has_length:
            continue
        require(
            len(names) == 1,
            f"{file}: cannot tell which column holds {role}; give --columns {role}=COL, from {table.listing()}",
        )
        column_of[role] = names[0]
    return column_of


def _usual_columns(table: Columns, role: str, count: str) -> list[str]:
    if role == "parameters" and count != "total":
        role = "non-embedding"
    names = table.usual(_USUAL_COLUMN_NAMES[role])
    if not names and role == "loss":
        return [name for name in table.table.columns if "loss" in name.lower()]
    return names


def _refuse_confounds(table: Columns, fixed: list[str], may_vary: list[str]) -> None:
    """Refuses a column that looks like a setting: it has few values, and splits many runs that agree in `fixed`."""
    cells_of = {name: [str(cell) for cell in cells] for name, cells in table.table.columns.items()}
    row_keys = list(zip(*(cells_of[name] for name in fixed), strict=True))
    for name, cells in cells_of.items():
        has_few_values = len(set(cells)) <= min(10, len(cells) / 2)
        if name in may_vary or "seed" in name.lower() or not has_few_values:
            continue
        splits = len(set(zip(row_keys, cells, strict=True))) - len(set(row_keys))
        require(splits < len(row_keys) / 5, f"the runs also differ in {name!r}: {_CONFOUND_ADVICE}")


def _read_numbers(
    rows: Sequence[tuple[str, list[Any]]], roles: Sequence[str], notation: Notation
) -> dict[str, np.ndarray]:
    """Every role's values. Each row is its place in the file and its cells, which begin with those of `roles`."""
    numbers = {}
    for index, role in enumerate(roles):
        numbers[role] = np.array(read_numbers([(place, cells[index]) for place, cells in rows], notation))
    for role, values in numbers.items():
        place, _cells = rows[int(values.argmin())]
        require(values.min() > 0 or role == "score", f"{place}: {role} must be above 0")

    flops_per_token = _FLOPS_PER_PARAMETER_AND_TOKEN * numbers["parameters"]
    if "tokens" not in numbers:
        numbers["tokens"] = numbers["flops"] / flops_per_token
    if "flops" not in numbers:
        numbers["flops"] = flops_per_token * numbers["tokens"]
    return numbers


def _to_ladders(runs: list[_Run], choice: Choice) -> list[Ladder]:
    """Groups the runs, and applies `--best-of` and `--drop-highest` within each group."""
    groups = collections.defaultdict(list)
    for run in runs:
        groups[run.group, run.within].append(run)

    ladders = []
    for (group, within), members in groups.items():
        selected = _best_candidates(members) if choice.best_of else members
        keep_count = len(selected) - choice.drop_highest
        require(keep_count > 0, f"--drop-highest {choice.drop_highest} leaves too few of {len(selected)} runs")
        lowest_losses = np.argsort(_points(selected).loss, kind="stable")[:keep_count]
        kept = [selected[index] for index in np.sort(lowest_losses)]
        known = [role for role in kept[0].extras if all(role in run.extras for run in kept)]
        extras = {role: np.array([run.extras[role] for run in kept], float) for role in known}
        ladder = Ladder(_points(kept), group, within, extras, has_cool_downs=any(run.is_cool_down for run in kept))
        ladders.append(ladder)
        if keep_count < len(members):
            of_group = f" of {ladder.name}" if ladder.name else ""
            console.say(f"Using {keep_count} of {len(members)} runs{of_group}.")
    return ladders


def _points(runs: Sequence[_Run]) -> Points:
    return Points(*np.array([run.point for run in runs], float).T)


def _best_candidates(runs: list[_Run]) -> list[_Run]:
    """At each size and length, all the seeds of the candidate with the lowest mean loss."""
    cells: dict[Any, dict[str, list[_Run]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for run, cell in zip(runs, cell_keys(_points(runs)), strict=True):
        cells[cell][repr(run.candidate)].append(run)

    best = []
    for by_candidate in cells.values():
        winners = min(by_candidate.values(), key=lambda seeds: _points(seeds).loss.mean())
        rates = {run.extras.get("rate", 0.0) for seeds in by_candidate.values() for run in seeds}
        is_at_edge = len(rates) > 1 and winners[0].extras.get("rate") in (min(rates), max(rates))
        search = {"rates_tried": len(rates), "rate_is_at_edge": is_at_edge}
        best += [run._replace(extras=run.extras | search) for run in winners]
    return best
