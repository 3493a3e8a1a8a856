"""The special-token template: how a model expects its text. Records and the public classes hold it as `framing`."""

from dataclasses import dataclass, replace
from typing import Literal

from bertgpt.utils.errors import require

# The fields of `TokenTemplate` that Hugging Face's files have no key for.
HABITS = (
    "texts",
    "window",
    "template",
    "marks_template",
    "abstains",
    "pooling",
    "normalizes",
    "embed_window",
    "embed_obstacle",
)


@dataclass(frozen=True)
class TokenTemplate:
    """The token ids that go around a text, such as BOS and EOS, and what fine-tuning taught the model to expect."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    decoder_start: int | None = None  # The first token that an encoder-decoder's decoder reads.
    ends: tuple[int, ...] = ()  # EOS tokens: any of these ends a generated text.
    pad: int | None = None  # What an imported checkpoint's config calls padding, kept for its export.
    sentinels: bool = False  # Whether a gap is a numbered sentinel, as in T5, and not a mask token.
    chat: str | None = None  # A checkpoint's chat template, in Jinja.
    # The rest come from fine-tuning, or from sentence-transformers' files.
    between: tuple[int, ...] | None = None  # The ids between the two texts of a pair. With None, the tokenizer's.
    texts: int | None = None  # The number of texts in an example of a classification or regression.
    window: int | None = None  # The length of the longest row that the model was given.
    template: str | None = None  # The prompt that a text-to-text model's input is put into.
    marks_template: bool = False  # Whether the special tokens in that prompt were given as tokens, and not as text.
    abstains: bool = False  # Whether the model was taught that a question may have no answer.
    pooling: Literal["mean", "first", "last"] | None = None  # How it was taught to make one vector of a text.
    normalizes: bool = False  # Whether that vector is scaled to length 1.
    embed_window: int | None = None  # The most tokens that go into it.
    embed_obstacle: str | None = None  # Any step in the making of that vector which we do not have.

    def without_embedding(self) -> "TokenTemplate":
        """For a model that is about to be trained for something else."""
        return replace(self, pooling=None, normalizes=False, embed_window=None, embed_obstacle=None)

    def pooled_by(self, asked: str | None) -> str:
        """The pooling to use: `asked`, as `--pool` spells it, or else the model's own, or else the mean."""
        advice = "--pool gives the transformer's own vectors, without that"
        require(
            asked or not self.embed_obstacle,
            f"this model's vectors need {self.embed_obstacle}, which is not supported: {advice}",
        )
        if asked == "cls":
            return "first"
        return asked or self.pooling or "mean"
