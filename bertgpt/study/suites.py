"""Benchmark suites: their tasks, the step that scores each, and their averages."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt.study import suite_files
from bertgpt.study.experiment import Benchmark, Evaluate, Finetune
from bertgpt.utils import storage
from bertgpt.utils.errors import nearest, require

AVERAGE = "average"
BITS_PER_BYTE = "bits_per_byte"
# BERT's protocol. A run is scored at its end, so the reported data chooses no checkpoint.
_PROTOCOL = {"batch_size": 32, "epochs": 3, "eval.every": 10**9}


class _GlueTask(NamedTuple):
    kind: str
    metric: str
    class_names: tuple[str, ...] = ()
    """In TFDS and on the hub, where the metric is the F1 of the second class, since sorting would put it first."""


# BERT's choice of metrics, and of tasks: it leaves out WNLI.
GLUE = {
    "cola": _GlueTask("classify", "matthews"),
    "sst2": _GlueTask("classify", "accuracy"),
    "mrpc": _GlueTask("classify", "f1_binary", ("not_equivalent", "equivalent")),
    "qqp": _GlueTask("classify", "f1_binary", ("not_duplicate", "duplicate")),
    "stsb": _GlueTask("regress", "spearman"),
    "mnli": _GlueTask("classify", "accuracy"),
    "qnli": _GlueTask("classify", "accuracy"),
    "rte": _GlueTask("classify", "accuracy"),
}
_GLUE_SOURCES = {"tfds": "tfds:glue/{task}:{split}", "hf": "hf:nyu-mll/glue:{task}:{split}"}


class _BaseTask(NamedTuple):
    layouts: tuple[str, ...]
    """The benchmarks of `evaluate/benchmarks.py` that its files may be recognised as. LAMBADA's are plain text."""
    metric: str
    split: str
    hub: str
    tfds: str | None = None
    """None where TFDS lacks the task, or has it in another version or layout."""
    kind: str = "choice"
    template: str | None = None


# The repositories and splits are lm-evaluation-harness's, and the accuracy is per character where it reports that.
BASE = {
    "hellaswag": _BaseTask(("HellaSwag",), "centred_norm", "validation", "Rowan/hellaswag:default"),
    "arc_easy": _BaseTask(("ARC",), "centred_norm", "test", "allenai/ai2_arc:ARC-Easy", "ai2_arc/ARC-Easy"),
    "arc_challenge": _BaseTask(
        ("ARC",), "centred_norm", "test", "allenai/ai2_arc:ARC-Challenge", "ai2_arc/ARC-Challenge"
    ),
    "piqa": _BaseTask(("PIQA",), "centred_norm", "validation", "baber/piqa:default", "piqa"),
    # Its makers' files have ARC's layout. The template keeps ARC's prompt from them.
    "openbookqa": _BaseTask(
        ("OpenBookQA", "ARC"), "centred_norm", "test", "allenai/openbookqa:main", template="{question_stem}"
    ),
    "winogrande": _BaseTask(("WinoGrande",), "centred", "validation", "allenai/winogrande:winogrande_xl"),
    "boolq": _BaseTask(("BoolQ",), "centred", "validation", "aps/super_glue:boolq", "super_glue/boolq"),
    "copa": _BaseTask(("COPA",), "centred", "validation", "aps/super_glue:copa", "super_glue/copa"),
    "social_iqa": _BaseTask(("Social IQa",), "centred", "validation", "lighteval/siqa:default"),
    "commonsense_qa": _BaseTask(("CommonsenseQA",), "centred", "validation", "tau/commonsense_qa:default"),
    "lambada": _BaseTask((), "centred", "test", "EleutherAI/lambada_openai:default", kind="last-word"),
}
SUITES: dict[str, Collection[str]] = {"glue": GLUE, "base": BASE}
_SYNONYMS = {"siqa": "socialiqa", "lambadaopenai": "lambada"}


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


@dataclass(frozen=True)
class SuiteEvaluation(Evaluate):
    """One task of a `Benchmark` that prompts the model as it is."""

    suite: str = ""
    metric: str = ""

    @property
    def scores(self) -> dict[str, str]:
        return {str(self.name): f"{self.name}/{self.metric}"}


SuiteStep = SuiteTask | SuiteEvaluation


def is_prompted(step: Any) -> bool:
    """Whether it is a `Benchmark` that trains nothing."""
    return isinstance(step, Benchmark) and step.suite == "base"


