"""Contrastive learning of text embeddings from matching pairs (InfoNCE), with the global batch as the negatives."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from bertgpt.batch import Batch
from bertgpt.data.packing import pack
from bertgpt.data.tables import columns, numbers
from bertgpt.data.tables.columns import Wanted
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.inference import vectors
from bertgpt.model import loss
from bertgpt.model.arch import Filled
from bertgpt.model.context import read_both_ways
from bertgpt.model.matmul import matmul
from bertgpt.model.transformer import Transformer, pool_parts
from bertgpt.tasks.finetuning.labelled import EvaluatedModel, Labelled, first_stack, in_second
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec
from bertgpt.utils import console, scores
from bertgpt.utils.errors import require

RECALLS = (1, 5, 10)
_QUERY_COLUMNS = ("question", "query", "anchor", "sentence1")
_LABEL_COLUMNS = "label labels gold_label is_duplicate quality score similarity relatedness_score".split()
_MATCHING_LABELS = ("1", "true", "yes", "entailment", "duplicate", "paraphrase", "positive")
_MATCHING_SIMILARITY = 0.8  # A graded pair matches from this far up the range of the file's scores.
_MOST_CLASSES = 4  # A numeric label with more values than this is a graded similarity.


@dataclass(frozen=True)
class Contrastive(Labelled):
    """A row holds a query and its document, as two segments that do not attend to each other."""

    temperature: float = 0.05  # The softmax temperature: cosine similarities are divided by it to give the logits.
    pooling: str = "mean"
    """How a text's vectors become one: "mean", "first" or "last". The model stores it for embed, search and eval."""

    target = "pairs"
    metrics = ("mrr", *(f"recall@{k}" for k in RECALLS), "loss")
    per_row = 2
    couples_rows = True

    def __post_init__(self) -> None:
        require(self.temperature > 0, f"task.temperature must be above 0, not {self.temperature}")
        require(self.pooling in ("mean", "first", "last"), "task.pooling must be mean, first or last")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        table = wanted.open()
        label_columns = [table.exactly(wanted.label)] if wanted.label else table.usual(_LABEL_COLUMNS)[:1]
        all_columns = list(table.table.columns)
        if len(all_columns) == 2 and not wanted.text and not table.usual(_QUERY_COLUMNS):
            # As in text2text, two columns are a pair whatever they are called.
            query_column, document_column = all_columns
            label_columns = []
        else:
            query_column, document_column = table.texts(but=label_columns, counts=(2,))

        roles = {"query": [query_column], "document": [document_column], "label": label_columns}
        rows = list(table.rows(roles, markers=table.no_number(*label_columns)))
        if label_columns:
            rows = _matching_rows(rows, table.table.notation)
        examples = []
        for where, (query, document, *_) in rows:
            texts = tuple(columns.as_text(cell, where).strip() for cell in (query, document))
            examples.append(Example(texts, None, where))
        return examples

    def group(self, example: Example) -> str:
        return example.texts[1]  # The document.

    def body(self, arch: Filled) -> Filled:
        return super().body(first_stack(arch))

    def framed(self, form: TaskSpec, examples: Sequence[Example]) -> TokenTemplate:
        return dataclasses.replace(form.framing, pooling=self.pooling)  # type: ignore[arg-type]

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        """A row's labels identify its two texts, so that the loss does not take a repeated text for a negative."""
        queries = form.cut_rows([example._replace(texts=(example.texts[0],)) for example in examples])
        documents = form.cut_rows([example._replace(texts=(example.texts[1],)) for example in examples])
        text_ids = _numbered(text for example in examples for text in example.texts)
        rows = []
        for example, query, document in zip(examples, queries, documents, strict=True):
            labels = [text_ids[text] for text in example.texts]
            rows.append(Row(query.example, query.ids + document.ids, labels, second=len(query.ids)))
        return rows

    def inputs(self, rows: Sequence[Row], form: TaskSpec, multiple: int = 1) -> Batch:
        padded = super().inputs(rows, form, multiple).last
        starts_document_BL = np.diff(in_second(rows, padded), prepend=0) > 0
        tokens = pack(padded.ids, starts_document_BL, padded.segments > 0, form.tokenizer.special.pad, isolate=True)
        return Batch(decoder=read_both_ways(tokens, form.arch)) if form.arch.decoder_layers else Batch(encoder=tokens)

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        """Cross-entropy in both directions: each query picks its document, and each document picks its query."""
        target = batch.targets[self.target]
        rows_B = jnp.arange(len(x_BLD))

        in_segment_B2L = batch.last.segments[:, None] == jnp.array([[1], [2]])
        pooled_B2D = pool_parts(x_BLD, in_segment_B2L, self.pooling).astype(jnp.float32)
        queries_BD, documents_BD = pooled_B2D.swapaxes(0, 1)
        cosines_BB = matmul("qd,pd->qp", _normalise(queries_BD), _normalise(documents_BD))

        # Another row is a negative unless it only fills the batch, or has a text in common with this one.
        shares_text_BB = (target.labels[:, None, :, None] == target.labels[None, :, None, :]).any((2, 3))
        real_B = target.weights[:, 0] > 0
        is_positive_BB = rows_B[:, None] == rows_B
        is_negative_BB = ~shares_text_BB & real_B & real_B[:, None]
        logits_BB = jnp.where(is_positive_BB | is_negative_BB, cosines_BB / self.temperature, -1e9)

        losses_B2 = loss.cross_entropy(jnp.stack([logits_BB, logits_BB.T], 1), rows_B[:, None])
        return {self.target: (losses_B2 * target.weights).sum()}

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        """Retrieval: each distinct query searches all the documents. Its rank is that of its best relevant one."""
        document_ids = _numbered(example.texts[1] for example in examples)
        relevant_by_query = collections.defaultdict(list)
        for example in examples:
            relevant_by_query[example.texts[0]].append(document_ids[example.texts[1]])

        documents = list(document_ids)
        query_vectors = self._unit_vectors(subject, list(relevant_by_query))
        document_vectors = self._unit_vectors(subject, documents)

        predictions = []
        losses = []
        for (query, relevant), query_vector in zip(relevant_by_query.items(), query_vectors, strict=True):
            cosines = document_vectors @ query_vector
            best_relevant = cosines[relevant].max()
            rank = 1 + int((np.delete(cosines, relevant) >= best_relevant).sum())  # A tie counts against the model.
            nearest = documents[cosines.argmax()]
            predictions.append({"input": query, "expected": documents[relevant[0]], "nearest": nearest, "rank": rank})
            losses.append(logsumexp(cosines / self.temperature) - best_relevant / self.temperature)

        ranks = np.array([prediction["rank"] for prediction in predictions])
        recalls = {f"recall@{k}": ranks <= k for k in RECALLS}
        return scores.means(predictions, mrr=1 / ranks, **recalls, loss=losses)

    def _unit_vectors(self, subject: EvaluatedModel, texts: Sequence[str]) -> np.ndarray:
        rows = subject.form.cut_rows([Example((text,)) for text in texts])
        embeddings = vectors.embed(subject.module, subject.params, [row.ids for row in rows], self.pooling, None)
        return vectors.unit(embeddings)


