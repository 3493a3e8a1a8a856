"""GPT-BERT's objective (Charpentier and Samuel 2024): one decoder learns from masked rows and from causal ones."""

from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch, Target
from bertgpt.data.keyed import uniform
from bertgpt.data.windows import Windows
from bertgpt.model.arch import Filled
from bertgpt.tasks.pretraining.causal import Causal
from bertgpt.tasks.pretraining.masked import Masked
from bertgpt.tasks.task import Layout, Task
from bertgpt.utils.errors import require

_DRAW_MODE = 20  # Differs from masking's own uses of a row's key. It is part of the run format.


@dataclass(frozen=True)
class Hybrid(Task):
    """A masked token is predicted at the position before it, so one LM head serves both kinds of row."""

    masked_share: float = 15 / 16  # The share of rows that are masked and read both ways. The rest are causal.
    mask_rate: float = 0.3  # The share of a masked row's tokens to predict, at the first step.
    final_mask_rate: float = 0.15  # That share from `task.anneal_steps` on. It changes linearly until then.
    anneal_steps: int = 1000  # The steps that the mask rate takes to reach `task.final_mask_rate`.
    max_span: int = 3  # Masks come in spans of up to this many tokens, with all lengths equally likely.

    needs = ("mask",)

    def __post_init__(self) -> None:
        require(0 <= self.masked_share <= 1, f"task.masked_share must be from 0 to 1, not {self.masked_share}")
        require(0 < self.final_mask_rate <= 1, "task.final_mask_rate must be above 0 and at most 1")
        require(self.anneal_steps >= 1, f"task.anneal_steps must be at least 1, not {self.anneal_steps}")
        self._masking(step=0)  # It checks the other fields.

    def _masking(self, step: int) -> Masked:
        rate = np.interp(step, [0, self.anneal_steps], [self.mask_rate, self.final_mask_rate])
        return Masked(float(rate), max_span=self.max_span, span_p=0)

    def check_model(self, arch: Filled) -> None:
        require(arch.bidirectional == "rows", "task.name=hybrid needs model.bidirectional=rows")

    def for_validation(self) -> Task:
        return Causal()

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        causal = Causal().batch(windows, layout)
        tokens = causal.last
        if tokens.segments is None:
            tokens = tokens._replace(segments=windows.real_BW.astype(np.int32))
        next_tokens = causal.targets["tokens"]

        # A row's first token has no position before it to be predicted at, so it is hidden from the masking.
        maskable_BL = tokens.ids.copy()
        maskable_BL[:, 0] = layout.tokenizer.special.start
        masking = self._masking(windows.step)
        corrupted_BL, chosen = masking.corrupt(tokens._replace(ids=maskable_BL), layout.tokenizer, windows.keys_B)
        corrupted_BL[:, 0] = tokens.ids[:, 0]
        assert chosen.at is not None
        is_chosen_BL = np.zeros_like(next_tokens.weights)
        np.put_along_axis(is_chosen_BL, chosen.at, chosen.weights, 1)
        precedes_chosen_BL = np.roll(is_chosen_BL, -1, axis=1)

        is_masked_B1 = uniform(windows.keys_B, _DRAW_MODE, 1) < self.masked_share
        ids_BL = np.where(is_masked_B1, corrupted_BL, tokens.ids)
        weights_BL = np.where(is_masked_B1, precedes_chosen_BL, next_tokens.weights)
        tokens = tokens._replace(ids=ids_BL).with_prefix(is_masked_B1 & (tokens.segments > 0))
        return Batch(decoder=tokens, targets={"tokens": Target(None, next_tokens.labels, weights_BL)})
