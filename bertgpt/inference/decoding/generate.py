"""From prompts to generated text: batching, stop strings and streaming."""

import collections
import dataclasses
import math
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertgpt.batch import Batch, Tokens
from bertgpt.data.packing import bucket, pad_rows
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import sharding
from bertgpt.inference import data_parallel
from bertgpt.inference.decoding import loop
from bertgpt.inference.decoding.options import Generation
from bertgpt.inference.decoding.sampling import Sampling
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.utils import console
from bertgpt.utils.errors import nearest, require


def settle(own: Generation, given: dict[str, Any]) -> Generation:
    """A checkpoint's own settings, under the caller's. Asking for sampling turns its beams off, and the reverse."""
    for name in given:
        require(name in vars(own), f"generate has no option {name}: the nearest is {nearest(name, vars(own))}")
    given = {name: value for name, value in given.items() if value is not None}
    samples = given.get("temperature", 1 if given.keys() & {"top_k", "top_p"} else 0)
    require(
        not (samples and given.get("beams", 1) > 1), "beam search does not sample: drop beams, or the sampling flags"
    )
    if samples:
        own = dataclasses.replace(own, beams=1, temperature=own.temperature or 1.0)
    elif given.keys() & {"temperature", "beams"}:
        own = dataclasses.replace(own, beams=1, temperature=0.0 if given.get("beams") != 1 else own.temperature)
    found = dataclasses.replace(own, **given)
    for name in ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "no_repeat_ngram"):
        value = getattr(found, name)
        require(0 <= value < math.inf, f"{name.replace('_', '-')} must be 0 or more, not {value}")
    require(0 < found.top_p <= 1, f"top-p must be above 0 and at most 1, not {found.top_p}")
    require(found.beams >= 1, f"beams must be at least 1, not {found.beams}")
    require(0 < found.repetition_penalty < math.inf, "repetition-penalty must be above 0")
    require(math.isfinite(found.length_penalty), "length-penalty must be a number")
    return found


