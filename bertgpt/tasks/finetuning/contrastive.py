"""Embeddings from pairs that belong together. The other rows of the global batch are the negatives."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from bertgpt.batch import Batch
from bertgpt.data.packing import pack
from bertgpt.data.tables import columns
from bertgpt.data.tables.columns import Wanted
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.inference import vectors
from bertgpt.model import loss
from bertgpt.model.arch import Filled
from bertgpt.model.matmul import matmul
from bertgpt.model.transformer import Transformer, pool_parts
from bertgpt.tasks.finetuning.labelled import EvaluatedModel, Labelled, first_stack, in_second
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec
from bertgpt.utils import console, scores
from bertgpt.utils.errors import require

RECALLS = (1, 5, 10)
_JUDGEMENTS = ("label", "labels", "gold_label", "is_duplicate", "quality", "score", "similarity", "relatedness_score")
_MATCHES = ("1", "true", "yes", "entailment", "duplicate", "paraphrase", "positive")


@dataclass(frozen=True)
class Contrastive(Labelled):
    """A row holds a query and its document, as two segments that do not see each other."""

    temperature: float = 0.05  # Divides the cosines.
    pooling: str = "mean"  # Or "first" or "last". The model remembers it, for `embed`, `search` and `eval`.

    target = "pairs"
    metrics = ("mrr", *(f"recall@{k}" for k in RECALLS), "loss")
    per_row = 2
    couples_rows = True

    def __post_init__(self) -> None:
        require(self.temperature > 0, f"task.temperature must be above 0, not {self.temperature}")
        require(self.pooling in ("mean", "first", "last"), "task.pooling must be mean, first or last")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        found = wanted.open()
        label = [found.exactly(wanted.label)] if wanted.label else found.usual(_JUDGEMENTS)[:1]
        # As in text2text, two columns are a pair whatever they are called.
        pair = list(found.table.columns) if len(found.table.columns) == 2 and not wanted.text else []
        pair = [] if found.usual(("question", "query", "anchor", "sentence1")) else pair
        texts = pair or found.texts(but=label, counts=(2,))
        rows = list(found.rows({"query": texts[:1], "document": texts[1:], "label": [] if pair else label}))
        rows = _matching(rows) if label and not pair else rows
        return [
            Example(tuple(columns.as_text(c, where).strip() for c in cells[:2]), None, where) for where, cells in rows
        ]

    def group(self, example: Example) -> str:
        return example.texts[1]

    def body(self, arch: Filled) -> Filled:
        return super().body(first_stack(arch))

    def framed(self, form: TaskSpec, examples: Sequence[Example]) -> TokenTemplate:
        return dataclasses.replace(form.framing, pooling=self.pooling)  # type: ignore[arg-type]

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        """Its labels number its two texts, so that a repeat is not taken for a negative."""
        queries, documents = (form.cut_rows([e._replace(texts=(e.texts[side],)) for e in examples]) for side in (0, 1))
        numbers = {text: n for n, text in enumerate(dict.fromkeys(t for e in examples for t in e.texts))}
        return [
            Row(query.example, query.ids + document.ids, [numbers[text] for text in example.texts], len(query.ids))
            for example, query, document in zip(examples, queries, documents, strict=True)
        ]

    def inputs(self, rows: Sequence[Row], form: TaskSpec, multiple: int = 1) -> Batch:
        tokens = super().inputs(rows, form, multiple).last
        starts = np.diff(in_second(rows, tokens), prepend=0) > 0
        tokens = pack(tokens.ids, starts, tokens.segments > 0, form.tokenizer.special.pad, isolate=True)
        return Batch(decoder=tokens) if form.arch.decoder_layers else Batch(encoder=tokens)

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        """Each query picks its document, and each document its query."""
        target, own = batch.targets[self.target], jnp.arange(len(x_BLD))
        inside_B2L = batch.last.segments[:, None] == jnp.array([[1], [2]])
        sides = pool_parts(x_BLD, inside_B2L, self.pooling).astype(jnp.float32).swapaxes(0, 1)
        queries, documents = (x * (jnp.square(x).sum(1, keepdims=True) + 1e-12) ** -0.5 for x in sides)
        repeats = (target.labels[:, None, :, None] == target.labels[None, :, None, :]).any((2, 3))
        real = target.weights[:, 0] > 0
        counts = (own[:, None] == own) | (~repeats & real & real[:, None])
        logits = jnp.where(counts, matmul("qd,pd->qp", queries, documents) / self.temperature, -1e9)
        return {
            self.target: (loss.cross_entropy(jnp.stack([logits, logits.T], 1), own[:, None]) * target.weights).sum()
        }

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        """Each different query looks among all the documents. Its rank is that of the first that belongs to it."""
        documents = {text: n for n, text in enumerate(dict.fromkeys(example.texts[1] for example in examples))}
        relevant = collections.defaultdict(list)
        for example in examples:
            relevant[example.texts[0]].append(documents[example.texts[1]])
        sides = (subject.form.cut_rows([Example((text,)) for text in side]) for side in (relevant, documents))
        embedded = (
            vectors.embed(subject.module, subject.params, [r.ids for r in rows], self.pooling, None) for rows in sides
        )
        queries, candidates = map(vectors.unit, embedded)
        texts, found, losses = list(documents), [], []
        for (query, own), vector in zip(relevant.items(), queries, strict=True):
            cosines = candidates @ vector
            rank = 1 + int((np.delete(cosines, own) >= cosines[own].max()).sum())  # A tie counts against it.
            found.append({"input": query, "expected": texts[own[0]], "nearest": texts[cosines.argmax()], "rank": rank})
            losses.append(logsumexp(cosines / self.temperature) - cosines[own].max() / self.temperature)
        ranks = np.array([one["rank"] for one in found])
        return scores.means(found, mrr=1 / ranks, **{f"recall@{k}": ranks <= k for k in RECALLS}, loss=losses)


def _matching(rows: list[tuple[str, list]]) -> list[tuple[str, list]]:
    """Those whose label says that the texts belong together."""
    labels = [columns.as_label(cells[2], where).lower() for where, cells in rows]
    numeric = all(map(columns.is_number, labels))
    advice = "are classes, and which marks a match is unknown: give them names, or keep only the matching pairs"
    require(not numeric or set(labels) <= {"0", "1"} or len(set(labels)) > 4, f"{rows[0][0]}: the labels {advice}")
    if numeric and len(set(labels)) > 2:
        values = np.array(columns.as_numbers([(where, cells[2]) for where, cells in rows]))
        least = values.min() + 0.8 * np.ptp(values)
        kept, rule = (values >= least).tolist(), f"at least {least:g}"
    else:
        kept, rule = [label in _MATCHES for label in labels], " or ".join(sorted(set(labels) & set(_MATCHES)))
    require(any(kept), f"{rows[0][0]}: no label is one that marks a matching pair: {', '.join(_MATCHES)}")
    console.say(f"Kept the {sum(kept):,} of {len(rows):,} pairs whose label is {rule}.")
    return [row for row, keep in zip(rows, kept, strict=True) if keep]
