"""The downstream steps of an experiment, which follow pretraining: fine-tuning, evaluation and probes."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from bertgpt import config, evaluate, tasks
from bertgpt.checkpoints import runs
from bertgpt.data import sources
from bertgpt.data.sources import Source
from bertgpt.data.tables.reading import DATA_SET_PREFIXES
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.devices import sharding
from bertgpt.evaluate import questions
from bertgpt.loaders import examples
from bertgpt.model.arch import Arch
from bertgpt.pretrained import Model
from bertgpt.study import suites
from bertgpt.study.experiment import Benchmark, Evaluate, Finetune, Keys, Probe, Step, Steps, folder_name
from bertgpt.study.suites import SuiteEvaluation, SuiteStep, SuiteTask
from bertgpt.training.finetune import finetune, fitted_recipe
from bertgpt.utils import editions, metric, schema, storage
from bertgpt.utils.errors import nearest, require
from bertgpt.utils.metric import Metric
from bertgpt.utils.scores import Scores
from bertgpt.utils.usercode import Code

# The training and validation splits of a step that names no data.
DEFAULT_DATA = {
    "classify": ("tfds:glue/sst2:train", "tfds:glue/sst2:validation"),
    "regress": ("tfds:glue/stsb:train", "tfds:glue/stsb:validation"),
    "tag": ("tfds:conll2003:train", "tfds:conll2003:dev"),
    "qa": ("tfds:squad/v1.1:train", "tfds:squad/v1.1:validation"),
}
_SPLITS = ("train", "valid", "test")
_FILE_FIELDS = (*_SPLITS, "text", "label")
_DATA_FIELDS = (*_FILE_FIELDS, "limit")  # Fields of `Finetune`, as opposed to keys of its config.
_BENCHMARK_FIELDS = ("data", "tasks")
_SUITE_OPTIONS = ("limit", "shots", "tfds_dir")  # The options of `eval` that suit all of a suite's tasks at once.
_PER_TOKEN_TASKS = ("perplexity", "causal", "masked", "text2text")  # Their loss depends on the tokenizer.


def name_of(step: Step) -> str:
    if isinstance(step, Probe):
        return step.name
    return step.name or step.task


def as_list(then: Steps) -> list[Step | Benchmark]:
    steps = list(then) if isinstance(then, list | tuple) else [then]
    is_step = [isinstance(step, Step | Benchmark) for step in steps]
    require(all(is_step), "`then` takes Finetune, Evaluate, Benchmark and Probe steps")
    return steps  # type: ignore[return-value]


def _expanded(then: Steps, overrides: Keys) -> list[Step]:
    """With each benchmark's tasks in its place."""
    steps: list[Step] = []
    for step in as_list(then):
        if not isinstance(step, Benchmark):
            steps.append(step)
            continue
        task_names = schema.convert("tasks", overrides.get("tasks", step.tasks), tuple[str, ...])
        benchmark = dataclasses.replace(step, data=str(overrides.get("data", step.data)), tasks=task_names)
        for task in suites.expand(benchmark):
            if isinstance(task, SuiteTask):
                task = dataclasses.replace(task, config=config_with(task.config, step.config))
            steps.append(task)
    return steps


def config_with(step_config: Keys, keys: Keys) -> dict[str, Any]:
    """A new length replaces the old, in whatever unit."""
    if any(key in keys for key in config.LENGTH_KEYS):
        step_config = {key: value for key, value in step_config.items() if key not in config.LENGTH_KEYS}
    return {**step_config, **keys}


def takes(step: Step, key: str) -> bool:
    """Whether `--then.KEY` applies to the step."""
    if isinstance(step, SuiteEvaluation) and not key.startswith(f"{step.name}."):
        return key in (*_BENCHMARK_FIELDS, *_SUITE_OPTIONS)
    if isinstance(step, SuiteTask) and key in (*_BENCHMARK_FIELDS, *_FILE_FIELDS):
        return key in _BENCHMARK_FIELDS  # One file cannot serve all of a suite's tasks.
    key = key.removeprefix(f"{name_of(step)}.")
    if isinstance(step, Finetune):
        return key in _DATA_FIELDS or key in step.config
    if isinstance(step, Evaluate):
        return key in _DATA_FIELDS or key in schema.field_types(evaluate.Options)
    return False


