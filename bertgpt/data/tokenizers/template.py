"""The special-token template: how a model expects its text. Records and the public classes hold it as `framing`."""

from dataclasses import dataclass
from typing import Literal

# The fields of `TokenTemplate` that Hugging Face's files have no key for.
HABITS = ("texts", "window", "template", "abstains", "pooling")


@dataclass(frozen=True)
class TokenTemplate:
    """The token ids that go around a text."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    decoder_start: int | None = None  # What an encoder-decoder's decoder reads first.
    ends: tuple[int, ...] = ()  # Any of these ends a generated text.
    pad: int | None = None  # What an imported checkpoint's config calls padding, kept for its export.
    sentinels: bool = False  # Whether gaps are numbered, as in T5, and not masks.
    # The rest come from fine-tuning.
    between: tuple[int, ...] | None = None  # The two texts of a pair. With none, as the tokenizer has it.
    texts: int | None = None  # In each example of a classification or regression.
    window: int | None = None  # The longest row that it was given.
    template: str | None = None  # What a text-to-text model's input is put into.
    abstains: bool = False  # Whether it was taught that a question may have no answer.
    pooling: Literal["mean", "first", "last"] | None = None  # How it was taught to make one vector of a text.

    def pooled_by(self, asked: str | None) -> str:
        """`asked` is as `--pool` spells it."""
        return "first" if asked == "cls" else asked or self.pooling or "mean"
