"""ELECTRA (Clark et al. 2020): a small generator fills the masks, and the encoder finds which tokens it replaced."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bertgpt.batch import Batch, Target
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.data.windows import Windows
from bertgpt.model import cost, dropout, flops, loss
from bertgpt.model.arch import REPLACED, Filled, Head
from bertgpt.model.transformer import Transformer
from bertgpt.tasks.pretraining.masked import Masked
from bertgpt.tasks.task import Layout, Task
from bertgpt.utils.errors import require

_SAMPLING = 2**31 - 3  # Folded into a row's key, to differ from its dropout. It is part of the run format.
_MIX = (0.85, 0.0, 0.15)  # The generator sees a mask at 85% of the chosen positions, and the original at the rest.


@dataclass(frozen=True)
class Electra(Task):
    """The loss is the generator's, plus the encoder's. No gradient passes through the samples."""

    mask_rate: float = 0.15  # The share of a row's tokens that the generator samples again.
    objective: Literal["detect", "detect_masked", "replace_mlm", "all_tokens_mlm"] = "detect"
    """What the encoder learns. `detect` is ELECTRA, and `detect_masked` the same at the sampled positions only.
    `replace_mlm` predicts the originals there. `all_tokens_mlm` predicts every token, and may copy its input.
    """
    detection_weight: float = 50.0  # Multiplies the loss of detection, which is logged with that factor in it.

    stacks = ("encoder",)
    needs = ("mask",)

    def __post_init__(self) -> None:
        _ = self._masking  # It checks the rate.
        require(self.detection_weight > 0, f"task.detection_weight must be above 0, not {self.detection_weight}")

    @property
    def _masking(self) -> Masked:
        return Masked(self.mask_rate, _MIX)

    @property
    def _predicts_tokens(self) -> bool:
        return self.objective.endswith("mlm")

    def window(self, layout: Layout, document_length: float) -> int:
        return self._masking.window(layout, document_length)

    def framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        return self._masking.framing(tokenizer)

    def heads(self) -> tuple[Head, ...]:
        return () if self.objective == "replace_mlm" else (REPLACED,)

    def check_model(self, arch: Filled) -> None:
        require(arch.generator_share, "task.name=electra needs a generator: set model.generator_share=0.25")
        require(
            arch.token_head or not self._predicts_tokens, f"task.objective={self.objective} needs model.token_head=true"
        )

    def predicted(self, seq_len: int) -> float:
        return {"replace_mlm": self._masking.predicted(seq_len), "all_tokens_mlm": 1.0}.get(self.objective, 0.0)

    def other_flops(self, arch: Filled, seq_len: int) -> float:
        generator = cost.generator_flops_per_token(arch, seq_len, self._masking.predicted(seq_len))
        has_dense_head = self.heads() and arch.pooler
        return generator + (flops.FLOPS_PER_MULTIPLY_ADD * arch.width**2 if has_dense_head else 0)

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        """The encoder's rows are the generator's input for now, and its target's labels are the original tokens."""
        masked = self._masking.batch(windows, layout)
        chosen = masked.targets["tokens"]
        assert chosen.at is not None
        originals_BL = masked.last.ids.copy()
        np.put_along_axis(originals_BL, chosen.at, chosen.labels, 1)

        at_every_token = Target(None, originals_BL, (masked.last.segments > 0).astype(np.float32))
        own = at_every_token if self.objective in ("detect", "all_tokens_mlm") else chosen
        return masked._replace(targets={"generator": chosen, "tokens" if self._predicts_tokens else "replaced": own})

    def before_forward(self, model: Transformer, batch: Batch, keys_B: Array | None) -> tuple[Batch, dict[str, Array]]:
        chosen = batch.targets["generator"]
        assert chosen.at is not None
        logits_BPV = model.generator_logits(batch.last, chosen.at, keys_B)
        generator_loss = (loss.cross_entropy(logits_BPV, chosen.labels) * chosen.weights).sum()

        if keys_B is None:  # A row's own tokens seed its samples, so every validation draws alike.
            keys_B = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), (chosen.at * chosen.labels).sum(1))
        samples_BP = _sample(jax.lax.stop_gradient(logits_BPV), dropout.fold_in(keys_B, _SAMPLING))
        samples_BP = jnp.where(chosen.weights > 0, samples_BP, chosen.labels)
        ids_BL = jax.vmap(lambda ids_L, at_P, new_P: ids_L.at[at_P].set(new_P))(
            jnp.asarray(batch.last.ids), chosen.at, samples_BP
        )
        return batch._replace(encoder=batch.last._replace(ids=ids_BL)), {"generator": generator_loss}

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        if self.objective == "replace_mlm":
            return {"tokens": model.cross_entropy(x_BLD, batch.targets["tokens"])}

        target = batch.targets["tokens" if self._predicts_tokens else "replaced"]
        inputs_BP = batch.last.ids if target.at is None else jnp.take_along_axis(batch.last.ids, target.at, 1)
        is_replaced_BP = inputs_BP != target.labels  # A sample that equals the original counts as original.
        logits_BP = model.logits(x_BLD, target.at, "replaced")[..., 0]
        log_p_replaced_BP = jax.nn.log_sigmoid(logits_BP)
        log_p_original_BP = jax.nn.log_sigmoid(-logits_BP)
        if not self._predicts_tokens:
            log_p_BP = jnp.where(is_replaced_BP, log_p_replaced_BP, log_p_original_BP)
            return {"replaced": -self.detection_weight * (log_p_BP * target.weights).sum()}

        # The head is a copy gate: p(token) = p(original) [token is the input] + p(replaced) softmax(token).
        cross_entropy_BP, _ = model.token_losses(x_BLD, target)
        log_p_written_BP = log_p_replaced_BP - cross_entropy_BP
        log_p_BP = jnp.where(is_replaced_BP, log_p_written_BP, jnp.logaddexp(log_p_written_BP, log_p_original_BP))
        return {"tokens": -(log_p_BP * target.weights).sum()}


def _sample(logits_BPV: Array, keys_B: Array | None) -> Array:
    """At temperature 1, by inverting the CDF. That takes one random number a token, where Gumbel noise takes V."""
    _, P, V = logits_BPV.shape
    draws_BP = jax.vmap(lambda key: jax.random.uniform(key, (P,)))(keys_B)
    cdf_BPV = jnp.cumsum(jax.nn.softmax(logits_BPV), axis=-1)
    return jnp.minimum((cdf_BPV <= draws_BP[..., None]).sum(-1), V - 1)
