"""The tokens and the batch size that suit a model, for a config that leaves them unset."""

import math

from bertgpt.model import cost
from bertgpt.model.transformer import Transformer

# nanochat's batch of 2^19 tokens at depth 12, and the power law of Bergsma et al. 2025 (Power Lines).
_REFERENCE_BATCH = 2**19
_REFERENCE_TOKENS = 1.32e9
_BATCH_EXPONENT = 0.383
_FEWEST_STEPS = 2500  # As at the reference. The law alone would end a laptop's run in 50 steps.
_SMALLEST_BATCH = 2048  # In tokens. Below it, the optimizer takes longer than the gradients.
_FEWEST_ROWS = 8  # One for each chip of a TPU host.


def tokens(model: Transformer, tokens_per_parameter: float) -> int:
    return max(1, round(tokens_per_parameter * cost.scaling_parameters(model)))


def batch_size(run_tokens: int, seq_len: int) -> int:
    """A power of two. It does not depend on the devices, so neither does the result."""
    by_law = _REFERENCE_BATCH * (run_tokens / _REFERENCE_TOKENS) ** _BATCH_EXPONENT
    batch_tokens = max(_SMALLEST_BATCH, min(by_law, run_tokens / _FEWEST_STEPS))
    rows = max(_FEWEST_ROWS, batch_tokens / seq_len)
    return 2 ** round(math.log2(rows))
