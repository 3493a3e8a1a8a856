"""Causal language modelling: predict each token from those before it."""

from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch, Target
from bertgpt.data.packing import pack
from bertgpt.data.windows import Windows
from bertgpt.tasks.task import Layout, Task


@dataclass(frozen=True)
class Causal(Task):
    """A document's inputs are `start, a, b` and its labels `a, b, end`, so every token is scored once."""

    scores_all_text = True

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        special, labels, real = layout.tokenizer.special, windows.ids_BW, windows.real_BW
        previous = np.concatenate([windows.before_B[:, None], labels[:, :-1]], axis=1)
        starts = previous == special.end
        tokens = pack(np.where(starts, special.start, previous), starts, real, special.pad, layout.isolate)
        if not layout.isolate:
            tokens = tokens._replace(segments=None)  # Padding comes last, where no token looks.
        return Batch(decoder=tokens, targets={"tokens": Target(None, labels, real.astype(np.float32))})
