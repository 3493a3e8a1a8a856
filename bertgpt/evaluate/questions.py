"""Reads a file as prompts with choices: a well-known benchmark, any other multiple choice, or a classification."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from bertgpt.data.tables import columns, numbers, templates
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.data.tokenizers import Tokenizer, marked
from bertgpt.evaluate import benchmarks, choices
from bertgpt.evaluate.benchmarks import Benchmark, Posed
from bertgpt.evaluate.options import Options
from bertgpt.tasks.finetuning.classify import in_order
from bertgpt.utils import console
from bertgpt.utils.errors import require

_ANSWER_COLUMNS = ("label", "answer", "answerKey", "answer_idx", "gold", "correct", "target")
_QUESTION_COLUMNS = ("goal", "question", "question.stem")
_OPENING_COLUMNS = ("ctx", "startphrase", "premise", "prompt", "context", "text", "sentence")  # A choice continues it.
_NO_AND_YES = {"false": "0", "true": "1"}


class _KnownPrompt(NamedTuple):
    """The usual prompt for classification data that has this many texts and these labels."""

    text_count: int
    template: str
    label_words: dict[str, str]


# The wording is lm-evaluation-harness's.
_SENTIMENT = "{a}\nQuestion: Is this sentence positive or negative?\nAnswer:"
_GRAMMAR = "{a}\nQuestion: Does this sentence make sense?\nAnswer:"
_TWO_WAY_NLI = "{a}\nQuestion: {b} True or False?\nAnswer:"
_THREE_WAY_NLI = "{a}\nQuestion: {b} True, False or Neither?\nAnswer:"
_QNLI = "{a}\n{b}\nQuestion: Does this response answer the question?\nAnswer:"
_QNLI_PROMPT = _KnownPrompt(2, _QNLI, {"entailment": "yes", "not_entailment": "no"})
_COLA_PROMPT = _KnownPrompt(1, _GRAMMAR, {"0": "no", "1": "yes"})
_KNOWN_PROMPTS = [
    _KnownPrompt(1, _SENTIMENT, {"0": "negative", "1": "positive"}),
    _KnownPrompt(1, _SENTIMENT, {"negative": "negative", "positive": "positive"}),
    _KnownPrompt(1, _GRAMMAR, {"unacceptable": "no", "acceptable": "yes"}),
    _KnownPrompt(2, _TWO_WAY_NLI, {"entailment": "True", "not_entailment": "False"}),
    _KnownPrompt(2, _THREE_WAY_NLI, {"entailment": "True", "neutral": "Neither", "contradiction": "False"}),
]


class Question(NamedTuple):
    prompt: str
    choices: Sequence[str]
    """Each with the space that comes before it."""
    answer: int
    """The index of the correct choice."""
    after: str = ""
    """What follows the template's `[MASK]`."""
    gap: bool = False
    """Whether the template has a `[MASK]`, where the choice goes. Otherwise it goes at the end."""
    scores_rest: bool = False
    """Whether a decoder is scored only on what follows the gap, as in WinoGrande."""
    heading: str = ""

    @property
    def input(self) -> tuple[str, ...]:
        """What tells it from another question."""
        return (self.prompt, self.after) if self.scores_rest else (self.prompt,)

    @property
    def rest(self) -> str:
        """What a decoder is scored on, with `scores_rest`."""
        return f" {self.after.strip()}"


class Questions(NamedTuple):
    each: list[Question]
    labels: tuple[str, ...] = ()
    """If all have the same choices, the class that each choice stands for."""