def expand(benchmark: Benchmark) -> list[SuiteStep]:
    """A step for each task. With no `tasks`, those are the ones that `data` has."""
    require(benchmark.suite in SUITES, f"there is no suite {benchmark.suite!r}: choose from {', '.join(SUITES)}")
    make_step = _evaluation if is_prompted(benchmark) else _finetuning
    suite = SUITES[benchmark.suite]
    by_plain_name = {_plain(name): name for name in suite}
    for name in map(_plain, benchmark.tasks):
        require(name in by_plain_name, f"{benchmark.suite} has no task {name!r}: the nearest is {nearest(name, suite)}")
    names = list(dict.fromkeys(by_plain_name[_plain(name)] for name in benchmark.tasks))

    if benchmark.data == "tfds" and is_prompted(benchmark):
        names = names or [name for name, task in BASE.items() if task.tfds]
    if benchmark.data in ("tfds", "hf"):
        return [make_step(benchmark, name, None) for name in names or suite]
    root = storage.to_path(benchmark.data)
    require(storage.exists(root), f"{root}: no such directory")
    folders = {_plain(name): root / name for name in storage.names(root)}
    names = names or [name for name in suite if _plain(name) in folders]
    require(names, f"{root} has no folder for a task of {benchmark.suite}: {', '.join(suite)}")
    for name in names:
        require(_plain(name) in folders, f"{root} has no folder for {name}")
    return [make_step(benchmark, name, folders[_plain(name)]) for name in names]


def _plain(name: str) -> str:
    """The makers' own folders have names such as `SST-2` and `ARC-Easy`."""
    plain = name.lower().replace("-", "").replace("_", "")
    return _SYNONYMS.get(plain, plain)


def _finetuning(benchmark: Benchmark, name: str, folder: Path | None) -> SuiteStep:
    task = GLUE[name]

    def files(split: str) -> str:
        if folder:
            return suite_files.of_glue(folder, split)
        return _GLUE_SOURCES[benchmark.data].format(task=name, split=split)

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
    if task.class_names:  # Any other spelling is then refused, and not guessed at.
        has_names = not folder or suite_files.names_classes(files("train"))
        labels = task.class_names if has_names else ("0", "1")
        step = dataclasses.replace(step, config={**step.config, "task.labels": labels})
    return step


def _evaluation(benchmark: Benchmark, name: str, folder: Path | None) -> SuiteStep:
    task = BASE[name]
    if folder:
        data = suite_files.by_last_word(folder, task.split)
    elif benchmark.data == "hf":
        data = f"hf:{task.hub}:{task.split}"
    else:
        require(task.tfds, f"TFDS does not have {name} as this suite scores it: take the data from hf, or a folder")
        data = f"tfds:{task.tfds}:{task.split}"
    options = {"limit": benchmark.limit, "template": task.template, **benchmark.config}
    return SuiteEvaluation(task.kind, data, options, name, suite=benchmark.suite, metric=task.metric)


def averages(steps: Sequence[Any], scores: Mapping[str, Any]) -> dict[str, Any]:
    """Each suite's unweighted means over its tasks, of numbers or of arrays. As in BERT's, both MNLI sets count."""
    parts: dict[str, list[str]] = collections.defaultdict(list)
    for step in steps:
        if isinstance(step, SuiteStep):
            parts[f"{step.suite}/{AVERAGE}"] += step.scores.values()
        if isinstance(step, SuiteEvaluation) and f"{step.name}/{BITS_PER_BYTE}" in scores:
            parts[f"{step.suite}/{BITS_PER_BYTE}"].append(f"{step.name}/{BITS_PER_BYTE}")
    return {average: sum(scores[metric] for metric in metrics) / len(metrics) for average, metrics in parts.items()}


def caveats(suite: str, described: Mapping[str, Any]) -> list[str]:
    """Why a variant's average is not that of the whole suite. `described` is the variant as `sweep.json` has it."""
    present = [name for name in SUITES[suite] if described.get(f"then.{name}.suite") == suite]
    if not present:
        return []

    def values_of(*keys: str) -> list[str]:
        values = {described.get(f"then.{name}.{key}") for name in present for key in keys}
        return sorted({str(value) for value in values if value} - {"0"})

    notes = []
    if missing := [name for name in SUITES[suite] if name not in present]:
        notes.append(f"The average lacks {', '.join(missing)}, so it does not compare with one of the whole suite.")
    if limits := values_of("limit", "options.limit"):
        notes.append(f"At most the first {' or '.join(limits)} examples of a task are scored.")
    if shots := values_of("options.shots"):
        notes.append(f"This is not zero-shot: prompts have {' or '.join(shots)} solved examples.")
    return notes
