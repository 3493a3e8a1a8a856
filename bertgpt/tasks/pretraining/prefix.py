"""Prefix language modelling (Raffel et al. 2020): read the start of a text, and write the rest."""

from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch
from bertgpt.data.keyed import uniform
from bertgpt.data.windows import Windows
from bertgpt.tasks.pretraining import spans
from bertgpt.tasks.pretraining.seq2seq import Seq2Seq
from bertgpt.tasks.task import Layout, Task
from bertgpt.utils.errors import require

_DRAW_CUTS = 1  # Which random numbers to take from a row's key. It is part of the run format.


@dataclass(frozen=True)
class Prefix(Seq2Seq):
    """For each document `a b c d` in a row, the input is like `a b EOS` and the target like `c d EOS`."""

    target_share: float = 0.5
    """The mean share of a text that is the target. The share is uniform from 0 to twice this."""

    def __post_init__(self) -> None:
        require(
            0 < self.target_share <= 0.5, f"task.target_share must be above 0 and at most 0.5, not {self.target_share}"
        )

    def paired_window(self, layout: Layout, document_length: float) -> int:
        return min(layout.seq_len, int(layout.target_len / (2 * self.target_share))) - 1

    def for_validation(self) -> Task:
        return Prefix(decoder_only=self.decoder_only)

    def paired_batch(self, windows: Windows, layout: Layout) -> Batch:
        return spans.pair_batch(*self.inputs_and_labels(windows, layout), layout.tokenizer.special.pad, layout)

    def inputs_and_labels(self, windows: Windows, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """Rows as `spans.rebuild` makes them. A target has at least one token."""
        ids_BW, is_text_BW, ends_document_BW = spans.with_ends(windows, layout.tokenizer.special.end)
        W = ids_BW.shape[1]
        columns_W = np.arange(W)
        starts_BW = np.maximum.accumulate(np.where(is_text_BW, 0, columns_W + 1), axis=1)
        stops_BW = np.minimum.accumulate(np.where(is_text_BW, W, columns_W)[:, ::-1], axis=1)[:, ::-1]

        # A document's tokens share the draw at its end.
        draws_BW = np.take_along_axis(uniform(windows.keys_B, _DRAW_CUTS, W), stops_BW, 1)
        target_lengths_BW = np.maximum(1, np.round(2 * self.target_share * draws_BW * (stops_BW - starts_BW)))
        in_target_BW = is_text_BW & (columns_W >= stops_BW - target_lengths_BW)

        inputs = spans.rebuild(layout.seq_len, (ids_BW, (is_text_BW & ~in_target_BW) | ends_document_BW))
        labels = spans.rebuild(layout.target_len, (ids_BW, in_target_BW | ends_document_BW))
        return inputs, labels
