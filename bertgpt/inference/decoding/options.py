"""The settings of a generation."""

from dataclasses import dataclass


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
