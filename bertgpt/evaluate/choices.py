"""Finds the choices of a multiple-choice table, and which of them each answer names."""

import itertools
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from bertgpt.data.tables import columns, missing
from bertgpt.data.tables.columns import Columns
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, require

_LIST_COLUMNS = ("choices", "choices.text", "question.choices.text", "endings", "options")
_NUMBERED_COLUMN = re.compile(
    r"(sol|choice|ending|option|answer|alternative)[ _]?(?P<place>\d+|[a-j])|a(?P<number>\d)", re.IGNORECASE
)
_ANSWER_KEY = re.compile(r"[A-Ja-j]|\d")
_ROWS_TO_SEE_EVERY_ANSWER = 30  # With four choices, one file in 5,000 of this length never has the last.
_ASK_FOR_CHOICES = "name them with --choices COL,COL"


def find_columns(table: Columns, choices_flag: str | None) -> list[str]:
    """One column that holds lists of choices, or one column for each choice. Empty if the table has neither."""
    if choices_flag:
        return [table.exactly(name) for name in choices_flag.split(",")]
    if not table.table.named:
        return _between_question_and_answer(table)
    if list_columns := table.usual(_LIST_COLUMNS):
        return list_columns[:1]
    matches = filter(None, map(_NUMBERED_COLUMN.fullmatch, table.table.columns))
    places = {match.string: (match["place"] or match["number"]).lower() for match in matches}
    numbered = sorted(places, key=lambda name: (len(places[name]), places[name]))
    if len(numbered) > 1:
        return numbered
    lettered = [str(name) for name in itertools.takewhile(bool, map(table.named, string.ascii_lowercase))]
    return lettered if len(lettered) > 1 else []


def answer_column_without_header(table: Columns) -> str | None:
    """The last column or else the first, if it holds only letters or digits."""
    if table.wanted.label:
        return table.exactly(table.wanted.label)
    names = list(table.table.columns)
    for name in (names[-1], names[0]):
        keys = _distinct(table, name) - {"-1"}
        if keys and all(map(_ANSWER_KEY.fullmatch, keys)):
            return name
    return None


def _distinct(table: Columns, name: str) -> set[str]:
    cells = set(map(str, table.table.columns[name]))
    labels = {columns.as_label(cell, name) for cell in cells if not missing.is_spreadsheet_error(cell)}
    return labels - {""} - missing.among_numbers(labels)


def _between_question_and_answer(table: Columns) -> list[str]:
    """With no header, every column after the question is a choice, however short its texts."""
    answer = answer_column_without_header(table)
    if not answer:
        require(len(table.prose()) <= 2, f"{table.table.name}: cannot tell its answers from its choices; use --label")
        return []
    others = [name for name in table.table.columns if name != answer]
    questions = table.asked_texts() or table.prose(but=[answer])[:1]
    if not questions:
        return []
    choices = others[max(map(others.index, questions)) + 1 :]
    if len(choices) < 2:
        return []
    asking = [name for name in others if all(str(cell).rstrip().endswith("?") for cell in table.table.columns[name])]
    if asking and set(asking) <= set(choices):
        raise UserError(f"{table.table.name}: its question seems to follow its choices; use --text and --choices")
    uses_every_choice = len(_distinct(table, answer) - {"-1"}) >= len(choices)
    if len(table.table.places) >= _ROWS_TO_SEE_EVERY_ANSWER and not uses_every_choice:
        doubt = f"{len(choices)} columns follow its question, and its answers name fewer"
        raise UserError(f"{table.table.name}: {doubt}; {_ASK_FOR_CHOICES}, from {table.listing()}")
    return choices


def refuse_unseen_options(table: Columns, labels: Sequence[str]) -> None:
    """Letters for labels mean that there are choices, which a classification prompt would never show."""
    are_letters = all(re.fullmatch(r"[A-J\d]", label) for label in labels) and any(map(str.isalpha, labels))
    doubt = "the answers are letters, but no columns are known to hold their choices"
    require(not are_letters, f"{table.table.name}: {doubt}; {_ASK_FOR_CHOICES}, from {table.listing()}")


