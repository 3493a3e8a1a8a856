"""Generation settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Generation:
    """How to generate. A checkpoint may bring its own settings. The defaults are plain greedy decoding."""

    max_new_tokens: int = 64
    min_new_tokens: int = 0  # EOS is banned until there are this many.
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    beams: int = 1
    length_penalty: float = 1.0  # A finished beam scores its log-probability / length ** this.
    early_stopping: bool = False  # Stop once `beams` beams have finished, even if a running one might beat them.
    no_repeat_ngram: int = 0  # No run of this many tokens occurs twice; 0 is off.
    repetition_penalty: float = 1.0
    forced_first: int | None = None  # The id that the first new token must have, such as BART's BOS.
    forced_last: int | None = None  # The id that is forced when `max_new_tokens` is reached, such as EOS.
