"""Reads CoNLL and CoNLL-U: one word on each line, and a blank line after each sentence."""

import collections
import re
from collections.abc import Collection, Sequence

from bertgpt.data.tables.delimited import plain_name
from bertgpt.utils import editions
from bertgpt.utils.errors import require

CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_COMMENT = re.compile(r"# [\w. ]+=|# new(doc|par)\b")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's contractions and empty nodes.


def read(
    lines: Sequence[str], name: str, known: Collection[str], edition: int
) -> tuple[list[str] | None, list[tuple[int, list]]]:
    """The columns' names if the file has any, and for each sentence, the number of its first line and its columns.

    `known` are the names, as `plain_name` gives them, by which a header is recognised.
    """
    rows = _split_cells(lines)
    widths = collections.Counter(len(cells) for cells in rows if any(cells) and not cells[0].startswith("#"))
    width = max(widths, key=widths.__getitem__, default=0)
    is_conllu = width == len(CONLLU)
    header = list(CONLLU) if is_conllu else None

    sentences: list[tuple[int, list[list[str]]]] = []
    words: list[list[str]] = []  # Of the current sentence.
    for number, (line, cells) in enumerate(zip(lines, rows, strict=True), 1):
        if not line.strip() or line.startswith("-DOCSTART-"):
            words = []
            continue
        # A hashtag is a word, and has its tag beside it.
        is_comment = line.startswith("#") and (len(cells) != width or _COMMENT.match(line))
        if is_comment:
            continue
        is_header = not sentences and sum(plain_name(cell) in known for cell in cells) > 1
        if is_header:
            if len(cells) == width:
                header = cells
            continue
        repeats_header = header and not words and list(map(plain_name, cells)) == list(map(plain_name, header))
        if repeats_header and not editions.keeps_fault(edition, "took a repeated header for a word"):
            continue
        if is_conllu and _NOT_A_WORD.fullmatch(cells[0]):
            continue
        require(len(cells) == width, f"{name}, line {number}: {len(cells)} column(s), where the rest have {width}")
        if not words:
            sentences.append((number, words))
        words.append([cell.strip() for cell in cells])
    return header, [(number, _transpose(sentence)) for number, sentence in sentences]


def _split_cells(lines: Sequence[str]) -> list[list[str]]:
    """Splits at tabs if over a quarter of the filled lines have one, and otherwise at any run of spaces or tabs."""
    filled = [line.strip() for line in lines if line.strip()]
    with_tabs = sum("\t" in line for line in filled)
    if with_tabs > len(filled) / 4:
        return [line.rstrip().split("\t") for line in lines]
    return [re.split("[ \t]+", line.strip(" \t\n")) for line in lines]


def _transpose(rows: list[list[str]]) -> list[list[str]]:
    return [list(column) for column in zip(*rows, strict=True)]