@dataclass(frozen=True)
class Generator:
    model: Transformer
    params: Params  # Unstacked.
    tokenizer: Tokenizer
    framing: TokenTemplate
    settings: Generation
    stop: Sequence[str]

    def __call__(
        self, prompts: Sequence[list[int]], seed: int, stream: Callable[[str], Any] | None
    ) -> list[dict[str, Any]]:
        require(0 <= seed < 2**32, f"seed must be from 0 to {2**32 - 1}, not {seed}")
        for token in {self.settings.forced_first, self.settings.forced_last} - {None}:
            pieces = self.tokenizer.vocab_size
            require(token in range(pieces), f"the forced token {token} is not among the tokenizer's {pieces} ids")
        require(all(self.stop), "a stop string must not be empty")
        require(not stream or len(prompts) == 1, "only one text at a time can be streamed")
        arch, wanted = self.model.arch, self.settings.max_new_tokens
        used = [1 if arch.encoder_layers else len(prompt) for prompt in prompts]
        limits = np.array([min(wanted, arch.context + 1 - length) for length in used], np.int32)
        seeds, results = _seeds(prompts, seed), [{"text": "", "ids": []}] * len(prompts)
        lengths = [(len(prompt) + limit) * self.settings.beams for prompt, limit in zip(prompts, limits, strict=True)]
        cut = set()
        for indices in data_parallel.in_batches(self.params, lengths) if wanted else ():
            group = [prompts[index] for index in indices]
            for index, prompt, ids in zip(
                indices, group, self._run(group, limits[indices], seeds[indices], stream), strict=True
            ):
                results[index] = self._result(prompt, ids)
                cut |= (
                    {index}
                    if len(results[index]["ids"]) == limits[index] < wanted and ids[-1] not in self.framing.ends
                    else set()
                )
        if cut:
            which = f"{len(cut)} of the {len(prompts)} texts end" if len(prompts) > 1 else "The text ends"
            console.say(f"{which} where the model's context of {arch.context} tokens is full.")
        return results

    def _run(self, prompts: list[list[int]], limits: np.ndarray, seeds: np.ndarray, stream: Any) -> list[list[int]]:
        settings, pad = self.settings, self.tokenizer.special.pad
        if self.model.arch.encoder_layers:
            ones = np.ones((len(prompts), 1), np.int32)
            batch = Batch(pad_rows(prompts, pad), Tokens(ones * (self.framing.decoder_start or 0), ones * 0, ones))
        else:
            batch = Batch(decoder=pad_rows(prompts, pad, left=True))
        sampling = Sampling(
            max(1e-6, float(settings.temperature)), min(settings.top_k or 2**30, 2**30), float(settings.top_p)
        )
        request = loop.Request(batch, limits, seeds, sampling if settings.temperature else None)
        # What the request carries is left out of the plan, so that new values compile nothing.
        rules = dataclasses.replace(settings, max_new_tokens=0, temperature=0, top_k=0, top_p=1)
        plan = loop.Plan(self.model, rules, self.tokenizer.vocab_size, self.framing.ends, bucket(limits.max()))

        # The loop comes back to the host only if someone is watching the text. Beams have none until the end.
        stride = plan.slots if settings.beams > 1 or not (stream or self.stop) else 1 if stream else 4
        state, shown = loop.begin(plan, self.params, request), ""
        while True:
            found_BT, done_B, length = sharding.to_host((state.found_BT, state.done_B, state.length))
            new = [ids[ids >= 0].tolist() for ids in found_BT[:, batch.last.ids.shape[1] :]]
            stopped = [bool(self.stop) and self._stops(self._text(*pair)) for pair in zip(prompts, new, strict=True)]
            finished = (done_B | stopped).all() if settings.beams == 1 else done_B.all()
            if stream and (finished or settings.beams == 1):
                text = self._result(prompts[0], new[0])["text"]
                text = text if finished else self._settled(text)
                if len(text) > len(shown):
                    stream(text[len(shown) :])
                    shown = text
            if finished:
                return new
            state = loop.proceed(plan, self.params, request, state, int(length) + stride)

    def _text(self, prompt: list[int], ids: list[int]) -> str:
        """Some tokenizers drop a text's first space, so a continuation is decoded after the end of its prompt."""
        before = [] if self.model.arch.encoder_layers else prompt[-8:]
        whole = self.tokenizer.decode(before + ids)
        return whole[len(os.path.commonprefix([whole, self.tokenizer.decode(before)])) :]  # noqa: RUF071

    def _stops(self, text: str) -> bool:
        return any(stop in text for stop in self.stop)

    def _result(self, prompt: list[int], ids: list[int]) -> dict[str, Any]:
        """`ids` go up to the token that completes a stop string, and `text` ends before that string."""
        text = self._text(prompt, ids)
        if self._stops(text):
            ids = next(ids[:count] for count in range(len(ids) + 1) if self._stops(self._text(prompt, ids[:count])))
            text = self._text(prompt, ids)
            text = text[: min(text.index(stop) for stop in self.stop if stop in text)]
        return {"text": text, "ids": ids}

    def _settled(self, text: str) -> str:
        """Without what the next token may change: part of a character, or the start of a stop string."""
        text = text.rstrip("\ufffd")
        held = [size for stop in self.stop for size in range(1, len(stop)) if text.endswith(stop[:size])]
        return text[: len(text) - max(held, default=0)]


def _seeds(prompts: Sequence[list[int]], seed: int) -> np.ndarray:
    """A prompt samples the same whatever shares its batch, and a repeat of it samples afresh."""
    seen, seeds = collections.Counter[int](), []
    for prompt in prompts:
        checksum = zlib.crc32(np.array(prompt, "<i4").tobytes())
        seeds.append((seed, (checksum + seen[checksum]) % 2**32))
        seen[checksum] += 1
    return np.array(seeds, np.uint32)
