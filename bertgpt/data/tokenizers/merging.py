"""Trains the kinds that `tokenizers` encodes: byte-level BPE, character BPE and WordPiece."""

import collections
import json
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from bertgpt.data.tokenizers import wordpiece
from bertgpt.data.tokenizers.huggingface import INSIDE, with_specials
from bertgpt.data.tokenizers.sizes import Size
from bertgpt.data.tokenizers.tokenizer import ROLES

LONGEST_WORD = 256  # Characters. WordPiece takes a longer word for unknown, and neither kind learns from one.
Merges = list[tuple[str, str]]


def byte_level(passages: Iterable[str], size: Size, specials: Sequence[str]) -> tokenizers.Tokenizer:
    """As in GPT-2: any text is a string of 256 base symbols."""
    splitter, alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False), sorted(pre_tokenizers.ByteLevel.alphabet())
    size.require_room(len(specials) + len(alphabet), "special tokens and bytes")
    vocabulary, merges = _take(
        _by_frequency(passages, splitter, alphabet, size, len(specials)), alphabet, size, specials
    )
    return _assemble(models.BPE(vocabulary, merges), splitter, decoders.ByteLevel(), specials)


def by_words(
    passages: list[str], kind: str, size: Size, specials: Sequence[str]
) -> tuple[tokenizers.Tokenizer, Merges]:
    """As in BERT: words end at whitespace, punctuation and Chinese characters, and `##` marks a word's later pieces."""
    cleaner, splitter = (
        normalizers.BertNormalizer(lowercase=False, strip_accents=False),
        pre_tokenizers.BertPreTokenizer(),
    )

    def split(text: str) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(cleaner.normalize_str(text))]

    words, characters = collections.Counter[str](), collections.Counter[str]()
    for chunk, count in collections.Counter(chunk for passage in passages for chunk in passage.split(" ")).items():
        for word in [chunk] if chunk.isascii() and chunk.isalnum() else split(chunk):
            words[word] += count
    for word, count in words.items():
        for character in word:
            characters[character] += count

    # The commonest characters, which must cover 99.95% of the text. Rarer ones may take half of what room is left.
    alphabet, left = list[str](), characters.total()
    needed = len(specials)
    for character, count in sorted(characters.items(), key=lambda item: (-item[1], item[0])):
        forms = [character, INSIDE + character] if len(split("a" + character)) == 1 else [character]
        needed += len(forms) * (left > 0.0005 * characters.total())
        if size.merges is None and len(specials) + len(alphabet) + len(forms) > max(
            needed, (needed + size.vocab_size) // 2
        ):
            break
        alphabet, left = alphabet + forms, left - count
    size.require_room(max(needed, len(specials) + 1), "special tokens and this text's alphabet")
    alphabet.sort(key=lambda piece: (len(piece), piece))
    known = set(alphabet)
    usable = {
        word: count for word, count in sorted(words.items()) if len(word) <= LONGEST_WORD and known.issuperset(word)
    }

    if kind == "wordpiece":
        vocabulary, merges = _take(wordpiece.merges(usable, alphabet), alphabet, size, specials)
        model: Any = models.WordPiece(vocabulary, unk_token=ROLES["unknown"], max_input_chars_per_word=LONGEST_WORD)
    else:
        spaced = (
            f"{word} " * min(1000, count - done) for word, count in usable.items() for done in range(0, count, 1000)
        )
        learnt = _by_frequency(spaced, pre_tokenizers.WhitespaceSplit(), alphabet, size, len(specials), INSIDE)
        vocabulary, merges = _take(learnt, alphabet, size, specials)
        model = models.BPE(vocabulary, merges, unk_token=ROLES["unknown"], continuing_subword_prefix=INSIDE)
    backend = _assemble(model, splitter, decoders.WordPiece(), specials)
    backend.normalizer = cleaner
    return backend, merges


def _by_frequency(
    texts: Iterable[str], splitter: Any, alphabet: list[str], size: Size, reserved: int, inside: str = ""
) -> Merges:
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = splitter
    # Ties go to the lower ids. Given as special tokens, the base symbols get theirs in this order and not a hash's.
    pieces = size.pieces(reserved + len(alphabet)) - reserved
    options: dict[str, Any] = {"continuing_subword_prefix": inside} if inside else {}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=pieces, special_tokens=alphabet, show_progress=False, **options)
    learner.train_from_iterator(texts, trainer)
    return [(left, right) for left, right in json.loads(learner.to_str())["model"]["merges"]]


def _take(
    learnt: Iterable[tuple[str, str]], alphabet: list[str], size: Size, specials: Sequence[str]
) -> tuple[dict[str, int], Merges]:
    """As many merges as `size` allows, and the ids of all the pieces."""
    vocabulary, merges = {piece: index for index, piece in enumerate(dict.fromkeys([*specials, *alphabet]))}, Merges()
    marked = any(piece.startswith(INSIDE) for piece in alphabet)
    for left, right in learnt:
        if len(vocabulary) >= size.vocab_size if size.merges is None else len(merges) >= size.merges:
            break
        merges.append((left, right))
        vocabulary.setdefault(left + right.removeprefix(INSIDE * marked), len(vocabulary))
    size.require_reached(len(vocabulary), len(merges))
    return vocabulary, merges


def _assemble(model: Any, splitter: Any, decoder: Any, specials: Sequence[str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = splitter, decoder
    return with_specials(backend, specials)
