"""Sequence-to-sequence fine-tuning. A decoder reads prompt and answer in one row, and only the answer has a loss."""

import dataclasses
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex

from bertgpt.data.tables import columns, templates
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.data.tokenizers import marked
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.inference import data_parallel, scoring
from bertgpt.inference.decoding.generate import Generator
from bertgpt.inference.decoding.options import Generation
from bertgpt.model.arch import Filled
from bertgpt.tasks.finetuning.labelled import EvaluatedModel, Labelled, Predictions, beside
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec
from bertgpt.utils import console, editions, scores
from bertgpt.utils.errors import require

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc]"
# A word has its combining marks and joiners. In a script without spaces, each letter counts as one.
_ROUGE_WORD = regex.compile(
    rf"(?V1)[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*|(?:[[\p{{L}}\p{{N}}]--{_UNSPACED}][\p{{M}}\u200c\u200d]*)+"
)
_ANSWER_LENGTH_MARGIN = 1.25  # Generation may go on for this many times the longest training answer.


@dataclass(frozen=True)
class Text2Text(Labelled):
    """An example's texts fill the template's fields. Its label is a list of references, and training uses the first."""

    template: str | None = None
    """The prompt that each input is put into, such as `summarize: {text}`. A field in braces may name any column."""

    target = "tokens"
    metrics = ("rouge_l", "bleu", "exact_match", "loss")

    def __post_init__(self) -> None:
        require(templates.fields(self.template or "{text}"), "the template needs a field for the input, as in {text}")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        table = wanted.open(also=templates.fields(self.template or ""))
        text_columns, target_columns = self._choose_columns(table, labelled)
        roles = {"text": text_columns, "target": target_columns}
        may_be_blank = text_columns[1:] if labelled else text_columns

        examples = []
        for where, cells in table.rows(roles, may_be_blank, dict.fromkeys(target_columns, wanted.asked_markers)):
            texts = tuple(columns.as_text(cell, where).strip() for cell in cells[: len(text_columns)])
            references = None
            if labelled:
                references = [columns.as_text(cell, where).strip() for cell in columns.as_list(cells[-1])]
            examples.append(Example(texts, references, where))
        doubtful = {target for example in examples for target in example.label or ()} & {"NA", "NaN", "nan", "<NA>"}
        if doubtful and wanted.no_label is None:
            console.warn(f"taking {min(doubtful)} for a target. If it means none, pass '--no-label={min(doubtful)}'")
        return examples

    def _choose_columns(self, table: Columns, labelled: bool) -> tuple[list[str], list[str]]:
        """The columns that fill the template, and a list with the target's column, if one is needed."""
        template_columns = templates.columns(self.template, table) if self.template else None
        text_columns = template_columns or table.asked_texts()
        source_columns = text_columns or table.usual(columns.SOURCES)

        def guess_target() -> list[str]:
            candidates = _other_text_columns(table, but=source_columns)
            return candidates if source_columns else candidates[1:]  # The first is then the source.

        target_columns = [table.label(columns.TARGETS, guess_target)] if labelled else []
        if not text_columns:
            candidates = table.usual(columns.SOURCES, but=target_columns) or _other_text_columns(table, target_columns)
            text_columns = [table.one(candidates, "text")]

        field_count = len(templates.fields(self.template or "{}"))
        require(
            self.template or len(text_columns) == 1, "several --text columns need a --template with a field for each"
        )
        require(len(text_columns) == field_count, "--text must name a column for each field")
        return text_columns, target_columns

    def body(self, arch: Filled) -> Filled:
        require(arch.decoder_layers and arch.causal, "text2text needs a model with a decoder, such as GPT, T5 or BART")
        return dataclasses.replace(arch, token_head=True, pooler=None)

    def framed(self, form: TaskSpec, examples: Sequence[Example]) -> TokenTemplate:
        return dataclasses.replace(form.framing, template=self.template_for(form), marks_template=True)

    def template_for(self, form: TaskSpec) -> str:
        """This task's template, or else the one that the model was fine-tuned with, or else a default."""
        if self.template:
            return templates.unescape(self.template)
        default = "{text}" if form.arch.encoder_layers else "{text}\n=>"
        return form.framing.template or default

    def marked_template(self, form: TaskSpec) -> str:
        """With its special tokens marked, unless the model was fine-tuned on their spellings as text."""
        template = self.template_for(form)
        with_marks = marked.mark(template, form.tokenizer)
        if template != form.framing.template or form.framing.marks_template or with_marks == template:
            return with_marks
        editions.keeps_fault(editions.FIRST, "read the special tokens in its template as text")
        return template

    def generation(self, form: TaskSpec, rows: Sequence[Row]) -> Generation:
        longest_answer = max(len(row.labels) for row in rows)
        max_new_tokens = int(_ANSWER_LENGTH_MARGIN * longest_answer) + 2
        return Generation(max_new_tokens=min(form.window - 1, max_new_tokens))

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        needs_space = not form.arch.encoder_layers and not self.template_for(form)[-1].isspace()
        space = " " if needs_space else ""
        answers = form.encode([space + example.label[0] for example in examples])
        prompts = self._prompts(examples, form)
        build_row = self._encoder_decoder_row if form.arch.encoder_layers else self._decoder_row

        rows = []
        truncated = []
        for index, (example, prompt, answer) in enumerate(zip(examples, prompts, answers, strict=True)):
            row, was_truncated = build_row(index, prompt, answer, form)
            rows.append(row)
            if was_truncated:
                truncated.append(example)
        form.report_cuts(truncated, len(examples))
        return rows

    def _encoder_decoder_row(
        self, index: int, prompt: list[int], answer: list[int], form: TaskSpec
    ) -> tuple[Row, bool]:
        """The encoder reads the prompt, and the decoder the answer. Also returns whether either was truncated."""
        framing = form.framing
        kept_answer = answer[: form.window - len(framing.prefix) - len(framing.suffix)]
        labels = [*framing.prefix, *kept_answer, *framing.suffix]
        kept_prompt = self._truncate_prompt(prompt, form, form.window)
        row = Row(index, kept_prompt, labels, decoder=[framing.decoder_start or 0, *labels[:-1]])
        return row, len(kept_prompt) < len(prompt) or len(kept_answer) < len(answer)

    def _decoder_row(self, index: int, prompt: list[int], answer: list[int], form: TaskSpec) -> tuple[Row, bool]:
        """The prompt and then the answer, which may take half the row. Also returns whether either was truncated."""
        eos = form.framing.ends[:1]
        answer_room = max(form.window // 2, form.window - len(prompt))
        kept_answer = answer[: answer_room - len(eos)]
        labels = [*kept_answer, *eos]
        answer_inputs = labels[:-1]  # The last label is predicted, but never read.
        kept_prompt = self._truncate_prompt(prompt, form, form.window - len(labels) + 1)
        last_of_prompt = len(kept_prompt) - 1
        row = Row(index, kept_prompt + answer_inputs, labels, at=range(last_of_prompt, last_of_prompt + len(labels)))
        return row, len(kept_prompt) < len(prompt) or len(kept_answer) < len(answer)

    def _prompts(self, examples: Sequence[Example], form: TaskSpec) -> list[list[int]]:
        """Each example's filled template, tokenized and with its special tokens."""
        template = self.marked_template(form)
        fields = templates.fields(template)
        require(len(examples[0].texts) == len(fields), f"this model's template needs {', '.join(fields)}: give a table")
        texts = [templates.fill(template, example.texts) for example in examples]
        return [form.row(0, ids).ids for ids in form.encode(texts)]

    def _truncate_prompt(self, prompt: list[int], form: TaskSpec, room: int) -> list[int]:
        """Cuts the end of the input text, but keeps what the template puts after it."""
        if len(prompt) <= room:
            return prompt
        (template_ending,) = form.encode([templates.ending(self.marked_template(form))])
        tail_length = min(room // 2, len(template_ending) + len(form.framing.suffix))
        return prompt[: room - tail_length] + prompt[len(prompt) - tail_length :]

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        form = subject.form
        prompts = self._prompts(examples, form)
        room = form.window
        if not form.arch.encoder_layers:  # The answer shares the prompt's row.
            room -= min(subject.generation.max_new_tokens, form.window // 2)

        truncated = [example for example, prompt in zip(examples, prompts, strict=True) if len(prompt) > room]
        form.report_cuts(truncated, len(examples))
        prompts = [self._truncate_prompt(prompt, form, room) for prompt in prompts]
        return [{"text": text} for text in write(subject, prompts)]

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        cases = []
        for row in self.rows(examples, subject.form):
            stack_inputs = (row.ids, row.decoder) if row.decoder else (row.ids,)
            cases.append(scoring.Case(stack_inputs, row.at or range(len(row.labels)), row.labels))
        log_p = [result.log_p for result in scoring.score_cases(subject.module, subject.params, cases)]
        return overlap_scores(examples, self.predict(subject, examples), log_p)


def _other_text_columns(table: Columns, but: Sequence[str]) -> list[str]:
    """The columns that could hold text. Two columns are a source and its target, however short their texts."""
    if len(table.table.columns) <= 2:
        return [name for name in table.table.columns if name not in but]
    return table.prose(but)


def writer(subject: EvaluatedModel, stop: Sequence[str]) -> Generator:
    """A generator for the model, which ends a text at any of the `stop` strings."""
    form = subject.form
    params = data_parallel.gathered(subject.module.for_decoding(subject.params))
    return Generator(subject.module, params, form.tokenizer, form.framing, subject.generation, stop)


def write(subject: EvaluatedModel, prompts: Sequence[list[int]], chat: bool = False) -> list[str]:
    """Generates each prompt's answer. A decoder that was never fine-tuned to end one is stopped at a newline."""
    form = subject.form
    is_pretrained_decoder = not form.arch.encoder_layers and form.framing.template is None and not chat
    generate = writer(subject, stop=["\n"] if is_pretrained_decoder else [])
    return [result["text"].strip() for result in generate(prompts, seed=0, stream=None)]


def overlap_scores(examples: Sequence[Example], found: Predictions, log_p: Sequence[np.ndarray] = ()) -> scores.Scores:
    """Scores the predictions `found`: sacreBLEU's corpus BLEU at its defaults, ROUGE-L and exact match.

    The last two take an example's best reference. With the references' `log_p`, the loss is reported too.
    """
    from sacrebleu import BLEU

    bleu = BLEU()
    first_references = "".join(example.label[0] for example in examples[:100])
    if 2 * len(regex.findall(_UNSPACED, first_references)) > len(first_references):
        console.say_once("warning: BLEU splits words at spaces, so it means little in this script: see rouge_l")
    stats = []
    for index, (example, prediction) in enumerate(zip(examples, found, strict=True)):
        text = prediction["text"]
        references = example.label
        counted = bleu.corpus_score([text], [[reference] for reference in references])
        bleu_stats = [*counted.counts, *counted.totals, counted.sys_len, counted.ref_len]
        rouge = max(rouge_l(text, reference) for reference in references)
        nats = -log_p[index].sum() if log_p else 0
        tokens = len(log_p[index]) if log_p else 0
        stats.append([*bleu_stats, rouge, text in references, nats, tokens])

    def summarise(rows: np.ndarray) -> dict[str, float]:
        *ngrams, text_length, reference_length, rouge, exact_matches, nats, tokens = rows.sum(0).tolist()
        matched_ngrams = ngrams[: bleu.max_ngram_order]
        total_ngrams = ngrams[bleu.max_ngram_order :]
        corpus_bleu = BLEU.compute_bleu(
            matched_ngrams, total_ngrams, int(text_length), int(reference_length), smooth_method="exp"
        )
        metrics = {"bleu": corpus_bleu.score, "rouge_l": rouge / len(rows), "exact_match": exact_matches / len(rows)}
        if log_p:
            metrics["loss"] = nats / tokens
        return metrics

    return scores.Scores(np.array(stats, float), summarise, beside(examples, found))


def _words(text: str) -> list[str]:
    return _ROUGE_WORD.findall(unicodedata.normalize("NFC", text).lower())


def rouge_l(text: str, reference: str) -> float:
    """The F1 of the longest common subsequence (LCS) of words, in lower case and unstemmed, in any script."""
    words = _words(text)
    reference_words = np.array(_words(reference), object)
    # One row of the usual table: the length of the LCS of the words so far with each prefix of the reference.
    lcs = np.zeros(len(reference_words) + 1, int)
    for word in words:
        extended = lcs[:-1] + (reference_words == word)
        lcs[1:] = np.maximum.accumulate(np.maximum(lcs[1:], extended))
    return scores.share(2 * lcs[-1], len(words) + len(reference_words))
