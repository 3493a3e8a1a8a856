"""Benchmark suites: their tasks, where each one's files are, and their average."""

import collections
import dataclasses
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt.study.experiment import Benchmark, Finetune
from bertgpt.utils import storage
from bertgpt.utils.errors import UserError, nearest, require

AVERAGE = "average"
_TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl", ".json", ".parquet")
# BERT's protocol. A run is scored at its end, so the reported data chooses no checkpoint.
_PROTOCOL = {"batch_size": 32, "epochs": 3, "eval.every": 10**9}


class _Task(NamedTuple):
    kind: str
    metric: str
    tfds_labels: tuple[str, ...] = ()
    """Where the metric is the F1 of the second class, since sorting these names would put it first."""


# BERT's choice of metrics, and of tasks: it leaves out WNLI.
GLUE = {
    "cola": _Task("classify", "matthews"),
    "sst2": _Task("classify", "accuracy"),
    "mrpc": _Task("classify", "f1_binary", ("not_equivalent", "equivalent")),
    "qqp": _Task("classify", "f1_binary", ("not_duplicate", "duplicate")),
    "stsb": _Task("regress", "spearman"),
    "mnli": _Task("classify", "accuracy"),
    "qnli": _Task("classify", "accuracy"),
    "rte": _Task("classify", "accuracy"),
}
SUITES = {"glue": GLUE}

# The names that a split's files have in GLUE's download, on the hub, and in CoLA's own release.
_FILE_NAMES = {
    "train": [["train"], ["in_domain_train"]],
    "validation": [["dev"], ["validation"], ["in_domain_dev", "out_of_domain_dev"]],
    "validation_matched": [["dev_matched"], ["validation_matched"]],
    "validation_mismatched": [["dev_mismatched"], ["validation_mismatched"]],
}


@dataclass(frozen=True)
class SuiteTask(Finetune):
    """One fine-tuning of a `Benchmark`. Its rate is tuned, unless its config gives one."""

    suite: str = ""
    metric: str = ""
    mismatched: str | None = None  # MNLI's second validation set.

    @property
    def scores(self) -> dict[str, str]:
        """The full name of each metric that enters the average, by its column in the table."""
        scores = {str(self.name): f"{self.name}/{self.metric}"}
        if self.mismatched:
            scores[f"{self.name}_mismatched"] = f"{self.name}/mismatched_{self.metric}"
        return scores


def expand(benchmark: Benchmark) -> list[SuiteTask]:
    """A fine-tuning for each task. With no `tasks`, those are the ones that `data` has."""
    require(benchmark.suite in SUITES, f"there is no suite {benchmark.suite!r}: choose from {', '.join(SUITES)}")
    require(benchmark.data != "hf", "data sets cannot be read from the hub: give a folder of tasks, or tfds")
    suite = SUITES[benchmark.suite]
    names = [_plain(name) for name in benchmark.tasks]
    for name in names:
        require(name in suite, f"{benchmark.suite} has no task {name!r}: the nearest is {nearest(name, suite)}")

    if benchmark.data == "tfds":
        return [_suite_task(benchmark, name, folder=None) for name in dict.fromkeys(names or suite)]
    root = storage.to_path(benchmark.data)
    require(storage.exists(root), f"{root}: no such directory")
    folders = {_plain(name): root / name for name in storage.names(root)}
    names = names or [name for name in suite if name in folders]
    require(names, f"{root} has no folder for a task of {benchmark.suite}: {', '.join(suite)}")
    for name in names:
        require(name in folders, f"{root} has no folder for {name}")
    return [_suite_task(benchmark, name, folders[name]) for name in dict.fromkeys(names)]


def _plain(name: str) -> str:
    """GLUE's own folders have names such as `SST-2`."""
    return name.lower().replace("-", "").replace("_", "")


def _suite_task(benchmark: Benchmark, name: str, folder: Path | None) -> SuiteTask:
    task = SUITES[benchmark.suite][name]

    def files(split: str) -> str:
        return _files(folder, split) if folder else f"tfds:{benchmark.suite}/{name}:{split}"

    step = SuiteTask(
        task.kind,
        train=files("train"),
        valid=files("validation_matched" if name == "mnli" else "validation"),
        mismatched=files("validation_mismatched") if name == "mnli" else None,
        limit=benchmark.limit,
        config=_PROTOCOL,
        name=name,
        suite=benchmark.suite,
        metric=task.metric,
    )
    if task.tfds_labels:  # In files they are 0 and 1. Any other spelling is then refused, and not guessed at.
        labels = ("0", "1") if folder else task.tfds_labels
        step = dataclasses.replace(step, config={**step.config, "task.labels": labels})
    return step


def _files(folder: Path, split: str) -> str:
    files_by_stem = collections.defaultdict(list)
    for name in sorted(storage.names(folder)):
        if name.endswith(_TABLE_SUFFIXES):
            path = Path(name)
            stem = re.sub(r"-\d+-of-\d+$", "", path.stem)  # The hub's shards.
            files_by_stem[stem].append(folder / name)
    for stems in _FILE_NAMES[split]:
        if all(stem in files_by_stem for stem in stems):
            paths = [path for stem in stems for path in files_by_stem[stem]]
            require(len({path.suffix for path in paths}) == 1, f"{folder} has {stems[0]} in two formats: keep one")
            return ",".join(map(str, paths))
    (usual,), *_ = _FILE_NAMES[split]
    raise UserError(f"{folder} has no {usual}.tsv, nor that split in another table format")


def averages(steps: Sequence[Any], scores: Mapping[str, Any]) -> dict[str, float]:
    """Each suite's unweighted mean. As in BERT's, both of MNLI's sets count."""
    by_suite: dict[str, list[float]] = {}
    for step in steps:
        if isinstance(step, SuiteTask):
            by_suite.setdefault(step.suite, []).extend(scores[metric] for metric in step.scores.values())
    return {f"{suite}/{AVERAGE}": statistics.fmean(values) for suite, values in by_suite.items()}
