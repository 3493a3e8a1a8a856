"""What an experiment's file is made of, and how one is found."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bertgpt.utils import storage, usercode
from bertgpt.utils.errors import nearest, require

Keys = Mapping[str, Any]
MOST_SEEDS = 10_000


@dataclass(frozen=True)
class Finetune:
    """Fine-tunes the variant's model, as `bertgpt finetune` does. With no data, it takes a TFDS set."""

    task: str
    train: str | None = None
    valid: str | None = None
    test: str | None = None
    text: str | None = None
    label: str | None = None
    limit: int | None = None  # Of the examples that are scored.
    config: Keys = field(default_factory=dict)
    name: str | None = None  # Its metrics are called NAME/METRIC. With none, its task.


@dataclass(frozen=True)
class Evaluate:
    """Scores the variant's model, as `bertgpt eval` does. `options` are that command's flags, such as `shots_from`."""

    task: str
    data: str | None = None
    options: Keys = field(default_factory=dict)
    name: str | None = None


@dataclass(frozen=True)
class Probe:
    """A measure of your own: `function(model, trial)` gives a dict of numbers or texts.

    `trial` has `seed`, `path`, and `held_out()`, which gives the pretraining run's validation documents.
    """

    name: str
    function: Callable[[Any, Any], Mapping[str, float | str]]


Step = Finetune | Evaluate | Probe


@dataclass(frozen=True)
class Variant:
    """In `variants`, a plain dict stands for `Variant(config=...)`."""

    config: Keys = field(default_factory=dict)
    base: str | None = None  # Another CONFIG than the experiment's.
    length: float = 1.0  # As a multiple of the budget that all share.
    branch: str | None = None  # An earlier variant, whose run this one leaves where its own cool-down starts.
    model: str | None = None  # A MODEL to use in place of pretraining one.
    then: Step | Sequence[Step] | None = None  # In place of the experiment's.
    against: str | None = None  # The variant that it is compared with, if not the baseline.
    tags: Keys = field(default_factory=dict)  # For `report` alone, which takes them for settings: `--x labels`.


@dataclass(frozen=True)
class Experiment:
    base: str | None = None
    """The CONFIG that variants change."""
    variants: Mapping[str, Variant | Keys] | Sequence[Variant | Keys] = ()
    """By name; or a list, whose names come from its values."""
    baseline: str | None = None
    """With none, the first variant."""
    then: Step | Sequence[Step] = ()
    """What is done with each trained model."""
    metric: str | Sequence[str] = "valid/loss"
    """From `metrics.jsonl` or from a step: `f1`, or `tag/f1` where two steps have one."""
    seeds: int = 3
    equal: Literal["steps", "tokens", "flops"] | None = "steps"
    """What every variant gets as much of as the baseline, unless it sets its own length."""
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Every combination of these keys' values, for each of `variants`."""
    config: Keys = field(default_factory=dict)
    """For all variants."""
    model: str | None = None
    """A MODEL in place of `base`: nothing is pretrained."""
    question: str = ""
    """With none, the first line of the file's docstring."""
    lower_is_better: bool | None = None
    """Of the first metric. With none, true of a loss, a perplexity, bits per byte and RMSE."""
    verdicts: bool = True
    """False where the variants are not rivals, as on a scaling ladder."""

    def __post_init__(self) -> None:
        require(self.equal in ("steps", "tokens", "flops", None), "equal must be steps, tokens, flops or None")
        require(1 <= self.seeds <= MOST_SEEDS, f"an experiment needs from 1 to {MOST_SEEDS:,} seeds, not {self.seeds}")
        for key, values in self.grid.items():
            require(
                isinstance(values, Collection) and not isinstance(values, str), f"grid[{key!r}] must list its values"
            )
        given = self.variants.values() if isinstance(self.variants, Mapping) else self.variants
        require(
            all(isinstance(v, Variant | Mapping) for v in given), "each variant must be a dict of keys, or a Variant"
        )
        names = list(self.each)
        require(names and self.metrics, "an experiment needs a metric, and variants or a grid")
        require(
            self.baseline in (None, *names),
            f"the baseline {self.baseline!r} is none of the variants: {', '.join(names)}",
        )
        folders = [folder_name(name).casefold() for name in names]
        clash = [name for name, folder in zip(names, folders, strict=True) if folders.count(folder) > 1]
        require(not clash, f"the variants {' and '.join(map(repr, clash))} would share a folder: rename one")
        for number, (name, variant) in enumerate(self.each.items()):
            require(variant.base or variant.model or self.base or self.model, f"{name} has no base config and no model")
            require(
                variant.branch in (None, *names[:number]),
                f"{name} branches from {variant.branch!r}, which is not an earlier variant",
            )
            require(
                variant.against in (None, *names), f"{name} is compared with {variant.against!r}, which is no variant"
            )
            require(
                "seed" not in {**self.config, **variant.config},
                "a sweep sets each run's seed: choose how many with seeds=",
            )
            require(variant.length > 0, f"the length of {name} must be above 0")

    @property
    def each(self) -> dict[str, Variant]:
        listed = (
            self.variants.items()
            if isinstance(self.variants, Mapping)
            else [
                (_title(v.config if isinstance(v, Variant) else v) or getattr(v, "base", None) or "base", v)
                for v in self.variants
            ]
        )
        named = [(str(name), v if isinstance(v, Variant) else Variant(v)) for name, v in listed]
        require(len(dict(named)) == len(named), "two variants have the same name")
        if not self.grid:
            return dict(named)
        points = [dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())]
        return {
            ",".join(filter(None, [name, _title(point)])): replace(variant, config={**variant.config, **point})
            for name, variant in named or [("", Variant())]
            for point in points
        }

    @property
    def metrics(self) -> list[str]:
        return [self.metric] if isinstance(self.metric, str) else list(self.metric)


def _title(keys: Keys) -> str:
    return ",".join(f"{key}={value}" for key, value in keys.items())


def folder_name(variant: str) -> str:
    """The name itself, if it is harmless as one part of a path."""
    name = re.sub(r"[/\\@*?\[\]#:\x00-\x1f]|^\.", "_", variant.strip()) or "_"
    return name if len(name.encode(errors="replace")) <= 200 else f"{name[:40]}-{storage.fingerprint(variant)}"


class Source(NamedTuple):
    """An experiment, and where it came from."""

    experiment: Experiment
    name: str
    question: str
    file: Path | None
    """If it is the user's own."""


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(usercode.built_in("experiments").glob("[a-z]*.py"))}


def question_of(path: Path) -> str:
    return (usercode.load_object(path, "__doc__") or "").strip().partition("\n")[0]


def find(name: str) -> Source:
    """A built-in name or FILE.py, with an optional `:SIZE`; or `FILE.py:Object`."""
    stem, size = found.groups() if (found := re.fullmatch(r"(.*):([^/:]*)", name)) else (name, "")
    known = built_in()
    require(
        stem in known or stem.endswith(".py"),
        f"{stem} is not a .py file or a built-in experiment: the nearest is {nearest(stem, known)}",
    )
    path = known.get(stem) or storage.to_path(stem)
    made = usercode.load_object(path, "__dict__").get(size)
    if not isinstance(made, Experiment):
        made = usercode.with_size(path, "get_experiment", size)()
    require(isinstance(made, Experiment), f"{path}: get_experiment must return a bertgpt.Experiment")
    assert isinstance(made, Experiment)
    return Source(made, name, made.question or question_of(path), None if stem in known else path)
