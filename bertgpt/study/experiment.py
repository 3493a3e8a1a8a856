"""The classes that an experiment's file is written with, and the loading of such a file."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bertgpt.utils import storage, usercode
from bertgpt.utils.errors import UserError, nearest, require
from bertgpt.utils.metric import Metric, name_of

Keys = Mapping[str, Any]
MOST_SEEDS = 10_000
RUNG = "ladder_size"  # The tag that marks a ladder's runs, beside `variant` and `budget`.
_USUAL_BUDGETS = (0.25, 0.5, 1, 2)  # A multiplier at each size takes four.
_MAX_FOLDER_BYTES = 200


@dataclass(frozen=True)
class Finetune:
    """Fine-tunes the variant's model, as `bertgpt finetune` does. If it names no data, it uses a TFDS set."""

    task: str
    train: str | None = None
    valid: str | None = None
    test: str | None = None
    text: str | None = None
    label: str | None = None
    limit: int | None = None  # The most examples to score.
    config: Keys = field(default_factory=dict)
    name: str | None = None  # Its metrics are called NAME/METRIC. The default is its task.


@dataclass(frozen=True)
class Evaluate:
    """Scores the variant's model, as `bertgpt eval` does. `options` are that command's flags, such as `shots_from`."""

    task: str
    data: str | None = None
    options: Keys = field(default_factory=dict)
    name: str | None = None


@dataclass(frozen=True)
class Probe:
    """A measurement of your own: `function(model, trial)` returns a dict of numbers or texts.

    `trial` has `seed`, `path`, and `held_out()`, which yields the pretraining run's validation documents.
    """

    name: str
    function: Callable[[Any, Any], Mapping[str, float | str]]


@dataclass(frozen=True)
class Benchmark:
    """Scores the variant's model on each task of a suite, as `bertgpt benchmark` does.

    `glue` fine-tunes on each at its own best rate, and gives `glue/average`. `base` prompts the model as it is, and
    gives `base/average` and `base/bits_per_byte`.
    """

    suite: str = "glue"
    data: str = "tfds"  # Or `hf`, or a folder with a folder for each task.
    tasks: Sequence[str] = ()  # The default is all that `data` has.
    config: Keys = field(default_factory=dict)  # Keys of every fine-tuning; for `base`, options of `Evaluate`.
    limit: int | None = None  # The most examples to score in each task.


Step = Finetune | Evaluate | Probe
Steps = Step | Benchmark | Sequence[Step | Benchmark]


@dataclass(frozen=True)
class Variant:
    """One of the things that an experiment compares. In `variants`, a plain dict stands for `Variant(config=...)`."""

    config: Keys = field(default_factory=dict)
    """Config keys for its pretraining, and `then.KEY` for its downstream steps, as the flag `--then.KEY` sets them.

    With any of the latter, it shares the runs of the first variant that is pretrained alike.
    """
    base: str | None = None  # A CONFIG to use in place of the experiment's.
    length: float = 1.0  # Its training length, as a multiple of the budget that all variants share.
    branch: str | None = None  # An earlier variant. This one branches from its run, and trains only its decay phase.
    model: str | None = None  # A MODEL to use in place of pretraining one.
    then: Steps | None = None  # Downstream steps to use in place of the experiment's.
    against: str | None = None  # The variant that it is compared with, if not the baseline.
    tags: Keys = field(default_factory=dict)  # Only `report` reads these, as extra settings: `--x labels`.
    tune: Keys | None = None  # Searches to use in place of the experiment's.
    published: float | None = None  # A paper's score for it, to show beside the first metric.


