"""Reads a file as prompts with choices. The well-known sets are known by their columns."""

import re
import string
from collections.abc import Sequence
from typing import NamedTuple

from bertgpt.data.tables import columns, templates
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.evaluate.options import Options
from bertgpt.tasks.finetuning.classify import in_order
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, require

_ANSWERS = ("label", "answer", "answerKey", "answer_idx", "gold", "correct", "target")
_LISTS = ("choices", "choices.text", "endings", "options")
_NUMBERED = re.compile(r"(sol|choice|ending|option|answer|alternative)[ _]?[\da-e]|[a-e]|a\d", re.IGNORECASE)
_ASKED, _BEGUN = ("goal", "question"), ("ctx", "startphrase", "premise", "prompt", "context", "text", "sentence")
# By the number of texts and the labels: the template, and each label's word. The wording is lm-evaluation-harness's.
_SENTIMENT, _GRAMMAR = (
    f"{{a}}\nQuestion: {q}?\nAnswer:"
    for q in ("Is this sentence positive or negative", "Does this sentence make sense")
)
_KNOWN = [
    (1, _SENTIMENT, {"0": "negative", "1": "positive"}),
    (1, _SENTIMENT, {"negative": "negative", "positive": "positive"}),
    (1, _GRAMMAR, {"unacceptable": "no", "acceptable": "yes"}),
    (2, "{a}\nQuestion: {b} True or False?\nAnswer:", {"entailment": "True", "not_entailment": "False"}),
    (
        2,
        "{a}\nQuestion: {b} True, False or Neither?\nAnswer:",
        {"entailment": "True", "neutral": "Neither", "contradiction": "False"},
    ),
]


class Question(NamedTuple):
    prompt: str
    choices: Sequence[str]
    """Each with the space that comes before it."""
    answer: int
    after: str = ""
    """What follows the template's `[MASK]`, where the choice goes."""
    gap: bool = False


class Questions(NamedTuple):
    each: list[Question]
    labels: tuple[str, ...] = ()
    """If all have the same choices, the class that each stands for."""


def read(wanted: Wanted, options: Options, labels: tuple[str, ...] = ()) -> Questions:
    """`labels` are those of the file that this one gives shots to."""
    template = options.template and templates.unescape(options.template)
    found = wanted.open(also=(*_ANSWERS, *_ASKED, *templates.fields(template or "")))
    if options.task == "last-word":
        return _last_words(found, template)
    choices = [] if options.task == "classify" or options.label_words else _choice_columns(found, options.choices)
    return (
        _multiple_choice(found, template, choices)
        if choices
        else _classes(found, template, options.label_words, labels)
    )


def _question(template: str, texts: Sequence[str], choices: Sequence[str], answer: int) -> Question:
    """A `[MASK]` in the data stays text."""
    values = dict(zip(templates.fields(template), texts, strict=True))
    before, gap, after = template.partition("[MASK]")
    prompt, after = (
        templates.fill(part, [values[name] for name in templates.fields(part)]) for part in (before, after)
    )
    space = "" if gap or before[-1:].isspace() or not prompt else " "
    return Question(prompt, [space + choice for choice in choices], answer, after, bool(gap))


def _last_words(found: Columns, template: str | None) -> Questions:
    require(len(templates.fields(template or "{}")) == 1, "for last-word, a template has one field: {text}")
    each = []
    for where, (cell,) in found.rows({"text": found.texts(but=(), counts=(1,))}):
        context, space, word = columns.as_text(cell, where).rstrip(" ").rpartition(" ")
        require(space, f"{where}: there is only one word, so nothing to predict it from")
        each.append(Question(templates.fill(template or "{}", [context]), [space + word], 0))
    return Questions(each)


def _choice_columns(found: Columns, asked: str | None) -> list[str]:
    if asked:
        return list(map(found.exactly, asked.split(",")))
    numbered = sorted(filter(_NUMBERED.fullmatch, found.table.columns), key=str.lower)
    if listed := found.usual(_LISTS)[:1] or (numbered[1:] and numbered):
        return listed
    rest = [] if found.table.named else found.prose()[1:]  # As in CODAH: a prompt, then its endings.
    return rest if rest[1:] else []


