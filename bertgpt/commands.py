"""The commands as Python functions. Each returns what `--json` prints, and takes the flags as keyword arguments.

`dry_run=True` is `--dry-run`, and `overrides={"optim.lr": 0.01}` is `--config.optim.lr=0.01`. Bad input raises
`UserError`. `train`, and the methods of `Model`, serve the commands that are not here.
"""

import importlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bertgpt import cli
from bertgpt.cli import common
from bertgpt.utils import schema, storage
from bertgpt.utils.errors import require, writing

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from bertgpt.data.tokenizers import Tokenizer
    from bertgpt.pretrained import Model
    from bertgpt.study.experiment import Experiment

Name = str | os.PathLike[str]
Names = Name | Sequence[Name]
Result = dict[str, Any]
_REPEATED_FLAGS = ("code", "only", "out", "special")  # A list in any other is joined with commas.


def train_tokenizer(sources: Names, out: Name, **flags: Any) -> Result:
    """`bertgpt tokenizer train`. Give `vocab_size` or `merges`."""
    return _run("tokenizer.train", sources, out=out, **flags)


def load_tokenizer(name: Name) -> "Tokenizer":
    """Any TOKENIZER. Its `encode`, `decode` and `merges` serve the commands of those names."""
    return common.tokenizer(os.fspath(name))


def compare_tokenizers(tokenizers: Names, data: Names, **flags: Any) -> Result:
    """`bertgpt tokenizer compare`."""
    return _run("tokenizer.compare", tokenizers, after=["--data", *_words(data)], **flags)


def prepare(sources: Names, tokenizer: Name, out: Name, **flags: Any) -> Result:
    """`bertgpt prepare`."""
    return _run("prepare", sources, tokenizer=tokenizer, out=out, **flags)


def config_keys(prefix: str = "", config: "Name | ConfigDict | None" = None, **flags: Any) -> Result:
    """`bertgpt config`."""
    return _run("config", prefix, **_with_config(config), **flags)


def info(model: Name | None = None, config: "Name | ConfigDict | None" = None, **flags: Any) -> Result:
    """`bertgpt info`, for a model or for a config."""
    return _run("info", model or [], **_with_config(config), **flags)


def show_batch(config: "Name | ConfigDict", **flags: Any) -> Result:
    """`bertgpt batch`."""
    return _run("batch", **_with_config(config), **flags)


def finetune(model: Name, task: str, train: Names, workdir: Name, **flags: Any) -> Result:
    """`bertgpt finetune`. `bertgpt.load(workdir)` then gives the model."""
    return _run("finetune", model, task=task, train=train, workdir=workdir, **flags)


def evaluate_model(model: "Name | Model", task: str, data: Names, **flags: Any) -> Result:
    """`bertgpt eval`, for a model's name or for a `Model`."""
    if _is_name(model):
        return _run("eval", model, task=task, data=data, **flags)
    require("precision" not in flags, "a Model has its precision already: give that to bertgpt.load")
    return _run("eval", "MODEL", objects={"model": model}, task=task, data=data, **flags)


def export(model: "Name | Model", out: Name, format: str = "hf", **flags: Any) -> Result:
    """`bertgpt export`, for a model's name or for a `Model`."""
    if isinstance(model, str | os.PathLike):
        return _run("export", model, out=out, format=format, **flags)
    require(not flags, f"a Model is loaded already, so export takes no {' or '.join(flags)}")
    model.save(out, format)
    return {"out": os.fspath(out), "format": format}


def sweep(experiment: "Name | Experiment", workdir: Name | None = None, **flags: Any) -> Result:
    """`bertgpt sweep`, for an experiment's name or for an `Experiment`. `overrides` may set `then.train`."""
    if _is_name(experiment):
        return _run("sweep", experiment, workdir=workdir, **flags)
    return _run("sweep", objects={"experiment": experiment}, workdir=workdir, **flags)


def benchmark(models: Names, data: Name, workdir: Name, **flags: Any) -> Result:
    """`bertgpt benchmark`. `suite` is "glue" or "base", and `data` is a folder, "tfds" or "hf"."""
    return _run("benchmark", models, data=data, workdir=workdir, **flags)


def report(folders: Names, **flags: Any) -> Result:
    """`bertgpt report`."""
    return _run("report", folders, **flags)


def scaling(sources: Names, **flags: Any) -> Result:
    """`bertgpt scaling`. `predict` is a text such as "1e8:2e9", or a list of them."""
    return _run("scaling", sources, **flags)


def check_devices(config: "Name | ConfigDict | None" = None, **flags: Any) -> Result:
    """`bertgpt check`."""
    return _run("check", **_with_config(config), **flags)


def plan(config: "Name | ConfigDict", on: str, **flags: Any) -> Result:
    """`bertgpt plan`."""
    return _run("plan", **_with_config(config), on=on, **flags)


def launch(action: str | None = None, **flags: Any) -> Result:
    """`bertgpt launch`. `action` is "status", "logs", "stop" or "list". The config or the experiment must be a name.

    `env`, `secret` and `label` are dicts.
    """
    pairs = []
    for flag in ("env", "secret", "label"):
        given = flags.pop(flag, None) or {}
        require(isinstance(given, Mapping), f'{flag} must be a dict, as in {flag}={{"name": "value"}}')
        pairs += [f"--{flag}={name}={value}" for name, value in given.items()]
    return _run("launch", action or [], after=pairs, **flags)


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _with_config(config: Any) -> dict[str, Any]:
    if config is None or _is_name(config):
        return {"config": config}
    return {"config": "CONFIG", "objects": {"config": config}}


def _words(value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    for item in values:
        is_plain = isinstance(item, str | os.PathLike | int | float)
        require(is_plain, f"a {type(item).__name__} cannot stand here: save it, and give its path")
    return [str(item) for item in values]


def _run(
    name: str,
    positional: Any = (),
    after: Sequence[str] = (),
    objects: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    **flags: Any,
) -> Result:
    """Runs a command through its own parser, so both ways in have the same checks. `objects` replace parsed names."""
    argv = []
    for key, value in flags.items():
        flag = "--" + key.replace("_", "-")
        if value is True:
            argv.append(flag)
        elif value is not None and value is not False:
            words = _words(value) if key in _REPEATED_FLAGS else [",".join(_words(value))]
            argv += [f"{flag}={word}" for word in words]

    command = importlib.import_module(f"bertgpt.cli.{name}")
    args = cli.parse(command, [*_words(positional), *argv, *after])
    require(not overrides or args.takes_overrides, f"{name} takes no overrides")
    vars(args).update(objects or {}, overrides=schema.flatten(overrides or {}), from_python=True, result={})
    with writing(), storage.blaming_outages():
        command.run(args)
    return args.result