@dataclass(frozen=True)
class Experiment:
    """Variants of a model, each run over several seeds and compared with a baseline."""

    base: str | None = None
    """The CONFIG that variants change."""
    variants: Mapping[str, Variant | Keys] | Sequence[Variant | Keys] = ()
    """A dict by name, or a list, in which each variant is named after its config keys."""
    baseline: str | None = None
    """The variant that the others are compared with. The default is the first."""
    then: Steps = ()
    """The downstream steps to run on each trained model."""
    metric: str | Metric | Sequence[str | Metric] = "valid/loss"
    """What is compared, from `metrics.jsonl` or from a step: `f1`, or `tag/f1` where two steps have one.

    Give a metric of your own as a `Metric`, which says which way is better.
    """
    seeds: int = 3
    equal: Literal["steps", "tokens", "flops"] | None = "steps"
    """The budget that every variant shares with the baseline, unless it sets its own length."""
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Each of `variants` is run with every combination of these keys' values."""
    config: Keys = field(default_factory=dict)
    """Config keys for all variants."""
    model: str | None = None
    """A MODEL in place of `base`: nothing is pretrained."""
    question: str = ""
    """The default is the first line of the file's docstring."""
    lower_is_better: bool | None = None
    """Sets the direction of the first metric, as a `Metric` would."""
    verdicts: bool = True
    """False turns off the significance tests, for variants that are not rivals, as on a scaling ladder."""
    tune: Mapping[str, float | Sequence[Any] | None] = field(default_factory=dict)
    """Keys whose best value is found for each variant, such as `optim.lr`, or `then.optim.lr` for fine-tuning.

    A number is where the search starts, and None is the config's own value. A list gives the only values to try.
    """
    ladder: Sequence[str] | Mapping[str, Keys] = ()
    """Runs every variant at each of these sizes of its recipe, smallest first, and ends in compute multipliers.

    A dict gives each size as config keys instead. `tune` searches at the first size, and the others take its values.
    """
    budgets: Sequence[float] = _USUAL_BUDGETS
    """A ladder's lengths at each size, as multiples of the size's own. Under `wsd`, the shorter ones are cool-downs."""

    def __post_init__(self) -> None:
        require(self.equal in ("steps", "tokens", "flops", None), "equal must be steps, tokens, flops or None")
        require(1 <= self.seeds <= MOST_SEEDS, f"an experiment needs from 1 to {MOST_SEEDS:,} seeds, not {self.seeds}")
        for key, values in self.grid.items():
            is_list = isinstance(values, Collection) and not isinstance(values, str)
            require(is_list, f"grid[{key!r}] must list its values")
        require(isinstance(self.tune, Mapping), 'tune must be a dict, as in tune={"optim.lr": None}')
        for key, start in self.tune.items():
            _check_tuned_key(key, start)
            require(key not in self.grid, f"{key} is in both grid and tune: keep one")
        declared = self.variants.values() if isinstance(self.variants, Mapping) else self.variants
        for variant in declared:
            require(isinstance(variant, Variant | Mapping), "each variant must be a dict of keys, or a Variant")

        variants = self._gridded_variants()
        names = list(variants)
        require(names and self.metrics, "an experiment needs a metric, and variants or a grid")
        require(
            self.baseline in (None, *names),
            f"the baseline {self.baseline!r} is none of the variants: {', '.join(names)}",
        )
        for name in names:
            self._check_variant(name, variants[name], names)
        require(self.ladder or self.budgets == _USUAL_BUDGETS, "budgets needs a ladder: or give a Variant its length")
        if self.ladder:
            self._check_ladder(variants)
        folders = {name: folder_name(name).casefold() for name in self.each}
        clashing = [name for name, folder in folders.items() if list(folders.values()).count(folder) > 1]
        require(not clashing, f"the variants {' and '.join(map(repr, clashing))} would share a folder: rename one")

    def _check_ladder(self, variants: Mapping[str, Variant]) -> None:
        are_sizes = isinstance(self.ladder, list | tuple | Mapping) and all(
            isinstance(size, str) for size in self.ladder
        )
        if isinstance(self.ladder, Mapping):
            are_keys = all(isinstance(keys, Mapping) for keys in self.ladder.values())
            require(are_keys, 'a ladder that is a dict must give config keys, as in {"small": {"model.width": 64}}')
        require(are_sizes, 'ladder must list sizes, as in ladder=["d2", "d3", "d4"]')
        require(len(set(self.ladder)) == len(self.ladder), "ladder names a size twice")
        require(isinstance(self.budgets, list | tuple), "budgets must list numbers above 0")
        are_lengths = all(isinstance(budget, int | float) and 0 < budget < math.inf for budget in self.budgets)
        require(self.budgets and are_lengths, "budgets must list numbers above 0")
        require(len(set(self.budgets)) == len(self.budgets), "budgets names a length twice")
        require(self.verdicts, "a ladder compares its variants, so it cannot have verdicts=False")
        for name, variant in variants.items():
            is_pretrained = (variant.base or self.base) and not variant.model and not variant.branch
            require(
                is_pretrained, f"a ladder pretrains each variant from a config, so {name} can have no model or branch"
            )

    def _check_variant(self, name: str, variant: Variant, all_names: list[str]) -> None:
        earlier_names = all_names[: all_names.index(name)]
        require(variant.base or variant.model or self.base or self.model, f"{name} has no base config and no model")
        require(
            variant.branch in (None, *earlier_names),
            f"{name} branches from {variant.branch!r}, which is not an earlier variant",
        )
        require(
            variant.against in (None, *all_names), f"{name} is compared with {variant.against!r}, which is no variant"
        )
        sets_seed = "seed" in self.config or "seed" in variant.config
        require(not sets_seed, "a sweep sets each run's seed: choose how many with seeds=")
        for key, start in (variant.tune or {}).items():
            _check_tuned_key(key, start)
        require(variant.length > 0, f"the length of {name} must be above 0")

    @property
    def each(self) -> dict[str, Variant]:
        """Every variant by name, with the grid and the ladder expanded."""
        variants = self._gridded_variants()
        if not self.ladder:
            return variants
        baseline = self.baseline or next(iter(variants))
        longest_first = sorted(self.budgets, reverse=True)
        rungs = {}
        for size, (name, variant), budget in itertools.product(self.ladder, variants.items(), longest_first):
            rungs[_rung_name(name, size, budget)] = replace(
                self._at_size(variant, size),
                against=_rung_name(variant.against or baseline, size, budget),
                tags={**variant.tags, "variant": name, RUNG: size, "budget": budget},
                published=None,
            )
        return rungs

    def _at_size(self, variant: Variant, size: str) -> Variant:
        if isinstance(self.ladder, Mapping):
            return replace(variant, config={**self.ladder[size], **variant.config})
        recipe = re.sub(r":[^/:]*$", "", str(variant.base or self.base))
        return replace(variant, base=f"{recipe}:{size}")

    def baseline_of(self, name: str | None = None) -> str:
        """The baseline's name in `each`. On a ladder, it is at the size and budget of `name`, or else at the first."""
        baseline = self.baseline or next(iter(self._gridded_variants()))
        if not self.ladder:
            return baseline
        rungs = self.each
        tags = rungs[name or next(iter(rungs))].tags
        return _rung_name(baseline, tags[RUNG], tags["budget"])

    def _gridded_variants(self) -> dict[str, Variant]:
        variants = self._declared_variants()
        if not self.grid:
            return variants or ({str(self.base): Variant()} if self.ladder else {})
        expanded = {}
        for name, variant in (variants or {"": Variant()}).items():
            for values in itertools.product(*self.grid.values()):
                grid_point = dict(zip(self.grid, values, strict=True))
                full_name = f"{name},{_name_from(grid_point)}" if name else _name_from(grid_point)
                expanded[full_name] = replace(variant, config={**variant.config, **grid_point})
        return expanded

    def _declared_variants(self) -> dict[str, Variant]:
        if isinstance(self.variants, Mapping):
            variants = {str(name): _as_variant(variant) for name, variant in self.variants.items()}
        else:
            listed = [_as_variant(variant) for variant in self.variants]
            variants = {str(_name_from(variant.config) or variant.base or "base"): variant for variant in listed}
        require(len(variants) == len(self.variants), "two variants have the same name")
        return variants

    @property
    def metrics(self) -> list[str]:
        return [name_of(metric) for metric in self._listed_metrics]

    @property
    def declared_metrics(self) -> list[Metric]:
        return [metric for metric in self._listed_metrics if isinstance(metric, Metric)]

    @property
    def _listed_metrics(self) -> list[str | Metric]:
        return [self.metric] if isinstance(self.metric, str | Metric) else list(self.metric)