def accepts(step: Step, key: str) -> bool:
    """Whether the step has a field, option or config key of this name, which may begin with the step's own."""
    if isinstance(step, Finetune) and key.removeprefix(f"{name_of(step)}.") in config_of(step):
        return True
    return takes(step, key)


def config_of(step: Finetune) -> schema.Flat:
    """All its config keys, with the values that do not depend on the model."""
    defaults = config.to_flat(config.get_config(f"finetune:{step.task}"))
    return config.override(defaults, {"init": "hf:any", **_finetune_overrides(step, seed=0)})


def resolve(then: Steps, overrides: Keys, shared_config: Keys) -> tuple[Step, ...]:
    """The steps with their default data, and with `overrides`, the command line's `--then.[NAME.]KEY=VALUE`.

    `shared_config` holds config keys for every fine-tuning.
    """
    steps = _expanded(then, overrides)
    names = [name_of(step) for step in steps]
    commonest = max(names, key=names.count, default="")
    require(len(set(names)) == len(names), f"two steps are called {commonest!r}: give one a name")

    for_all_steps = {key: value for key, value in overrides.items() if key.partition(".")[0] not in names}
    if any(isinstance(step, SuiteStep) for step in steps):  # Then `data` is the suite's folder.
        for_all_steps.pop("data", None)
    resolved: list[Step] = []
    for step in steps:
        prefix = f"{name_of(step)}."
        for_this_step = {key.removeprefix(prefix): value for key, value in overrides.items() if key.startswith(prefix)}
        if isinstance(step, SuiteTask):
            for_suites = {key: value for key, value in for_all_steps.items() if key not in _FILE_FIELDS}
            step = _resolve_finetune(step, for_suites | for_this_step, shared_config)
        elif isinstance(step, SuiteEvaluation):
            for_suites = {key: value for key, value in for_all_steps.items() if key in _SUITE_OPTIONS}
            step = _resolve_evaluate(step, for_suites | for_this_step, shared_config)
        elif isinstance(step, Finetune):
            step = _resolve_finetune(step, for_all_steps | for_this_step, shared_config)
        elif isinstance(step, Evaluate):
            step = _resolve_evaluate(step, for_all_steps | for_this_step, shared_config)
        resolved.append(step)
    return tuple(resolved)


def _absolute(names: Any) -> str | None:
    """One or several file names, made absolute and joined by commas."""
    file_names = schema.convert("a file's name", names or "", tuple[str, ...])
    return ",".join(config.absolute(name, "builtin") for name in file_names) or None


def _resolve_finetune(step: Finetune, overrides: dict[str, Any], shared_config: Keys) -> Finetune:
    fields = {name: overrides.get(name, getattr(step, name)) for name in _DATA_FIELDS}
    if not fields["train"]:
        require(
            step.task in DEFAULT_DATA,
            f"Finetune({step.task!r}) names no data: give it train=, or pass --then.train=FILE",
        )
        default_train, default_valid = DEFAULT_DATA[step.task]
        fields["train"] = default_train
        fields["valid"] = fields["valid"] or default_valid
    for split in _SPLITS:
        fields[split] = _absolute(fields[split])
    fields["limit"] = schema.convert("limit", fields["limit"], int | None)

    evaluate_options = {field.name for field in dataclasses.fields(evaluate.Options)}
    config_overrides = dict(shared_config)
    for key, value in overrides.items():
        if key not in (*_DATA_FIELDS, *_BENCHMARK_FIELDS, *evaluate_options):
            config_overrides[key] = value
    return dataclasses.replace(step, **fields, config=config_with(step.config, config_overrides))


