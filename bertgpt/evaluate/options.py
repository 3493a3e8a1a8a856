"""What to evaluate, and how. The fields are the flags of `eval`."""

import dataclasses
from dataclasses import dataclass

from bertgpt.data.tables.columns import Wanted
from bertgpt.settings import at_least
from bertgpt.utils.errors import nearest, require

_PROMPTS, _WINDOWS = "template shots shots_from", "window stride max_tokens"
# Each task, and the options that it has a use for, beside those that all have.
TASKS = {
    "perplexity": _WINDOWS,
    "causal": _WINDOWS,
    "masked": "window max_tokens",
    "last-word": _PROMPTS,
    "choice": f"{_PROMPTS} label_words choices",
    "pairs": "",
    "retrieval": "window pool",
    "contrastive": "window pool",
    "classify": f"{_PROMPTS} label_words window",
    "regress": "window",
    "tag": "window",
    "qa": "window",
    "text2text": f"{_PROMPTS} window beams max_new_tokens early_stopping plain",
}


@dataclass(frozen=True)
class Options:
    task: str
    data: tuple[str, ...]
    text: str | None = None
    label: str | None = None
    encoding: str | None = None
    tfds_dir: str | None = None
    limit: int | None = None
    seed: int = 0
    template: str | None = None
    label_words: str | None = None
    choices: str | None = None
    shots: int = 0
    shots_from: tuple[str, ...] = ()
    window: int | None = None
    stride: int | None = None
    max_tokens: int | None = None
    pool: str | None = None
    beams: int | None = None
    max_new_tokens: int | None = None
    early_stopping: bool | None = None
    plain: bool = False

    def __post_init__(self) -> None:
        require(self.task in TASKS, f"there is no task {self.task!r}: the nearest is {nearest(self.task, TASKS)}")
        require(self.data, "there is nothing to evaluate on: give --data FILE")
        at_least(1, self, "--", "limit stride max_tokens")
        at_least(0, self, "--", "shots seed")
        at_least(2, self, "--", "window")
        for field in dataclasses.fields(self):
            usual = (None, "mean") if field.name == "pool" else (field.default,)
            special = any(field.name in names.split() for names in TASKS.values())
            used = not special or field.name in TASKS[self.task].split() or getattr(self, field.name) in usual
            require(used, f"--task {self.task} has no use for --{field.name.replace('_', '-')}")
        require(self.shots or not self.shots_from, "--shots-from needs --shots K")

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.data, self.text, self.label, self.encoding, self.tfds_dir)

    def window_for(self, context: int) -> int:
        require((self.window or 0) <= context, f"--window {self.window} is longer than the model's context, {context}")
        return self.window or context
