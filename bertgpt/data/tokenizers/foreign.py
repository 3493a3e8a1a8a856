"""A tokenizer from one file that other software wrote."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from bertgpt.data.tokenizers import converting, modelfile, sentencepiece
from bertgpt.data.tokenizers.huggingface import HuggingFace
from bertgpt.data.tokenizers.tokenizer import Tokenizer
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, require

# Each role: the keys of `tokenizer_config.json` that may name it, and its usual spellings where none does.
_ROLES = {
    "start": (("cls_token", "bos_token"), ("[CLS]", "<s>", "<bos>", "<|begin_of_text|>")),
    "end": (("eos_token",), ("</s>", "[SEP]", "<|endoftext|>", "<eos>", "<|end_of_text|>")),
    "separator": (("sep_token",), ("[SEP]", "<sep>")),
    "pad": (("pad_token",), ("[PAD]", "<pad>")),
    "mask": (("mask_token",), ("[MASK]", "<mask>")),
}


def read(path: Path) -> Tokenizer:
    kinds = "name a .model, tokenizer.json or vocab.txt file, a tokenizer's folder, or a model"
    require(path.suffix.lower() in (".model", ".json", ".txt"), f"{path} is not a tokenizer: {kinds}")
    content = path.read_bytes()
    try:
        if path.suffix.lower() == ".model" and sentencepiece.is_ours(content):
            return sentencepiece.SentencePiece(content)
        if path.suffix.lower() == ".model":
            backend = converting.convert(modelfile.parse(content))
        elif path.suffix.lower() == ".json":
            backend = tokenizers.Tokenizer.from_str(json.dumps(json.loads(content)))
        else:
            backend = word_list(content, {})
        found = with_roles(backend, {})
    except Exception as error:  # The libraries raise a bare Exception.
        raise UserError(
            f"{path} cannot be read as a tokenizer ({' '.join(str(error).split())[:120]}): {kinds}"
        ) from None
    if not any(found.spelling(found.special.end) in _ROLES[role][1] for role in ("end", "separator", "pad")):
        console.say_once(f"Appended </s> to {path.name}, which has no token known to end a document.")
        backend.add_special_tokens(["</s>"])
        return with_roles(backend, {})
    return found


def word_list(content: bytes, settings: Mapping[str, Any]) -> Any:
    """BERT's `vocab.txt`. Unless the settings say, it is uncased if no piece has a capital."""
    lines = (
        content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n").strip("\n").split("\n")
    )
    ids = {line.rstrip(" \t"): index for index, line in enumerate(lines)}
    require(
        {"[UNK]", "[CLS]", "[SEP]"} <= ids.keys(), "a vocab.txt lists one piece a line, with [UNK], [CLS] and [SEP]"
    )
    cased = any(piece != piece.lower() and not piece.startswith(("[", "<")) for piece in ids)
    return tokenizers.BertWordPieceTokenizer(
        ids,
        lowercase=settings.get("do_lower_case", not cased),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )


def with_roles(backend: Any, settings: Mapping[str, Any]) -> HuggingFace:
    roles: dict[str, str] = {}
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    for role, (keys, usual) in _ROLES.items():
        named = [value["content"] if isinstance(value, dict) else value for key in keys if (value := settings.get(key))]
        found = [name for name in named if backend.token_to_id(name) is not None] or [n for n in usual if n in added]
        roles |= {role: found[0]} if found else {}
    return HuggingFace(backend.to_str(), roles)
