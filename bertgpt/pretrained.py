"""`Model`, and `load`, which resolves a MODEL."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from bertgpt import checkpoint, hardware, runs, sharding, storage, tokenizers
from bertgpt.batch import Batch
from bertgpt.decode import generate
from bertgpt.errors import require
from bertgpt.evaluate import likelihood
from bertgpt.model.arch import Compute, Filled, Head
from bertgpt.model.transformer import Params, Transformer, unstack
from bertgpt.settings import MeshShape
from bertgpt.tokenizers import Tokenizer

MASK = "[MASK]"
Results = list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Model:
    """A model with its parameters and tokenizer. Methods that take texts return one dict for each."""

    arch: Filled
    params: Params = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    heads: tuple[Head, ...] = ()
    step: int | None = None
    precision: str = "float32"

    @functools.cached_property
    def module(self) -> Transformer:
        return Transformer(self.arch, self.heads, Compute(self.precision))

    @functools.cached_property
    def _unstacked(self) -> Params:
        return unstack(self.params)  # Once: slicing the stack at each token would double the time to decode.

    def apply(self, params: Params, batch: Batch) -> jax.Array:
        """Token logits, `[B, L, V]`; or `[B, P, V]` at the batch's `tokens` target. Pure, and without dropout."""
        require(
            (batch.encoder is not None, batch.decoder is not None) == (self.arch.encoder_layers > 0, self._decodes),
            f"this model reads Batch({'decoder' if self._decodes else 'encoder'}=Tokens(...))",
        )
        model, target = self.module.bind({"params": params}), batch.targets.get("tokens")
        return model.logits(model(batch), target and target.at)

    def generate(
        self,
        texts: str | Sequence[str],
        max_new_tokens: int = 64,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> Results:
        """`{text, ids}` of each continuation. It is greedy unless `temperature`, `top_k` or `top_p` is given."""
        require(
            self._decodes,
            "this model is an encoder: it was trained to fill gaps from the text on both sides, never to predict "
            "what comes next, so it cannot generate. Use fill",
        )
        self._require_causal("generate")
        prompts = self._fitting([[self.tokenizer.special.start, *ids] for ids in self._encode(texts)])
        sampling = generate.choose_sampling(temperature, top_k, top_p)
        return generate.generate(self.module, self._unstacked, self.tokenizer, prompts, max_new_tokens, sampling, seed)

    def fill(self, texts: str | Sequence[str], top: int = 5) -> Results:
        """`{masks}`: for each `[MASK]` in a text, the likeliest `{token, id, probability}`."""
        require(
            not self._decodes,
            "this model is a decoder: it sees only the text before a position and was never shown a mask, "
            "so it cannot fill one. Use generate",
        )
        require(top >= 1, f"top must be at least 1, not {top}")
        special, rows = self.tokenizer.special, []
        for number, text in enumerate(_as_list(texts), 1):
            *before, last = text.split(MASK)
            require(before, f"text {number} has no {MASK} to fill")
            # A word's token holds the space before it, so the mask stands for that too.
            masked = [
                token for part in before for token in (*self.tokenizer.encode(part.removesuffix(" ")), special.mask)
            ]
            rows.append([special.start, *masked, *self.tokenizer.encode(last), special.separator])
        top = min(top, self.tokenizer.vocab_size)
        return [
            {"masks": masks}
            for masks in likelihood.fills(self.module, self.params, self.tokenizer, self._fitting(rows), top)
        ]

    def score(self, texts: str | Sequence[str]) -> Results:
        """`{log_probability, tokens}`, in nats. An encoder gives the pseudo-log-likelihood."""
        special, encoded = self.tokenizer.special, self._encode(texts)
        if self._decodes:
            self._require_causal("score")
            self._fitting(encoded)
            rows, measure = [[special.start, *ids] for ids in encoded], likelihood.causal
        else:
            rows = self._fitting([[special.start, *ids, special.separator] for ids in encoded])
            measure = likelihood.pseudo
        scores = measure(self.module, self.params, self.tokenizer, rows)
        return [
            {"log_probability": float(score), "tokens": len(ids)} for score, ids in zip(scores, encoded, strict=True)
        ]

    @property
    def _decodes(self) -> bool:
        return self.arch.decoder_layers > 0

    def _require_causal(self, action: str) -> None:
        require(self.arch.causal, f"this decoder has model.causal=false and reads ahead, so it cannot {action}")

    def _encode(self, texts: str | Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self.tokenizer.encode_all(_as_list(texts))]

    def _fitting(self, rows: list[list[int]]) -> list[list[int]]:
        for number, row in enumerate(rows, 1):
            lengths = f"text {number} takes {len(row)} tokens, and the model's context is {self.arch.context}"
            require(len(row) <= self.arch.context, f"{lengths}: shorten it")
        return rows


def _as_list(texts: str | Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def load(name: str | os.PathLike[str], *, precision: str = "float32") -> Model:
    """The model in a run directory: `RUN` or `RUN@last` for its last checkpoint, or `RUN@8000`."""
    require(precision in ("float32", "bfloat16"), f"precision must be float32 or bfloat16, not {precision!r}")
    run, step = runs.find(name)
    arch, heads = run.shape()
    hardware.prepare_process()
    like, _ = sharding.place(sharding.make_mesh(MeshShape()), Transformer(arch, heads).abstract_params())
    restored = checkpoint.restore(run.checkpoints, {"params": like}, step)
    return Model(arch, restored.trees["params"], tokenizers.load(run.tokenizer), heads, restored.step, precision)


def load_tokenizer(name: str) -> Tokenizer:
    """Resolves a TOKENIZER: a tokenizer directory, or a MODEL."""
    path = storage.to_path(name)
    return tokenizers.load(path if tokenizers.exists(path) else runs.find(name)[0].tokenizer)
