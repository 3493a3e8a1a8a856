"""RoBERTa's four input formats (Liu et al. 2019, section 4.2), which all make rows of whole sentences.

The paper gave its formats equal tokens in a batch by varying the number of rows. Here short examples share a row, each
as a segment of its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bertgpt.batch import Target, Tokens
from bertgpt.data.keyed import uniform
from bertgpt.data.packing import pack
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.windows import Windows
from bertgpt.tasks.task import Layout

# Each use of a row's key gets independent random numbers. These values are part of the run format.
_DRAW_CUTS = 0
_DRAW_REPLACEMENTS = 1

_TOKENS_PER_EXAMPLE = 8  # A row has room for one next-sentence label for each this many positions.

Document = list[np.ndarray]  # Its sentences.


class _Example(NamedTuple):
    first: np.ndarray
    second: np.ndarray | None = None
    is_replaced: bool = False


def rows(name: str, windows: Windows, layout: Layout, keys_B: np.ndarray) -> tuple[Tokens, Target]:
    """Rows in the format of this name, and their next-sentence target. Only a pair has any weight in that."""
    tokenizer = layout.tokenizer
    special = tokenizer.special
    B = len(keys_B)
    L = layout.seq_len
    P = max(1, L // _TOKENS_PER_EXAMPLE)
    is_pair = name.endswith("pair")
    others = windows.elsewhere(keys_B, 2 * L) if is_pair else windows
    cut_draws_BL = uniform(keys_B, _DRAW_CUTS, L)
    replace_draws_BL = uniform(keys_B, _DRAW_REPLACEMENTS, L)

    ids_BL, types_BL = np.zeros((2, B, L), np.int32)
    starts_BL, real_BL = np.zeros((2, B, L), bool)
    target = Target(np.zeros((B, P), np.int32), np.zeros((B, P), np.int32), np.zeros((B, P), np.float32))
    for row in range(B):
        documents = _whole_sentences(windows, row, tokenizer)
        if name == "sentence_pair":
            documents = [document[start : start + 2] for document in documents for start in range(0, len(document), 2)]
        examples = [_Example(np.concatenate(document)) for document in documents]
        if is_pair:
            spare = [sentence for document in _whole_sentences(others, row, tokenizer) for sentence in document]
            examples = list(_pairs(documents, spare, cut_draws_BL[row], replace_draws_BL[row]))[:P]

        column = 0
        for number, example in enumerate(examples):
            ids, second_start = _with_special_tokens(example, tokenizer, room=L - column)
            if not len(ids):
                break
            stop = column + len(ids)
            ids_BL[row, column:stop] = ids
            types_BL[row, column + second_start : stop] = 1
            real_BL[row, column:stop] = True
            starts_BL[row, column] = True
            if second_start < len(ids):
                target.at[row, number] = column  # type: ignore[index]
                target.labels[row, number] = example.is_replaced
                target.weights[row, number] = 1
            column = stop

    tokens = pack(ids_BL, starts_BL, real_BL, special.pad, isolate=name != "full_sentences")
    return tokens._replace(types=types_BL if is_pair else None), target


def _whole_sentences(windows: Windows, row: int, tokenizer: Tokenizer) -> list[Document]:
    """The window's documents, without the sentences that its ends cut, unless nothing else is left."""
    eos = tokenizer.special.end
    ids = windows.ids_BW[row, : windows.lengths_B[row]]
    ends_sentence = tokenizer.ends_sentence[ids] | (ids == eos)
    boundaries = np.flatnonzero(ends_sentence) + 1
    before = windows.before_B[row]
    if before == eos or tokenizer.ends_sentence[before]:
        boundaries = np.append(0, boundaries)
    if len(boundaries) >= 2 and (ids[boundaries[0] : boundaries[-1]] != eos).any():
        ids = ids[boundaries[0] : boundaries[-1]]

    documents = []
    for text in np.split(ids, np.flatnonzero(ids == eos)):
        text = text[text != eos]
        if len(text):
            documents.append(np.split(text, np.flatnonzero(tokenizer.ends_sentence[text[:-1]]) + 1))
    return documents


def _pairs(
    documents: list[Document], spare: Document, cut_draws: np.ndarray, replace_draws: np.ndarray
) -> Iterator[_Example]:
    """Cuts each document between two sentences. Half of the time, `spare` sentences replace the second part."""
    for document, cut_draw, replace_draw in zip(documents, cut_draws, replace_draws, strict=False):
        if len(document) == 1:
            yield _Example(document[0])
            continue
        cut = 1 + int(cut_draw * (len(document) - 1))
        second = document[cut:]
        is_replaced = bool(replace_draw < 0.5) and len(spare) > 0
        if is_replaced:
            # The nearest in length, so that a row's length does not give the label away.
            spare_lengths = np.cumsum([len(sentence) for sentence in spare])
            count = 1 + int(np.abs(spare_lengths - sum(map(len, second))).argmin())
            second = spare[:count]
            spare = spare[count:]
        yield _Example(np.concatenate(document[:cut]), np.concatenate(second), is_replaced)


def _with_special_tokens(example: _Example, tokenizer: Tokenizer, room: int) -> tuple[np.ndarray, int]:
    """`BOS A SEP` or `BOS A SEP B SEP`, trimmed to `room`, and where B starts. It is empty if no text fits."""
    special = tokenizer.special
    first = example.first[: max(0, room - 2)]
    if not len(first):
        return first, 0
    ids = [special.start, *first, special.separator]
    second_start = len(ids)
    second_room = room - second_start - 1
    if example.second is not None and second_room > 0:
        ids += [*example.second[:second_room], special.separator]
    return np.array(ids), second_start
