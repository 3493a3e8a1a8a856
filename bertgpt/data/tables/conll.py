"""Reads CoNLL and CoNLL-U: one word on each line, and a blank line after each sentence."""

import collections
import re
from collections.abc import Collection, Sequence

from bertgpt.data.tables.delimited import plain_name
from bertgpt.utils.errors import require

CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_COMMENT = re.compile(r"# [\w. ]+=|# new(doc|par)\b")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's contractions and empty nodes.


def read(lines: Sequence[str], name: str, known: Collection[str]) -> tuple[list[str] | None, list[tuple[int, list]]]:
    """The columns' names if it has any, and each sentence's first line and columns."""
    tabbed = 2 * sum("\t" in line.strip() for line in lines) > sum(bool(line.strip()) for line in lines) / 2
    split = [line.rstrip().split("\t") if tabbed else re.split("[ \t]+", line.strip(" \t\n")) for line in lines]
    counts = collections.Counter(len(cells) for cells in split if any(cells) and not cells[0].startswith("#"))
    width = max(counts, key=counts.__getitem__, default=0)
    names = list(CONLLU) if width == len(CONLLU) else None

    sentences: list[tuple[int, list[list[str]]]] = []
    ended = True
    for number, (line, cells) in enumerate(zip(lines, split, strict=True), 1):
        # A hashtag is a word, and has its tag beside it.
        is_comment = line.startswith("#") and (len(cells) != width or _COMMENT.match(line))
        if not line.strip() or line.startswith("-DOCSTART-"):
            ended = True
        elif not (sentences or is_comment) and sum(plain_name(cell) in known for cell in cells) > 1:
            names = cells if len(cells) == width else names
        elif not (is_comment or (width == len(CONLLU) and _NOT_A_WORD.fullmatch(cells[0]))):
            require(len(cells) == width, f"{name}, line {number}: {len(cells)} column(s), where the rest have {width}")
            sentences += [(number, [])] * ended
            sentences[-1][1].append([cell.strip() for cell in cells])
            ended = False
    return names, [(number, [list(column) for column in zip(*words, strict=True)]) for number, words in sentences]
