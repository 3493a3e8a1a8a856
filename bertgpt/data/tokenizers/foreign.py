"""Reads a tokenizer from one file that other software wrote."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from bertgpt.data import decoding
from bertgpt.data.tokenizers import converting, modelfile, sentencepiece
from bertgpt.data.tokenizers.huggingface import HuggingFace
from bertgpt.data.tokenizers.tokenizer import Tokenizer
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, one_line, require

# For each role of a special token, the keys of `tokenizer_config.json` that may name it.
_CONFIG_KEYS = {
    "start": ("cls_token", "bos_token"),
    "end": ("eos_token",),
    "separator": ("sep_token",),
    "pad": ("pad_token",),
    "mask": ("mask_token",),
}
# The spellings to look for where no key names one.
_USUAL_SPELLINGS = {
    "start": ("[CLS]", "<s>", "<bos>", "<|begin_of_text|>"),
    "end": ("</s>", "[SEP]", "<|endoftext|>", "<eos>", "<|end_of_text|>"),
    "separator": ("[SEP]", "<sep>"),
    "pad": ("[PAD]", "<pad>"),
    "mask": ("[MASK]", "<mask>"),
}
_DOCUMENT_ENDS = (*_USUAL_SPELLINGS["end"], *_USUAL_SPELLINGS["separator"], *_USUAL_SPELLINGS["pad"])


def read(path: Path) -> Tokenizer:
    """Reads a SentencePiece `.model`, a `tokenizer.json` or a `vocab.txt`, as the suffix says."""
    advice = "name a .model, tokenizer.json or vocab.txt file, a tokenizer's folder, or a model"
    suffix = path.suffix.lower()
    require(suffix in (".model", ".json", ".txt"), f"{path} is not a tokenizer: {advice}")
    content = path.read_bytes()
    try:
        if suffix == ".model" and sentencepiece.is_ours(content):
            return sentencepiece.SentencePiece(content)
        if suffix == ".model":
            backend = converting.convert(modelfile.parse(content))
        elif suffix == ".json":
            backend = tokenizers.Tokenizer.from_str(json.dumps(json.loads(content)))
        else:
            backend = word_list(content, {})
        tokenizer = with_roles(backend, {})
    except Exception as error:  # The libraries raise a bare Exception.
        raise UserError(f"{path} cannot be read as a tokenizer ({one_line(error, 120)}): {advice}") from None
    if tokenizer.spelling(tokenizer.special.end) in _DOCUMENT_ENDS:
        return tokenizer
    console.say_once(f"Appended </s> to {path.name}, which has no token known to end a document.")
    backend.add_special_tokens(["</s>"])
    return with_roles(backend, {})


def word_list(content: bytes, settings: Mapping[str, Any]) -> Any:
    """A WordPiece tokenizer from BERT's `vocab.txt`. Unless `settings` say, it is uncased if no piece has a capital."""
    numbered = decoding.lines(io.BufferedReader(io.BytesIO(content)), "vocab.txt")
    text = "".join(line for _, line in numbered).removeprefix("\ufeff")
    ids = {line.rstrip(" \t"): index for index, line in enumerate(text.strip("\n").split("\n"))}
    require(
        {"[UNK]", "[CLS]", "[SEP]"} <= ids.keys(), "a vocab.txt lists one piece a line, with [UNK], [CLS] and [SEP]"
    )
    is_cased = any(piece != piece.lower() and not piece.startswith(("[", "<")) for piece in ids)
    return tokenizers.BertWordPieceTokenizer(
        ids,
        lowercase=settings.get("do_lower_case", not is_cased),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )


def with_roles(backend: Any, settings: Mapping[str, Any]) -> HuggingFace:
    """Wraps a `tokenizers` tokenizer. Its special tokens are those that `settings` name, or else the usual ones."""
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    roles = {}
    for role, keys in _CONFIG_KEYS.items():
        named = [_spelling(settings[key]) for key in keys if settings.get(key)]
        candidates = [name for name in named if backend.token_to_id(name) is not None]
        candidates += [name for name in _USUAL_SPELLINGS[role] if name in added]
        if candidates:
            roles[role] = candidates[0]
    return HuggingFace(backend.to_str(), roles)


def _spelling(token: Any) -> str:
    """A config gives a token as a string, or as an object with options."""
    return token["content"] if isinstance(token, dict) else token
