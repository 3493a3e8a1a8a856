"""Reads a file as prompts with choices. The layouts of well-known benchmarks are recognised by their columns."""

import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from bertgpt.data.tables import columns, templates
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.evaluate.options import Options
from bertgpt.tasks.finetuning.classify import in_order
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, require

_ANSWER_COLUMNS = ("label", "answer", "answerKey", "answer_idx", "gold", "correct", "target")
_CHOICE_LIST_COLUMNS = ("choices", "choices.text", "endings", "options")
_ONE_CHOICE_COLUMN = re.compile(r"(sol|choice|ending|option|answer|alternative)[ _]?[\da-e]|[a-e]|a\d", re.IGNORECASE)
_QUESTION_COLUMNS = ("goal", "question")
_OPENING_COLUMNS = ("ctx", "startphrase", "premise", "prompt", "context", "text", "sentence")  # A choice continues it.
_WINOGRANDE_GAP = re.compile(r"(?<!\w)_(?!\w)")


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


class Questions(NamedTuple):
    each: list[Question]
    labels: tuple[str, ...] = ()
    """If all have the same choices, the class that each choice stands for."""


def read(wanted: Wanted, options: Options, labels: tuple[str, ...] = ()) -> Questions:
    """The questions in a file. For a file of few-shot examples, `labels` are those of the file under test."""
    template = templates.unescape(options.template) if options.template else None
    table = wanted.open(also=(*_ANSWER_COLUMNS, *_QUESTION_COLUMNS, *templates.fields(template or "")))
    if options.task == "last-word":
        return _read_last_words(table, template)
    if options.task != "classify" and not options.label_words:
        choice_columns = _choice_columns(table, options.choices)
        if choice_columns:
            return _read_multiple_choice(table, template, choice_columns)
    return _read_classification(table, template, options.label_words, labels)


def _question(template: str, texts: Sequence[str], choices: Sequence[str], answer: int) -> Question:
    """Fills in the template. It is split at its `[MASK]` first, so that a `[MASK]` in the data stays text."""
    values = dict(zip(templates.fields(template), texts, strict=True))

    def fill(part: str) -> str:
        return templates.fill(part, [values[name] for name in templates.fields(part)])

    before_gap, gap, after_gap = template.partition("[MASK]")
    prompt = fill(before_gap)
    space = "" if gap or before_gap[-1:].isspace() or not prompt else " "
    return Question(prompt, [space + choice for choice in choices], answer, fill(after_gap), bool(gap))


def _template_columns(table: Columns, template: str | None) -> list[str] | None:
    """The columns that the user's template names, if there is one and it names any."""
    return templates.columns(template, table) if template else None


def _announce(template: str, text_columns: Sequence[str], label_words: dict[str, str] | None = None) -> None:
    """Prints the prompt that will be used, with the columns' names in its fields."""
    fits_columns = len(text_columns) == len(templates.fields(template))
    require(fits_columns, "the template needs one field for each --text column")
    shown = templates.fill(template, [f"{{{name}}}" for name in text_columns])
    words = "".join(f"; {label} = {word!r}" for label, word in (label_words or {}).items())
    console.say(f"Template: {shown!r}{words}")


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


# Multiple choice, as in PIQA, ARC, HellaSwag, COPA and WinoGrande.


def _choice_columns(table: Columns, choices_flag: str | None) -> list[str]:
    """One column that holds lists of choices, or one column for each choice. Empty if the table has neither."""
    if choices_flag:
        return [table.exactly(name) for name in choices_flag.split(",")]
    list_columns = table.usual(_CHOICE_LIST_COLUMNS)
    if list_columns:
        return list_columns[:1]
    numbered_columns = sorted(filter(_ONE_CHOICE_COLUMN.fullmatch, table.table.columns), key=str.lower)
    if len(numbered_columns) > 1:
        return numbered_columns
    if not table.table.named:
        endings = table.prose()[1:]  # As in CODAH: a prompt, then its endings.
        if len(endings) > 1:
            return endings
    return []


def _read_multiple_choice(table: Columns, template: str | None, choice_columns: list[str]) -> Questions:
    answer_column = table.label(
        _ANSWER_COLUMNS, lambda: [name for name in table.classes() if name not in choice_columns]
    )
    is_copa = not template and _is_copa(table)
    text_columns = _template_columns(table, template) or table.asked_texts()
    if is_copa:
        text_columns = [table.exactly("premise"), "question"]
        template = "{a} {b}"
    else:
        text_columns, template = _complete_prompt(table, text_columns, template, but=[answer_column, *choice_columns])

    roles = {"text": text_columns, "choices": choice_columns, "answer": [answer_column]}
    rows = list(table.rows(roles, may_be_blank=choice_columns[2:]))  # Some questions may have only two choices.
    _announce(template, text_columns)

    all_choices = [_choices_of_row(cells[len(text_columns) : -1], where) for where, cells in rows]
    written_answers = [(where, columns.as_label(cells[-1], where)) for where, cells in rows]
    answers = _answer_indices(written_answers, all_choices)

    questions = []
    for (where, cells), choices, answer in zip(rows, all_choices, answers, strict=True):
        texts = [columns.as_text(cell, where) for cell in cells[: len(text_columns)]]
        if is_copa:
            questions.append(_copa_question(template, texts, choices, answer))
        elif template == "{a}" and len(_WINOGRANDE_GAP.findall(texts[0])) == 1:
            questions.append(_question("{a}[MASK]{b}", _WINOGRANDE_GAP.split(texts[0]), choices, answer))
        else:
            questions.append(_question(template, texts, choices, answer))
    return Questions(questions)


