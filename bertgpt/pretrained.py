"""`Model`, and `load`."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from bertgpt import tasks
from bertgpt.batch import Batch
from bertgpt.checkpoints import formats
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import process, sharding
from bertgpt.inference import data_parallel, scoring, vectors
from bertgpt.inference.decoding import generate
from bertgpt.inference.decoding.options import Generation
from bertgpt.model.arch import Compute, Filled, Head
from bertgpt.model.stack import Params, for_decoding
from bertgpt.model.transformer import LayerMix, Transformer, pool
from bertgpt.settings import MeshShape
from bertgpt.tasks.finetuning.labelled import EvaluatedModel
from bertgpt.tasks.finetuning.spec import Example, TaskSpec
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, require

MASK = "[MASK]"
Texts = str | Sequence[str]
Results = list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Model:
    """A model with its parameters and tokenizer. Methods that take texts return one dict for each."""

    arch: Filled
    params: Params = field(repr=False)
    tokenizer: Tokenizer | None = field(repr=False)
    """None for a checkpoint that came without one. Then only `apply` works."""
    heads: tuple[Head, ...] = ()
    framing: TokenTemplate = TokenTemplate()
    generation: Generation = Generation()
    step: int | None = None
    precision: str = "float32"

    @functools.cached_property
    def module(self) -> Transformer:
        return Transformer(self.arch, self.heads, Compute(self.precision))

    def apply(self, params: Params, batch: Batch) -> jax.Array:
        """The model's output. It is pure, and without dropout.

        That is token logits, `[B, L, V]`, or `[B, P, V]` at the batch's `tokens` target. A fine-tuned model gives its
        head's logits instead, and a model with no head its last vectors.
        """
        given = tuple(name for name in ("encoder", "decoder") if getattr(batch, name) is not None)
        require(given == self.arch.stacks, f"this model needs a Batch with {' and '.join(self.arch.stacks)} rows only")
        model, target = self.module.bind({"params": params}), batch.targets.get("tokens")
        x_BLD = model(batch)
        if self.arch.token_head:
            return model.logits(x_BLD, target and target.at)
        if self.heads:
            return model.logits(pool(x_BLD, batch.last.segments, self.heads[0].pooling), name=self.heads[0].name)
        return x_BLD

    def generate(
        self,
        texts: Texts,
        max_new_tokens: int | None = None,
        *,
        seed: int = 0,
        stop: Texts = (),
        plain: bool = False,
        stream: Callable[[str], Any] | None = None,
        **settings: Any,
    ) -> Results:
        """`{text, ids}` of what the model writes for each text.

        `settings` are fields of `Generation`, such as `temperature`, `top_k`, `top_p` and `beams`. They win over the
        checkpoint's own, which `plain` ignores. With none it is greedy. `stream` is called with each new piece of text.
        """
        require(
            self.arch.decoder_layers,
            "this model is an encoder: it was trained to fill gaps from the text on both sides, never to predict "
            "what comes next, so it cannot generate. Use fill",
        )
        self.require_language_model("generate")
        chosen = generate.settle(
            Generation() if plain else self.generation, {"max_new_tokens": max_new_tokens, **settings}
        )
        gaps = (self._spell_gaps(text) if self.arch.encoder_layers else text for text in _as_list(texts))
        prompts = self._fitting([self._frame(self._tokenizer.encode_prompt(text)) for text in gaps])
        generator = generate.Generator(
            self.module, self._unstacked, self._tokenizer, self.framing, chosen, _as_list(stop)
        )
        return generator(prompts, seed, stream)

    def fill(self, texts: Texts, top: int = 5) -> Results:
        """`{masks}`: for each `[MASK]` in a text, the likeliest `{token, id, probability}`."""
        require(
            self.arch.encoder_layers,
            "this model is a decoder: it sees only the text before a position and was never shown a mask, "
            "so it cannot fill one. Use generate",
        )
        require(not self.framing.sentinels, f"this model writes gaps out, in any length: use generate, with {MASK}")
        self.require_language_model("fill")
        require(top >= 1, f"top must be at least 1, not {top}")
        tokenizer, rows = self._tokenizer, []
        require(tokenizer.special.mask >= 0, "this model's tokenizer has no mask token")
        for number, text in enumerate(_as_list(texts), 1):
            # A word's token holds the space before it, so the mask stands for that too.
            first, *rest = re.split(
                f" ?(?:{re.escape(MASK)}|{re.escape(tokenizer.spelling(tokenizer.special.mask))})", text
            )
            require(rest, f"text {number} has no {MASK} to fill")
            masked = [token for part in rest for token in (tokenizer.special.mask, *tokenizer.encode(part))]
            rows.append(self._frame([*tokenizer.encode(first), *masked]))
        return [{"masks": masks} for masks in self.judge.fills(self._fitting(rows), min(top, tokenizer.vocab_size))]

    def score(self, texts: Texts) -> Results:
        """`{log_probability, tokens}`, in nats. An encoder gives the pseudo-log-likelihood."""
        require(len(self.arch.stacks) == 1, "an encoder-decoder gives no probability to a text by itself: use generate")
        self.require_language_model("score")
        encoded = self._encode(texts)
        if self.arch.decoder_layers:
            start = self._tokenizer.special.start
            cases = [[scoring.continuation([start, *ids], 1)] for ids in self._fitting(encoded)]
        else:
            first, mask = len(self.framing.prefix), self._tokenizer.special.mask
            rows = zip(self._fitting([self._frame(ids) for ids in encoded]), encoded, strict=True)
            cases = [scoring.each_masked(row, range(first, first + len(ids)), mask) for row, ids in rows]
        scores, _ = self.judge.totals(cases)
        return [
            {"log_probability": float(score), "tokens": len(ids)} for score, ids in zip(scores, encoded, strict=True)
        ]

    def embed(self, texts: Texts, pool: str | None = None, layer: int = -1) -> Results:
        """`{vector}`: the "mean", "cls" (first) or "last" of a layer's vectors. Layer 0 is the embeddings.

        With no `pool`, it is the mean, unless contrastive fine-tuning taught the model another.
        """
        return [{"vector": vector} for vector in self._vectors(texts, pool, layer).tolist()]

    def search(
        self, texts: Texts, documents: Sequence[str], top: int = 5, pool: str | None = None, layer: int = -1
    ) -> Results:
        """`{hits}`: the `{index, text, score}` of the documents nearest to each text, by cosine."""
        require(top >= 1, f"top must be at least 1, not {top}")
        require(len(documents), "there are no documents to search")
        found = vectors.nearest(self._vectors(texts, pool, layer), self._vectors(documents, pool, layer), top)
        return [{"hits": [{"index": n, "text": documents[n], "score": score} for n, score in hits]} for hits in found]

    def predict(self, texts: Texts | Sequence[Sequence[str]], context: Texts | None = None) -> Results:
        """By the model's task: `{label, scores}`, `{score}`, `{entities}`, `{text}` or `{answer, ...}`.

        A pair is given as two texts in a tuple. `context` is the second of each: one for all, or a list.
        """
        name = self.task
        inputs = [(text,) if isinstance(text, str) else tuple(text) for text in _as_list(texts)]
        if context is not None:
            seconds = [context] * len(inputs) if isinstance(context, str) else context
            require(len(seconds) == len(inputs), f"there are {len(inputs)} texts and {len(seconds)} contexts")
            inputs = [(*first, second) for first, second in zip(inputs, seconds, strict=True)]
        counts = {len(each) for each in inputs}
        require(name != "qa" or counts <= {2}, "this model answers a question from a passage: give one with --context")
        require(name == "text2text" or counts <= ({1} if name == "tag" else {1, 2}), f"{name} takes no further text")
        if name != "tag":  # Whose offsets count from the text as it was given.
            inputs = [(first.strip(), *(rest if name == "qa" else map(str.strip, rest))) for first, *rest in inputs]
        return tasks.LABELLED[name]().predict(self.subject, list(map(Example, inputs))) if inputs else []

    @property
    def task(self) -> str:
        """What `predict` does."""
        if name := tasks.taught(self.heads, self.framing):
            return name
        paired = len(self.arch.stacks) == 2 and self.arch.token_head
        require(paired, "this model has no task head: fine-tune it first, or use generate, fill, score or embed")
        return "text2text"

    @property
    def layer_weights(self) -> list[float] | None:
        """In a model with a layer mix: the share of the embeddings, and of each layer."""
        return LayerMix.shares(self.params["layer_mix"]["bias"]).tolist() if self.arch.mix_layers else None

    @property
    def subject(self) -> EvaluatedModel:
        """The model as a task sees it."""
        form = TaskSpec(self._tokenizer, self.framing, self.arch, self.heads)
        return EvaluatedModel(form, self.module, self.params, self.generation)

    def _vectors(self, texts: Texts, pool: str | None, layer: int) -> Any:
        depth = self.arch.encoder_layers or self.arch.decoder_layers
        require(pool in (None, "mean", "cls", "last"), f"pool must be mean, cls or last, not {pool!r}")
        require(-depth - 1 <= layer <= depth, f"layer must be from 0 (the embeddings) to {depth}, not {layer}")
        encoded, room = self._encode(texts), self.arch.context - len(self.framing.prefix + self.framing.suffix)
        if cut := sum(len(ids) > room for ids in encoded):
            console.warn(f"{cut} of {len(encoded)} texts were cut to the model's context of {self.arch.context} tokens")
        until = None if layer in (-1, depth) else layer % (depth + 1)
        params = self.params if until is None else self._unstacked
        rows = [self._frame(ids[:room]) for ids in encoded]
        return vectors.embed(self.module, params, rows, self.framing.pooled_by(pool), until)

    @functools.cached_property
    def _unstacked(self) -> Params:
        return data_parallel.gathered(for_decoding(self.params, self.precision))

    @property
    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError("this checkpoint has no tokenizer.json, vocab.txt or vocab.json, so it cannot read text")
        return self.tokenizer

    @property
    def judge(self) -> scoring.Scorer:
        return scoring.Scorer(self.module, self.params, self._tokenizer, self.framing)

    def require_language_model(self, action: str) -> None:
        require(self.arch.token_head, f"this checkpoint has no language-model head, so it cannot {action}")
        reads_ahead = self.arch.decoder_layers and not self.arch.causal
        require(not reads_ahead, f"this decoder has model.causal=false and reads ahead, so it cannot {action}")

    def _spell_gaps(self, text: str) -> str:
        special, (first, *rest) = self._tokenizer.special, text.split(MASK)
        gaps = special.sentinels if self.framing.sentinels else [special.mask] * len(rest) * (special.mask >= 0)
        require(len(rest) <= len(gaps), f"this model's tokenizer can mark {len(gaps)} gaps, and a text has {len(rest)}")
        return first + "".join(self._tokenizer.spelling(gap) + part for gap, part in zip(gaps, rest, strict=False))

    def _encode(self, texts: Texts) -> list[list[int]]:
        return [ids.tolist() for ids in self._tokenizer.encode_all(_as_list(texts))]

    def _frame(self, ids: list[int]) -> list[int]:
        return [*self.framing.prefix, *ids, *self.framing.suffix] or [self._tokenizer.special.start]

    def _fitting(self, rows: list[list[int]]) -> list[list[int]]:
        for number, row in enumerate(rows, 1):
            lengths = f"text {number} takes {len(row)} tokens, and the model's context is {self.arch.context}"
            require(len(row) <= self.arch.context, f"{lengths}: shorten it")
        return rows


def _as_list(texts: str | Sequence[Any]) -> list[Any]:
    return [texts] if isinstance(texts, str) else list(texts)


def load(name: str | os.PathLike[str], *, precision: str = "float32") -> Model:
    """Any MODEL: a run directory (`RUN@8000` chooses a checkpoint), an export, a Hugging Face folder or `hf:NAME`."""
    require(precision in ("float32", "bfloat16"), f"precision must be float32 or bfloat16, not {precision!r}")
    process.prepare()
    stored = formats.find_model(name)
    params, step = stored.params(sharding.make_mesh(MeshShape()))
    return Model(
        stored.arch, params, stored.tokenizer, stored.heads, stored.framing, stored.generation, step, precision
    )