def read(wanted: Wanted, options: Options, tokenizer: Tokenizer, labels: tuple[str, ...] = ()) -> Questions:
    """The questions in a file. For a file of few-shot examples, `labels` are those of the file under test."""
    template = marked.mark(templates.unescape(options.template), tokenizer) if options.template else None
    known_names = (*_ANSWER_COLUMNS, *_QUESTION_COLUMNS, *benchmarks.COLUMN_NAMES)
    table = wanted.open(also=(*known_names, *templates.fields(template or "")))
    if options.task == "last-word":
        return _read_last_words(table, template)
    if options.label_words:
        return _read_classification(table, template, options, labels)

    is_choice = options.task == "choice"
    choice_columns = choices.find_columns(table, options.choices) if is_choice else []
    benchmark = benchmarks.find(table, choice_columns)
    if benchmark and not options.choices and (is_choice or not benchmark.choices):
        if wanted.label:
            benchmark = benchmark._replace(answer=table.exactly(wanted.label))
        if template or wanted.text:
            return _read_multiple_choice(table, template, benchmark, options)
        console.say(f"Reading it as {benchmark.name}, with lm-evaluation-harness's prompt.")
        return _read_rows(table, benchmark, options.first_choice, may_be_blank=benchmark.texts[1:], is_known=True)
    if choice_columns:
        return _read_multiple_choice(table, template, _layout(table, choice_columns), options)
    return _read_classification(table, template, options, labels)


def benchmark_name(options: Options) -> str | None:
    """The name of the well-known multiple-choice benchmark whose layout the data has, if any."""
    table = options.wanted.open(also=benchmarks.COLUMN_NAMES)
    benchmark = benchmarks.find(table, choices.find_columns(table, options.choices))
    return benchmark.name if benchmark else None


def _pose(template: str, texts: Sequence[str], options: Sequence[str]) -> Posed:
    """Fills in the template. It is split at its `[MASK]` first, so that a `[MASK]` in the data stays text."""
    values = dict(zip(templates.fields(template), texts, strict=True))

    def fill(part: str) -> str:
        return templates.fill(part, [values[name] for name in templates.fields(part)])

    before_gap, gap, after_gap = template.partition(marked.GAP)
    space = "" if before_gap[-1:].isspace() else " "
    return Posed(fill(before_gap), options, fill(after_gap) if gap else None, space=space)


def _question(posed: Posed, answer: int) -> Question:
    if posed.after is not None:
        return Question(posed.prompt, posed.choices, answer, posed.after, gap=True, scores_rest=posed.scores_rest)
    space = posed.space if posed.prompt else ""
    return Question(posed.prompt, [space + choice for choice in posed.choices], answer, heading=posed.heading)


def _template_columns(table: Columns, template: str | None) -> list[str] | None:
    """The columns that the user's template names, if there is one and it names any."""
    return templates.columns(template, table) if template else None


def _announce(template: str, text_columns: Sequence[str], label_words: dict[str, str] | None = None) -> None:
    """Prints the prompt that will be used, with the columns' names in its fields."""
    fits_columns = len(text_columns) == len(templates.fields(template))
    require(fits_columns, "the template needs one field for each --text column")
    shown = templates.fill(template, [f"{{{name}}}" for name in text_columns])
    words = "".join(f"; {label} = {word!r}" for label, word in (label_words or {}).items())
    console.say(f"Template: {marked.unmarked(shown)!r}{words}")


# The last word of a passage, as in LAMBADA.


def _read_last_words(table: Columns, template: str | None) -> Questions:
    template = template or "{}"
    require(len(templates.fields(template)) == 1, "for last-word, a template has one field: {text}")
    questions = []
    for where, (cell,) in table.rows({"text": table.texts(but=(), counts=(1,))}):
        context, space, word = columns.as_text(cell, where).rstrip(" ").rpartition(" ")
        require(space, f"{where}: there is only one word, so nothing to predict it from")
        questions.append(Question(templates.fill(template, [context]), [space + word], answer=0))
    return Questions(questions)


# Multiple choice.


def _layout(table: Columns, choice_columns: list[str]) -> Benchmark:
    """That of a table which is no known benchmark's."""

    def guess_answer() -> list[str]:
        if not table.table.named and (answer := choices.answer_column_without_header(table)):
            return [answer]
        return [name for name in table.classes() if name not in choice_columns]

    return Benchmark("", [], choice_columns, table.label(_ANSWER_COLUMNS, guess_answer), benchmarks.with_gap)


