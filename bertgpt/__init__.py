"""Pretrain BERT, GPT, T5 and BART in JAX, from one block and one sharded train step."""

import importlib
from typing import Any

from bertgpt import aliases

__version__ = "0.1.0"

# Resolved on first use, so that `import bertgpt` and `bertgpt --help` do not wait for JAX.
_HOMES = {
    "Arch": "model.arch",
    "Attention": "model.attention",
    "Batch": "batch",
    "Benchmark": "study.experiment",
    "Block": "model.block",
    "Causal": "tasks.pretraining.causal",
    "Classify": "tasks.finetuning.classify",
    "Context": "model.context",
    "Contrastive": "tasks.finetuning.contrastive",
    "Denoise": "tasks.pretraining.denoise",
    "Dense": "model.layers",
    "Electra": "tasks.pretraining.electra",
    "Evaluate": "study.experiment",
    "Experiment": "study.experiment",
    "Experts": "model.experts",
    "Finetune": "study.experiment",
    "Head": "model.arch",
    "Hybrid": "tasks.pretraining.hybrid",
    "Masked": "tasks.pretraining.masked",
    "Metric": "utils.metric",
    "Mlp": "model.mlp",
    "Model": "pretrained",
    "Norm": "model.layers",
    "Prefix": "tasks.pretraining.prefix",
    "Probe": "study.experiment",
    "Progress": "training.callbacks",
    "Qa": "tasks.finetuning.qa",
    "Regress": "tasks.finetuning.classify",
    "Span": "tasks.pretraining.span",
    "Tag": "tasks.finetuning.tag",
    "Target": "batch",
    "Task": "tasks.task",
    "Text2Text": "tasks.finetuning.text2text",
    "Tokens": "batch",
    "Ul2": "tasks.pretraining.ul2",
    "UserError": "utils.errors",
    "Variant": "study.experiment",
    "attend": "model.attention",
    "benchmark": "commands",
    "check_devices": "commands",
    "compare_tokenizers": "commands",
    "config_keys": "commands",
    "evaluate_model": "commands",
    "export": "commands",
    "finetune": "commands",
    "get_config": "config",
    "info": "commands",
    "launch": "commands",
    "load": "pretrained",
    "load_runs": "study.frames",
    "load_tokenizer": "commands",
    "look_back": "model.kv_cache",
    "plan": "commands",
    "prepare": "commands",
    "report": "commands",
    "scaling": "commands",
    "show_batch": "commands",
    "sweep": "commands",
    "train": "training.loop",
    "train_tokenizer": "commands",
    "transfer_experiment": "study.transfer",
    "with_role": "model.roles",
}
__all__ = list(_HOMES)

aliases.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bertgpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bertgpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