def _complete_prompt(
    table: Columns, text_columns: list[str], template: str | None, but: Sequence[str]
) -> tuple[list[str], str]:
    """The text columns and the template. Whichever the user did not give is worked out from the table."""
    if not text_columns and not template:
        passage_columns = table.usual(("context", "passage"))
        if passage_columns and table.named("question"):
            return [passage_columns[0], table.exactly("question")], "{a}\nQuestion: {b}\nAnswer:"
    if not text_columns:
        candidates = table.usual(_QUESTION_COLUMNS + _OPENING_COLUMNS)[:1] or table.prose(but)
        text_columns = [table.one(candidates, "text")]
    if not template:
        is_question = text_columns[0].lower() in _QUESTION_COLUMNS
        template = "Question: {a}\nAnswer:" if is_question else "{a}"
    return text_columns, template


def _is_copa(table: Columns) -> bool:
    if not table.named("premise") or "question" not in table.table.columns:
        return False
    return set(map(str, table.table.columns["question"])) <= {"cause", "effect"}


def _copa_question(template: str, texts: Sequence[str], choices: Sequence[str], answer: int) -> Question:
    """Joins the premise and a choice into one sentence."""
    premise, relation = texts
    connective = "because" if relation == "cause" else "therefore"
    clauses = [choice[:1].lower() + choice[1:] for choice in choices]
    return _question(template, [premise.rstrip(". "), connective], clauses, answer)


def _choices_of_row(cells: Sequence[Any], where: str) -> list[str]:
    choices = []
    for cell in cells:
        choices += [columns.as_text(choice, where) for choice in columns.as_list(cell)]
    has_hole = len(cells) > 1 and any(map(columns.is_blank, cells[: len(choices)]))
    require(not has_hole, f"{where}: a choice is blank, and a later one is not")
    return choices


def _answer_indices(written_answers: list[tuple[str, str]], all_choices: list[list[str]]) -> list[int]:
    """The index of each row's correct choice, from its (file and line, answer).

    An answer is its choice's text, its letter, or its number: from 0, or from 1 if the file shows that.
    """
    answers = [answer for _, answer in written_answers]
    if all(answer in choices for answer, choices in zip(answers, all_choices, strict=True)):
        return [choices.index(answer) for answer, choices in zip(answers, all_choices, strict=True)]

    distinct = set(answers)
    first_number = 0
    if "0" not in distinct and any(str(len(choices)) in distinct for choices in all_choices):
        console.say("Reading the answers as numbered from 1.")
        first_number = 1
    index_of = {str(first_number + index): index for index in range(max(map(len, all_choices)))}
    index_of |= {letter: index for index, letter in enumerate(string.ascii_uppercase)}

    indices = []
    for (where, answer), choices in zip(written_answers, all_choices, strict=True):
        index = index_of.get(answer.upper())
        if index is None or index >= len(choices):
            raise UserError(f"{where}: {answer!r} is none of its {len(choices)} choices")
        indices.append(index)
    return indices


# Classification, with a word for each label (a verbalizer).


def _read_classification(
    table: Columns, template: str | None, label_words_flag: str | None, other_labels: tuple[str, ...]
) -> Questions:
    label_column = table.label(columns.LABELS, table.classes)
    text_counts = (1,) if template else (1, 2)
    text_columns = _template_columns(table, template) or table.texts(but=[label_column], counts=text_counts)
    rows = list(table.rows({"text": text_columns, "label": [label_column]}))
    row_labels = [columns.as_label(cells[-1], where) for where, cells in rows]
    labels = in_order([*other_labels, *row_labels])

    known = _known_prompt(table, len(text_columns), labels)
    if label_words_flag:
        label_words = _parse_label_words(label_words_flag, labels)
    else:
        label_words = _default_label_words(labels, known, has_template=bool(template))
    if not template:
        template = _default_template(len(text_columns), known, label_words if label_words_flag else {})
    _announce(template, text_columns, label_words)

    class_ids = {label: class_id for class_id, label in enumerate(label_words)}
    questions = []
    for (where, cells), label in zip(rows, row_labels, strict=True):
        texts = [columns.as_text(cell, where).strip() for cell in cells[:-1]]
        questions.append(_question(template, texts, list(label_words.values()), class_ids[label]))
    return Questions(questions, labels=tuple(label_words))


def _known_prompt(table: Columns, text_count: int, labels: Sequence[str]) -> _KnownPrompt | None:
    is_cola = not table.table.named and len(table.table.columns) == 4
    candidates = [_COLA_PROMPT, *_KNOWN_PROMPTS] if is_cola else _KNOWN_PROMPTS
    for known in candidates:
        if known.text_count == text_count and set(labels) <= known.label_words.keys():
            return known
    return None


def _default_label_words(labels: Sequence[str], known: _KnownPrompt | None, has_template: bool) -> dict[str, str]:
    """A known prompt's words, or else the labels' own names. With the user's template, names come first."""
    are_numbers = all(map(columns.is_number, labels))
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
