"""The interface that every kind of tokenizer offers, and the special tokens."""

import abc
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex

from bertgpt.utils import editions, records, storage

FORMAT = 1
RECORD = "bertgpt-tokenizer.json"
SENTINELS = [f"<extra_id_{index}>" for index in range(100)]
# A trained tokenizer begins with these. The first four are at RoBERTa's ids, since in `transformers` its positions
# count on from the pad token's.
ROLES = {"start": "<s>", "pad": "<pad>", "end": "</s>", "unknown": "<unk>", "separator": "<sep>", "mask": "<mask>"}
SPECIALS = [*ROLES.values(), *SENTINELS]
GAPS = [ROLES["mask"], *SENTINELS]  # These stand for hidden text. Each includes the space before it.

# Kana and Han have no spaces, so each of their pieces counts as a word.
_LETTER_OR_DIGIT = re.compile(r"[^\W_\u3040-\u30ff\u3400-\u9fff]")
_WORD_CHARACTER = regex.compile(r"(?V1)[[\p{L}\p{N}\p{M}]--[\u3040-\u30ff\u3400-\u9fff]]")
_SENTENCE_END = re.compile("[.!?\u3002\uff01\uff1f][\"')\\]\u2019\u201d]*\\s*$|\n\n$")


class Special(NamedTuple):
    """The special tokens' ids. No text encodes to one. In an imported tokenizer, one id may have several roles."""

    pad: int
    start: int  # BOS.
    end: int  # EOS.
    separator: int
    mask: int  # -1 if there is none.
    sentinels: tuple[int, ...]
    unknown: int = -1  # The one exception: a lossy tokenizer gives it for what it cannot spell.