def _read_multiple_choice(table: Columns, template: str | None, layout: Benchmark, options: Options) -> Questions:
    """With the user's template, or with a plain one."""
    text_columns = _template_columns(table, template) or table.asked_texts()
    text_columns, template = _complete_prompt(table, text_columns, template, but=[layout.answer, *layout.choices])
    _announce(template, text_columns)

    def pose(row: benchmarks.Row) -> Posed:
        if template == "{a}" and len(benchmarks.GAP.findall(row.texts[0])) == 1:
            return benchmarks.with_gap(row)
        return _pose(template, row.texts, row.choices)

    layout = layout._replace(texts=text_columns, pose=pose)
    return _read_rows(table, layout, options.first_choice, may_be_blank=(), is_known=bool(layout.name))


def _read_rows(
    table: Columns, layout: Benchmark, first_choice: int | None, may_be_blank: Sequence[str], is_known: bool
) -> Questions:
    key_columns = choices.key_column(table, layout.choices) if layout.choices else []
    roles = {"text": layout.texts, "choices": layout.choices, "their keys": key_columns, "answer": [layout.answer]}
    optional = [*may_be_blank, *layout.choices[2:], *key_columns]  # Some questions may have only two choices.
    rows = []
    for where, cells in table.rows(roles, optional, {layout.answer: table.wanted.asked_markers}):
        texts = [columns.as_text(cell, where) for cell in cells[: len(layout.texts)]]
        choice_cells = cells[len(layout.texts) :][: len(layout.choices)]
        keys = [columns.as_label(key, where) for key in columns.as_list(cells[-2])] if key_columns else []
        if choice_cells:
            answered = choices.Answered(where, cells[-1], choices.of_row(choice_cells, where), keys)
        else:
            truth = columns.as_label(cells[-1], where)
            answered = choices.Answered(where, _NO_AND_YES.get(truth, truth), ["no", "yes"], [])
        rows.append((texts, answered))

    with_gold = [(texts, answered) for texts, answered in rows if answered.has_gold]
    require(with_gold, f"{table.table.name} has no gold answers, as in a test set: each is {rows[0][1].written!r}")
    if len(with_gold) < len(rows):
        console.warn(f"dropped {len(rows) - len(with_gold):,} of {len(rows):,} rows that have no gold answer")
    if first_choice is None and is_known:
        first_choice = layout.first_number
    answers = choices.answer_indices([answered for _, answered in with_gold], layout.choices, first_choice)

    questions = []
    for (texts, answered), answer in zip(with_gold, answers, strict=True):
        posed = layout.pose(benchmarks.Row(texts, answered.choices, answered.where))
        questions.append(_question(posed, answer))
    return Questions(questions, labels=() if layout.choices else ("no", "yes"))


def _complete_prompt(
    table: Columns, text_columns: list[str], template: str | None, but: Sequence[str]
) -> tuple[list[str], str]:
    """The text columns and the template. Whichever the user did not give is worked out from the table."""
    if not text_columns and not template:
        passage_columns = table.usual(benchmarks.PASSAGE_COLUMNS)
        if passage_columns and table.named("question"):
            return [passage_columns[0], table.exactly("question")], "{a}\nQuestion: {b}\nAnswer:"
    if not text_columns:
        candidates = table.usual(_QUESTION_COLUMNS + _OPENING_COLUMNS)[:1] or table.prose(but)
        text_columns = [table.one(candidates, "text")]
    if not template:
        is_question = text_columns[0].lower() in _QUESTION_COLUMNS
        template = "Question: {a}\nAnswer:" if is_question else "{a}"
    return text_columns, template


# Classification, with a word for each label (a verbalizer).


