"""What follows pretraining in an experiment: fine-tuning, evaluation and probes."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from bertgpt import config, evaluate, tasks
from bertgpt.checkpoints import runs
from bertgpt.data import tfds
from bertgpt.data.sources import Source
from bertgpt.devices import sharding
from bertgpt.loaders import examples
from bertgpt.pretrained import Model
from bertgpt.study.experiment import Evaluate, Finetune, Keys, Probe, Step, folder_name
from bertgpt.training.finetune import finetune
from bertgpt.utils import schema, storage
from bertgpt.utils.errors import nearest, require

# For a step that names no data: what it trains on, and what it is scored on.
USUAL = {
    "classify": ("tfds:glue/sst2:train", "tfds:glue/sst2:validation"),
    "regress": ("tfds:glue/stsb:train", "tfds:glue/stsb:validation"),
    "tag": ("tfds:conll2003:train", "tfds:conll2003:dev"),
    "qa": ("tfds:squad/v1.1:train", "tfds:squad/v1.1:validation"),
}
_OWN = ("train", "valid", "test", "text", "label", "limit")


def name_of(step: Step) -> str:
    return step.name if isinstance(step, Probe) else step.name or step.task


def listed(steps: Step | Sequence[Step]) -> list[Step]:
    found = list(steps) if isinstance(steps, list | tuple) else [steps]
    require(all(isinstance(step, Step) for step in found), "`then` takes Finetune, Evaluate and Probe steps")
    return found  # type: ignore[return-value]


def takes(step: Step, key: str) -> bool:
    """Whether `--then.KEY` reaches it."""
    key = key.removeprefix(f"{name_of(step)}.")
    if isinstance(step, Finetune):
        return key in _OWN or key in step.config
    return isinstance(step, Evaluate) and key in {*_OWN, *schema.field_types(evaluate.Options)}


def settle(steps: Step | Sequence[Step], asked: Keys, shared: Keys) -> tuple[Step, ...]:
    """With the command line's `--then.[NAME.]KEY=VALUE` in `asked`. `shared` are config keys for every fine-tuning."""
    names = list(map(name_of, listed(steps)))
    require(
        len(set(names)) == len(names),
        f"two steps are called {max(names, key=names.count, default='')!r}: give one a name",
    )
    settled: list[Step] = []
    for step, name in zip(listed(steps), names, strict=True):
        own = {key: value for key, value in asked.items() if key.partition(".")[0] not in names}
        own |= {key.removeprefix(f"{name}."): value for key, value in asked.items() if key.startswith(f"{name}.")}
        if isinstance(step, Finetune):
            step = _finetuning(step, own, shared)
        elif isinstance(step, Evaluate):
            step = _evaluation(step, own, shared)
        settled.append(step)
    return tuple(settled)


def _absolute(names: Any) -> str | None:
    found = schema.convert("a file's name", names or "", tuple[str, ...])
    return ",".join(config.absolute(name, "builtin") for name in found) or None


def _finetuning(step: Finetune, asked: dict[str, Any], shared: Keys) -> Finetune:
    own = {key: asked.get(key, getattr(step, key)) for key in _OWN}
    if not own["train"]:
        require(step.task in USUAL, f"Finetune({step.task!r}) names no data: give it train=, or pass --then.train=FILE")
        own["train"], own["valid"] = USUAL[step.task][0], own["valid"] or USUAL[step.task][1]
    own |= {key: _absolute(own[key]) for key in _OWN[:3]} | {"limit": schema.convert("limit", own["limit"], int | None)}
    options = {field.name for field in dataclasses.fields(evaluate.Options)}  # Those are for the other kind of step.
    given = {**shared, **{key: value for key, value in asked.items() if key not in {*_OWN, *options}}}
    kept = {
        key: value
        for key, value in step.config.items()
        if not (key in config.LENGTH_KEYS and given.keys() & {*config.LENGTH_KEYS})
    }
    return dataclasses.replace(step, **own, config=kept | given)


def _evaluation(step: Evaluate, asked: dict[str, Any], shared: Keys) -> Evaluate:
    """It takes `valid` for its data and `train` for its shots, so that one flag serves both kinds of step."""
    fields = schema.field_types(evaluate.Options)
    for key in step.options:
        require(key in fields, f"Evaluate has no option {key}: the nearest is {nearest(key, fields)}")
    options = {
        "tfds_dir": shared.get("data.tfds_dir"),
        **step.options,
        **{k: v for k, v in asked.items() if k in fields},
    }
    train, valid = USUAL.get(step.task, (None, None))
    data = options.pop("data", None) or asked.get("test") or asked.get("valid") or step.data
    if int(schema.convert("shots", options.get("shots", 0), int)):
        options["shots_from"] = _absolute(asked.get("train") or options.get("shots_from") or (None if data else train))
    require(data or valid, f"Evaluate({step.task!r}) names no data: give it data=, or pass --then.data=FILE")
    return dataclasses.replace(step, data=_absolute(data or valid), options=options)


