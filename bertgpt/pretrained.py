"""The Python API for a trained model: `load` gives a `Model`, which generates, fills, scores, embeds and predicts."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from bertgpt import tasks
from bertgpt.batch import Batch
from bertgpt.checkpoints import exports, formats
from bertgpt.checkpoints.stored import Finetuning, Stored
from bertgpt.data.tokenizers import Tokenizer, marked
from bertgpt.data.tokenizers import chat as chat_template
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import process, sharding
from bertgpt.inference import data_parallel, internals, scoring, vectors
from bertgpt.inference.decoding import generate
from bertgpt.inference.decoding.options import Generation
from bertgpt.model.arch import Compute, Filled, Head
from bertgpt.model.stacking import Params
from bertgpt.model.transformer import LayerMix, Transformer, pool
from bertgpt.settings import MeshShape
from bertgpt.tasks.finetuning.labelled import EvaluatedModel
from bertgpt.tasks.finetuning.spec import Example, TaskSpec
from bertgpt.utils import console, usercode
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
    finetuning: Finetuning | None = field(default=None, repr=False)

    def save(self, folder: str | os.PathLike[str], format: str = "bertgpt") -> None:
        """Writes the model, with the parameters that it has now, to a new folder. "hf" is for `transformers`."""
        params = sharding.to_host(self.params)
        if jax.process_index() > 0:
            return

        def read(like: Params) -> tuple[Params, int | None]:
            return params, self.step

        stored = Stored(
            name="",
            arch=self.arch,
            heads=self.heads,
            framing=self.framing,
            tokenizer=self.tokenizer,
            read=read,
            generation=self.generation,
            finetuning=self.finetuning,
        )
        exports.save(stored, folder, format)

    @functools.cached_property
    def module(self) -> Transformer:
        return Transformer(self.arch, self.heads, Compute(self.precision))

    def apply(self, params: Params, batch: Batch) -> jax.Array:
        """The model's output. It is pure, and without dropout.

        That is token logits, `[B, L, V]`, or `[B, P, V]` at the batch's `tokens` target. A fine-tuned model gives its
        head's logits instead, and a model with no head its final hidden states.
        """
        batch_stacks = tuple(name for name in ("encoder", "decoder") if getattr(batch, name) is not None)
        needed = " and ".join(self.arch.stacks)
        require(batch_stacks == self.arch.stacks, f"this model needs a Batch with {needed} rows only")

        model = self.module.bind({"params": params})
        x_BLD = model(batch)
        if self.arch.token_head:
            target = batch.targets.get("tokens")
            return model.logits(x_BLD, None if target is None else target.at)
        if self.heads:
            head = self.heads[0]
            return model.logits(pool(x_BLD, batch.last.segments, head.pooling), name=head.name)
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
        chat: bool = False,
        system: str | None = None,
        **settings: Any,
    ) -> Results:
        """`{text, ids}` of what the model writes for each text.

        `settings` are fields of `Generation`, such as `temperature`, `top_k`, `top_p` and `beams`. They win over the
        checkpoint's own, which `plain` ignores. With none it is greedy. `stream` is called with each new piece of text.
        With `chat`, each text is a user's message in the model's chat template, after any `system` message.
        """
        require(
            self.arch.decoder_layers,
            "this model is an encoder: it was trained to fill gaps from the text on both sides, never to predict "
            "what comes next, so it cannot generate. Use fill",
        )
        self.require_language_model("generate")
        defaults = Generation() if plain else self.generation
        generation = generate.settle(defaults, {"max_new_tokens": max_new_tokens, **settings})

        texts = _as_list(texts)
        require(chat or system is None, "a system message needs --chat")
        prompts = self._chat_prompts(texts, system) if chat else self._prompts(texts)
        self._require_fit(prompts)

        generator = generate.Generator(
            self.module, self._unstacked_params, self._tokenizer, self.framing, generation, _as_list(stop)
        )
        return generator(prompts, seed, stream)

    def fill(self, texts: Texts, top: int = 5) -> Results:
        """`{masks}`: for each `[MASK]` in a text, the likeliest `{token, id, probability}`."""
        require(
            self.arch.encoder_layers or self.arch.bidirectional == "rows",
            "this model is a decoder: it sees only the text before a position and was never shown a mask, "
            "so it cannot fill one. Use generate",
        )
        require(not self.framing.sentinels, f"this model writes gaps out, in any length: use generate, with {MASK}")
        self.require_language_model("fill")
        require(top >= 1, f"top must be at least 1, not {top}")
        tokenizer = self._tokenizer
        mask_id = tokenizer.special.mask
        require(mask_id >= 0, "this model's tokenizer has no mask token")

        # A word's token holds the space before it, so the mask stands for that too.
        mask_pattern = f" ?(?:{re.escape(MASK)}|{re.escape(tokenizer.spelling(mask_id))})"
        rows = []
        for number, text in enumerate(_as_list(texts), 1):
            first_part, *parts_after_masks = re.split(mask_pattern, text)
            require(parts_after_masks, f"text {number} has no {MASK} to fill")
            ids = list(tokenizer.encode(first_part))
            for part in parts_after_masks:
                ids += [mask_id, *tokenizer.encode(part)]
            rows.append(self._add_special_tokens(ids))
        self._require_fit(rows)
        return [{"masks": masks} for masks in self.judge.fills(rows, min(top, tokenizer.vocab_size))]

    def score(self, texts: Texts) -> Results:
        """`{log_probability, tokens}`, in nats. An encoder gives the pseudo-log-likelihood."""
        require(len(self.arch.stacks) == 1, "an encoder-decoder gives no probability to a text by itself: use generate")
        self.require_language_model("score")
        special = self._tokenizer.special
        encoded = self._encode(texts)
        if self.arch.decoder_layers:
            self._require_fit(encoded)
            cases = [[scoring.continuation([special.start, *ids], 1)] for ids in encoded]
        else:
            rows = [self._add_special_tokens(ids) for ids in encoded]
            self._require_fit(rows)
            text_start = len(self.framing.prefix)
            cases = [
                scoring.each_masked(row, range(text_start, text_start + len(ids)), special.mask)
                for row, ids in zip(rows, encoded, strict=True)
            ]
        totals, _ = self.judge.totals(cases)
        return [
            {"log_probability": float(log_p), "tokens": len(ids)} for log_p, ids in zip(totals, encoded, strict=True)
        ]

    def embed(self, texts: Texts, pool: str | None = None, layer: int = -1) -> Results:
        """`{vector}`: the "mean", "cls" (first) or "last" of a layer's hidden states. Layer 0 is the embeddings.

        With no `pool`, it is the mean, unless contrastive fine-tuning or sentence-transformers' files say otherwise.
        """
        return [{"vector": vector} for vector in self._vectors(texts, pool, layer).tolist()]

    def search(
        self, texts: Texts, documents: Sequence[str], top: int = 5, pool: str | None = None, layer: int = -1
    ) -> Results:
        """`{hits}`: the `{index, text, score}` of the documents nearest to each text, by cosine."""
        require(top >= 1, f"top must be at least 1, not {top}")
        require(len(documents), "there are no documents to search")
        query_vectors = self._vectors(texts, pool, layer)
        document_vectors = self._vectors(documents, pool, layer)
        results = []
        for neighbours in vectors.nearest(query_vectors, document_vectors, top):
            hits = [{"index": index, "text": documents[index], "score": cosine} for index, cosine in neighbours]
            results.append({"hits": hits})
        return results

    def predict(self, texts: Texts | Sequence[Sequence[str]], context: Texts | None = None) -> Results:
        """By its task: `{label, scores}`, `{labels, scores}`, `{score}`, `{entities}`, `{text}` or `{answer, ...}`.

        A pair is given as two texts in a tuple. `context` is the second of each: one for all, or a list.
        """
        task_name = self.task
        examples = _prediction_examples(task_name, texts, context)
        if not examples:
            return []
        return self.labelled_task(task_name).predict(self.subject, examples)

    def hidden_states(self, texts: Texts, targets: Texts | None = None) -> Results:
        """`{ids, tokens, hidden_states}`. The last is `[1 + layers, tokens, width]`: the embeddings, then each layer.

        Only the last layer's have the final norm. An encoder-decoder gives its encoder's, or with `targets` its
        decoder's as it reads them.
        """
        rows = self._rows(texts, targets)
        states = internals.hidden_states(self.module, self._unstacked_params, rows)
        return [self._with_tokens(row[-1], hidden_states=found) for row, found in zip(rows, states, strict=True)]

    def attention_maps(self, texts: Texts, targets: Texts | None = None) -> Results:
        """`{ids, tokens, attention}`. The last has the weights, `[heads, queries, keys]`, by each layer's number.

        A layer that does not call `attend` has none. With `targets`, an encoder-decoder gives its decoder's, and also
        `cross_attention`.
        """
        rows = self._rows(texts, targets)
        maps = internals.attention_maps(self.module, self._unstacked_params, rows)
        return [self._with_tokens(row[-1], **found) for row, found in zip(rows, maps, strict=True)]

    def labelled_task(self, name: str) -> tasks.Labelled:
        """The task of that name, with the settings that this model was fine-tuned with, if it was."""
        built_in = tasks.LABELLED[name]
        if self.finetuning and isinstance(self.finetuning.task, built_in):
            return self.finetuning.task
        return built_in()

    @property
    def task(self) -> str:
        """The name of the task that `predict` does."""
        finetuned_for = tasks.taught(self.heads, self.framing)
        if finetuned_for:
            return finetuned_for
        is_seq2seq = len(self.arch.stacks) == 2 and self.arch.token_head
        require(is_seq2seq, "this model has no task head: fine-tune it first, or use generate, fill, score or embed")
        return "text2text"

    @property
    def layer_weights(self) -> list[float] | None:
        """In a model with a layer mix: the weight of the embeddings, and of each layer."""
        if not self.arch.mix_layers:
            return None
        return LayerMix.shares(self.params["layer_mix"]["bias"]).tolist()

    @property
    def subject(self) -> EvaluatedModel:
        """The model in the form that a fine-tuning task's `predict` and `score` take."""
        spec = TaskSpec(self._tokenizer, self.framing, self.arch, self.heads)
        return EvaluatedModel(spec, self.module, self.params, self.generation)

    @property
    def judge(self) -> scoring.Scorer:
        """A scorer, which gives this model's log-probabilities for rows of token ids."""
        return scoring.Scorer(self.module, self.params, self._tokenizer, self.framing)

    def require_language_model(self, action: str) -> None:
        """Raises a `UserError`, which says that the model cannot do `action`, unless it can predict tokens."""
        require(self.arch.token_head, f"this checkpoint has no language-model head, so it cannot {action}")
        reads_ahead = self.arch.decoder_layers and not self.arch.causal
        require(not reads_ahead, f"this decoder has model.causal=false and reads ahead, so it cannot {action}")

    def _prompts(self, texts: list[str]) -> list[list[int]]:
        if self.arch.encoder_layers or self.framing.sentinels:
            texts = [self._spell_gaps(text) for text in texts]
        return [self._add_special_tokens(self._tokenizer.encode_prompt(text)) for text in texts]

    def _chat_prompts(self, texts: list[str], system: str | None) -> list[list[int]]:
        """The template writes any BOS itself."""
        prompts = [chat_template.prompt(self.framing.chat, self._tokenizer, text, system) for text in texts]
        return marked.encode_all(prompts, self._tokenizer)

    def _rows(self, texts: Texts, targets: Texts | None) -> list[tuple[list[int], ...]]:
        """For each text, the ids that each stack reads, as in `generate`."""
        inputs = [self._add_special_tokens(self._tokenizer.encode_prompt(text)) for text in _as_list(texts)]
        self._require_fit(inputs)
        if targets is None:
            return [(ids,) for ids in inputs]
        require(len(self.arch.stacks) == 2, "targets are for an encoder-decoder")
        outputs = [[self.framing.decoder_start or 0, *ids] for ids in self._encode(targets)]
        require(len(outputs) == len(inputs), f"there are {len(inputs)} texts and {len(outputs)} targets")
        self._require_fit(outputs)
        return list(zip(inputs, outputs, strict=True))

    def _with_tokens(self, ids: list[int], **fields: Any) -> dict[str, Any]:
        return {"ids": ids, "tokens": [self._tokenizer.show(token) for token in ids], **fields}

    def _vectors(self, texts: Texts, pool: str | None, layer: int) -> Any:
        """`[texts, width]`: the pooled hidden states of one layer."""
        depth = self.arch.encoder_layers or self.arch.decoder_layers
        require(pool in (None, "mean", "cls", "last"), f"pool must be mean, cls or last, not {pool!r}")
        require(-depth - 1 <= layer <= depth, f"layer must be from 0 (the embeddings) to {depth}, not {layer}")

        encoded = self._encode(texts)
        context = min(self.arch.context, self.framing.embed_window or self.arch.context)
        room = context - len(self.framing.prefix) - len(self.framing.suffix)
        truncated = sum(len(ids) > room for ids in encoded)
        if truncated:
            console.warn(f"{truncated} of {len(encoded)} texts were cut to the model's context of {context} tokens")
        rows = [self._add_special_tokens(ids[:room]) for ids in encoded]

        pooling = self.framing.pooled_by(pool)
        if layer < 0:
            layer += depth + 1
        if layer < depth:
            return vectors.embed(self.module, self._unstacked_params, rows, pooling, layer)
        pooled = vectors.embed(self.module, self.params, rows, pooling, None)
        return vectors.unit(pooled) if self.framing.normalizes and not pool else pooled

    @functools.cached_property
    def _unstacked_params(self) -> Params:
        """The parameters layer by layer, as decoding and stopping at an inner layer need them."""
        return data_parallel.gathered(self.module.for_decoding(self.params))

    @property
    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError("this checkpoint has no tokenizer.json, vocab.txt or vocab.json, so it cannot read text")
        return self.tokenizer

    def _spell_gaps(self, text: str) -> str:
        """Replaces each `[MASK]` with the model's own marker: the next sentinel, or its mask token."""
        special = self._tokenizer.special
        gap_count = text.count(MASK)
        markers: Sequence[int] = ()
        if self.framing.sentinels:
            markers = special.sentinels
        elif special.mask >= 0:
            markers = [special.mask] * gap_count
        require(
            gap_count <= len(markers),
            f"this model's tokenizer can mark {len(markers)} gaps, and a text has {gap_count}",
        )
        spelt, *parts_after_gaps = text.split(MASK)
        for marker, part in zip(markers, parts_after_gaps, strict=False):
            spelt += self._tokenizer.spelling(marker) + part
        return spelt

    def _encode(self, texts: Texts) -> list[list[int]]:
        return [ids.tolist() for ids in self._tokenizer.encode_all(_as_list(texts))]

    def _add_special_tokens(self, ids: list[int]) -> list[int]:
        """A row that would be empty gets a BOS."""
        return [*self.framing.prefix, *ids, *self.framing.suffix] or [self._tokenizer.special.start]

    def _require_fit(self, rows: list[list[int]]) -> None:
        """Refuses a row that is longer than the model's context."""
        for number, row in enumerate(rows, 1):
            lengths = f"text {number} takes {len(row)} tokens, and the model's context is {self.arch.context}"
            require(len(row) <= self.arch.context, f"{lengths}: shorten it")