def _resolve_evaluate(step: Evaluate, overrides: dict[str, Any], shared_config: Keys) -> Evaluate:
    """It takes `valid` for its data and `train` for its shots, so that one flag serves both kinds of step."""
    known_options = schema.field_types(evaluate.Options)
    for key in step.options:
        require(key in known_options, f"Evaluate has no option {key}: the nearest is {nearest(key, known_options)}")
    options = {
        "tfds_dir": shared_config.get("data.tfds_dir"),
        **step.options,
        **{key: value for key, value in overrides.items() if key in known_options},
    }

    data = options.pop("data", None) or overrides.get("test") or overrides.get("valid") or step.data
    shots_from = overrides.get("train") or options.get("shots_from")
    if not data and step.task in DEFAULT_DATA:
        default_train, data = DEFAULT_DATA[step.task]
        shots_from = shots_from or default_train
    if schema.convert("shots", options.get("shots", 0), int):
        options["shots_from"] = _absolute(shots_from)
    require(data, f"Evaluate({step.task!r}) names no data: give it data=, or pass --then.data=FILE")
    return dataclasses.replace(step, data=_absolute(data), options=options)


def _finetune_overrides(step: Finetune, seed: int) -> schema.Flat:
    data = {f"data.{key}": getattr(step, key) for key in ("train", "valid", "text", "label") if getattr(step, key)}
    return {**data, **step.config, "seed": seed}


def _evaluate_options(step: Evaluate, seed: int) -> evaluate.Options:
    options = {key: value for key, value in step.options.items() if value is not None}
    return schema.build(evaluate.Options, {"seed": seed, **options, "task": step.task, "data": step.data})


def metrics_of(step: Finetune) -> list[Metric]:
    """The task's metrics, beginning with its main one."""
    if isinstance(step, SuiteTask):
        return [metric.of(step.metric)]
    task = config.resolve(config_of(step)).task
    return [metric.of(each) for each in (task.metrics if isinstance(task, tasks.Labelled) else ("loss",))]


def starting_value(step: Finetune, key: str, model: str, code: Code) -> Any:
    """The value that the key has when the step fine-tunes this model."""
    overrides = _finetune_overrides(step, seed=0)
    recipe = fitted_recipe(model, step.task, overrides, code)
    return config.resolve(config.override(recipe.values, {"init": model, **overrides})).flat[key]


def files(step: Step) -> list[str]:
    """Every file, and every split in TFDS or on the hub, that the step reads."""
    if isinstance(step, Finetune):
        return [*_file_names(step.train), *_file_names(step.valid), *_file_names(step.test), *_mismatched(step)]
    if isinstance(step, Evaluate):
        return [*_file_names(step.data), *_file_names(step.options.get("shots_from"))]
    return []


def _mismatched(step: Finetune) -> list[str]:
    return _file_names(step.mismatched) if isinstance(step, SuiteTask) else []


def _file_names(names: str | None) -> list[str]:
    """Splits at commas, unless the whole is the name of one file."""
    if not names:
        return []
    return [names] if os.path.exists(names) else names.split(",")


def tfds_dir(step: Step) -> str | None:
    if isinstance(step, Finetune):
        return step.config.get("data.tfds_dir")
    if isinstance(step, Evaluate):
        return step.options.get("tfds_dir")
    return None


def check(step: Step, read_data: bool) -> None:
    """Refuses now what would otherwise fail after pretraining."""
    if isinstance(step, Evaluate):
        _check_evaluate(step, read_data)
    elif isinstance(step, Finetune):
        _check_finetune(step, read_data)


def _check_evaluate(step: Evaluate, read_data: bool) -> None:
    options = _evaluate_options(step, seed=0)
    if not read_data:
        return
    options.check_files()
    if isinstance(step, SuiteEvaluation):
        _check_layout(step, options)


def _check_layout(step: SuiteEvaluation, options: evaluate.Options) -> None:
    """`eval` would give any other table a plain prompt, and the score would pass for the benchmark's."""
    layouts = suites.BASE[str(step.name)].layouts
    if layouts:
        is_recognised = questions.benchmark_name(options) in layouts
        require(is_recognised, f"{step.data} lacks the columns of {layouts[0]}, as its makers or the hub have them")
    else:
        options.wanted.open().texts(but=(), counts=(1,))


def check_promptable(arch: Arch) -> None:
    """Refuses a model that the suite `base` cannot score. An encoder would see the rest of each answer."""
    require(arch.decoder_layers, "it is an encoder, and the suite base needs a decoder: use the suite glue")
    require(arch.token_head, "it has no language-model head, which the suite base needs")
    require(arch.causal, "it has model.causal=false, so it would read the answers of the suite base")


