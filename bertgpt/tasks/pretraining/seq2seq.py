"""The base class of the objectives that map an input to a target, for an encoder-decoder or for a decoder alone."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch, Target
from bertgpt.data.packing import pack
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.data.windows import Windows
from bertgpt.model.arch import Filled
from bertgpt.tasks.pretraining import spans
from bertgpt.tasks.task import Layout, Task, added
from bertgpt.utils.errors import require

_SPECIAL_TOKENS_IN_EXAMPLE = 4  # At most a BOS and an EOS on each side.


@dataclass(frozen=True)
class Seq2Seq(Task):
    """A subclass describes its rows for an encoder-decoder. This joins them where there is only a decoder."""

    decoder_only: bool = added(False)
    """Put each target after its input in one row, for a model with no encoder. Only the target has a loss. With
    `model.bidirectional=prefix` the input is read both ways.
    """

    stacks = ("encoder", "decoder")

    @property
    def model_stacks(self) -> tuple[str, ...]:
        return ("decoder",) if self.decoder_only else self.stacks

    def paired_window(self, layout: Layout, document_length: float) -> int:
        """`window`, for an encoder-decoder. So are the next three methods."""
        raise NotImplementedError

    def paired_target_len(self, seq_len: int) -> int:
        return seq_len

    def paired_framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        special = tokenizer.special
        return TokenTemplate(suffix=(special.end,), decoder_start=special.pad, ends=(special.end,))

    def paired_batch(self, windows: Windows, layout: Layout) -> Batch:
        raise NotImplementedError

    def expansion(self) -> float:
        """How many tokens of input and target together come of one token of text."""
        return 1.0

    def window(self, layout: Layout, document_length: float) -> int:
        if not self.decoder_only:
            return self.paired_window(layout, document_length)
        room = layout.seq_len - _SPECIAL_TOKENS_IN_EXAMPLE
        window = int(room / (self.expansion() + _SPECIAL_TOKENS_IN_EXAMPLE / document_length))
        require(window >= 2, f"seq_len={layout.seq_len} is too short for an input and its target")
        return window

    def check_model(self, arch: Filled) -> None:
        require(not (self.decoder_only and arch.token_types), "task.decoder_only cannot go with model.token_types")

    def target_len(self, seq_len: int) -> int:
        return seq_len if self.decoder_only else self.paired_target_len(seq_len)

    def framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        paired = self.paired_framing(tokenizer)
        if not self.decoder_only:
            return paired
        return dataclasses.replace(paired, suffix=(*paired.suffix, paired.decoder_start or 0), decoder_start=None)

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        paired = self.paired_batch(windows, layout)
        return _joined(paired, layout) if self.decoder_only else paired


def _joined(paired: Batch, layout: Layout) -> Batch:
    """Each example's decoder row follows its encoder row. What does not fit in `seq_len` is trimmed."""
    encoder = paired.first
    decoder = paired.last
    target = paired.targets["tokens"]
    segments_BN = np.concatenate([encoder.segments, decoder.segments], axis=1)
    sort_keys_BN = np.where(segments_BN > 0, segments_BN, segments_BN.shape[1])  # Padding goes last.
    order_BL = np.argsort(sort_keys_BN, axis=1, kind="stable")[:, : layout.seq_len]

    def join(encoder_BS: np.ndarray, decoder_BT: np.ndarray) -> np.ndarray:
        return np.take_along_axis(np.concatenate([encoder_BS, decoder_BT], axis=1), order_BL, 1)

    segments_BL = join(encoder.segments, decoder.segments)
    starts_BL = segments_BL != spans.previous(segments_BL, 0)
    tokens = pack(
        join(encoder.ids, decoder.ids), starts_BL, segments_BL > 0, layout.tokenizer.special.pad, isolate=True
    )
    # The decoder's start token ends the prompt. It is the last token that may be seen early.
    prefix_BL = join(encoder.segments > 0, (decoder.positions == 0) & (decoder.segments > 0))
    labels_BL = join(np.zeros(encoder.ids.shape, np.int32), target.labels)
    weights_BL = join(np.zeros(encoder.ids.shape, np.float32), target.weights)
    return Batch(decoder=tokens.with_prefix(prefix_BL), targets={"tokens": Target(None, labels_BL, weights_BL)})