def _overrides(step: Finetune, seed: int) -> schema.Flat:
    data = {f"data.{key}": getattr(step, key) for key in ("train", "valid", "text", "label") if getattr(step, key)}
    return {**data, **step.config, "seed": seed}


def _options(step: Evaluate, seed: int) -> evaluate.Options:
    flat = {key: value for key, value in step.options.items() if value is not None}
    return schema.build(evaluate.Options, {"seed": seed, **flat, "task": step.task, "data": step.data})


def files(step: Step) -> list[str]:
    """All that it reads."""
    if isinstance(step, Probe):
        return []
    named = (
        [step.train, step.valid, step.test]
        if isinstance(step, Finetune)
        else [step.data, step.options.get("shots_from")]
    )
    return [name for names in named if names for name in _split(names)]


def _split(names: str) -> list[str]:
    """A list with commas, unless it is the name of one file."""
    return [names] if os.path.exists(names) else names.split(",")


def tfds_dir(step: Step) -> str | None:
    if isinstance(step, Probe):
        return None
    return step.config.get("data.tfds_dir") if isinstance(step, Finetune) else step.options.get("tfds_dir")


def check(step: Step, read: bool) -> None:
    """Refuses now what would fail after pretraining. `read` is whether to open the data too."""
    if isinstance(step, Evaluate):
        _options(step, 0)
        for name in files(step) if read else ():
            if name.startswith(tfds.PREFIX):
                tfds.shards(name, tfds_dir(step))
            elif name != "builtin" and "*" not in name:
                require(storage.exists(storage.to_path(name)), f"{name}: no such file")
    if isinstance(step, Finetune):
        values = config.to_flat(config.get_config(f"finetune:{step.task}"))
        settings, task, _ = config.resolve(config.override(values, {"init": "hf:any", **_overrides(step, 0)}))
        for names in filter(None, (step.train, step.valid, step.test)) if read else ():
            if isinstance(task, tasks.Labelled):
                task.read(examples.wanted(_split(names), settings.data))
            else:
                for name in _split(names):
                    Source(name, settings.data.text).checked()


def describe(step: Step) -> dict[str, Any]:
    """For `sweep.json`."""
    return {
        "kind": type(step).__name__,
        **({"name": step.name} if isinstance(step, Probe) else dataclasses.asdict(step)),
    }


def basis(step: Step, tokenizer: str) -> dict[str, Any]:
    """What two of its results must share to be compared. A file is known by its name and size, so that it may move."""
    if isinstance(step, Probe):
        return {}
    if isinstance(step, Finetune):
        scored, limit = step.test or step.valid or step.train, [step.limit, None]
    else:
        scored, limit = step.data, [_options(step, 0).limit, _options(step, 0).max_tokens]
    paths = [(name, None if name.startswith(tfds.PREFIX) else storage.to_path(name)) for name in _split(str(scored))]
    data = [[path.name, storage.describe(path).size] if path and path.is_file() else name for name, path in paths]
    counts_tokens = step.task in ("perplexity", "causal", "masked", "text2text")
    return {"data": [data, limit], "tokenizer": tokenizer if counts_tokens else None}


def run(step: Step, name: str, model: Any, trial: Any) -> Mapping[str, Any]:
    """`name` is the MODEL, and `model()` loads it."""
    if isinstance(step, Finetune):
        workdir = runs.Run(trial.path / "then" / folder_name(name_of(step)))
        test = _split(step.test) if step.test else ()
        scores, facts = finetune(name, step.task, _overrides(step, trial.seed), workdir, test, limit=step.limit)
        weights = {f"layer_weight_{layer}": weight for layer, weight in enumerate(facts.get("layer_weights", ()))}
        return scores.metrics() | weights
    loaded: Model = model()
    if isinstance(step, Evaluate):
        return evaluate.score(loaded, _options(step, trial.seed)).metrics()
    loaded = dataclasses.replace(loaded, params=sharding.local(loaded.params))  # A probe need not know of hosts.
    return {
        key: value if isinstance(value, str) else float(value) for key, value in step.function(loaded, trial).items()
    }