def _check_finetune(step: Finetune, read_data: bool) -> None:
    resolved = config.resolve(config_of(step))
    if not read_data:
        return
    for split in filter(None, (step.train, step.valid, step.test, *_mismatched(step))):
        if isinstance(resolved.task, tasks.Labelled):
            resolved.task.read(examples.wanted(_file_names(split), resolved.settings.data, editions.CURRENT))
        else:
            for name in _file_names(split):
                Source(name, resolved.settings.data.text).checked()


def describe(step: Step) -> dict[str, Any]:
    """The step as `sweep.json` records it."""
    fields = {"name": step.name} if isinstance(step, Probe) else dataclasses.asdict(step)
    return {"kind": type(step).__name__, **fields}


def conditions(step: Step, tokenizer: Tokenizer) -> dict[str, Any]:
    """What two results of the step must share to be comparable: the data scored, and for some tasks the tokenizer."""
    if isinstance(step, Probe):
        return {}
    if isinstance(step, Finetune):
        scored = _file_names(step.test or step.valid or step.train)
        also_scored = _mismatched(step)
        limits = [step.limit, None]
    else:
        options = _evaluate_options(step, seed=0)
        scored = _file_names(step.data)
        also_scored = []
        limits = [options.limit, options.max_tokens]
    return {
        "data": [[_identify(name) for name in scored], limits],
        # Format 1 has only `data`, which knows a folder, a glob or a data set by its name alone.
        "files": storage.fingerprint([sources.identity(name) for name in scored + also_scored]),
        "tokenizer": tokenizer.fingerprint if step.task in _PER_TOKEN_TASKS else None,
        "lossy_tokenizer": None if tokenizer.lossless else tokenizer.fingerprint,  # It has less text to predict.
    }


def all_conditions(steps: Sequence[Step], tokenizer: Tokenizer) -> dict[str, Any]:
    """By step, and for a suite's average, by the suite."""
    by_name = {name_of(step): conditions(step, tokenizer) for step in steps}
    for step in steps:
        if isinstance(step, SuiteStep):
            of_task = by_name[name_of(step)]
            of_suite = by_name.setdefault(step.suite, of_task | {"data": []})
            of_suite["data"].append(of_task["data"])
            of_suite["files"] = storage.fingerprint([of_suite["files"], of_task["files"]])
    return by_name


def _identify(name: str) -> Any:
    """A file is identified by its base name and size, so that it may be moved."""
    if name.startswith(DATA_SET_PREFIXES):
        return name
    path = storage.to_path(name)
    return [path.name, storage.describe(path).size] if path.is_file() else name


class Outcome(NamedTuple):
    metrics: Mapping[str, Any]
    scores: Scores | None = None
    """An evaluation's results for each example."""


def run(step: Step, model_name: str, load_model: Callable[[], Model], trial: Any) -> Outcome:
    """Runs the step on a trial's model."""
    if isinstance(step, Finetune):
        workdir = runs.Run(trial.path / "then" / folder_name(name_of(step)))
        overrides = _finetune_overrides(step, trial.seed)
        finetuned = functools.partial(
            finetune, model_name, step.task, overrides, workdir, limit=step.limit, code=trial.arm.code_files
        )
        scores, facts = finetuned(_file_names(step.test))
        measured = scores.metrics()
        measured |= {f"layer_weight_{layer}": weight for layer, weight in enumerate(facts.get("layer_weights", ()))}
        if mismatched := _mismatched(step):  # The run is finished, so this only scores.
            measured |= {f"mismatched_{name}": value for name, value in finetuned(mismatched).scores.metrics().items()}
        return Outcome(measured)

    model = load_model()
    if isinstance(step, Evaluate):
        scores = evaluate.score(model, _evaluate_options(step, trial.seed))
        return Outcome(scores.metrics(), scores)

    model = dataclasses.replace(model, params=sharding.local(model.params))  # A probe need not know about hosts.
    probed = step.function(model, trial)
    return Outcome({key: value if isinstance(value, str) else float(value) for key, value in probed.items()})
