"""What the rest of the code asks of a tokenizer."""

import abc
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertgpt.utils import records, storage

FORMAT = 1
RECORD = "bertgpt-tokenizer.json"
SENTINELS = [f"<extra_id_{index}>" for index in range(100)]
# What a trained tokenizer begins with. The first four are at RoBERTa's ids, since in `transformers` its positions
# count on from the pad token's.
ROLES = {"start": "<s>", "pad": "<pad>", "end": "</s>", "unknown": "<unk>", "separator": "<sep>", "mask": "<mask>"}
SPECIALS = [*ROLES.values(), *SENTINELS]
GAPS = [ROLES["mask"], *SENTINELS]  # Each includes the space before it.

_WORD = r"[^\W_\u3040-\u30ff\u3400-\u9fff]"  # Kana and Han have no spaces, so each piece counts as a word.
_SENTENCE_END = re.compile("[.!?\u3002\uff01\uff1f][\"')\\]\u2019\u201d]*\\s*$|\n\n$")


class Special(NamedTuple):
    """Ids by role. No text encodes to one of them. In an imported tokenizer, one id may have several roles."""

    pad: int
    start: int
    end: int
    separator: int
    mask: int  # -1 if there is none.
    sentinels: tuple[int, ...]
    unknown: int = -1  # The one exception: a lossy tokenizer gives it for what it cannot spell.


class Tokenizer(abc.ABC):
    kind: str
    lossless: bool
    special: Special
    pieces: list[bytes]
    """The UTF-8 text of each id. It is empty for special tokens."""

    @abc.abstractmethod
    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, with no special token added."""

    @abc.abstractmethod
    def encode_prompt(self, text: str) -> list[int]:
        """Like `encode`, but the spelling of a special token is that token."""

    @abc.abstractmethod
    def as_json(self) -> str:
        """The same tokenizer in the `tokenizer.json` format."""

    @abc.abstractmethod
    def spelling(self, token: int) -> str:
        """The token as the vocabulary lists it, such as `<mask>`."""

    @abc.abstractmethod
    def merges(self) -> list[tuple[str, str]] | None:
        """In the order learnt. None if it has no such list."""

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """All that defines the tokenizer, by file name."""

    def having(self, needs: Sequence[str]) -> "Tokenizer":
        """With a "mask", "sentinels", or a "start" other than its end token appended, if it lacks them."""
        return self

    def between(self, prefix: tuple[int, ...], suffix: tuple[int, ...]) -> tuple[int, ...]:
        """The ids between the texts of a pair, for a model that puts these around one text."""
        return suffix

    def extends(self, other: "Tokenizer") -> bool:
        """Whether it is `other`, perhaps with special tokens appended."""
        probe = "The  E\u0301lan \u00c9 \ufb01ve\n\u732b, 1234567"  # Tells normalisers and word splits apart.
        same = self.pieces[: other.vocab_size] == other.pieces and self.special.end == other.special.end
        return same and self.encode(probe) == other.encode(probe)

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0].tolist()

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the `text[start:end]` of each. Tokens that hold parts of one character all point at it."""
        assert self.lossless, "its pieces do not add up to the text"
        ids, raw = self.encode(text), np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
        character, ends = np.cumsum(raw & 0xC0 != 0x80) - 1, np.cumsum(self.byte_lengths[ids])
        starts = character[ends - self.byte_lengths[ids]]
        return ids, list(zip(starts.tolist(), (character[ends - 1] + 1).tolist(), strict=True))

    def decode(self, ids: Iterable[int], specials: bool = False) -> str:
        """The text, with special tokens spelt out or left out. Part of a character becomes U+FFFD."""
        text = b"".join(self.pieces[token] or (self.spelling(token).encode() if specials else b"") for token in ids)
        try:
            return text.decode(errors="surrogatepass")
        except UnicodeDecodeError:
            return text.decode(errors="replace")

    def show(self, token: int) -> str:
        """One token for a reader: its text, or its spelling if it has none."""
        return self.decode([token], specials=True)

    def save(self, directory: Path) -> None:
        for name, content in self.files().items():
            storage.write_whole(directory / name, content)
        record = {"kind": self.kind, "files": list(self.files()), "fingerprint": self.fingerprint}
        records.write(directory / RECORD, FORMAT, record)  # Last: it marks the directory as whole.

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @functools.cached_property
    def fingerprint(self) -> str:
        return storage.fingerprint(b"".join(self.files().values()))

    @functools.cached_property
    def splits_at_spaces(self) -> bool:
        """Whether a text cut between a word and a space gives the same ids, part by part."""
        whole, *parts = self.encode_all(["one of the, in the end", "one", " of", " the,", " in", " the", " end"])
        return np.array_equal(whole, np.concatenate(parts))

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        """Per id; 0 marks a special token."""
        return np.array([len(piece) for piece in self.pieces])

    def word_starts(self, ids_BL: np.ndarray) -> np.ndarray:
        """Whether each token starts a word: a run of letters and digits, or anything between two."""
        joins_left, joins_right, inside_character = self._word_tables
        joined = joins_left[ids_BL[:, 1:]] & joins_right[ids_BL[:, :-1]] | inside_character[ids_BL[:, 1:]]
        return np.pad(~joined, [(0, 0), (1, 0)], constant_values=True)

    @functools.cached_property
    def _word_tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # A lone byte of a longer character is taken for a letter, and a lone space joins the word after it.
        texts = [piece.decode(errors="replace").replace("\ufffd", "a") for piece in self.pieces]
        return (
            np.array([bool(re.match(_WORD, text)) for text in texts]),
            np.array([text == " " or bool(re.match(_WORD, text[-1:])) for text in texts]),
            np.array([b"\x80" <= piece < b"\xc0" for piece in self.pieces]),
        )

    @functools.cached_property
    def ends_sentence(self) -> np.ndarray:
        """Per id."""
        return np.array([bool(_SENTENCE_END.search(piece.decode(errors="replace"))) for piece in self.pieces])


def encode_around(
    texts: Sequence[str], awkward: re.Pattern[str], byte_ids: np.ndarray, encode: Callable[[list[str]], Iterable[Any]]
) -> list[np.ndarray]:
    """Spells in bytes the characters that a library would refuse or misread. `awkward` captures one of them."""
    if not any(map(_may_be_awkward, texts)):
        return [np.asarray(ids, np.int32) for ids in encode(list(texts))]
    split = [awkward.split(text) for text in texts]
    plain = iter(encode([part for parts in split for part in parts[::2]]))

    def ids(index: int, part: str) -> np.ndarray:
        return byte_ids[list(part.encode(errors="surrogatepass"))] if index % 2 else np.asarray(next(plain), np.int32)

    return [np.concatenate([ids(*part) for part in enumerate(parts)]) for parts in split]


def _may_be_awkward(text: str) -> bool:
    """Whether it has U+2581 or a lone surrogate. This is several times faster than a regular expression."""
    try:
        return not text.isascii() and bool(text.encode("utf-16")) and "\u2581" in text
    except UnicodeError:
        return True