def _read_classification(
    table: Columns, template: str | None, options: Options, other_labels: tuple[str, ...]
) -> Questions:
    label_words_flag = options.label_words
    has_answers = options.task == "choice" and table.usual(_ANSWER_COLUMNS)
    label_column = table.label(_ANSWER_COLUMNS if has_answers else columns.LABELS, table.classes)
    text_counts = (1,) if template else (1, 2)
    text_columns = _template_columns(table, template) or table.texts(but=[label_column], counts=text_counts)
    rows = list(table.rows({"text": text_columns, "label": [label_column]}, markers=table.no_class(label_column)))
    row_labels = [columns.as_label(cells[-1], where) for where, cells in rows]
    labels = in_order([*other_labels, *row_labels])

    if options.task == "choice" and not (label_words_flag or template):
        choices.refuse_unseen_options(table, labels)
    known = _known_prompt(table, text_columns, labels)
    if label_words_flag:
        label_words = _parse_label_words(label_words_flag, labels)
    else:
        label_words = _default_label_words(labels, known, has_template=bool(template))
    advice = "choose another column with --label, or list all the labels in --label-words"
    require(len(label_words) > 1, f"{table.table.name}: every row's {label_column!r} is {labels[0]!r}: {advice}")
    if not template:
        template = _default_template(len(text_columns), known, label_words if label_words_flag else {})
        if template == _SENTIMENT and not label_words_flag and all(map(numbers.is_number, labels)):
            console.warn("taking the labels for sentiment, 0 negative and 1 positive: otherwise, give --template")
    _announce(template, text_columns, label_words)

    class_ids = {label: class_id for class_id, label in enumerate(label_words)}
    questions = []
    for (where, cells), label in zip(rows, row_labels, strict=True):
        texts = [columns.as_text(cell, where).strip() for cell in cells[:-1]]
        questions.append(_question(_pose(template, texts, list(label_words.values())), class_ids[label]))
    return Questions(questions, labels=tuple(label_words))


def _known_prompt(table: Columns, text_columns: Sequence[str], labels: Sequence[str]) -> _KnownPrompt | None:
    text_count = len(text_columns)
    candidates = list(_KNOWN_PROMPTS)
    if (not table.table.named and len(table.table.columns) == 4) or "cola" in re.split(
        r"[\W_]", table.table.name.lower()
    ):
        candidates.insert(0, _COLA_PROMPT)
    if [name.lower() for name in text_columns] == ["question", "sentence"]:
        candidates.insert(0, _QNLI_PROMPT)
    for known in candidates:
        if known.text_count == text_count and set(labels) <= known.label_words.keys():
            return known
    return None


def _default_label_words(labels: Sequence[str], known: _KnownPrompt | None, has_template: bool) -> dict[str, str]:
    """A known prompt's words, or else the labels' own names. With the user's template, names come first."""
    are_numbers = all(map(numbers.is_number, labels))
    if known and (are_numbers or not has_template):
        return known.label_words
    require(
        not are_numbers, f"give a word for each of the labels {', '.join(labels[:20])}, as in --label-words bad,good"
    )
    return {label: label.replace("_", " ") for label in labels}


def _default_template(text_count: int, known: _KnownPrompt | None, users_words: dict[str, str]) -> str:
    """A known prompt's template, unless the user chose label words that it does not offer; or else a neutral one."""
    if known and set(users_words.values()) <= set(re.findall(r"\w+", known.template)):
        return known.template
    return "{a}\nLabel:" if text_count == 1 else "{a}\n{b}\nLabel:"


def _parse_label_words(flag: str, labels: Sequence[str]) -> dict[str, str]:
    """Reads `bad,good`, in the labels' sorted order, or `0=bad,1=good`."""
    parts = [part.strip() for part in flag.split(",")]
    words = {}
    if all("=" in part for part in parts):
        for part in parts:
            label, _, word = part.partition("=")
            words[label.strip()] = word.strip()
    elif len(parts) == len(labels):
        words = dict(zip(labels, parts, strict=True))

    covers_labels = set(labels) <= words.keys()
    are_distinct = len(set(words.values())) == len(words)
    require(
        covers_labels and are_distinct and all(words.values()),
        f"--label-words needs a different word for each of the labels {', '.join(labels[:20])}",
    )
    return words
