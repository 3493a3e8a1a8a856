"""Tokenizers in the `tokenizer.json` format of the `tokenizers` library."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers

from bertgpt.data.tokenizers.tokenizer import GAPS, SENTINELS, Special, Tokenizer, encode_around
from bertgpt.utils import console
from bertgpt.utils.errors import require

FILE, ROLES, MERGES = "tokenizer.json", "roles.json", "merges.json"
INSIDE = "##"  # Marks a piece that continues a word.
_SURROGATE = re.compile("([\ud800-\udfff])")  # The library refuses a lone one.

# Byte-level BPE spells printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def with_specials(backend: tokenizers.Tokenizer, names: Sequence[str]) -> tokenizers.Tokenizer:
    backend.add_special_tokens([tokenizers.AddedToken(name, lstrip=name in GAPS, normalized=False) for name in names])
    return backend


class HuggingFace(Tokenizer):
    def __init__(self, definition: str, roles: dict[str, str], merges: Sequence[Sequence[str]] = ()) -> None:
        """`roles` spells the special tokens that it has: "start", "end", "separator", "pad" and "mask".

        `merges` are a WordPiece vocabulary's, for which the format has no place.
        """
        self._definition, self._roles, self._merges = definition, roles, merges
        spec = json.loads(definition) | {"truncation": None, "padding": None}
        self._prompts: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._prompts.add_special_tokens([name for name in roles.values() if name not in self._specials()])
        self._texts = _for_plain_text(json.loads(self._prompts.to_str()), self._specials())

        find: Any = self._prompts.token_to_id
        ids = {role: find(name) for role, name in roles.items()}
        end = ids.get("end", ids.get("separator", ids.get("pad", 0)))
        sentinels = tuple(map(find, SENTINELS)) if None not in map(find, SENTINELS) else ()
        pad, start, separator = (ids.get(role, end) for role in ("pad", "start", "separator"))
        self.special = Special(pad, start, end, separator, ids.get("mask", -1), sentinels, _unknown(spec["model"]))

        size, specials, decoder = (
            max(self._prompts.get_vocab().values()) + 1,
            self._specials(),
            json.dumps(spec["decoder"]),
        )
        require(size <= 2**22, f"a tokenizer's ids must be below {2**22:,}")
        names = (self._prompts.id_to_token(token) or "" for token in range(size))
        self.pieces = [b"" if name in specials else _text(name, decoder) for name in names]
        self.kind = _kind(spec)
        self._byte_ids = np.array(
            [-1 if find(name) is None else find(name) for name in sorted(_BYTES, key=_BYTES.__getitem__)], np.int32
        )
        self.lossless = self.kind == "byte-bpe" and _changes_nothing(spec) and bool(self._byte_ids.min() >= 0)

    def _specials(self) -> set[str]:
        return {token.content for token in self._prompts.get_added_tokens_decoder().values() if token.special}

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        def encode(texts: list[str]) -> Iterable[list[int]]:
            return (encoding.ids for encoding in self._texts.encode_batch_fast(texts, add_special_tokens=False))

        return encode_around(
            texts if self.lossless else list(map(well_formed, texts)), _SURROGATE, self._byte_ids, encode
        )

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        if self.lossless:
            return super().encode_with_offsets(text)
        encoding = self._texts.encode(well_formed(text), add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def encode_prompt(self, text: str) -> list[int]:
        return self._prompts.encode(well_formed(text), add_special_tokens=False).ids

    def decode(self, ids: Iterable[int], specials: bool = False) -> str:
        if self.lossless:  # A model's table may be longer than the vocabulary.
            return super().decode((token for token in ids if token < self.vocab_size), specials)
        return self._prompts.decode([int(token) for token in ids], skip_special_tokens=not specials)

    def spelling(self, token: int) -> str:
        return self._prompts.id_to_token(int(token))

    def files(self) -> dict[str, bytes]:
        files = {FILE: self._definition.encode(), ROLES: json.dumps(self._roles, sort_keys=True).encode()}
        return files | ({MERGES: json.dumps(self._merges).encode()} if self._merges else {})

    def merges(self) -> list[tuple[str, str]] | None:
        model = json.loads(self._prompts.to_str())["model"]
        if "merges" not in model:
            return [(left, right) for left, right in self._merges] or None
        inside = model["continuing_subword_prefix"] or ""  # The right side always continues a word.
        return [(left, right.removeprefix(inside)) for left, right in model["merges"]]

    def as_json(self) -> str:
        return self._prompts.to_str()

    def surroundings(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the file's own template puts before and after a text."""
        encoding = self._prompts.encode("a")
        text = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return tuple(encoding.ids[: text[0]]), tuple(encoding.ids[text[-1] + 1 :])

    def between(self, prefix: tuple[int, ...], suffix: tuple[int, ...]) -> tuple[int, ...]:
        if self.surroundings() != (prefix, suffix):
            return suffix
        size = len(self.encode("a"))
        ids = self._prompts.encode("a", "a").ids
        return tuple(ids[len(prefix) + size : len(ids) - size - len(suffix)])

    def having(self, needs: Sequence[str]) -> Tokenizer:
        special = self.special
        lacks = {"start": special.start == special.end, "mask": special.mask < 0, "sentinels": not special.sentinels}
        spellings = {"start": ["<|start|>"], "mask": ["<mask>"], "sentinels": SENTINELS}
        if not (added := {need: spellings[need] for need in needs if lacks[need]}):
            return self
        extended = tokenizers.Tokenizer.from_str(self.as_json())
        for need, names in added.items():  # A gap includes the space before it.
            extended.add_special_tokens([tokenizers.AddedToken(name, lstrip=need != "start") for name in names])
        console.say(f"Appended {sum(map(len, added.values()))} special token(s) that the task needs to the tokenizer.")
        roles = self._roles | {need: names[0] for need, names in added.items() if need != "sentinels"}
        return HuggingFace(extended.to_str(), roles, self._merges)