def _as_list(texts: str | Sequence[Any]) -> list[Any]:
    return [texts] if isinstance(texts, str) else list(texts)


def _prediction_examples(
    task_name: str, texts: Texts | Sequence[Sequence[str]], context: Texts | None
) -> list[Example]:
    """The arguments of `Model.predict` as examples, each with as many texts as the task takes."""
    inputs = [(text,) if isinstance(text, str) else tuple(text) for text in _as_list(texts)]
    if context is not None:
        contexts = [context] * len(inputs) if isinstance(context, str) else context
        require(len(contexts) == len(inputs), f"there are {len(inputs)} texts and {len(contexts)} contexts")
        inputs = [(*first, second) for first, second in zip(inputs, contexts, strict=True)]

    text_counts = {len(example_texts) for example_texts in inputs}
    if task_name == "qa":
        require(text_counts <= {2}, "this model answers a question from a passage: give one with --context")
        # An answer's offsets count from the passage as it was given, so that is not stripped.
        return [Example((question.strip(), passage)) for question, passage in inputs]
    if task_name == "tag":
        require(text_counts <= {1}, "tag takes no further text")
        # An entity's offsets count from the text as it was given, so that is not stripped.
        return [Example(example_texts) for example_texts in inputs]
    if task_name != "text2text":
        require(text_counts <= {1, 2}, f"{task_name} takes no further text")
    return [Example(tuple(text.strip() for text in example_texts)) for example_texts in inputs]


def load(name: str | os.PathLike[str], *, precision: str = "float32", code: usercode.CodeArgument = ()) -> Model:
    """Loads a run directory (`RUN@8000` chooses a checkpoint), an export, a Hugging Face folder or `hf:NAME`.

    No stored code is run. `code` names the file, or files, of any layers of a user's.
    """
    require(precision in ("float32", "bfloat16"), f"precision must be float32 or bfloat16, not {precision!r}")
    process.prepare()
    stored = formats.find_model(name, usercode.as_code(code))
    params, step = stored.params(sharding.make_mesh(MeshShape()))
    return Model(
        arch=stored.arch,
        params=params,
        tokenizer=stored.tokenizer,
        heads=stored.heads,
        framing=stored.framing,
        generation=stored.generation,
        step=step,
        precision=precision,
        finetuning=stored.finetuning,
    )
