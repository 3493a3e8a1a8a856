"""Tokenizers in the `tokenizer.json` format of the `tokenizers` library."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers

from bertgpt.data.tokenizers.tokenizer import GAPS, SENTINELS, Special, Tokenizer, byte_of_piece, encode_around
from bertgpt.utils import console
from bertgpt.utils.errors import require

FILE = "tokenizer.json"
ROLES = "roles.json"
MERGES = "merges.json"
INSIDE = "##"  # Marks a piece that continues a word.
_LARGEST_VOCABULARY = 2**22
_SURROGATE = re.compile("([\ud800-\udfff])")  # The library refuses a lone one.
_APPENDED = {"start": ["<|start|>"], "mask": ["<mask>"], "sentinels": SENTINELS}  # For a task that needs them.


def _byte_level_alphabet() -> list[str]:
    """The character for each byte in byte-level BPE: a printable byte is itself, and the others count from U+0100."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]


_BYTE_CHARACTERS = _byte_level_alphabet()
_BYTE_OF_CHARACTER = {character: byte for byte, character in enumerate(_BYTE_CHARACTERS)}


def with_specials(backend: tokenizers.Tokenizer, names: Sequence[str]) -> tokenizers.Tokenizer:
    """Marks these tokens as special in `backend`, and returns it."""
    backend.add_special_tokens([tokenizers.AddedToken(name, lstrip=name in GAPS, normalized=False) for name in names])
    return backend


