"""`data.stages`: the stretches of a run that each have one mixture, batch size and row length."""

import bisect
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from bertgpt.settings import Settings
from bertgpt.utils import schema
from bertgpt.utils.errors import UserError, naming, require

_TYPES = {"from": float, "batch_size": int, "seq_len": int, "weights": tuple[float, ...]}
_EXAMPLE = '[{"from": 0.9, "seq_len": 512}]'
_MOST_STAGES = 1000


class Stage(NamedTuple):
    first_step: int
    """Counting from 0."""
    batch_size: int
    seq_len: int
    weights: tuple[float, ...]

    @classmethod
    def of(cls, settings: Settings, first_step: int = 0) -> Self:
        return cls(first_step, settings.batch_rows, settings.seq_len, settings.data.weights)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["first_step"], stored["batch_size"], stored["seq_len"], tuple(stored["weights"]))

    def apply(self, settings: Settings) -> Settings:
        """The settings of a run that is all in this stage."""
        return _changed(settings, self._asdict())

    @property
    def positions(self) -> int:
        """In one batch."""
        return self.batch_size * self.seq_len


def parse(given: Any) -> list[dict[str, Any]]:
    """The key's value, which may be a flag's JSON, as a list of dicts whose values have their types."""
    if isinstance(given, str):
        try:
            given = [] if given.lower() in ("", "none") else json.loads(given)
        except (ValueError, RecursionError) as error:
            raise UserError(f"data.stages is not valid JSON ({error}): write it as in '{_EXAMPLE}'") from None
    is_list = isinstance(given, list | tuple | None)
    require(
        is_list and all(isinstance(entry, Mapping) for entry in given or ()), f"data.stages is a list, as in {_EXAMPLE}"
    )
    require(len(given or ()) <= _MOST_STAGES, f"data.stages may have at most {_MOST_STAGES:,} stages")

    entries = []
    for entry in given or ():
        for key in entry:
            require(key in _TYPES, f"data.stages: a stage may have {', '.join(_TYPES)}, and not {key}")
        require("from" in entry and len(entry) > 1, f"data.stages: {entry} needs `from`, and something that changes")
        with naming("data.stages"):
            parsed = {key: schema.as_json(schema.convert(key, entry[key], _TYPES[key])) for key in sorted(entry)}
        start = parsed["from"]
        is_valid = 0 <= start < 1 or (start >= 1 and start.is_integer())
        require(is_valid, f"data.stages: `from` is a step, or a share of the run below 1, and not {start}")
        entries.append(parsed | {"from": int(start) if start.is_integer() else start})
    return entries


def declared(settings: Settings) -> list[Settings]:
    """The config's own settings, and then those of each stage, which keeps what it does not name."""
    each = [settings]
    for entry in settings.data.stages:
        with naming(f"data.stages, from {entry['from']}"):
            require(not (settings.target_len and "seq_len" in entry), "unset target_len, so that it can follow seq_len")
            each.append(_changed(each[-1], entry))
    return each


def _changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    weights = tuple(changes.get("weights", settings.data.weights))
    return dataclasses.replace(
        settings,
        batch_size=changes.get("batch_size", settings.batch_size),
        seq_len=changes.get("seq_len", settings.seq_len),
        data=dataclasses.replace(settings.data, weights=weights, stages=()),
    )


def first_steps(settings: Settings, steps: int) -> list[int]:
    """Where each of `data.stages` begins in a run of that length."""
    starts = [entry["from"] for entry in settings.data.stages]
    return [start if start >= 1 else round(start * steps) for start in starts]


def check_order(settings: Settings, steps: int) -> None:
    starts = [entry["from"] for entry in settings.data.stages]
    at_steps = first_steps(settings, steps)
    is_in_order = at_steps == sorted(at_steps) and len(set(starts)) == len(starts)
    require(is_in_order, f"data.stages must be in order, and in {steps:,} steps they begin at {at_steps}")


def check_branch(settings: Settings, steps: int, trunk_config: Mapping[str, Any], branch_step: int) -> None:
    """Refuses a key that a branch changes in vain, since a stage that it has from its trunk sets it too."""
    own = {"batch_size": settings.batch_rows, "seq_len": settings.seq_len, "data.weights": list(settings.data.weights)}
    for entry, start in zip(settings.data.stages, first_steps(settings, steps), strict=True):
        if start > branch_step or entry not in trunk_config.get("data.stages", ()):
            continue
        for key, value in own.items():
            require(
                value == schema.as_json(trunk_config[key]) or key.removeprefix("data.") not in entry,
                f"the branch's {key} would apply to none of its steps, since the stage from {entry['from']} sets it: "
                "change data.stages, or set that to none",
            )


def resolve(settings: Settings, steps: int, past: Sequence[Stage] = (), branch_step: int = 0) -> list[Stage]:
    """The stages that a run of that length goes through. Before `branch_step`, a branch has its trunk's `past`."""
    own = zip(declared(settings), [0, *first_steps(settings, steps)], strict=True)
    candidates = [*before(past, branch_step), *(Stage.of(each, max(start, branch_step)) for each, start in own)]
    resolved: list[Stage] = []
    for stage in before(candidates, max(steps, branch_step + 1)):
        while resolved and resolved[-1].first_step >= stage.first_step:  # It would have no step.
            resolved.pop()
        if not resolved or stage != resolved[-1]._replace(first_step=stage.first_step):
            resolved.append(stage)
    return resolved


def recorded(record: Mapping[str, Any]) -> list[Stage]:
    """The stages of the run that has this `run.json`."""
    config = record["config"]
    whole_run = {**config, "first_step": 0, "weights": config["data"]["weights"]}
    return list(map(Stage.from_json, record["order"].get("stages") or [whole_run]))


def before(stages: Sequence[Stage], step: int) -> list[Stage]:
    return [stage for stage in stages if stage.first_step < step]


def spans(stages: Sequence[Stage], first_step: int, last_step: int) -> Iterator[tuple[Stage, range]]:
    """Each stage that has steps in `range(first_step, last_step)`, with those steps."""
    ends = [*(stage.first_step for stage in stages[1:]), last_step]
    for stage, end in zip(stages, ends, strict=True):
        if steps := range(max(stage.first_step, first_step), min(end, last_step)):
            yield stage, steps


def total(stages: Sequence[Stage], per_step: Callable[[Stage], float], first_step: int, last_step: int) -> float:
    """A sum over steps, such as of their tokens or FLOPs."""
    return sum(len(steps) * per_step(stage) for stage, steps in spans(stages, first_step, last_step))


def steps_for(amount: float, stages_of: Callable[[int], list[Stage]], per_step: Callable[[Stage], float]) -> float:
    """The length of run whose total is `amount`, with a fraction of a step. `stages_of` is given a length."""

    def total_of(steps: int) -> float:
        return total(stages_of(steps), per_step, 0, steps)

    too_many = 1
    while total_of(too_many) < amount:
        too_many *= 2
    steps = max(1, bisect.bisect_left(range(too_many), amount, key=total_of))
    stages = stages_of(steps)
    last = stages[-1]
    amount_left = amount - total(stages, per_step, 0, last.first_step)
    return max(steps - 1, last.first_step + amount_left / per_step(last))
