"""From one text to another. A decoder reads both in one row, and its loss covers only the answer."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bertgpt.data.tables import columns, templates
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.inference import data_parallel, scoring
from bertgpt.inference.decoding.generate import Generator
from bertgpt.inference.decoding.options import Generation
from bertgpt.model.arch import Filled
from bertgpt.model.stack import for_decoding
from bertgpt.tasks.finetuning.labelled import EvaluatedModel, Labelled, Predictions, beside
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec
from bertgpt.utils import scores
from bertgpt.utils.errors import require


@dataclass(frozen=True)
class Text2Text(Labelled):
    """An example's texts fill the template's fields. Its label lists references, of which the first is taught."""

    template: str | None = None  # Such as `summarize: {text}`. A field may name any column.

    target = "tokens"
    metrics = ("rouge_l", "bleu", "exact_match", "loss")

    def __post_init__(self) -> None:
        require(templates.fields(self.template or "{text}"), "the template needs a field for the input, as in {text}")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        found = wanted.open(also=templates.fields(self.template or ""))
        texts = (self.template and templates.columns(self.template, found)) or found.asked_texts()
        sources = texts or found.usual(columns.SOURCES)
        label = (
            [found.label(columns.TARGETS, lambda: _others(found, sources)[0 if sources else 1 :])] if labelled else []
        )
        texts = texts or [found.one(found.usual(columns.SOURCES, label) or _others(found, label), "text")]
        require(self.template or len(texts) == 1, "several --text columns need a --template with a field for each")
        require(len(texts) == len(templates.fields(self.template or "{}")), "--text must name a column for each field")
        return [
            Example(
                tuple(columns.as_text(cell, where).strip() for cell in cells[: len(texts)]),
                [columns.as_text(cell, where).strip() for cell in columns.as_list(cells[-1])] if labelled else None,
                where,
            )
            for where, cells in found.rows({"text": texts, "target": label}, texts[1:] if labelled else texts)
        ]

    def body(self, arch: Filled) -> Filled:
        require(arch.decoder_layers and arch.causal, "text2text needs a model with a decoder, such as GPT, T5 or BART")
        return dataclasses.replace(arch, token_head=True, pooler=None)

    def framed(self, form: TaskSpec, examples: Sequence[Example]) -> TokenTemplate:
        return dataclasses.replace(form.framing, template=self.template_for(form))

    def template_for(self, form: TaskSpec) -> str:
        usual = "{text}" if form.arch.encoder_layers else "{text}\n=>"
        return templates.unescape(self.template) if self.template else form.framing.template or usual

    def generation(self, form: TaskSpec, rows: Sequence[Row]) -> Generation:
        return Generation(max_new_tokens=min(form.window - 1, int(1.25 * max(len(row.labels) for row in rows)) + 2))

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        framing, paired, rows, cut = form.framing, bool(form.arch.encoder_layers), [], []
        before, after = (framing.prefix, framing.suffix) if paired else ((), framing.ends[:1])
        space = "" if paired or self.template_for(form)[-1].isspace() else " "
        answers = form.encode([space + example.label[0] for example in examples])
        for index, (example, prompt, answer) in enumerate(
            zip(examples, self._prompts(examples, form), answers, strict=True)
        ):
            room = form.window if paired else max(form.window // 2, form.window - len(prompt))
            labels = [*before, *answer[: room - len(before + after)], *after]
            ids = self._fit(prompt, form, form.window if paired else form.window - len(labels) + 1)
            cut += [example] * (len(ids) + len(labels) < len(prompt) + len(answer) + len(before + after))
            if paired:
                rows.append(Row(index, ids, labels, decoder=[framing.decoder_start or 0, *labels[:-1]]))
            else:
                rows.append(Row(index, ids + labels[:-1], labels, at=range(len(ids) - 1, len(ids) + len(labels) - 1)))
        form.report_cuts(cut, len(examples))
        return rows

    def _prompts(self, examples: Sequence[Example], form: TaskSpec) -> list[list[int]]:
        template, names = self.template_for(form), templates.fields(self.template_for(form))
        require(len(examples[0].texts) == len(names), f"this model's template needs {', '.join(names)}: give a table")
        return [form.row(0, ids).ids for ids in form.encode([templates.fill(template, e.texts) for e in examples])]

    def _fit(self, prompt: list[int], form: TaskSpec, room: int) -> list[int]:
        """A long text loses its end, and the template keeps its own."""
        if len(prompt) <= room:
            return prompt
        ending = form.tokenizer.encode(templates.ending(self.template_for(form)))
        kept = min(room // 2, len(ending) + len(form.framing.suffix))
        return prompt[: room - kept] + prompt[len(prompt) - kept :]

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        form, prompts = subject.form, self._prompts(examples, subject.form)
        room = form.window - (
            0 if form.arch.encoder_layers else min(subject.generation.max_new_tokens, form.window // 2)
        )
        form.report_cuts([e for e, ids in zip(examples, prompts, strict=True) if len(ids) > room], len(examples))
        return [{"text": text} for text in write(subject, [self._fit(ids, form, room) for ids in prompts])]

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        cases = [
            scoring.Case(
                (row.ids, row.decoder) if row.decoder else (row.ids,), row.at or range(len(row.labels)), row.labels
            )
            for row in self.rows(examples, subject.form)
        ]
        log_p = [found.log_p for found in scoring.score_cases(subject.module, subject.params, cases)]
        return overlap_scores(examples, self.predict(subject, examples), log_p)


def _others(found: Columns, but: Sequence[str]) -> list[str]:
    """Two columns are a source and its target, however short their texts."""
    return (
        [name for name in found.table.columns if name not in but] if len(found.table.columns) <= 2 else found.prose(but)
    )


def writer(subject: EvaluatedModel, stop: Sequence[str]) -> Generator:
    form = subject.form
    params = data_parallel.gathered(for_decoding(subject.params, subject.module.compute.dtype))
    return Generator(subject.module, params, form.tokenizer, form.framing, subject.generation, stop)


def write(subject: EvaluatedModel, prompts: Sequence[list[int]]) -> list[str]:
    """A decoder that was never taught to end its answer is stopped at the end of the line."""
    form = subject.form
    stop = ["\n"] * (not form.arch.encoder_layers and form.framing.template is None)
    return [result["text"].strip() for result in writer(subject, stop)(prompts, 0, None)]


def overlap_scores(examples: Sequence[Example], found: Predictions, log_p: Sequence[np.ndarray] = ()) -> scores.Scores:
    """sacreBLEU's corpus BLEU at its defaults; and ROUGE-L and exact match, each against its best reference."""
    from sacrebleu import BLEU

    bleu, stats = BLEU(), []
    for index, (example, text) in enumerate(zip(examples, (one["text"] for one in found), strict=True)):
        counted = bleu.corpus_score([text], [[reference] for reference in example.label])
        rouge = max(rouge_l(text, reference) for reference in example.label)
        loss = (-log_p[index].sum(), len(log_p[index])) if log_p else (0, 0)
        stats.append(
            [*counted.counts, *counted.totals, counted.sys_len, counted.ref_len, rouge, text in example.label, *loss]
        )

    def summarise(rows: np.ndarray) -> dict[str, float]:
        *counts, rouge, exact, loss, tokens = rows.sum(0).tolist()
        corpus = BLEU.compute_bleu(counts[:4], counts[4:8], int(counts[8]), int(counts[9]), smooth_method="exp")
        found = {"bleu": corpus.score, "rouge_l": rouge / len(rows), "exact_match": exact / len(rows)}
        return found | ({"loss": loss / tokens} if log_p else {})

    return scores.Scores(np.array(stats, float), summarise, beside(examples, found))


def rouge_l(text: str, reference: str) -> float:
    """The F1 of the longest common subsequence of words, in lower case and unstemmed, in any script."""
    a, b = (re.findall(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+", each.lower()) for each in (text, reference))
    others, longest = np.array(b, object), np.zeros(len(b) + 1, int)
    for word in a:
        longest[1:] = np.maximum.accumulate(np.maximum(longest[1:], longest[:-1] + (others == word)))
    return scores.share(2 * longest[-1], len(a) + len(b))
