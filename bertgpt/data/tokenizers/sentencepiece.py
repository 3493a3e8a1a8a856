"""SentencePiece's unigram and BPE, set up so that any string survives encoding and decoding."""

import functools
import io
import re
from collections.abc import Sequence

import numpy as np
import sentencepiece

from bertgpt.data.tokenizers import converting, modelfile, sizes
from bertgpt.data.tokenizers.tokenizer import GAPS, ROLES, SENTINELS, SPECIALS, Special, Tokenizer, encode_around

FILE = "sentencepiece.model"

# SentencePiece would read U+2581 as a space and refuses lone surrogates, so these are spelt in bytes.
_AS_BYTES = re.compile("([\u2581\ud800-\udfff])")


class SentencePiece(Tokenizer):
    lossless = True

    def __init__(self, model: bytes) -> None:
        self._model, self._proto = model, modelfile.parse(model)
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.kind = converting.kind(self._proto)
        ids = {role: processor.piece_to_id(name) for role, name in ROLES.items()}
        self.special = Special(**ids, sentinels=tuple(processor.piece_to_id(SENTINELS)))
        self._byte_ids = np.array(processor.piece_to_id([f"<0x{byte:02X}>" for byte in range(256)]), np.int32)
        self.pieces = [self._text(token) for token in range(len(processor))]

    def _text(self, token: int) -> bytes:
        if self._processor.is_control(token) or self._processor.is_unknown(token):
            return b""
        if self._processor.is_byte(token):
            return bytes.fromhex(self.spelling(token)[3:5])
        return self.spelling(token).replace("\u2581", " ").encode()

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        encode = functools.partial(self._processor.encode, return_type="numpy")
        return encode_around(texts, _AS_BYTES, self._byte_ids, encode)

    @functools.cached_property
    def _spelt(self) -> re.Pattern[str]:
        names = [self.spelling(token) for token in range(self.vocab_size) if self._processor.is_control(token)]
        others = sorted(set(names) - set(GAPS), key=len, reverse=True)
        return re.compile(" ?({})|({})".format(*("|".join(map(re.escape, group)) for group in (GAPS, others))))

    def encode_prompt(self, text: str) -> list[int]:
        parts = self._spelt.split(text)
        encoded = (
            self._processor.piece_to_id([part]) if n % 3 else self.encode(part) for n, part in enumerate(parts) if part
        )
        return [token for ids in encoded for token in ids]

    def as_json(self) -> str:
        return converting.convert(self._proto).to_str()

    def merges(self) -> list[tuple[str, str]] | None:
        return converting.merges(self._proto) if self.kind == "sp-bpe" else None

    def spelling(self, token: int) -> str:
        return self._processor.id_to_piece(int(token))

    def files(self) -> dict[str, bytes]:
        return {FILE: self._model}


def is_ours(model: bytes) -> bool:
    proto = modelfile.parse(model)
    return converting.is_lossless(proto) and set(SPECIALS) <= {piece.piece for piece in proto.pieces}


def train(passages: list[str], kind: str, size: sizes.Size, more_specials: Sequence[str]) -> SentencePiece:
    passages, reserved = [_AS_BYTES.sub(" ", passage) for passage in passages], len(SPECIALS) + len(more_specials) + 256
    # Which characters it will keep is not known beforehand, so for a count of merges it learns a few too many.
    pieces = max(reserved + 1, size.pieces(reserved + len(set("".join(passages)))))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(passages),
            model_writer=model,
            model_type=kind.removeprefix("sp-"),
            vocab_size=pieces,
            hard_vocab_limit=size.merges is None,
            # Lossless only with all four.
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
            max_sentence_length=max(4 * max(map(len, passages)), 4192),  # Longer ones are dropped in silence.
            num_threads=8,  # The result depends on this, so it does not follow the machine.
            minloglevel=2,
        )
    except RuntimeError as error:
        if most := re.search(r"Vocabulary size too high.*<= (\d+)", str(error)):
            size.require_reached(int(most[1]), 0)
        if least := re.search(r"smaller than required_chars. \d+ vs (\d+)", str(error)):
            size.require_room(int(least[1]), "special tokens, bytes and this text's alphabet")
        raise
    size.require_room(pieces, "special tokens, bytes and this text's alphabet")
    proto = modelfile.parse(model.getvalue())
    merged = [
        index for index, piece in enumerate(proto.pieces) if piece.type == modelfile.NORMAL and len(piece.piece) > 1
    ]
    if size.merges is not None:
        size.require_reached(len(proto.pieces), len(merged))
        for index in reversed(merged[size.merges :]):
            del proto.pieces[index]
    # "000" scores the same as 0+00 and as 00+0, so rounding errors would choose, and differently in each library.
    # Sums of multiples of 1/32 are exact.
    for piece in proto.pieces:
        piece.score = round(piece.score * 32) / 32
    return SentencePiece(proto.SerializeToString())
