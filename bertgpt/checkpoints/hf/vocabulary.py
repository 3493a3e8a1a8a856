"""Converts a Hugging Face checkpoint's tokenizer files to and from a `Tokenizer`."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from bertgpt.checkpoints.hf.files import Files
from bertgpt.data.tokenizers import Tokenizer, foreign
from bertgpt.data.tokenizers.huggingface import FILE, HuggingFace
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.model.arch import Filled
from bertgpt.utils import storage
from bertgpt.utils.errors import Failed, UserError, require

_BPE_SPECIAL_TOKENS = ("<s>", "</s>", "<pad>", "<unk>", "<mask>", "<|endoftext|>")
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def read(files: Files) -> HuggingFace | None:
    """Returns the checkpoint's tokenizer, or None if it has none."""
    settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    try:
        backend = _backend(files, settings)
        if backend is None:
            return None
        _add_tokens(backend, files.json("added_tokens.json"), settings)
        return foreign.with_roles(backend, settings)
    except (UserError, Failed):
        raise
    except Exception as error:  # The library raises a bare Exception.
        raise UserError(f"its tokenizer cannot be read: {error}") from None


def _backend(files: Files, settings: dict[str, Any]) -> Any:
    """Returns a tokenizer of the `tokenizers` library, from whichever of three formats the checkpoint has."""
    if path := files.find(FILE):
        backend = tokenizers.Tokenizer.from_file(str(storage.plain(path)))
        if str(settings.get("tokenizer_class")).startswith(("T5", "XLMRoberta")):
            # Like SentencePiece, these classes drop outer whitespace, whatever the file says.
            steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
            backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        _apply_settings(backend, settings)
        return backend
    if path := files.find("vocab.txt"):
        return foreign.word_list(path.read_bytes(), {"do_lower_case": True} | settings)
    vocab = files.find("vocab.json")
    merges = files.find("merges.txt")
    if vocab and merges:
        return _byte_level_bpe(vocab, merges, settings, files.json("config.json").get("model_type"))
    return None


def _apply_settings(backend: Any, settings: dict[str, Any]) -> None:
    """Where `tokenizer_config.json` and `tokenizer.json` disagree, the classes of `transformers` follow the first."""
    if str(settings.get("tokenizer_class")).startswith(("PreTrainedTokenizer", "TokenizersBackend")):
        return
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        for key, attribute in _NORMALIZER_KEYS.items():
            if key in settings:
                setattr(backend.normalizer, attribute, settings[key])
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and settings.get("add_prefix_space") is not None:
        backend.pre_tokenizer.add_prefix_space = settings["add_prefix_space"]


def _add_tokens(backend: Any, added_tokens: dict[str, int], settings: dict[str, Any]) -> None:
    """Adds those that only the side files list, as a model's own markers often are."""
    special_names = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or ()
    options_by_id: dict[int, dict[str, Any]] = {}
    for name, token in added_tokens.items():
        options_by_id[token] = {"content": name, "special": name in special_names}
    options_by_id |= {int(token): options for token, options in (settings.get("added_tokens_decoder") or {}).items()}
    for token, options in sorted(options_by_id.items()):
        if backend.token_to_id(options["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**options)])
            is_in_place = backend.token_to_id(options["content"]) == token
            require(is_in_place, f"its added token {options['content']!r} cannot have the id {token}")


def _byte_level_bpe(vocab: Path, merges: Path, settings: dict[str, Any], model_type: str | None) -> Any:
    backend = tokenizers.ByteLevelBPETokenizer(
        str(storage.plain(vocab)), str(storage.plain(merges)), settings.get("add_prefix_space", False)
    )
    ids = {name: backend.token_to_id(name) for name in _BPE_SPECIAL_TOKENS}
    backend.add_special_tokens([name for name, token in ids.items() if token is not None])
    if model_type in ("roberta", "bart"):
        backend.post_processor = processors.RobertaProcessing(("</s>", ids["</s>"]), ("<s>", ids["<s>"]))
    return backend


def write(tokenizer: Tokenizer, template: TokenTemplate, arch: Filled) -> dict[str, bytes]:
    """Returns the files for `AutoTokenizer`, which add the special tokens that the model was trained with."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.as_json())
    usual_between = tokenizer.between(template.prefix, template.suffix)
    between = usual_between if template.between is None else template.between
    adds_them_already = (
        isinstance(tokenizer, HuggingFace)
        and tokenizer.surroundings() == (template.prefix, template.suffix)
        and between == usual_between
    )
    if not adds_them_already:
        backend.post_processor = _post_processor(tokenizer, template, between, arch)
    settings = _tokenizer_config(tokenizer, backend, arch)
    return {FILE: backend.to_str().encode(), "tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def _post_processor(tokenizer: Tokenizer, template: TokenTemplate, between: tuple[int, ...], arch: Filled) -> Any:
    """Returns the step that puts special tokens around one text, `$A`, or a pair of texts, `$A` and `$B`."""
    prefix = [tokenizer.spelling(token) for token in template.prefix]
    separator = [tokenizer.spelling(token) for token in between]
    suffix = [tokenizer.spelling(token) for token in template.suffix]
    second_token_type = 1 if arch.token_types > 1 else 0
    second_text = [f"{name}:{second_token_type}" for name in ["$B", *suffix]]
    special_ids = sorted({*template.prefix, *between, *template.suffix})
    return processors.TemplateProcessing(
        single=[*prefix, "$A", *suffix],
        pair=[*prefix, "$A", *separator, *second_text],
        special_tokens=[(tokenizer.spelling(token), token) for token in special_ids],
    )


def _tokenizer_config(tokenizer: Tokenizer, backend: Any, arch: Filled) -> dict[str, Any]:
    input_names = ["input_ids", "attention_mask"]
    if arch.token_types > 1:
        input_names.insert(1, "token_type_ids")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": arch.context,
        "model_input_names": input_names,
        "clean_up_tokenization_spaces": False,
    }

    special = tokenizer.special
    roles = {"bos": special.start, "eos": special.end, "pad": special.pad, "mask": special.mask}
    if arch.stacks == ("encoder",):
        roles |= {"cls": special.start, "sep": special.separator}
    for role, token in roles.items():
        if token >= 0:
            settings[f"{role}_token"] = tokenizer.spelling(token)
    unknown_tokens = [name for name in ("<unk>", "[UNK]") if backend.token_to_id(name) is not None]
    settings["unk_token"] = unknown_tokens[0] if unknown_tokens else None
    return settings
