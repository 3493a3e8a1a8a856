"""Causal language modelling: predict each token from those before it."""

from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch, Target
from bertgpt.data.packing import pack
from bertgpt.data.windows import Windows
from bertgpt.tasks.task import Layout, Task


@dataclass(frozen=True)
class Causal(Task):
    """A document's inputs are `BOS a b` and its labels are `a b EOS`, so every token is scored once."""

    scores_all_text = True

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        special = layout.tokenizer.special
        labels_BL = windows.ids_BW
        real_BL = windows.real_BW

        # The inputs are the labels shifted right, with BOS in place of the previous document's EOS.
        previous_BL = np.concatenate([windows.before_B[:, None], labels_BL[:, :-1]], axis=1)
        starts_document_BL = previous_BL == special.end
        inputs_BL = np.where(starts_document_BL, special.start, previous_BL)

        tokens = pack(inputs_BL, starts_document_BL, real_BL, special.pad, layout.isolate)
        if not layout.isolate:
            tokens = tokens._replace(segments=None)  # Padding comes last, so the causal mask already hides it.
        target = Target(at=None, labels=labels_BL, weights=real_BL.astype(np.float32))
        return Batch(decoder=tokens, targets={"tokens": target})