class HuggingFace(Tokenizer):
    """A tokenizer that the `tokenizers` library runs."""

    def __init__(self, definition: str, roles: dict[str, str], merges: Sequence[Sequence[str]] = ()) -> None:
        """`definition` is the text of a `tokenizer.json`.

        `roles` spells the special tokens that it has: "start" (BOS), "end" (EOS), "separator", "pad" and "mask".
        `merges` are a WordPiece vocabulary's, for which the format has no place.
        """
        self._definition = definition
        self._roles = roles
        self._merges = merges
        spec = json.loads(definition) | {"truncation": None, "padding": None}
        self._backend: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._backend.add_special_tokens([name for name in roles.values() if name not in self._special_names()])
        self._plain_text_backend = _for_plain_text(json.loads(self._backend.to_str()), self._special_names())

        self.special = self._special_ids(spec)
        self.pieces = self._piece_bytes(spec)
        self.kind = _kind(spec)
        byte_ids = map(self._backend.token_to_id, _BYTE_CHARACTERS)
        self._byte_ids = np.array([-1 if token is None else token for token in byte_ids], np.int32)
        has_every_byte = bool(self._byte_ids.min() >= 0)
        self.lossless = self.kind == "byte-bpe" and _changes_nothing(spec) and has_every_byte

    def _special_names(self) -> set[str]:
        return {token.content for token in self._backend.get_added_tokens_decoder().values() if token.special}

    def _special_ids(self, spec: dict[str, Any]) -> Special:
        """The end token stands in for a missing pad, start or separator token."""
        ids = {role: self._backend.token_to_id(name) for role, name in self._roles.items()}
        end = next((ids[role] for role in ("end", "separator", "pad") if role in ids), 0)
        sentinels = tuple(map(self._backend.token_to_id, SENTINELS))
        return Special(
            pad=ids.get("pad", end),
            start=ids.get("start", end),
            end=end,
            separator=ids.get("separator", end),
            mask=ids.get("mask", -1),
            sentinels=() if None in sentinels else sentinels,
            unknown=_unknown_id(spec["model"]),
        )

    def _piece_bytes(self, spec: dict[str, Any]) -> list[bytes]:
        size = max(self._backend.get_vocab().values()) + 1
        require(size <= _LARGEST_VOCABULARY, f"a tokenizer's ids must be below {_LARGEST_VOCABULARY:,}")
        special_names = self._special_names()
        decoder = json.dumps(spec["decoder"])
        names = (self._backend.id_to_token(token) or "" for token in range(size))
        return [b"" if name in special_names else _text_of_piece(name, decoder) for name in names]

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        def encode(texts: list[str]) -> Iterable[list[int]]:
            encodings = self._plain_text_backend.encode_batch_fast(texts, add_special_tokens=False)
            return (encoding.ids for encoding in encodings)

        if not self.lossless:
            texts = [well_formed(text) for text in texts]
        return encode_around(texts, _SURROGATE, self._byte_ids, encode)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        if self.lossless:
            return super().encode_with_offsets(text)
        encoding = self._plain_text_backend.encode(well_formed(text), add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def encode_prompt(self, text: str) -> list[int]:
        return self._backend.encode(well_formed(text), add_special_tokens=False).ids

    def decode(self, ids: Iterable[int], specials: bool = False) -> str:
        if self.lossless:  # A model's embedding table may be longer than the vocabulary.
            return super().decode((token for token in ids if token < self.vocab_size), specials)
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=not specials)

    def spelling(self, token: int) -> str:
        return self._backend.id_to_token(int(token))

    def files(self) -> dict[str, bytes]:
        files = {FILE: self._definition.encode(), ROLES: json.dumps(self._roles, sort_keys=True).encode()}
        if self._merges:
            files[MERGES] = json.dumps(self._merges).encode()
        return files

    def merges(self) -> list[tuple[str, str]] | None:
        model = json.loads(self._backend.to_str())["model"]
        if "merges" not in model:
            return [(left, right) for left, right in self._merges] or None
        prefix = model["continuing_subword_prefix"] or ""  # The right side always continues a word.
        return [(left, right.removeprefix(prefix)) for left, right in model["merges"]]

    def as_json(self) -> str:
        return self._backend.to_str()

    def surroundings(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the file's own special-token template puts before and after a text."""
        encoding = self._backend.encode("a")
        text_places = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        prefix = encoding.ids[: text_places[0]]
        suffix = encoding.ids[text_places[-1] + 1 :]
        return tuple(prefix), tuple(suffix)

    def between(self, prefix: tuple[int, ...], suffix: tuple[int, ...]) -> tuple[int, ...]:
        if self.surroundings() != (prefix, suffix):
            return suffix
        text_length = len(self.encode("a"))
        pair_ids = self._backend.encode("a", "a").ids
        first_text_end = len(prefix) + text_length
        second_text_start = len(pair_ids) - len(suffix) - text_length
        return tuple(pair_ids[first_text_end:second_text_start])

    def having(self, needs: Sequence[str]) -> Tokenizer:
        special = self.special
        lacks = {"start": special.start == special.end, "mask": special.mask < 0, "sentinels": not special.sentinels}
        missing = {need: _APPENDED[need] for need in needs if lacks[need]}
        if not missing:
            return self
        extended = tokenizers.Tokenizer.from_str(self.as_json())
        roles = dict(self._roles)
        for need, names in missing.items():
            is_gap = need != "start"  # A mask or a sentinel includes the space before it.
            extended.add_special_tokens([tokenizers.AddedToken(name, lstrip=is_gap) for name in names])
            if need != "sentinels":
                roles[need] = names[0]
        count = sum(map(len, missing.values()))
        console.say(f"Appended {count} special token(s) that the task needs to the tokenizer.")
        return HuggingFace(extended.to_str(), roles, self._merges)


def _kind(spec: dict[str, Any]) -> str:
    if "merges" not in spec["model"]:
        return "unigram" if isinstance(spec["model"]["vocab"], list) else "wordpiece"
    decoder = json.dumps(spec["decoder"])
    if "ByteLevel" in decoder:
        return "byte-bpe"
    return "sp-bpe" if "ByteFallback" in decoder else "bpe"


def _unknown_id(model: dict[str, Any]) -> int:
    """The unknown token's id, or -1 if there is none."""
    is_unigram = isinstance(model["vocab"], list)
    token = model.get("unk_id") if is_unigram else model["vocab"].get(model.get("unk_token"))
    return -1 if token is None else token


def _changes_nothing(spec: dict[str, Any]) -> bool:
    """Whether every byte of a text reaches the model, and no other."""
    pre_tokenizer = spec["pre_tokenizer"] or {}
    only_splits = pre_tokenizer.get("type") == "ByteLevel" and not pre_tokenizer["add_prefix_space"]
    return only_splits and not spec["normalizer"] and all(token["special"] for token in spec["added_tokens"])


def _for_plain_text(spec: dict[str, Any], special_names: set[str]) -> tokenizers.Tokenizer:
    """A copy of the tokenizer under which text that spells a special token stays text."""
    if spec["model"]["type"] == "Unigram":  # It would find them among its ordinary pieces too, so they are renamed.
        pieces = spec["model"]["vocab"]
        spec["model"]["vocab"] = [[f"\uffff{name}" if name in special_names else name, score] for name, score in pieces]
        spec["added_tokens"] = [
            token for token in spec["added_tokens"] if not token["special"] or token["id"] >= len(pieces)
        ]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    tokenizer.encode_special_tokens = True
    return tokenizer


def _text_of_piece(name: str, decoder: str) -> bytes:
    """The UTF-8 text that a vocabulary entry stands for. `decoder` is the JSON of the tokenizer's decoder."""
    if "ByteLevel" in decoder and all(character in _BYTE_OF_CHARACTER for character in name):
        return bytes(_BYTE_OF_CHARACTER[character] for character in name)
    if "WordPiece" in decoder:
        continues_word = name.startswith(INSIDE) and name != INSIDE
        text = name.removeprefix(INSIDE) if continues_word else f" {name}"
        return text.encode()
    if "ByteFallback" in decoder and re.fullmatch("<0x[0-9A-F]{2}>", name):
        return byte_of_piece(name)
    if "\\u2581" in decoder:
        name = name.replace("\u2581", " ")
    return name.encode()


def well_formed(text: str) -> str:
    """The text with U+FFFD for each lone surrogate, which the library refuses."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
