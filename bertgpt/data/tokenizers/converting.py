"""From a SentencePiece model to the same tokenizer in the `tokenizers` library."""

import itertools
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers

from bertgpt.data.tokenizers import modelfile
from bertgpt.data.tokenizers.huggingface import with_specials
from bertgpt.utils.errors import require

SPACE = "\u2581"


def kind(proto: Any) -> str:
    kinds = {modelfile.UNIGRAM: "unigram", modelfile.BPE: "sp-bpe"}
    require(proto.pieces and proto.trainer_spec.model_type in kinds, "it is not a unigram or BPE SentencePiece model")
    return kinds[proto.trainer_spec.model_type]


def is_lossless(proto: Any) -> bool:
    spec = proto.normalizer_spec
    changes = spec.precompiled_charsmap or spec.add_dummy_prefix or spec.remove_extra_whitespaces
    return proto.trainer_spec.byte_fallback and not changes


def merges(proto: Any) -> list[tuple[str, str]]:
    """SentencePiece stores only the pieces. Each is made by the last merge in encoding it alone."""
    scores, found = {piece.piece: piece.score for piece in proto.pieces if piece.type == modelfile.NORMAL}, []
    for piece in sorted(scores, key=lambda piece: -scores[piece]):
        parts = list(piece)
        while len(parts) > 2 and (
            pairs := [(scores[a + b], -n) for n, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in scores]
        ):
            place = -max(pairs)[1]
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
        if len(parts) == 2 and all(part in scores for part in parts):
            found.append((parts[0], parts[1]))
    return found


def convert(proto: Any) -> tokenizers.Tokenizer:
    require(not proto.trainer_spec.treat_whitespace_as_suffix, "pieces that end in their space are not supported")
    # With real spaces in its pieces, a lossless model spells U+2581 in bytes as we do.
    space, fallback = " " if is_lossless(proto) else SPACE, proto.trainer_spec.byte_fallback
    names = [piece.piece.replace(SPACE, space) for piece in proto.pieces]
    unknown = next(index for index, piece in enumerate(proto.pieces) if piece.type == modelfile.UNKNOWN)
    if kind(proto) == "unigram":
        scored = [(name, piece.score) for name, piece in zip(names, proto.pieces, strict=True)]
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, unknown, byte_fallback=fallback))
        if fallback:  # Text that spells a byte piece would match it. No piece joins a digit to a letter, so cut there.
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("(?<=<0)x"), "merged_with_next")
    else:
        pairs = [(a.replace(SPACE, space), b.replace(SPACE, space)) for a, b in merges(proto)]
        ids = {name: index for index, name in enumerate(names)}
        model = tokenizers.models.BPE(ids, pairs, unk_token=names[unknown], fuse_unk=True, byte_fallback=fallback)
        backend = tokenizers.Tokenizer(model)

    spec, steps = proto.normalizer_spec, list[Any]()
    undo: list[Any] = [decoders.ByteFallback(), decoders.Fuse()]
    if not is_lossless(proto):
        steps += [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
        steps += [normalizers.Replace(tokenizers.Regex(r"\A +| +\z| +(?= )"), "")] * spec.remove_extra_whitespaces
        steps += [*[normalizers.Prepend(SPACE)] * spec.add_dummy_prefix, normalizers.Replace(" ", SPACE)]
        backend.normalizer = normalizers.Sequence(steps)
        undo = [decoders.Replace(SPACE, " "), *undo, *[decoders.Strip(" ", 1, 0)] * spec.add_dummy_prefix]
    backend.decoder = decoders.Sequence(undo)
    specials = [
        name
        for name, piece in zip(names, proto.pieces, strict=True)
        if piece.type in (modelfile.CONTROL, modelfile.UNKNOWN)
    ]
    return with_specials(backend, specials)
