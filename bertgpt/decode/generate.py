"""From prompts to generated text."""

import collections
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertgpt import console
from bertgpt.data.packing import bucket, in_batches, pad_rows
from bertgpt.decode.loop import Vocabulary, decode
from bertgpt.decode.sampling import Sampling
from bertgpt.errors import require
from bertgpt.model.transformer import Params, Transformer
from bertgpt.tokenizers import Tokenizer


def choose_sampling(temperature: float | None, top_k: int | None, top_p: float | None) -> Sampling | None:
    """Greedy, unless one of the three asks for sampling."""
    require(temperature is None or 0 <= temperature < np.inf, f"temperature must be 0 or more, not {temperature}")
    require(top_k is None or top_k >= 0, f"top-k must be 0 (off) or more, not {top_k}")
    require(top_p is None or 0 < top_p <= 1, f"top-p must be above 0 and at most 1, not {top_p}")
    if temperature == 0 or (temperature, top_k, top_p) == (None, None, None):
        return None
    return Sampling(max(1e-6, float(temperature or 1)), min(top_k or 2**30, 2**30), float(top_p or 1))


def generate(
    model: Transformer,
    params: Params,
    tokenizer: Tokenizer,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    sampling: Sampling | None,
    seed: int,
) -> list[dict[str, Any]]:
    require(max_new_tokens >= 0, f"max-new-tokens must be 0 or more, not {max_new_tokens}")
    require(0 <= seed < 2**32, f"seed must be from 0 to {2**32 - 1}, not {seed}")
    context, vocabulary = model.arch.context, Vocabulary(tokenizer.vocab_size, tokenizer.special.end)
    limits = np.array([min(max_new_tokens, context + 1 - len(prompt)) for prompt in prompts], np.int32)
    seeds, new = _seeds(prompts, seed), [[0]] * len(prompts)
    for indices in in_batches([len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)]):
        rows = pad_rows([prompts[index] for index in indices], tokenizer.special.pad, left=True)
        slots = bucket(limits[indices].max())
        found = decode(model, vocabulary, slots, params, rows, limits[indices], seeds[indices], sampling)
        for index, ids in zip(indices, np.asarray(found), strict=True):
            new[index] = ids[ids >= 0].tolist()
    if cut := sum(len(ids) < max_new_tokens and ids[-1] != vocabulary.end for ids in new):
        console.say(f"{cut} of {len(new)} stopped early, at the end of the model's context of {context} tokens.")
    return [{"text": tokenizer.decode(ids), "ids": ids} for ids in new]


def _seeds(prompts: Sequence[list[int]], seed: int) -> np.ndarray:
    """A prompt samples the same whatever shares its batch, and a repeat of it samples afresh."""
    seen, seeds = collections.Counter[int](), []
    for prompt in prompts:
        checksum = zlib.crc32(np.array(prompt, "<i4").tobytes())
        seeds.append((seed, (checksum + seen[checksum]) % 2**32))
        seen[checksum] += 1
    return np.array(seeds, np.uint32)
