"""SentencePiece, set up so that any string survives encoding and decoding."""

import io
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2

from bertgpt.errors import UserError, require
from bertgpt.tokenizers.tokenizer import SENTINELS, Special, Tokenizer

FILE = "sentencepiece.model"
RESERVED = 6 + len(SENTINELS) + 256  # Pad, unknown, start, end, separator and mask; sentinels; bytes.

# SentencePiece would read U+2581 as a space and refuses lone surrogates, so these are spelt in bytes.
_AS_BYTES = re.compile("([\u2581\ud800-\udfff])")
_SPELT = re.compile(
    r" ?(<mask>|<extra_id_(?:0|[1-9]\d?)>)|(<s>|</s>|<sep>|<pad>)"
)  # A gap includes the space before it.


class SentencePiece(Tokenizer):
    kind = "unigram"
    lossless = True

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        pad, start, end, separator, mask = processor.piece_to_id(["<pad>", "<s>", "</s>", "<sep>", "<mask>"])
        self.special = Special(pad, start, end, separator, mask, tuple(processor.piece_to_id(SENTINELS)))
        self._byte_ids = np.array(processor.piece_to_id([f"<0x{byte:02X}>" for byte in range(256)]), np.int32)
        self.pieces = [self._text(token) for token in range(len(processor))]

    def _text(self, token: int) -> bytes:
        if self._processor.is_control(token) or self._processor.is_unknown(token):
            return b""
        if self._processor.is_byte(token):
            return bytes.fromhex(self.spelling(token)[3:5])
        return self.spelling(token).replace("\u2581", " ").encode()

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        split = [_AS_BYTES.split(text) for text in texts]
        plain = iter(self._processor.encode([part for parts in split for part in parts[::2]], return_type="numpy"))

        def ids(index: int, part: str) -> np.ndarray:
            return self._byte_ids[list(part.encode(errors="surrogatepass"))] if index % 2 else next(plain)

        return [np.concatenate([ids(*part) for part in enumerate(parts)], dtype=np.int32) for parts in split]

    def encode_prompt(self, text: str) -> list[int]:
        parts = _SPELT.split(text)
        encoded = (
            self._processor.piece_to_id([part]) if n % 3 else self.encode(part) for n, part in enumerate(parts) if part
        )
        return [token for ids in encoded for token in ids]

    def as_json(self) -> str:
        # With real spaces in its pieces, it spells U+2581 in bytes as we do.
        names = [self.spelling(token).replace("\u2581", " ") for token in range(self.vocab_size)]
        scored = [(name, self._processor.get_score(token)) for token, name in enumerate(names)]
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, self._processor.unk_id(), byte_fallback=True))
        # Text that spells a byte piece would match it. No piece joins a digit to a letter, so cut between them.
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("(?<=<0)x"), "merged_with_next")
        backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
        gaps = ("<mask>", *SENTINELS)
        specials = [name for name, piece in zip(names, self.pieces, strict=True) if not piece]
        backend.add_special_tokens(
            [tokenizers.AddedToken(name, lstrip=name in gaps, normalized=False) for name in specials]
        )
        return backend.to_str()

    def spelling(self, token: int) -> str:
        return self._processor.id_to_piece(int(token))

    def files(self) -> dict[str, bytes]:
        return {FILE: self._model}


def train(passages: list[str], vocab_size: int) -> SentencePiece:
    require(
        vocab_size > RESERVED,
        f"tokenizer.vocab_size={vocab_size} is too small: special tokens and bytes alone take {RESERVED}",
    )
    require(passages, "there is too little text to train a tokenizer on")
    result = Future[bytes]()

    def work() -> None:
        try:
            result.set_result(_train([_AS_BYTES.sub(" ", passage) for passage in passages], vocab_size))
        except Exception as error:
            result.set_exception(error)

    # Python runs signal handlers only between native calls, so on the main thread Ctrl-C would seem dead.
    threading.Thread(target=work, daemon=True).start()
    try:
        return SentencePiece(result.result())
    except RuntimeError as error:
        if most := re.search(r"Vocabulary size too high.*<= (\d+)", str(error)):
            advice = f"too large for this text: set it to at most {most[1]}, or add text"
        elif least := re.search(r"smaller than required_chars. \d+ vs (\d+)", str(error)):
            advice = f"too small for this text's alphabet: set it to at least {least[1]}"
        else:
            raise
        raise UserError(f"tokenizer.vocab_size={vocab_size} is {advice}") from None


def _train(passages: list[str], vocab_size: int) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passages),
        model_writer=model,
        model_type="unigram",
        vocab_size=vocab_size,
        # Lossless only with all four.
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        # RoBERTa's ids: in `transformers`, its positions count on from the pad token's.
        bos_id=0,
        pad_id=1,
        eos_id=2,
        unk_id=3,
        control_symbols=["<sep>", "<mask>", *SENTINELS],  # Unlike user symbols, text cannot produce these.
        max_sentence_length=max(4 * max(map(len, passages)), 4192),  # Longer ones are dropped in silence.
        num_threads=8,  # The result depends on this, so it does not follow the machine.
        minloglevel=2,
    )
    # "000" scores the same as 0+00 and as 00+0, so rounding errors would choose, and differently in each library.
    # Sums of multiples of 1/32 are exact.
    proto = sentencepiece_model_pb2.ModelProto.FromString(model.getvalue())  # type: ignore[attr-defined]
    for piece in proto.pieces:
        piece.score = round(piece.score * 32) / 32
    return proto.SerializeToString()
