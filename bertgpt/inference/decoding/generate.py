"""From prompts to generated text: the settings, batching, stop strings and streaming."""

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
from bertgpt.inference.decoding.rules import NO_TOKEN
from bertgpt.inference.decoding.sampling import Sampling
from bertgpt.model.stacking import Params
from bertgpt.model.transformer import Transformer
from bertgpt.utils import console
from bertgpt.utils.errors import nearest, require

Stream = Callable[[str], Any]  # Is called with each new piece of text.

_MIN_TEMPERATURE = 1e-6
_MAX_TOP_K = 2**30  # More than any vocabulary, and within an int32.
_TOKENS_PER_STOP_CHECK = 4
_PROMPT_TAIL = 8  # How many of a prompt's tokens are detokenized with its continuation.
_PARTIAL_CHARACTER = "\ufffd"  # What a tokenizer makes of an incomplete UTF-8 sequence.


def settle(defaults: Generation, overrides: dict[str, Any]) -> Generation:
    """A checkpoint's settings with the caller's overrides. Asking for sampling turns beams off, and the reverse."""
    options = vars(defaults)
    for name in overrides:
        require(name in options, f"generate has no option {name}: the nearest is {nearest(name, options)}")
    overrides = {name: value for name, value in overrides.items() if value is not None}

    if "temperature" in overrides:
        asks_for_sampling = bool(overrides["temperature"])
    else:
        asks_for_sampling = "top_k" in overrides or "top_p" in overrides
    asks_for_beams = overrides.get("beams", 1) > 1
    require(
        not (asks_for_sampling and asks_for_beams), "beam search does not sample: drop beams, or the sampling flags"
    )

    if asks_for_sampling:
        defaults = dataclasses.replace(defaults, beams=1, temperature=defaults.temperature or 1.0)
    elif asks_for_beams or "temperature" in overrides:
        defaults = dataclasses.replace(defaults, beams=1, temperature=0.0)
    settings = dataclasses.replace(defaults, **overrides)
    _check_ranges(settings)
    return settings


def _check_ranges(settings: Generation) -> None:
    for name in ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "no_repeat_ngram"):
        value = getattr(settings, name)
        require(0 <= value < math.inf, f"{name.replace('_', '-')} must be 0 or more, not {value}")
    require(0 < settings.top_p <= 1, f"top-p must be above 0 and at most 1, not {settings.top_p}")
    require(settings.beams >= 1, f"beams must be at least 1, not {settings.beams}")
    require(0 < settings.repetition_penalty < math.inf, "repetition-penalty must be above 0")
    require(math.isfinite(settings.length_penalty), "length-penalty must be a number")