def _rung_name(variant: str, size: str, budget: float) -> str:
    return f"{variant}, {size}, {budget:g}x"


def _check_tuned_key(key: str, start: Any) -> None:
    require(key.split(".")[-1] != "seed", f"{key} cannot be tuned: a lucky seed is not a setting")
    is_number = isinstance(start, int | float) and not isinstance(start, bool) and 0 < start < math.inf
    is_list = isinstance(start, list | tuple) and len(start) > 1
    require(
        start is None or is_number or is_list,
        f"tune[{key!r}] must be a number above 0, None, or a list of two or more values, not {start!r}",
    )


def _as_variant(variant: Variant | Keys) -> Variant:
    return variant if isinstance(variant, Variant) else Variant(config=variant)


def _name_from(keys: Keys) -> str:
    return ",".join(f"{key}={value}" for key, value in keys.items())


def folder_name(variant: str) -> str:
    """The variant's name, made safe and short enough to be one part of a path."""
    name = re.sub(r"[/\\@*?\[\]#:\x00-\x1f]|^\.", "_", variant.strip()) or "_"
    if len(name.encode(errors="replace")) > _MAX_FOLDER_BYTES:
        return f"{name[:40]}-{storage.fingerprint(variant)}"
    return name


class Source(NamedTuple):
    """An experiment, and where it came from."""

    experiment: Experiment
    name: str
    question: str
    file: Path | None
    """None for a built-in experiment, or one that was given in Python."""
    code: usercode.Code = ()
    """The files that `--code` names."""


