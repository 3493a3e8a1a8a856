"""UL2's mixture of denoisers (Tay et al. 2022): each row gets one of seven objectives, and a token that names it."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch
from bertgpt.data.keyed import uniform
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.data.windows import Windows
from bertgpt.tasks.pretraining import spans
from bertgpt.tasks.pretraining.prefix import Prefix
from bertgpt.tasks.pretraining.seq2seq import Seq2Seq
from bertgpt.tasks.pretraining.span import Span
from bertgpt.tasks.task import Layout, Task
from bertgpt.utils.errors import require

_DRAW_DENOISER = 20  # Differs from the denoisers' own uses of a row's key. It is part of the run format.

MODES = ("[R]", "[X]", "[S]")  # Regular, extreme and sequential.
DENOISERS: tuple[tuple[str, Span | Prefix], ...] = (
    ("[R]", Span(mask_rate=0.15, mean_span=3)),
    ("[R]", Span(mask_rate=0.15, mean_span=8)),
    ("[X]", Span(mask_rate=0.5, mean_span=3)),
    ("[X]", Span(mask_rate=0.5, mean_span=8)),
    ("[X]", Span(mask_rate=0.15, mean_span=64)),
    ("[X]", Span(mask_rate=0.5, mean_span=64)),
    ("[S]", Prefix(target_share=0.25)),
)
_LONGEST_TARGET = 0.5 + 0.5 / 3  # As a share of the window: half of its tokens, and a sentinel for every three.


@dataclass(frozen=True)
class Ul2(Seq2Seq):
    """Each input begins with its mode. That is one token if `tokenizer.special` has it, and otherwise plain text."""

    shares: tuple[float, ...] = (1, 1, 1, 1, 1, 1, 1)
    """The relative shares of the denoisers. As (mean span, rate) they are R (3, 15%) and (8, 15%); X (3, 50%),
    (8, 50%), (64, 15%) and (64, 50%); and S, which writes the last quarter of a text on average.
    """

    needs = ("sentinels",)

    def __post_init__(self) -> None:
        is_valid = len(self.shares) == len(DENOISERS) and min(self.shares) >= 0 and sum(self.shares) > 0
        require(is_valid, f"task.shares must be {len(DENOISERS)} numbers of 0 or more, not all 0")

    def paired_target_len(self, seq_len: int) -> int:
        return 8 * math.ceil((_LONGEST_TARGET * seq_len + 3 + seq_len // 64) / 8)

    def paired_window(self, layout: Layout, document_length: float) -> int:
        """One window serves every denoiser, so the rows of those that remove more text are partly padding."""
        mode_length = max(len(layout.tokenizer.encode_prompt(mode)) for mode in MODES)
        room = layout.seq_len - 1 - mode_length
        window = int(room / (1 + mode_length / document_length))
        return min(window, int((layout.target_len - 2) / _LONGEST_TARGET))

    def expansion(self) -> float:
        return max(denoiser.expansion() for _, denoiser in DENOISERS)

    def for_validation(self) -> Task:
        return Ul2(decoder_only=self.decoder_only)

    def paired_framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        return dataclasses.replace(super().paired_framing(tokenizer), sentinels=True)

    def paired_batch(self, windows: Windows, layout: Layout) -> Batch:
        special = layout.tokenizer.special
        draws_B = uniform(windows.keys_B, _DRAW_DENOISER, 1)[:, 0] * sum(self.shares)
        chosen_B = np.cumsum(self.shares).searchsorted(draws_B, side="right")

        inputs = np.empty((len(chosen_B), layout.seq_len), np.int32)
        labels = np.empty((len(chosen_B), layout.target_len), np.int32)
        for index in np.unique(chosen_B):
            mode, denoiser = DENOISERS[index]
            rows = np.flatnonzero(chosen_B == index)
            corrupted, labels[rows] = denoiser.inputs_and_labels(windows.take(rows), layout)
            is_token = corrupted != spans.NO_TOKEN
            starts_example = is_token & (spans.previous(corrupted, special.end) == special.end)
            mode_slots = [(token, starts_example) for token in layout.tokenizer.encode_prompt(mode)]
            inputs[rows] = spans.rebuild(layout.seq_len, *mode_slots, (corrupted, is_token))
        return spans.pair_batch(inputs, labels, special.pad, layout)
