"""Collects the data of a scaling fit from a ladder (runs of several sizes and lengths), given as folders or a table."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bertgpt import config
from bertgpt.checkpoints import formats
from bertgpt.data.tables import columns
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.model import cost
from bertgpt.model.transformer import Transformer
from bertgpt.study import comparable, results, scaling
from bertgpt.study.entries import Entry, differing_settings, full_metric_name
from bertgpt.study.grids import format_value
from bertgpt.study.scaling import Points
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, nearest, require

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
}
_CONFOUND_ADVICE = "fit each value apart with --by, or take the best with --best-of"

_USUAL_COLUMN_NAMES = {
    "parameters": "parameters params model_size n size".split(),
    "non-embedding": "non_embedding_parameters params_no_embed non_embedding_params".split(),
    "tokens": "tokens training_tokens train_tokens d".split(),
    "flops": "flops training_flop training_flops flop compute c".split(),
    "loss": "loss valid_loss val_loss validation_loss".split(),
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


class _Run(NamedTuple):
    group: str | None  # Its values of the `--by` settings.
    candidate: str  # Its values of the `--best-of` settings.
    parameters: float
    tokens: float
    flops: float
    loss: float


def _group_name(keys: Sequence[str], values: Sequence[Any]) -> str | None:
    if len(keys) == 1:
        return format_value(values[0]) or None
    return ", ".join(f"{key}={format_value(value)}" for key, value in zip(keys, values, strict=True)) or None


def from_runs(folders: Sequence[str], choice: Choice) -> dict[str | None, Points]:
    """The points of each `--by` group, from the pretraining runs at or below the folders."""
    entries = _finished_pretraining_runs(folders)
    metric = full_metric_name(choice.metric or "valid/loss", entries)
    settings = {key for entry in entries for key in entry.settings}
    for key in (*choice.by, *choice.best_of):
        require(key in settings, f"no run has the setting {key}: the nearest is {nearest(key, settings)}")

    groups = collections.defaultdict(list)
    for entry in entries:
        groups[_group_name(choice.by, [entry.settings.get(key) for key in choice.by])].append(entry)

    may_vary = {*_LADDER_KEYS, *choice.best_of}
    if all(entry.settings.get("optim.base_batch") for entry in entries):  # The transfer rules fit the rate to it.
        may_vary.add("batch_size")
    runs = []
    for group, members in groups.items():
        confounds = [key for key in differing_settings(members) if key not in may_vary]
        require(not confounds, f"the runs also differ in {', '.join(confounds)}: {_CONFOUND_ADVICE}")
        if reason := comparable.why_not_comparable(metric, members):
            raise UserError(reason)
        runs += [_read_run(entry, group, metric, choice) for entry in members]
    return _to_points(runs, choice)


def _finished_pretraining_runs(folders: Sequence[str]) -> list[Entry]:
    entries, _sweeps = results.gather(folders)
    entries = [entry for entry in entries if entry.record]
    require(entries, f"{', '.join(folders)} holds no pretraining run")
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


def _read_run(entry: Entry, group: str | None, metric: str, choice: Choice) -> _Run:
    parameters_by_part = entry.record.get("parameters")
    if not parameters_by_part:  # Format 1 does not record them.
        arch, heads, _template = formats.shape(entry.record)
        parameters_by_part = cost.parameters(Transformer(arch, heads))
    parameters = sum(parameters_by_part.values())
    if choice.count != "total":
        parameters -= parameters_by_part["embeddings"]

    final = entry.final_metrics
    require(isinstance(final.get(metric), float) and final[metric] > 0, f"{entry.name} has no positive {metric}")
    candidate = repr([entry.settings.get(key) for key in choice.best_of])
    return _Run(group, candidate, parameters, final["tokens"], final["flops"], final[metric])


def from_table(file: str, choice: Choice) -> dict[str | None, Points]:
    """The points of each `--by` group, from a table with a row for each run."""
    requested = _requested_columns(choice)
    usual_names = [name for names in _USUAL_COLUMN_NAMES.values() for name in names]
    table = Wanted([file]).open(also=[*requested.values(), *usual_names])
    column_of = _find_columns(file, table, requested, choice.count)
    by = [table.exactly(key) for key in choice.by]
    best_of = [table.exactly(key) for key in choice.best_of]
    length_column = column_of.get("tokens", column_of.get("flops", ""))
    _refuse_confounds(
        table, fixed=[column_of["parameters"], length_column, *by], may_vary=[*best_of, column_of["loss"]]
    )

    roles = {role: [column] for role, column in column_of.items()}
    rows = list(table.rows(roles | {"by": by, "best of": best_of}))
    numbers = _read_numbers(rows, list(roles))
    runs = []
    for index, (_place, cells) in enumerate(rows):
        settings = cells[len(roles) :]
        group = _group_name(by, settings[: len(by)])
        candidate = repr(settings[len(by) :])
        runs.append(_Run(group, candidate, *(numbers[role][index] for role in Points._fields)))
    return _to_points(runs, choice)


def _requested_columns(choice: Choice) -> dict[str, str]:
    """The columns that `--columns` and `--metric` name, by role. A role is a field of `Points`."""
    requested = {}
    for assignment in filter(None, choice.columns.split(",")):
        role, _, column = assignment.partition("=")
        requested[role.strip()] = column
    if choice.metric:
        requested["loss"] = choice.metric
    require(
        requested.keys() <= set(Points._fields) and all(requested.values()),
        "--columns is like parameters=COL,tokens=COL,flops=COL,loss=COL",
    )
    return requested


def _find_columns(file: str, table: Columns, requested: dict[str, str], count: str) -> dict[str, str]:
    """The column of each role. Either tokens or FLOPs may be missing."""
    matches = {}
    for role in Points._fields:
        matches[role] = [table.exactly(requested[role])] if role in requested else _usual_columns(table, role, count)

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


def _read_numbers(rows: Sequence[tuple[str, list[Any]]], roles: Sequence[str]) -> dict[str, np.ndarray]:
    """Every role's values. Each row is its place in the file and its cells, which begin with those of `roles`."""
    numbers = {}
    for index, role in enumerate(roles):
        numbers[role] = np.array(columns.as_numbers([(place, cells[index]) for place, cells in rows]))
    for role, values in numbers.items():
        place, _cells = rows[int(values.argmin())]
        require(values.min() > 0, f"{place}: {role} must be above 0")

    flops_per_token = _FLOPS_PER_PARAMETER_AND_TOKEN * numbers["parameters"]
    if "tokens" not in numbers:
        numbers["tokens"] = numbers["flops"] / flops_per_token
    if "flops" not in numbers:
        numbers["flops"] = flops_per_token * numbers["tokens"]
    return numbers