class Tokenizer(abc.ABC):
    """Turns text into token ids, and ids into text."""

    kind: str
    lossless: bool
    """Whether every string decodes to itself."""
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
        """The merges in the order learnt, or None if the tokenizer has no such list."""

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """All that defines the tokenizer, by file name."""

    def having(self, needs: Sequence[str]) -> "Tokenizer":
        """The tokenizer, with any missing `needs` appended: "mask", "sentinels", or a "start" that is not EOS."""
        return self

    def between(self, prefix: tuple[int, ...], suffix: tuple[int, ...]) -> tuple[int, ...]:
        """The ids between the texts of a pair, for a model that puts these around one text."""
        return suffix

    def extends(self, other: "Tokenizer") -> bool:
        """Whether it is `other`, perhaps with special tokens appended."""
        probe = "The  E\u0301lan \u00c9 \ufb01ve\n\u732b, 1234567"  # Tells normalisers and word splits apart.
        has_same_pieces = self.pieces[: other.vocab_size] == other.pieces
        has_same_end = self.special.end == other.special.end
        return has_same_pieces and has_same_end and self.encode(probe) == other.encode(probe)

    def encode(self, text: str) -> list[int]:
        """The ids of one text, with no special token added."""
        (ids,) = self.encode_all([text])
        return ids.tolist()

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the `text[start:end]` of each. Tokens that hold parts of one character all point at it."""
        assert self.lossless, "its pieces do not add up to the text"
        ids = self.encode(text)
        utf8 = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
        starts_character = (utf8 & 0xC0) != 0x80  # UTF-8's continuation bytes are 10xxxxxx.
        character_of_byte = np.cumsum(starts_character) - 1
        token_lengths = self.byte_lengths[ids]
        byte_ends = np.cumsum(token_lengths)
        starts = character_of_byte[byte_ends - token_lengths]
        ends = character_of_byte[byte_ends - 1] + 1
        return ids, list(zip(starts.tolist(), ends.tolist(), strict=True))

    def decode(self, ids: Iterable[int], specials: bool = False) -> str:
        """The text, with special tokens spelt out or left out. Part of a character becomes U+FFFD."""
        if specials:
            text = b"".join(self.pieces[token] or self.spelling(token).encode() for token in ids)
        else:
            text = b"".join(self.pieces[token] for token in ids)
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
    def settings(self) -> dict[str, Any]:
        """The `tokenizer.*` keys that describe it."""

        def reads_alike(one: str, other: str) -> bool:
            ids = self.encode(one)
            return ids == self.encode(other) and self.special.unknown not in ids

        normalize = "none"
        if reads_alike("\ufb01", "fi"):  # A ligature.
            normalize = "nfkc"
        elif reads_alike("\u037e", ";"):  # Greek's question mark.
            normalize = "nfc"
        with_roles = {*self.special._replace(sentinels=()), *self.special.sentinels}
        other_specials = [token for token, piece in enumerate(self.pieces) if not piece and token not in with_roles]
        return {
            "kind": self.kind,
            "vocab_size": self.vocab_size,
            "normalize": normalize,
            "lowercase": reads_alike("The", "the"),
            "special": [self.spelling(token) for token in other_specials],
        }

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
        """For each id, the length of its UTF-8 text. It is 0 for a special token."""
        return np.array([len(piece) for piece in self.pieces])

    def word_starts(self, ids_BL: np.ndarray, edition: int = editions.CURRENT) -> np.ndarray:
        """Whether each token starts a word: a run of letters, their marks and digits, or anything between two."""
        starts_BL = self._word_starts(ids_BL, _WORD_CHARACTER)
        if edition > editions.FIRST:
            return starts_BL
        first_edition_BL = self._word_starts(ids_BL, _LETTER_OR_DIGIT)
        if (first_edition_BL != starts_BL).any():
            editions.keeps_fault(edition, "ended a word at a combining mark")
        return first_edition_BL

    def _word_starts(self, ids_BL: np.ndarray, word_character: Any) -> np.ndarray:
        begins_with_letter, ends_with_letter, begins_inside_character = _word_tables(self, word_character)
        previous_ids = ids_BL[:, :-1]
        next_ids = ids_BL[:, 1:]
        joins_letters = ends_with_letter[previous_ids] & begins_with_letter[next_ids]
        continues_word = joins_letters | begins_inside_character[next_ids]
        return np.pad(~continues_word, [(0, 0), (1, 0)], constant_values=True)

    @functools.cached_property
    def ends_sentence(self) -> np.ndarray:
        """For each id, whether its text ends a sentence or a paragraph."""
        return np.array([bool(_SENTENCE_END.search(piece.decode(errors="replace"))) for piece in self.pieces])


@functools.lru_cache(8)
def _word_tables(tokenizer: Tokenizer, word_character: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # A lone byte of a longer character is taken for a letter, and a lone space joins the word after it.
    texts = [piece.decode(errors="replace").replace("\ufffd", "a") for piece in tokenizer.pieces]
    begins_with_letter = [bool(word_character.match(text)) for text in texts]
    ends_with_letter = [text == " " or bool(word_character.match(text[-1:])) for text in texts]
    begins_inside_character = [b"\x80" <= piece < b"\xc0" for piece in tokenizer.pieces]
    return np.array(begins_with_letter), np.array(ends_with_letter), np.array(begins_inside_character)


def byte_of_piece(name: str) -> bytes:
    """The byte that a byte-fallback piece such as `<0x41>` stands for."""
    return bytes.fromhex(name.removeprefix("<0x").removesuffix(">"))


def encode_around(
    texts: Sequence[str], awkward: re.Pattern[str], byte_ids: np.ndarray, encode: Callable[[list[str]], Iterable[Any]]
) -> list[np.ndarray]:
    """Encodes the texts with `encode`, but spells in bytes the characters that its library would refuse or misread.

    `awkward` captures one such character, and `byte_ids` has the token for each byte.
    """
    if not any(map(_may_be_awkward, texts)):
        return [np.asarray(ids, np.int32) for ids in encode(list(texts))]
    parts_by_text = [awkward.split(text) for text in texts]  # Plain stretches alternate with awkward characters.
    plain_stretches = []
    for parts in parts_by_text:
        plain_stretches += parts[::2]
    plain_ids = iter(encode(plain_stretches))

    ids_by_text = []
    for parts in parts_by_text:
        ids_by_part = []
        for index, part in enumerate(parts):
            if index % 2 == 0:
                ids_by_part.append(np.asarray(next(plain_ids), np.int32))
            else:
                ids_by_part.append(byte_ids[list(part.encode(errors="surrogatepass"))])
        ids_by_text.append(np.concatenate(ids_by_part))
    return ids_by_text


def _may_be_awkward(text: str) -> bool:
    """Whether the text has U+2581 or a lone surrogate. This is several times faster than a regular expression."""
    if text.isascii():
        return False
    try:
        text.encode("utf-16")
    except UnicodeError:  # Only a lone surrogate cannot be encoded.
        return True
    return "\u2581" in text