def _normalise(x_BD: Array) -> Array:
    return x_BD * (jnp.square(x_BD).sum(1, keepdims=True) + 1e-12) ** -0.5


def _numbered(texts: Iterable[str]) -> dict[str, int]:
    """A number for each distinct text, in order of first appearance."""
    return {text: number for number, text in enumerate(dict.fromkeys(texts))}


def _matching_rows(rows: list[tuple[str, list]], notation: numbers.Notation) -> list[tuple[str, list]]:
    """The rows whose label says that the two texts belong together."""
    first_line, _ = rows[0]
    label_cells = [(where, label) for where, (_, _, label) in rows]
    labels = [columns.as_label(cell, where).lower() for where, cell in label_cells]
    distinct = set(labels)

    if all(map(numbers.is_number, labels)) and not (distinct <= {"0", "1"} or distinct == {"-1", "1"}):
        require(
            len(distinct) > _MOST_CLASSES,
            f"{first_line}: the labels are classes, and which marks a match is unknown: give them names, "
            "or keep only the matching pairs",
        )
        similarities = np.array(numbers.read(label_cells, notation))
        threshold = similarities.min() + _MATCHING_SIMILARITY * np.ptp(similarities)
        matches = (similarities >= threshold).tolist()
        rule = f"at least {threshold:g}"
    else:
        matches = [label in _MATCHING_LABELS for label in labels]
        rule = " or ".join(sorted(distinct & set(_MATCHING_LABELS)))

    require(any(matches), f"{first_line}: no label is one that marks a matching pair: {', '.join(_MATCHING_LABELS)}")
    console.say(f"Kept the {sum(matches):,} of {len(rows):,} pairs whose label is {rule}.")
    return [row for row, is_match in zip(rows, matches, strict=True) if is_match]
