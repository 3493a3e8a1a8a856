"""What to evaluate, and how. The fields are the flags of `eval`."""

import dataclasses
from dataclasses import dataclass

from bertgpt.data import sources, tfds
from bertgpt.data.tables.columns import Wanted
from bertgpt.settings import at_least
from bertgpt.utils import storage
from bertgpt.utils.errors import nearest, require

_PROMPTING = ("template", "shots", "shots_from")
_CHAT = ("chat", "system")
# Each task, and the options that it takes. An option that is listed for no task applies to all of them.
TASKS = {
    "perplexity": ("window", "stride", "max_tokens"),
    "causal": ("window", "stride", "max_tokens"),
    "masked": ("window", "max_tokens"),
    "last-word": _PROMPTING,
    "choice": (*_PROMPTING, *_CHAT, "label_words", "choices", "first_choice"),
    "pairs": (),
    "retrieval": ("window", "pool"),
    "contrastive": ("window", "pool"),
    "classify": (*_PROMPTING, *_CHAT, "label_words", "window"),
    "multilabel": ("window",),
    "regress": ("window",),
    "tag": ("window",),
    "qa": ("window",),
    "text2text": (*_PROMPTING, *_CHAT, "window", "beams", "max_new_tokens", "early_stopping", "plain"),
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
    no_label: str | None = None
    first_choice: int | None = None
    chat: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        require(self.task in TASKS, f"there is no task {self.task!r}: the nearest is {nearest(self.task, TASKS)}")
        require(self.data, "there is nothing to evaluate on: give --data FILE")
        at_least(1, self, "--", "limit stride max_tokens")
        at_least(0, self, "--", "shots seed")
        at_least(2, self, "--", "window")
        self._refuse_unused_options()
        require(self.shots or not self.shots_from, "--shots-from needs --shots K")
        require(self.chat or self.system is None, "--system needs --chat")
        require(self.first_choice in (None, 0, 1), f"--first-choice must be 0 or 1, not {self.first_choice}")

    def _refuse_unused_options(self) -> None:
        for field in dataclasses.fields(self):
            is_task_specific = any(field.name in names for names in TASKS.values())
            if is_task_specific and field.name not in TASKS[self.task]:
                default_values = (None, "mean") if field.name == "pool" else (field.default,)
                flag = "--" + field.name.replace("_", "-")
                require(getattr(self, field.name) in default_values, f"--task {self.task} has no use for {flag}")

    @property
    def wanted(self) -> Wanted:
        """The files to read, with their columns and encoding."""
        return Wanted(self.data, self.text, self.label, self.encoding, self.tfds_dir, no_label=self.no_label)

    @property
    def files(self) -> list[str]:
        """Every file and data set that is read."""
        return [*self.data, *self.shots_from]

    def check_files(self) -> None:
        """Refuses one that is missing or cannot be opened."""
        for name in self.files:
            if name.startswith(tfds.PREFIX):
                tfds.shards(name, self.tfds_dir)
            else:
                sources.identity(name)

    def files_fingerprint(self) -> str:
        return storage.fingerprint([sources.identity(name) for name in self.files])

    def window_for(self, context: int) -> int:
        """The longest row to give a model with this context length."""
        window = self.window or context
        require(window <= context, f"--window {window} is longer than the model's context, {context}")
        return window
