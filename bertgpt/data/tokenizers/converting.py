"""Converts a SentencePiece model to the same tokenizer in the `tokenizers` library."""

import itertools
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from bertgpt.data.tokenizers import modelfile
from bertgpt.data.tokenizers.huggingface import with_specials
from bertgpt.utils.errors import require

SPACE = "\u2581"  # How SentencePiece writes a space.
_KINDS = {modelfile.UNIGRAM: "unigram", modelfile.BPE: "sp-bpe"}
_EXTRA_SPACES = r"\A +| +\z| +(?= )"


def kind(proto: Any) -> str:
    model_type = proto.trainer_spec.model_type
    require(proto.pieces and model_type in _KINDS, "it is not a unigram or BPE SentencePiece model")
    return _KINDS[model_type]


def is_lossless(proto: Any) -> bool:
    """Whether the model can spell any character, and changes no text before it encodes it."""
    spec = proto.normalizer_spec
    changes_text = spec.precompiled_charsmap or spec.add_dummy_prefix or spec.remove_extra_whitespaces
    return proto.trainer_spec.byte_fallback and not changes_text


def merges(proto: Any) -> list[tuple[str, str]]:
    """A BPE model's merges, in order.

    SentencePiece stores only the pieces. Each is made by the last merge in encoding that piece alone.
    """
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == modelfile.NORMAL}
    pairs = []
    for piece in sorted(scores, key=lambda piece: -scores[piece]):
        parts = _merge_down_to_two(piece, scores)
        if len(parts) == 2 and all(part in scores for part in parts):
            left, right = parts
            pairs.append((left, right))
    return pairs


def _merge_down_to_two(piece: str, scores: dict[str, float]) -> list[str]:
    """Runs BPE on a piece's characters until two parts are left, or no merge applies."""
    parts = list(piece)
    while len(parts) > 2:
        joined = [left + right for left, right in itertools.pairwise(parts)]
        known = [pair for pair in joined if pair in scores]
        if not known:
            break
        best = max(known, key=scores.__getitem__)  # The leftmost wins a tie.
        place = joined.index(best)
        parts[place : place + 2] = [best]
    return parts


def convert(proto: Any) -> tokenizers.Tokenizer:
    """The `tokenizers` tokenizer that gives the same ids as the SentencePiece model."""
    require(not proto.trainer_spec.treat_whitespace_as_suffix, "pieces that end in their space are not supported")
    # With real spaces in its pieces, a lossless model spells U+2581 in bytes as we do.
    space = " " if is_lossless(proto) else SPACE
    names = [piece.piece.replace(SPACE, space) for piece in proto.pieces]
    unknown = next(index for index, piece in enumerate(proto.pieces) if piece.type == modelfile.UNKNOWN)
    backend = _unigram(proto, names, unknown) if kind(proto) == "unigram" else _bpe(proto, names, unknown, space)

    decoding: list[Any] = [decoders.ByteFallback(), decoders.Fuse()]
    if not is_lossless(proto):
        backend.normalizer = _normalizer(proto.normalizer_spec)
        decoding.insert(0, decoders.Replace(SPACE, " "))
        if proto.normalizer_spec.add_dummy_prefix:
            decoding.append(decoders.Strip(" ", 1, 0))
    backend.decoder = decoders.Sequence(decoding)

    special_types = (modelfile.CONTROL, modelfile.UNKNOWN)
    specials = [name for name, piece in zip(names, proto.pieces, strict=True) if piece.type in special_types]
    return with_specials(backend, specials)


def _unigram(proto: Any, names: list[str], unknown: int) -> tokenizers.Tokenizer:
    byte_fallback = proto.trainer_spec.byte_fallback
    scored = [(name, piece.score) for name, piece in zip(names, proto.pieces, strict=True)]
    backend = tokenizers.Tokenizer(models.Unigram(scored, unknown, byte_fallback=byte_fallback))
    if byte_fallback:  # Text that spells a byte piece would match it. No piece joins a digit to a letter, so cut there.
        backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex("(?<=<0)x"), "merged_with_next")
    return backend


def _bpe(proto: Any, names: list[str], unknown: int, space: str) -> tokenizers.Tokenizer:
    ids = {name: index for index, name in enumerate(names)}
    pairs = [(left.replace(SPACE, space), right.replace(SPACE, space)) for left, right in merges(proto)]
    byte_fallback = proto.trainer_spec.byte_fallback
    model = models.BPE(ids, pairs, unk_token=names[unknown], fuse_unk=True, byte_fallback=byte_fallback)
    return tokenizers.Tokenizer(model)


def _normalizer(spec: Any) -> Any:
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(_EXTRA_SPACES), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    steps.append(normalizers.Replace(" ", SPACE))
    return normalizers.Sequence(steps)
