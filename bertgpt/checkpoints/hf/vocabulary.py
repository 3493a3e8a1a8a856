"""A checkpoint's tokenizer files, to and from a `Tokenizer`."""

import json
from typing import Any

import tokenizers
from tokenizers import processors

from bertgpt.checkpoints.hf.files import Files
from bertgpt.data.tokenizers import Tokenizer, foreign
from bertgpt.data.tokenizers.huggingface import FILE, HuggingFace
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.model.arch import Filled
from bertgpt.utils import storage
from bertgpt.utils.errors import Failed, UserError


def read(files: Files) -> HuggingFace | None:
    settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    try:
        backend = _backend(files, settings)
        return backend and foreign.with_roles(backend, settings)
    except (UserError, Failed):
        raise
    except Exception as error:  # The library raises a bare Exception.
        raise UserError(f"its tokenizer cannot be read: {error}") from None


def _backend(files: Files, settings: dict[str, Any]) -> Any:
    if path := files.find(FILE):
        backend = tokenizers.Tokenizer.from_file(str(storage.plain(path)))
        if str(settings.get("tokenizer_class")).startswith(("T5", "XLMRoberta")):
            # Like SentencePiece, these classes drop outer whitespace, whatever the file says.
            splits = tokenizers.pre_tokenizers
            backend.pre_tokenizer = splits.Sequence([splits.WhitespaceSplit(), splits.Metaspace()])
        return backend
    if path := files.find("vocab.txt"):
        return foreign.word_list(path.read_bytes(), {"do_lower_case": True} | settings)
    if (path := files.find("vocab.json")) and (merges := files.find("merges.txt")):
        paths = [str(storage.plain(file)) for file in (path, merges)]
        backend = tokenizers.ByteLevelBPETokenizer(*paths, settings.get("add_prefix_space", False))
        ids = {name: backend.token_to_id(name) for name in ("<s>", "</s>", "<pad>", "<unk>", "<mask>", "<|endoftext|>")}
        backend.add_special_tokens([name for name, token in ids.items() if token is not None])
        if files.json("config.json").get("model_type") in ("roberta", "bart"):
            backend.post_processor = processors.RobertaProcessing(("</s>", ids["</s>"]), ("<s>", ids["<s>"]))
        return backend
    return None


def write(tokenizer: Tokenizer, framing: TokenTemplate, arch: Filled) -> dict[str, bytes]:
    """Files for `AutoTokenizer`, which frame a text as the model was trained to see it."""
    backend, special = tokenizers.Tokenizer.from_str(tokenizer.as_json()), tokenizer.special
    usual = tokenizer.between(framing.prefix, framing.suffix)
    around = framing.prefix, usual if framing.between is None else framing.between, framing.suffix
    if not isinstance(tokenizer, HuggingFace) or (tokenizer.surroundings(), usual) != (around[::2], around[1]):
        before, between, after = ([tokenizer.spelling(token) for token in ids] for ids in around)
        kind = int(arch.token_types > 1)
        backend.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *between, *(f"{name}:{kind}" for name in ["$B", *after])],
            special_tokens=[(tokenizer.spelling(token), token) for token in sorted(set().union(*around))],
        )
    roles = {"bos": special.start, "eos": special.end, "pad": special.pad, "mask": special.mask}
    roles |= {"cls": special.start, "sep": special.separator} if arch.stacks == ("encoder",) else {}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": arch.context,
        "model_input_names": ["input_ids", *["token_type_ids"] * (arch.token_types > 1), "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.spelling(token) for role, token in roles.items() if token >= 0},
    }
    settings["unk_token"] = next((name for name in ("<unk>", "[UNK]") if backend.token_to_id(name) is not None), None)
    return {FILE: backend.to_str().encode(), "tokenizer_config.json": json.dumps(settings, indent=2).encode()}
