"""A model in storage, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jax.sharding import Mesh

from bertgpt import tasks
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import sharding
from bertgpt.inference.decoding.options import Generation
from bertgpt.model.arch import Filled, Head
from bertgpt.model.stacking import Params
from bertgpt.model.transformer import Transformer
from bertgpt.tasks import Labelled
from bertgpt.utils import schema


class Finetuning(NamedTuple):
    """The task that a model was fine-tuned with, which has the settings to predict with."""

    name: str
    task: Labelled

    def describe(self) -> schema.Flat:
        return {"name": self.name} | schema.values(self.task)

    @classmethod
    def read(cls, described: schema.Flat) -> "Finetuning | None":
        """The inverse of `describe`. It runs the file that the name may have."""
        fields = dict(described)
        name = schema.convert("task.name", fields.pop("name", None), str)
        task = schema.build_stored(tasks.find(name), fields)
        return cls(name, task) if isinstance(task, Labelled) else None


@dataclass(frozen=True)
class Stored:
    """Everything about a model but its parameters, which are not read until `params` is called."""

    name: str
    """An absolute path, or `hf:NAME`."""
    arch: Filled
    heads: tuple[Head, ...]
    framing: TokenTemplate
    tokenizer: Tokenizer | None
    read: Callable[[Params], tuple[Params, int | None]]
    """Takes abstract parameters with shardings. Returns the real ones, and the step that they are from."""
    generation: Generation = Generation()
    step: int | None = None
    """The step of a run's checkpoint. Unless the user named it, `read` may fall back to an earlier one."""
    finetuning: Finetuning | None = None

    def params(self, mesh: Mesh) -> tuple[Params, int | None]:
        """Reads the parameters onto a mesh. Returns them, and the step that they are from."""
        like, _ = sharding.place(mesh, Transformer(self.arch, self.heads).abstract_params())
        return self.read(like)