def _multiple_choice(found: Columns, template: str | None, choices: list[str]) -> Questions:
    label = found.label(_ANSWERS, lambda: [name for name in found.classes() if name not in choices])
    is_copa = (
        not template
        and found.named("premise")
        and set(map(str, found.table.columns.get("question", "?"))) <= {"cause", "effect"}
    )
    texts = (template and templates.columns(template, found)) or found.asked_texts()
    if is_copa:
        texts, template = [found.exactly("premise"), "question"], "{a} {b}"
    if not (texts or template) and (passage := found.usual(("context", "passage"))[:1]) and found.named("question"):
        texts, template = [*passage, found.exactly("question")], "{a}\nQuestion: {b}\nAnswer:"
    texts = texts or [found.one(found.usual(_ASKED + _BEGUN)[:1] or found.prose([label, *choices]), "text")]
    template = template or ("Question: {a}\nAnswer:" if texts[0].lower() in _ASKED else "{a}")
    rows = list(found.rows({"text": texts, "choices": choices, "answer": [label]}, may_be_blank=choices[2:]))
    _announce(template, texts)

    offered = [
        [columns.as_text(x, where) for cell in cells[len(texts) : -1] for x in columns.as_list(cell)]
        for where, cells in rows
    ]
    for (where, cells), own in zip(rows, offered, strict=True):
        gap = len(choices) > 1 and any(map(columns.is_blank, cells[len(texts) :][: len(own)]))
        require(not gap, f"{where}: a choice is blank, and a later one is not")
    answers = _answers([(where, columns.as_label(cells[-1], where)) for where, cells in rows], offered)
    each = []
    for (where, cells), own, answer in zip(rows, offered, answers, strict=True):
        values = [columns.as_text(cell, where) for cell in cells[: len(texts)]]
        if is_copa:
            values = [values[0].rstrip(". "), "because" if values[1] == "cause" else "therefore"]
            own = [choice[:1].lower() + choice[1:] for choice in own]
        halves = re.split(r"(?<!\w)_(?!\w)", values[0]) if template == "{a}" else []  # WinoGrande marks its gap.
        form, values = ("{a}[MASK]{b}", halves) if len(halves) == 2 else (template, values)
        each.append(_question(form, values, own, answer))
    return Questions(each)


def _answers(given: list[tuple[str, str]], offered: list[list[str]]) -> list[int]:
    """An answer is its choice's text, its letter, or its number: from 0, or from 1 if the file shows that."""
    if all(answer in choices for (_, answer), choices in zip(given, offered, strict=True)):
        return [choices.index(answer) for (_, answer), choices in zip(given, offered, strict=True)]
    written = {answer for _, answer in given}
    first = int("0" not in written and any(str(len(choices)) in written for choices in offered))
    if first:
        console.say("Reading the answers as numbered from 1.")
    numbers = {str(first + n): n for n in range(max(map(len, offered)))} | {
        x: n for n, x in enumerate(string.ascii_uppercase)
    }
    for (where, answer), choices in zip(given, offered, strict=True):
        require(
            numbers.get(answer.upper(), len(choices)) < len(choices),
            f"{where}: {answer!r} is none of its {len(choices)} choices",
        )
    return [numbers[answer.upper()] for _, answer in given]


def _classes(found: Columns, template: str | None, asked: str | None, labels: tuple[str, ...]) -> Questions:
    label = found.label(columns.LABELS, found.classes)
    texts = (template and templates.columns(template, found)) or found.texts([label], (1,) if template else (1, 2))
    rows = [
        (where, cells[:-1], columns.as_label(cells[-1], where))
        for where, cells in found.rows({"text": texts, "label": [label]})
    ]
    seen = in_order([*labels, *(label for *_, label in rows)])
    is_cola = not found.table.named and len(found.table.columns) == 4
    known = [(1, _GRAMMAR, {"0": "no", "1": "yes"})] * is_cola + _KNOWN
    usual, words = next(
        ((t, words) for count, t, words in known if count == len(texts) and set(seen) <= words.keys()), (None, None)
    )
    if asked:
        words = _label_words(asked, seen)
    elif not words or (template and not all(map(columns.is_number, seen))):
        require(
            not all(map(columns.is_number, seen)),
            f"give a word for each of the labels {', '.join(seen[:20])}, as in --label-words bad,good",
        )
        words = {label: label.replace("_", " ") for label in seen}
    sure = usual and (not asked or set(words.values()) <= set(re.findall(r"\w+", usual)))
    template = template or (usual if sure else None) or "\n".join(["{a}", "{b}"][: len(texts)]) + "\nLabel:"
    _announce(template, texts, words)
    order = {label: number for number, label in enumerate(words)}
    each = [
        _question(
            template, [columns.as_text(cell, where).strip() for cell in cells], list(words.values()), order[label]
        )
        for where, cells, label in rows
    ]
    return Questions(each, tuple(words))


def _label_words(asked: str, labels: Sequence[str]) -> dict[str, str]:
    """`bad,good` in the labels' sorted order, or `0=bad,1=good`."""
    parts = [part.strip() for part in asked.split(",")]
    if all("=" in part for part in parts):
        words = {label.strip(): word.strip() for label, _, word in (part.partition("=") for part in parts)}
    else:
        words = dict(zip(labels, parts, strict=True)) if len(parts) == len(labels) else {}
    if not (set(labels) <= words.keys() and all(words.values()) and len(set(words.values())) == len(words)):
        raise UserError(f"--label-words needs a different word for each of the labels {', '.join(labels[:20])}")
    return words


def _announce(template: str, texts: Sequence[str], words: dict[str, str] | None = None) -> None:
    require(len(texts) == len(templates.fields(template)), "the template needs one field for each --text column")
    shown = templates.fill(template, [f"{{{name}}}" for name in texts])
    console.say(f"Template: {shown!r}" + "".join(f"; {label} = {word!r}" for label, word in (words or {}).items()))
