"""A model in storage, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass

from jax.sharding import Mesh

from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import sharding
from bertgpt.inference.decoding.options import Generation
from bertgpt.model.arch import Filled, Head
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer


@dataclass(frozen=True)
class Stored:
    """All but the parameters, which stay where they are until `params` is called."""

    name: str
    """An absolute path, or `hf:NAME`."""
    arch: Filled
    heads: tuple[Head, ...]
    framing: TokenTemplate
    tokenizer: Tokenizer | None
    read: Callable[[Params], tuple[Params, int | None]]
    """From abstract parameters with shardings to real ones, and the step that they are from."""
    generation: Generation = Generation()
    step: int | None = None
    """Of a run's checkpoint. Unless it was named, `read` may fall back to an earlier one."""

    def params(self, mesh: Mesh) -> tuple[Params, int | None]:
        return self.read(sharding.place(mesh, Transformer(self.arch, self.heads).abstract_params())[0])
