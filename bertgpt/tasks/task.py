"""The base class of every objective. A task builds a batch from tokens, and a loss from the model's output.

A window is the stretch of the corpus that fills one row of a batch. In names, B is rows, W is tokens in a window,
L is positions in a row and P is predictions in a row.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from jax import Array

from bertgpt.batch import Batch
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.data.windows import Windows
from bertgpt.model.arch import Filled, Head
from bertgpt.model.transformer import Transformer
from bertgpt.utils import editions


class Layout(NamedTuple):
    """The run's settings that a task needs to lay out its rows."""

    tokenizer: Tokenizer
    seq_len: int
    target_len: int  # The length of the rows that targets point into.
    isolate: bool = True  # Whether documents that share a row are hidden from each other.
    edition: int = editions.CURRENT


def added(default: Any) -> Any:
    """A field that a released task lacked. Runs record their validation task by its `repr`, so that must not change."""
    return field(default=default, kw_only=True, repr=False)


@dataclass(frozen=True)
class Task:
    """Subclass this as a frozen dataclass. Its fields become the `task.*` config keys."""

    stacks: ClassVar[tuple[str, ...]] = ("decoder",)
    """The stacks that its batches have rows for: "encoder", "decoder" or both."""
    needs: ClassVar[tuple[str, ...]] = ()
    """Special tokens to append to a tokenizer that lacks them: see `Tokenizer.having`."""
    scores_all_text: ClassVar[bool] = False
    """Whether each token is predicted once, which gives bits per byte a meaning."""

    z_loss: float = field(default=0.0, kw_only=True, repr=False)
    """The weight of PaLM's z-loss, logsumexp(logits)^2, on the LM head. PaLM used 1e-4. It is logged apart."""

    @property
    def model_stacks(self) -> tuple[str, ...]:
        """The stacks that the model must have. They are `stacks`, unless a field changes them."""
        return self.stacks

    def window(self, layout: Layout, document_length: float) -> int:
        """How many corpus tokens make a row, for a source whose documents have this mean length."""
        return layout.seq_len

    def target_len(self, seq_len: int) -> int:
        """The length of a decoder row, for an encoder-decoder task whose config does not set `target_len`."""
        return seq_len

    def framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        """The special tokens that go around a text at inference. They are stored, so loading needs no task."""
        return TokenTemplate(prefix=(tokenizer.special.start,), ends=(tokenizer.special.end,))

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        """One row for each window, in NumPy arrays whose shapes are the same at every step.

        A row must depend on its own window and keys alone.
        """
        raise NotImplementedError

    def heads(self) -> tuple[Head, ...]:
        """A head for each target other than `tokens`."""
        return ()

    def token_types(self) -> int:
        """How many values `Tokens.types` takes."""
        return 1

    def predicted(self, seq_len: int) -> float:
        """The share of positions whose token logits are computed, for counting FLOPs."""
        return 1.0

    def other_flops(self, arch: Filled, seq_len: int) -> float:
        """Training FLOPs for each token, beyond those of the stacks and the LM head."""
        return 0.0

    def check_model(self, arch: Filled) -> None:
        """Raises a `UserError` if the model lacks something that the task needs."""

    def before_forward(self, model: Transformer, batch: Batch, keys_B: Array | None) -> tuple[Batch, dict[str, Array]]:
        """The batch that the model reads, if the device must make it, and any losses from making it.

        The targets' weights must stay as they are. `keys_B` has a PRNG key for each row, and is None in validation.
        """
        return batch, {}

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        """For each target, the weighted sum of its losses.

        The train step divides each sum by the target's total weight, and adds the results. A term that is named
        after no target is divided as the `tokens` target's is, or else as the first in alphabetical order.
        """
        return {name: model.cross_entropy(x_BLD, target, name) for name, target in batch.targets.items()}

    def for_validation(self) -> "Task":
        """The task that `valid/loss` is measured with."""
        return self