@dataclass(frozen=True)
class Generator:
    """Calling it with prompts, as token ids, returns `{text, ids}` of what the model writes for each."""

    model: Transformer
    params: Params  # Unstacked.
    tokenizer: Tokenizer
    framing: TokenTemplate
    settings: Generation
    stop: Sequence[str]  # A text ends before the first of these strings.

    def __call__(self, prompts: Sequence[list[int]], seed: int, stream: Stream | None) -> list[dict[str, Any]]:
        self._check(prompts, seed, stream)
        results: list[dict[str, Any]] = [{"text": "", "ids": []} for _ in prompts]
        if self.settings.max_new_tokens == 0:
            return results

        limits = np.array([self._max_new_tokens(prompt) for prompt in prompts], np.int32)
        seeds = _seeds(prompts, seed)
        slots = [(len(prompt) + limit) * self.settings.beams for prompt, limit in zip(prompts, limits, strict=True)]
        out_of_context = set()
        for indices in data_parallel.in_batches(self.params, slots):
            batch_prompts = [prompts[index] for index in indices]
            continuations = self._generate_batch(batch_prompts, limits[indices], seeds[indices], stream)
            for index, ids in zip(indices, continuations, strict=True):
                results[index] = self._result(prompts[index], ids)
                filled_context = len(results[index]["ids"]) == limits[index] < self.settings.max_new_tokens
                if filled_context and ids[-1] not in self.framing.ends:
                    out_of_context.add(index)

        if out_of_context:
            which = f"{len(out_of_context)} of the {len(prompts)} texts end" if len(prompts) > 1 else "The text ends"
            console.say(f"{which} where the model's context of {self.model.arch.context} tokens is full.")
        return results

    def _check(self, prompts: Sequence[list[int]], seed: int, stream: Stream | None) -> None:
        require(0 <= seed < 2**32, f"seed must be from 0 to {2**32 - 1}, not {seed}")
        vocab_size = self.tokenizer.vocab_size
        for token in (self.settings.forced_first, self.settings.forced_last):
            require(
                token is None or token in range(vocab_size),
                f"the forced token {token} is not among the tokenizer's {vocab_size} ids",
            )
        require(all(self.stop), "a stop string must not be empty")
        require(not stream or len(prompts) == 1, "only one text at a time can be streamed")

    def _max_new_tokens(self, prompt: list[int]) -> int:
        """As many as were asked for, or as the model's context has room for."""
        arch = self.model.arch
        decoder_length = 1 if arch.encoder_layers else len(prompt)
        room = arch.context - decoder_length + 1  # The last new token is never fed back, so it needs no position.
        return min(self.settings.max_new_tokens, room)

    def _generate_batch(
        self, prompts: list[list[int]], limits: np.ndarray, seeds: np.ndarray, stream: Stream | None
    ) -> list[list[int]]:
        """Each prompt's new token ids, which may run past a stop string."""
        request = loop.Request(self._batch(prompts), limits, seeds, self._sampling())
        plan = self._plan(new_slots=bucket(limits.max()))
        prompt_slots = request.batch.last.ids.shape[1]
        uses_beams = self.settings.beams > 1
        tokens_per_call = self._tokens_per_call(plan, stream)

        streamed = ""
        state = loop.prefill(plan, self.params, request)
        while True:
            output_BT, done_B, length = sharding.to_host((state.output_BT, state.done_B, state.length))
            continuations = [ids[ids != NO_TOKEN].tolist() for ids in output_BT[:, prompt_slots:]]
            if self.stop and not uses_beams:
                texts = [self._text(prompt, ids) for prompt, ids in zip(prompts, continuations, strict=True)]
                done_B = done_B | [self._has_stop_string(text) for text in texts]
            finished = done_B.all()

            if stream and (finished or not uses_beams):
                text = self._result(prompts[0], continuations[0])["text"]
                if not finished:
                    text = self._stable_prefix(text)
                if len(text) > len(streamed):
                    stream(text[len(streamed) :])
                    streamed = text

            if finished:
                return continuations
            state = loop.decode(plan, self.params, request, state, int(length) + tokens_per_call)

    def _batch(self, prompts: list[list[int]]) -> Batch:
        pad = self.tokenizer.special.pad
        if not self.model.arch.encoder_layers:
            return Batch(decoder=pad_rows(prompts, pad, left=True))
        shape = (len(prompts), 1)
        decoder_start = Tokens(
            ids=np.full(shape, self.framing.decoder_start or 0, np.int32),
            positions=np.zeros(shape, np.int32),
            segments=np.ones(shape, np.int32),
        )
        return Batch(encoder=pad_rows(prompts, pad), decoder=decoder_start)

    def _sampling(self) -> Sampling | None:
        settings = self.settings
        if not settings.temperature:
            return None
        return Sampling(
            temperature=max(_MIN_TEMPERATURE, float(settings.temperature)),
            top_k=min(settings.top_k or _MAX_TOP_K, _MAX_TOP_K),
            top_p=float(settings.top_p),
        )

    def _plan(self, new_slots: int) -> loop.Plan:
        # What the request carries is left out of the plan, so that new values compile nothing.
        static_settings = dataclasses.replace(self.settings, max_new_tokens=0, temperature=0, top_k=0, top_p=1)
        return loop.Plan(self.model, static_settings, self.tokenizer.vocab_size, self.framing.ends, new_slots)

    def _tokens_per_call(self, plan: loop.Plan, stream: Stream | None) -> int:
        """The compiled loop returns to the host early only to stream the text or to look for stop strings in it."""
        if self.settings.beams > 1:  # Beams have no text until the end.
            return plan.new_slots
        if stream:
            return 1
        if self.stop:
            return _TOKENS_PER_STOP_CHECK
        return plan.new_slots

    def _text(self, prompt: list[int], ids: list[int]) -> str:
        """Detokenizes `ids` after the end of their prompt, since some tokenizers drop a text's first space."""
        prompt_tail = [] if self.model.arch.encoder_layers else prompt[-_PROMPT_TAIL:]
        tail_text = self.tokenizer.decode(prompt_tail)
        whole_text = self.tokenizer.decode(prompt_tail + ids)
        shared = os.path.commonprefix([whole_text, tail_text])  # noqa: RUF071
        return whole_text[len(shared) :]

    def _has_stop_string(self, text: str) -> bool:
        return any(stop in text for stop in self.stop)

    def _result(self, prompt: list[int], ids: list[int]) -> dict[str, Any]:
        """`{text, ids}`. `ids` go up to the token that completes a stop string, and `text` ends before that string."""
        text = self._text(prompt, ids)
        if not self._has_stop_string(text):
            return {"text": text, "ids": ids}
        for count in range(len(ids) + 1):
            text = self._text(prompt, ids[:count])
            if self._has_stop_string(text):
                break
        first_stop = min(text.index(stop) for stop in self.stop if stop in text)
        return {"text": text[:first_stop], "ids": ids[:count]}

    def _stable_prefix(self, text: str) -> str:
        """The text without what the next token may change: part of a character, or the start of a stop string."""
        text = text.rstrip(_PARTIAL_CHARACTER)
        held_back = 0
        for stop in self.stop:
            for size in range(1, len(stop)):
                if text.endswith(stop[:size]):
                    held_back = max(held_back, size)
        return text[: len(text) - held_back]


def _seeds(prompts: Sequence[list[int]], seed: int) -> np.ndarray:
    """`[B, 2]`: each prompt's PRNG key data.

    It comes from the prompt's checksum, so a prompt samples the same whatever shares its batch. Each repeat of a
    prompt gets another key.
    """
    repeats = collections.Counter[int]()
    seeds = []
    for prompt in prompts:
        checksum = zlib.crc32(np.array(prompt, "<i4").tobytes())
        seeds.append((seed, (checksum + repeats[checksum]) % 2**32))
        repeats[checksum] += 1
    return np.array(seeds, np.uint32)
