"""Objectives, one to a file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.model.arch import Head
from bertgpt.tasks.finetuning.classify import Classify, Regress
from bertgpt.tasks.finetuning.contrastive import Contrastive
from bertgpt.tasks.finetuning.labelled import Labelled
from bertgpt.tasks.finetuning.qa import Qa
from bertgpt.tasks.finetuning.tag import Tag
from bertgpt.tasks.finetuning.text2text import Text2Text
from bertgpt.tasks.pretraining.causal import Causal
from bertgpt.tasks.pretraining.denoise import Denoise
from bertgpt.tasks.pretraining.masked import Masked
from bertgpt.tasks.pretraining.span import Span
from bertgpt.tasks.task import Layout, Task
from bertgpt.utils import storage, usercode
from bertgpt.utils.errors import require

__all__ = ["Labelled", "Layout", "Task", "file_of", "find"]

LABELLED: dict[str, type[Labelled]] = {
    "classify": Classify,
    "regress": Regress,
    "tag": Tag,
    "qa": Qa,
    "text2text": Text2Text,
    "contrastive": Contrastive,
}
BUILT_IN: dict[str, type[Task]] = {"causal": Causal, "masked": Masked, "span": Span, "denoise": Denoise, **LABELLED}


def file_of(name: str) -> Path | None:
    """The file in `path.py:Object`."""
    path = name.rpartition(":")[0]
    return storage.to_path(path) if path.endswith(".py") else None


def find(name: str) -> type[Task]:
    if (path := file_of(name)) is None:
        require(name in BUILT_IN, f"task.name={name} is unknown: use {', '.join(BUILT_IN)} or FILE.py:Class")
        return BUILT_IN[name]
    found = usercode.load_object(path, name.rpartition(":")[2])
    require(isinstance(found, type) and issubclass(found, Task), f"{name} is not a subclass of bertgpt.Task")
    for field in dataclasses.fields(found):
        require(field.default is not dataclasses.MISSING, f"{name}: the field {field.name} needs a default")
    return found


def taught(heads: Sequence[Head], framing: TokenTemplate) -> str | None:
    """The task that a model was fine-tuned to predict for."""
    if head := next((head for head in heads if head.name in LABELLED), None):
        return "regress" if head.classes == 1 else head.name
    return None if framing.template is None else "text2text"
