"""Reads the examples of `tag` from a table, which has a sentence or a single word in each row."""

import ast
import contextlib
import re
from collections.abc import Sequence
from typing import Any

from bertgpt.data.tables import columns, lists, missing
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.tasks.finetuning import schemes
from bertgpt.tasks.finetuning.spec import Example
from bertgpt.utils import editions
from bertgpt.utils.errors import UserError, require

_SENTENCE_ID_COLUMNS = ("sentence_id", "sent_id", "sentence")
_SAMPLED_ROWS = 500  # Enough to tell whether a column holds tags.


def read(wanted: Wanted, labelled: bool, tag_names: Sequence[str]) -> list[Example]:
    """`tag_names` are those of the tags 0, 1, 2 and so on, for a file whose tags are numbers."""
    table = wanted.open(by_word=True)
    if not labelled:
        return _untagged_texts(table)

    roles = _choose_columns(table)
    rows = list(table.rows(roles, may_be_blank=roles["sentence"]))
    examples = [_example(tag_names, table.wanted.edition, where, words, tags) for where, (words, tags, *_) in rows]
    _refuse_untagged_words(examples, wanted.edition)

    holds_no_lists = all(isinstance(words, str) for _, (words, *_) in rows)
    one_word_per_row = holds_no_lists and all(len(example.texts) == 1 for example in examples)
    if len(rows) > 1 and one_word_per_row:
        advice = "add a sentence_id column, or use CoNLL"
        require(roles["sentence"], f"{table.table.name} has one word in each row: {advice}")
        sentence_ids = [str(sentence_id or "").strip() for _, (_, _, sentence_id) in rows]
        return _join_into_sentences(examples, sentence_ids)
    return examples


def _example(tag_names: Sequence[str], edition: int, where: str, words_cell: object, tags_cell: object) -> Example:
    words = _as_items(words_cell, where, edition)
    tag_cells = _as_items(tags_cell, where, edition)
    require(len(words) == len(tag_cells), f"{where}: {len(words)} words and {len(tag_cells)} tags")
    require(not any(map(columns.is_blank, tag_cells)), f"{where}: a word of this sentence has no tag")

    names = {str(number): name for number, name in enumerate(tag_names)}
    written_tags = [columns.as_label(cell, where) for cell in tag_cells]
    tags = [names.get(tag, tag) for tag in written_tags]
    advice = "numbers do not show where entities are: write the tags out, or list their names in task.labels"
    require(not all(tag.removeprefix("-").isdecimal() for tag in tags), f"{where}: {advice}")
    return Example(tuple(columns.as_text(word, where) for word in words), tags, where)


def _untagged_texts(table: Columns) -> list[Example]:
    """Whole texts, which `predict` splits into words."""
    text_columns = table.texts(but=(), counts=(1,))
    rows = table.rows({"text": text_columns}, may_be_blank=text_columns)
    return [Example((columns.as_text(cell, where),), None, where) for where, (cell,) in rows]


def _refuse_untagged_words(examples: Sequence[Example], edition: int) -> None:
    """Among entity tags, a value such as NA would become a type of its own."""
    tags = {tag for example in examples for tag in example.label}
    markers = missing.among_numbers(tags) | set(filter(missing.is_spreadsheet_error, tags)) | (tags & {"-1", "-100"})
    if not markers or not schemes.marks_entities(tags - markers) or not tags - markers:
        return
    if not editions.keeps_fault(edition, "took a tag such as NA, which means none, for a type of entity"):
        first = next(example for example in examples if markers.intersection(example.label))
        raise UserError(f"{first.where}: a word of this sentence has no tag, but {min(markers & set(first.label))!r}")


def _choose_columns(table: Columns) -> dict[str, list[str]]:
    """The column of the words, that of the tags, and that of the sentence ids if there is one."""
    tag_column = table.label(columns.TAGS, lambda: _guess_tag_column(table))
    other_columns = [
        name for name, cells in table.table.columns.items() if name != tag_column and not _is_word_numbers(cells[0])
    ]
    word_columns = table.asked_texts() or table.usual(columns.WORDS, but=[tag_column])[:1] or other_columns[:1]
    return {
        "words": [table.one(word_columns, "text")],
        "tags": [tag_column],
        "sentence": table.usual(_SENTENCE_ID_COLUMNS, but=word_columns)[:1],
    }


def _guess_tag_column(table: Columns) -> list[str]:
    """The last column whose values all look like entity tags; or else, in a file with no header, the last column."""
    edition = table.wanted.edition
    candidates = list(table.table.columns)[1:]  # The first holds the words.
    in_other_scheme: list[str] = []
    for name in reversed(candidates):
        sample = table.table.columns[name][:_SAMPLED_ROWS]
        tags = [str(tag) for cell in sample for tag in columns.as_list(cell)]
        if all(tag == "O" or schemes.PREFIXED.fullmatch(tag) for tag in tags):
            fault = "passed over a column of tags in a scheme that it did not know"
            if in_other_scheme and not editions.keeps_fault(edition, fault):
                return in_other_scheme
            return [name]
        if not in_other_scheme and schemes.marks_entities(tags):
            in_other_scheme = [name]

    if table.table.named:
        return in_other_scheme
    if in_other_scheme and edition > editions.FIRST:
        return in_other_scheme
    return candidates[-1:]


def _is_word_numbers(cell: object) -> bool:
    """Whether the cell only numbers a sentence's words from 1, as CoNLL-U's first column does."""
    return isinstance(cell, list) and list(map(str, cell)) == [str(index + 1) for index in range(len(cell))]


def _as_items(cell: object, where: str, edition: int) -> list[Any]:
    """A cell's words or tags. It holds a list, a list that was saved as text, or words between spaces."""
    if isinstance(cell, list):
        return cell
    text = columns.as_text(cell, where).strip()
    items = (lists.parse(text) if text.startswith(("[", "c(")) else None) or text.split()
    if edition > editions.FIRST or items == (misread := _as_python(text)):
        return items
    editions.keeps_fault(edition, "misread a list that was saved without commas")
    return misread


def _as_python(text: str) -> list[Any]:
    """The first edition's reading."""
    if re.fullmatch(r"\[.+\]", text, re.DOTALL):
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            parsed = ast.literal_eval(text)
            if isinstance(parsed, list):
                return parsed
    return text.split()


def _join_into_sentences(words: list[Example], sentence_ids: list[str]) -> list[Example]:
    """Joins one-word examples that follow each other with the same sentence id. A blank id continues the sentence."""
    sentences: list[list[Example]] = []
    current_id = ""
    for word, sentence_id in zip(words, sentence_ids, strict=True):
        if not sentences or sentence_id not in ("", current_id):
            sentences.append([])
            current_id = sentence_id
        sentences[-1].append(word)

    examples = []
    for sentence in sentences:
        texts = tuple(word.texts[0] for word in sentence)
        tags = [word.label[0] for word in sentence]
        examples.append(Example(texts, tags, sentence[0].where))
    return examples