def built_in() -> dict[str, Path]:
    """The built-in experiments' files, by name."""
    return {path.stem: path for path in sorted(usercode.built_in("experiments").glob("[a-z]*.py"))}


def question_of(path: Path) -> str:
    """The first line of the file's docstring."""
    docstring = usercode.load_object(path, "__doc__") or ""
    first_line, _, _rest = docstring.strip().partition("\n")
    return first_line


def find(name: str | Experiment, code: usercode.Code = ()) -> Source:
    """Loads an experiment. `name` is a built-in name or FILE.py, with an optional `:SIZE`; or `FILE.py:Object`."""
    if isinstance(name, Experiment):
        return Source(name, "Experiment", name.question, None, code)
    with_suffix = re.fullmatch(r"(.*):([^/:]*)", name)
    stem, suffix = with_suffix.groups() if with_suffix else (name, "")
    built_in_files = built_in()
    first_part, _, rest = name.partition(":")
    if first_part in built_in_files:  # Its size may be a CONFIG, with a colon or a folder in it.
        stem = first_part
        suffix = rest
    require(
        stem in built_in_files or stem.endswith(".py"),
        f"{stem} is not a .py file or a built-in experiment: the nearest is {nearest(stem, built_in_files)}",
    )
    path = built_in_files.get(stem) or storage.to_path(stem)

    experiment = usercode.load_object(path, "__dict__").get(suffix)
    if not isinstance(experiment, Experiment):
        experiment = usercode.with_size(path, "get_experiment", suffix)()
    if not isinstance(experiment, Experiment):
        raise UserError(f"{path}: get_experiment must return a bertgpt.Experiment")
    user_file = None if stem in built_in_files else path
    return Source(experiment, name, experiment.question or question_of(path), user_file, code)
