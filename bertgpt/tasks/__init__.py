"""Training objectives, one in each file of `pretraining/` and `finetuning/`, and how `task.name` finds one."""

import dataclasses
from collections.abc import Sequence

from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.model.arch import Head
from bertgpt.tasks.finetuning.classify import Classify, Regress
from bertgpt.tasks.finetuning.contrastive import Contrastive
from bertgpt.tasks.finetuning.labelled import Labelled
from bertgpt.tasks.finetuning.multilabel import MultiLabel
from bertgpt.tasks.finetuning.qa import Qa
from bertgpt.tasks.finetuning.tag import Tag
from bertgpt.tasks.finetuning.text2text import Text2Text
from bertgpt.tasks.pretraining.causal import Causal
from bertgpt.tasks.pretraining.denoise import Denoise
from bertgpt.tasks.pretraining.electra import Electra
from bertgpt.tasks.pretraining.hybrid import Hybrid
from bertgpt.tasks.pretraining.masked import Masked
from bertgpt.tasks.pretraining.prefix import Prefix
from bertgpt.tasks.pretraining.span import Span
from bertgpt.tasks.pretraining.ul2 import Ul2
from bertgpt.tasks.task import Layout, Task
from bertgpt.utils import usercode
from bertgpt.utils.errors import require
from bertgpt.utils.usercode import file_of

__all__ = ["Labelled", "Layout", "Task", "file_of", "find"]

LABELLED: dict[str, type[Labelled]] = {
    "classify": Classify,
    "multilabel": MultiLabel,
    "regress": Regress,
    "tag": Tag,
    "qa": Qa,
    "text2text": Text2Text,
    "contrastive": Contrastive,
}
BUILT_IN: dict[str, type[Task]] = {
    "causal": Causal,
    "masked": Masked,
    "span": Span,
    "denoise": Denoise,
    "prefix": Prefix,
    "ul2": Ul2,
    "electra": Electra,
    "hybrid": Hybrid,
    **LABELLED,
}


def find(name: str) -> type[Task]:
    """The class that `task.name` names: a built-in task, or one from the user's file."""
    if not file_of(name):
        require(name in BUILT_IN, f"task.name={name} is unknown: use {', '.join(BUILT_IN)} or FILE.py:Class")
        return BUILT_IN[name]

    task_class = usercode.find(name)
    is_task = isinstance(task_class, type) and issubclass(task_class, Task)
    require(is_task, f"{name} is not a subclass of bertgpt.Task")
    for field in dataclasses.fields(task_class):
        require(field.default is not dataclasses.MISSING, f"{name}: the field {field.name} needs a default")
    return task_class


def taught(heads: Sequence[Head], framing: TokenTemplate) -> str | None:
    """The name of the task that a model with these heads was fine-tuned for. None if it was only pretrained."""
    for head in heads:
        if head.multi_label:
            return "multilabel"
        if head.name in LABELLED:
            return "regress" if head.classes == 1 else head.name
    return None if framing.template is None else "text2text"
