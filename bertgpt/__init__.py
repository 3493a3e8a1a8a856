"""Pretrain BERT, GPT, T5 and BART in JAX, from one block and one sharded train step."""

import importlib
from typing import Any

from bertgpt import aliases

__version__ = "0.1.0"

# Resolved on first use, so that `import bertgpt` and `bertgpt --help` do not wait for JAX.
_HOMES = {
    "Arch": "model.arch",
    "Batch": "batch",
    "Evaluate": "study.experiment",
    "Experiment": "study.experiment",
    "Finetune": "study.experiment",
    "Model": "pretrained",
    "Probe": "study.experiment",
    "Target": "batch",
    "Task": "tasks.task",
    "Tokens": "batch",
    "UserError": "utils.errors",
    "Variant": "study.experiment",
    "get_config": "config",
    "load": "pretrained",
    "train": "training.loop",
}
__all__ = list(_HOMES)

aliases.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bertgpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bertgpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