def _kind(spec: dict[str, Any]) -> str:
    if "merges" not in spec["model"]:
        return "unigram" if isinstance(spec["model"]["vocab"], list) else "wordpiece"
    if "ByteLevel" in json.dumps(spec["decoder"]):
        return "byte-bpe"
    return "sp-bpe" if "ByteFallback" in json.dumps(spec["decoder"]) else "bpe"


def _unknown(model: dict[str, Any]) -> int:
    found = model.get("unk_id") if isinstance(model["vocab"], list) else model["vocab"].get(model.get("unk_token"))
    return -1 if found is None else found


def _changes_nothing(spec: dict[str, Any]) -> bool:
    """Whether every byte of a text reaches the model."""
    splitter = spec["pre_tokenizer"] or {}
    plain = splitter.get("type") == "ByteLevel" and not splitter["add_prefix_space"]
    return plain and not spec["normalizer"] and all(token["special"] for token in spec["added_tokens"])


def _for_plain_text(spec: dict[str, Any], specials: set[str]) -> tokenizers.Tokenizer:
    """A copy under which text that spells a special token stays text."""
    if spec["model"]["type"] == "Unigram":  # It would find them among its ordinary pieces too.
        pieces = spec["model"]["vocab"]
        spec["model"]["vocab"] = [["\uffff" * (name in specials) + name, score] for name, score in pieces]
        spec["added_tokens"] = [
            token for token in spec["added_tokens"] if not token["special"] or token["id"] >= len(pieces)
        ]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    tokenizer.encode_special_tokens = True
    return tokenizer


def _text(name: str, decoder: str) -> bytes:
    if "ByteLevel" in decoder and all(character in _BYTES for character in name):
        return bytes(_BYTES[character] for character in name)
    if "WordPiece" in decoder:
        return (name[2:] if name.startswith(INSIDE) and name[2:] else f" {name}").encode()
    if "ByteFallback" in decoder and re.fullmatch("<0x[0-9A-F]{2}>", name):
        return bytes.fromhex(name[3:5])
    return (name.replace("\u2581", " ") if "\\u2581" in decoder else name).encode()


def well_formed(text: str) -> str:
    """The library refuses lone surrogates."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
