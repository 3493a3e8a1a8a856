"""How a model expects text to be presented to it, and how it prefers to be decoded."""

from dataclasses import dataclass
from typing import Literal

# The fields of `Framing` that Hugging Face's files have no key for.
HABITS = ("texts", "window", "template", "abstains", "pooling")


@dataclass(frozen=True)
class Framing:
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


@dataclass(frozen=True)
class Generation:
    """A checkpoint's own generation settings. The defaults are plain greedy decoding."""

    max_new_tokens: int = 64
    min_new_tokens: int = 0
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is all.
    top_p: float = 1.0
    beams: int = 1
    length_penalty: float = 1.0  # A finished beam scores its log-probability / length ** this.
    early_stopping: bool = False  # Stop once `beams` beams have finished, even if a running one might beat them.
    no_repeat_ngram: int = 0  # No run of this many tokens occurs twice; 0 is off.
    repetition_penalty: float = 1.0
    forced_first: int | None = None
    forced_last: int | None = None  # Forced when `max_new_tokens` is reached.
