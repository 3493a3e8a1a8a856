"""Prompts in which a template's special tokens are marked, so that the same spelling in a row's data stays text."""

import functools
import re
import uuid
from collections.abc import Sequence

from bertgpt.data.tokenizers.tokenizer import Tokenizer

_MARK = f"\0{uuid.uuid4().int}\0"  # On both sides of a special token. No file can know it.
GAP = "[MASK]"  # In a template, it is where the answer goes.


@functools.lru_cache(8)
def spellings(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Captures a special token's spelling."""
    names = {tokenizer.spelling(token) for token, piece in enumerate(tokenizer.pieces) if not piece}
    longest_first = sorted(filter(None, names), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def mark(template: str, tokenizer: Tokenizer) -> str:
    def marked(token: re.Match[str]) -> str:
        return token[0] if token[0] == GAP else f"{_MARK}{token[0]}{_MARK}"

    return spellings(tokenizer).sub(marked, template)


def unmarked(text: str) -> str:
    """The text to show."""
    return text.replace(_MARK, "")


def parts(text: str) -> list[str]:
    """Plain text and special tokens, in turn."""
    return text.split(_MARK)


def encode_all(texts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    plain = iter(tokenizer.encode_all([text for text in texts if _MARK not in text]))
    return [_encode(text, tokenizer) if _MARK in text else next(plain).tolist() for text in texts]


def _encode(text: str, tokenizer: Tokenizer) -> list[int]:
    pieces = parts(text)
    if not any(map(spellings(tokenizer).search, pieces[::2])):  # Whole, since a token may take the spaces beside it.
        return tokenizer.encode_prompt(unmarked(text))
    ids = []
    for index, piece in enumerate(pieces):
        ids += tokenizer.encode_prompt(piece) if index % 2 else tokenizer.encode(piece)
    return ids