def key_column(table: Columns, choice_columns: Sequence[str]) -> list[str]:
    """ARC's rows give each of their choices a key, such as A or 1, beside its text."""
    first, *others = choice_columns
    keys = table.named(f"{first.removesuffix('.text')}.label") if first.endswith(".text") and not others else None
    return [keys] if keys else []


def of_row(cells: Sequence[Any], where: str) -> list[str]:
    choices = []
    for cell in cells:
        choices += [columns.as_text(choice, where) for choice in columns.as_list(cell)]
    has_hole = len(cells) > 1 and any(map(columns.is_blank, cells[: len(choices)]))
    require(not has_hole, f"{where}: a choice is blank, and a later one is not")
    advice = "give a list, as JSONL and Parquet can, or a column for each"
    require(len(choices) > 1, f"{where}: there is only one choice, {choices[0][:60]!r}: {advice}")
    return choices


class Answered(NamedTuple):
    where: str
    answer: Any
    """As the file has it."""
    choices: list[str]
    keys: list[str]
    """What the row itself calls its choices, if anything."""

    @property
    def written(self) -> str:
        return columns.as_label(self.answer, self.where)

    @property
    def has_gold(self) -> bool:
        is_marker = self.written == "-1" or missing.among_numbers([self.written])
        return not is_marker or self.written in self.choices


def answer_indices(rows: Sequence[Answered], choice_columns: Sequence[str], first_number: int | None) -> list[int]:
    """The index of each row's correct choice.

    An answer is one of the row's own keys, or its choice's text, column, letter or number.
    """
    are_texts = all(isinstance(row.answer, str) and row.written in row.choices and not row.keys for row in rows)
    if are_texts and first_number is None:
        indices = [row.choices.index(row.written) for row in rows]
        _refuse_if_also_places(rows, indices)
        return indices

    if first_number is None:
        first_number = _first_number([row for row in rows if not row.keys], is_list=len(choice_columns) == 1)
    most_choices = max(len(row.choices) for row in rows)
    index_of = {name.upper(): index for index, name in enumerate(choice_columns) if not name.isdecimal()}
    index_of |= {str(first_number + index): index for index in range(most_choices)}
    index_of |= {letter: index for index, letter in enumerate(string.ascii_uppercase)}

    indices = []
    for row in rows:
        own_indices = {key.upper(): index for index, key in enumerate(row.keys)}
        index = (own_indices or index_of).get(row.written.upper())
        if index is None or index >= len(row.choices):
            raise UserError(f"{row.where}: {row.written!r} is none of its {len(row.choices)} choices")
        indices.append(index)
    return indices


def _refuse_if_also_places(rows: Sequence[Answered], indices: Sequence[int]) -> None:
    """An answer such as 2 or B may be a choice's text, and also the place of another choice."""
    for names in (string.digits, string.digits[1:], string.ascii_uppercase):
        places = [names.find(row.written, 0, len(row.choices)) if len(row.written) == 1 else -1 for row in rows]
        if min(places) >= 0 and places != indices:
            doubt = "each answer could be a choice's text or its place"
            raise UserError(f"{rows[0].where}: {doubt}; write places, and pass --first-choice 0 or 1")


def _first_number(rows: Sequence[Answered], is_list: bool) -> int:
    """0 or 1, as the answers show. Where they do not, an index into a list counts from 0."""
    numbered = [row for row in rows if row.written.isdecimal()]
    if not numbered or any(row.written == "0" for row in numbered):
        return 0
    if any(row.written == str(len(row.choices)) for row in numbered):
        console.say("Reading the answers as numbered from 1.")
        return 1
    advice = "the answers could be numbered from 0 or from 1; say which with --first-choice"
    require(is_list, f"{numbered[0].where}: {advice}")
    return 0
