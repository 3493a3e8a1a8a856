"""SentencePiece's unigram and BPE, set up so that any string survives encoding and decoding."""

import functools
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import sentencepiece

from bertgpt.data.tokenizers import converting, modelfile
from bertgpt.data.tokenizers.sizes import Size
from bertgpt.data.tokenizers.tokenizer import (
    GAPS,
    ROLES,
    SENTINELS,
    SPECIALS,
    Special,
    Tokenizer,
    byte_of_piece,
    encode_around,
)

FILE = "sentencepiece.model"

# SentencePiece would read U+2581 as a space and refuses lone surrogates, so these are spelt in bytes.
_AS_BYTES = re.compile("([\u2581\ud800-\udfff])")
_BASE_PIECES = "special tokens, bytes and this text's alphabet"
_DEFAULT_SENTENCE_BYTES = 4192  # The library's limit.
# "000" scores the same as 0+00 and as 00+0, so rounding errors would choose, and differently in each library.
# Sums of multiples of 1/32 are exact.
_SCORE_STEPS = 32


class SentencePiece(Tokenizer):
    """A lossless model with our special tokens, which the SentencePiece library runs."""

    lossless = True

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._proto = modelfile.parse(model)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.kind = converting.kind(self._proto)
        to_id = self._processor.piece_to_id
        ids = {role: to_id(name) for role, name in ROLES.items()}
        self.special = Special(**ids, sentinels=tuple(to_id(SENTINELS)))
        self._byte_ids = np.array(to_id([f"<0x{byte:02X}>" for byte in range(256)]), np.int32)
        self.pieces = [self._text_of(token) for token in range(len(self._processor))]

    def _text_of(self, token: int) -> bytes:
        if self._processor.is_control(token) or self._processor.is_unknown(token):
            return b""
        if self._processor.is_byte(token):
            return byte_of_piece(self.spelling(token))
        return self.spelling(token).replace(converting.SPACE, " ").encode()

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        encode = functools.partial(self._processor.encode, return_type="numpy")
        return encode_around(texts, _AS_BYTES, self._byte_ids, encode)

    @functools.cached_property
    def _special_spellings(self) -> re.Pattern[str]:
        """Matches a special token. Group 1 is a mask or a sentinel, which takes the space before it; 2 is any other."""
        names = {self.spelling(token) for token in range(self.vocab_size) if self._processor.is_control(token)}
        others = sorted(names - set(GAPS), key=len, reverse=True)
        return re.compile(f" ?({_any_of(GAPS)})|({_any_of(others)})")

    def encode_prompt(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._special_spellings.split(text)):
            if not part:
                continue
            is_plain_text = index % 3 == 0  # After each stretch of text, `split` gives the pattern's two groups.
            ids += self.encode(part) if is_plain_text else self._processor.piece_to_id([part])
        return ids

    def as_json(self) -> str:
        return converting.convert(self._proto).to_str()

    def merges(self) -> list[tuple[str, str]] | None:
        return converting.merges(self._proto) if self.kind == "sp-bpe" else None

    def spelling(self, token: int) -> str:
        return self._processor.id_to_piece(int(token))

    def files(self) -> dict[str, bytes]:
        return {FILE: self._model}


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, names))


def is_ours(model: bytes) -> bool:
    """Whether a `.model` file is one that the `SentencePiece` class can run as it is."""
    proto = modelfile.parse(model)
    return converting.is_lossless(proto) and set(SPECIALS) <= {piece.piece for piece in proto.pieces}


def train(passages: list[str], kind: str, size: Size, more_specials: Sequence[str]) -> SentencePiece:
    """Trains a "unigram" or "sp-bpe" tokenizer."""
    passages = [_AS_BYTES.sub(" ", passage) for passage in passages]
    reserved = len(SPECIALS) + len(more_specials) + 256
    # Which characters it will keep is not known beforehand, so for a count of merges it learns a few too many.
    characters = len(set("".join(passages)))
    pieces = max(reserved + 1, size.pieces(reserved + characters))
    try:
        model = _run_trainer(passages, kind, pieces, more_specials, exact_size=size.merges is None)
    except RuntimeError as error:
        if most := re.search(r"Vocabulary size too high.*<= (\d+)", str(error)):
            size.require_reached(int(most[1]), 0)
        if least := re.search(r"smaller than required_chars. \d+ vs (\d+)", str(error)):
            size.require_room(int(least[1]), _BASE_PIECES)
        raise
    size.require_room(pieces, _BASE_PIECES)

    proto = modelfile.parse(model)
    if size.merges is not None:
        _drop_extra_merges(proto, size)
    for piece in proto.pieces:
        piece.score = round(piece.score * _SCORE_STEPS) / _SCORE_STEPS
    return SentencePiece(proto.SerializeToString())


def _run_trainer(passages: list[str], kind: str, pieces: int, more_specials: Sequence[str], exact_size: bool) -> bytes:
    model = io.BytesIO()
    longest_bytes = 4 * max(map(len, passages))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passages),
        model_writer=model,
        model_type=kind.removeprefix("sp-"),
        vocab_size=pieces,
        hard_vocab_limit=exact_size,
        # It is lossless only with all four of these.
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        bos_id=0,  # In the order of SPECIALS.
        pad_id=1,
        eos_id=2,
        unk_id=3,
        control_symbols=[*SPECIALS[4:], *more_specials],  # Unlike user symbols, text cannot produce these.
        max_sentence_length=max(longest_bytes, _DEFAULT_SENTENCE_BYTES),  # Longer ones are dropped in silence.
        num_threads=8,  # The result depends on this, so it does not follow the machine.
        minloglevel=2,
    )
    return model.getvalue()


def _drop_extra_merges(proto: Any, size: Size) -> None:
    merged = [
        index for index, piece in enumerate(proto.pieces) if piece.type == modelfile.NORMAL and len(piece.piece) > 1
    ]
    size.require_reached(len(proto.pieces), len(merged))
    for index in reversed(merged[size.merges :]):
        del proto.pieces[index]
