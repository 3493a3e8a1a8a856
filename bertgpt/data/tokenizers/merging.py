"""Trains the kinds that `tokenizers` encodes: byte-level BPE, character BPE and WordPiece."""

import collections
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from bertgpt.data.tokenizers import wordpiece
from bertgpt.data.tokenizers.huggingface import INSIDE, with_specials
from bertgpt.data.tokenizers.sizes import Size
from bertgpt.data.tokenizers.tokenizer import ROLES

LONGEST_WORD = 256  # Characters. WordPiece takes a longer word for unknown, and neither kind learns from one.
_UNCOVERED_SHARE = 0.0005  # The alphabet must cover all but this share of the text's characters.
_REPEATS_PER_LINE = 1000

Merges = list[tuple[str, str]]
SplitWords = Callable[[str], list[str]]


def byte_level(passages: Iterable[str], size: Size, specials: Sequence[str]) -> tokenizers.Tokenizer:
    """Trains byte-level BPE, as in GPT-2: any text is a string of 256 base symbols."""
    pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    size.require_room(len(specials) + len(alphabet), "special tokens and bytes")
    learnt = _learn_bpe(passages, pre_tokenizer, alphabet, size, len(specials))
    vocabulary, merges = _build_vocabulary(learnt, alphabet, size, specials)
    return _assemble(models.BPE(vocabulary, merges), pre_tokenizer, decoders.ByteLevel(), specials)


def by_words(
    passages: list[str], kind: str, size: Size, specials: Sequence[str]
) -> tuple[tokenizers.Tokenizer, Merges]:
    """Trains WordPiece or character BPE.

    As in BERT, words end at whitespace, punctuation and Chinese characters, and `##` marks a word's later pieces.
    """
    normalizer = normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    pre_tokenizer = pre_tokenizers.BertPreTokenizer()

    def split_words(text: str) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(text))]

    all_words = _count_words(passages, split_words)
    alphabet = _choose_alphabet(all_words, split_words, size, len(specials))
    known = set(alphabet)
    words = {
        word: count for word, count in sorted(all_words.items()) if len(word) <= LONGEST_WORD and known.issuperset(word)
    }

    if kind == "wordpiece":
        vocabulary, merges = _build_vocabulary(wordpiece.merges(words, alphabet), alphabet, size, specials)
        model: Any = models.WordPiece(vocabulary, unk_token=ROLES["unknown"], max_input_chars_per_word=LONGEST_WORD)
    else:
        learnt = _learn_bpe(_as_text(words), pre_tokenizers.WhitespaceSplit(), alphabet, size, len(specials), INSIDE)
        vocabulary, merges = _build_vocabulary(learnt, alphabet, size, specials)
        model = models.BPE(vocabulary, merges, unk_token=ROLES["unknown"], continuing_subword_prefix=INSIDE)
    backend = _assemble(model, pre_tokenizer, decoders.WordPiece(), specials)
    backend.normalizer = normalizer
    return backend, merges


def _count_words(passages: list[str], split_words: SplitWords) -> collections.Counter[str]:
    """Counts the chunks between spaces first, so that `split_words` runs once for each distinct chunk."""
    chunks = collections.Counter[str]()
    for passage in passages:
        chunks.update(passage.split(" "))
    words = collections.Counter[str]()
    for chunk, count in chunks.items():
        is_one_word = chunk.isascii() and chunk.isalnum()
        chunk_words = [chunk] if is_one_word else split_words(chunk)
        for word in chunk_words:
            words[word] += count
    return words


def _choose_alphabet(words: collections.Counter[str], split_words: SplitWords, size: Size, reserved: int) -> list[str]:
    """The base symbols: the commonest characters, which must cover 99.95% of the text.

    Rarer ones may take half of the room that is left. `reserved` is the number of special tokens.
    """
    characters = collections.Counter[str]()
    for word, count in words.items():
        for character in word:
            characters[character] += count
    total = characters.total()

    alphabet: list[str] = []
    uncovered = total
    required_size = reserved
    for character, count in sorted(characters.items(), key=lambda item: (-item[1], item[0])):
        symbols = [character]
        can_continue_word = len(split_words("a" + character)) == 1
        if can_continue_word:
            symbols.append(INSIDE + character)
        if uncovered > _UNCOVERED_SHARE * total:
            required_size += len(symbols)
        allowed_size = max(required_size, (required_size + size.vocab_size) // 2)
        if size.merges is None and reserved + len(alphabet) + len(symbols) > allowed_size:
            break
        alphabet += symbols
        uncovered -= count
    size.require_room(max(required_size, reserved + 1), "special tokens and this text's alphabet")
    return sorted(alphabet, key=lambda symbol: (len(symbol), symbol))


def _as_text(words: dict[str, int]) -> Iterator[str]:
    """Lines in which each word appears as often as it was counted. The library's trainer takes only text."""
    for word, count in words.items():
        for written in range(0, count, _REPEATS_PER_LINE):
            yield f"{word} " * min(_REPEATS_PER_LINE, count - written)


def _learn_bpe(
    texts: Iterable[str], pre_tokenizer: Any, alphabet: list[str], size: Size, reserved: int, prefix: str = ""
) -> Merges:
    """The merges of the commonest pair, in order. `prefix` marks a piece that continues a word."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizer
    pieces = size.pieces(reserved + len(alphabet)) - reserved
    options: dict[str, Any] = {"continuing_subword_prefix": prefix} if prefix else {}
    # Ties go to the lower ids. Given as special tokens, the base symbols get theirs in this order and not a hash's.
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=pieces, special_tokens=alphabet, show_progress=False, **options)
    learner.train_from_iterator(texts, trainer)
    return [(left, right) for left, right in json.loads(learner.to_str())["model"]["merges"]]


def _build_vocabulary(
    learnt: Iterable[tuple[str, str]], alphabet: list[str], size: Size, specials: Sequence[str]
) -> tuple[dict[str, int], Merges]:
    """The ids of all the pieces, and as many of the merges as `size` allows."""
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys([*specials, *alphabet]))}
    prefix = INSIDE if any(symbol.startswith(INSIDE) for symbol in alphabet) else ""
    merges: Merges = []
    for left, right in learnt:
        if size.is_reached(len(vocabulary), len(merges)):
            break
        merges.append((left, right))
        vocabulary.setdefault(left + right.removeprefix(prefix), len(vocabulary))
    size.require_reached(len(vocabulary), len(merges))
    return vocabulary, merges


def _assemble(model: Any, pre_tokenizer: Any, decoder: Any, specials: Sequence[str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    backend.decoder = decoder
    return with_specials(backend, specials)
