"""The special-token template: how a model expects its text. Records and the public classes hold it as `framing`."""

from dataclasses import dataclass
from typing import Literal

# The fields of `TokenTemplate` that Hugging Face's files have no key for.
HABITS = ("texts", "window", "template", "abstains", "pooling")


@dataclass(frozen=True)
class TokenTemplate:
    """The token ids that go around a text, such as BOS and EOS, and what fine-tuning taught the model to expect."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    decoder_start: int | None = None  # The first token that an encoder-decoder's decoder reads.
    ends: tuple[int, ...] = ()  # EOS tokens: any of these ends a generated text.
    pad: int | None = None  # What an imported checkpoint's config calls padding, kept for its export.
    sentinels: bool = False  # Whether a gap is a numbered sentinel, as in T5, and not a mask token.
    # The rest come from fine-tuning.
    between: tuple[int, ...] | None = None  # The ids between the two texts of a pair. With None, the tokenizer's.
    texts: int | None = None  # The number of texts in an example of a classification or regression.
    window: int | None = None  # The length of the longest row that the model was given.
    template: str | None = None  # The prompt that a text-to-text model's input is put into.
    abstains: bool = False  # Whether the model was taught that a question may have no answer.
    pooling: Literal["mean", "first", "last"] | None = None  # How it was taught to make one vector of a text.

    def pooled_by(self, asked: str | None) -> str:
        """The pooling to use: `asked`, as `--pool` spells it, or else the model's own, or else the mean."""
        if asked == "cls":
            return "first"
        return asked or self.pooling or "mean"