def _to_points(runs: list[_Run], choice: Choice) -> dict[str | None, Points]:
    """Groups the runs, and applies `--best-of` and `--drop-highest` within each group."""
    groups = collections.defaultdict(list)
    for run in runs:
        groups[run.group].append(run)

    points_of = {}
    for group, members in groups.items():
        selected = _best_candidates(members) if choice.best_of else members
        points = Points(*np.array([(run.parameters, run.tokens, run.flops, run.loss) for run in selected], float).T)
        keep_count = max(0, len(selected) - choice.drop_highest)
        lowest_losses = np.argsort(points.loss, kind="stable")[:keep_count]
        points_of[group] = points.take(np.sort(lowest_losses))
        if keep_count < len(members):
            of_group = f" of {group}" if group else ""
            console.say(f"Using {keep_count} of {len(members)} runs{of_group}.")
    return points_of


def _best_candidates(runs: list[_Run]) -> list[_Run]:
    """At each size and length, all the seeds of the candidate with the lowest mean loss."""
    token_levels = scaling.levels(np.array([run.tokens for run in runs]))
    cells: dict[Any, dict[str, list[_Run]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for run in runs:
        token_level = np.searchsorted(token_levels, run.tokens, "right")
        cells[run.parameters, token_level][run.candidate].append(run)

    best = []
    for by_candidate in cells.values():
        best += min(by_candidate.values(), key=_mean_loss)
    return best


def _mean_loss(runs: list[_Run]) -> float:
    return float(np.mean([run.loss for run in runs]))
