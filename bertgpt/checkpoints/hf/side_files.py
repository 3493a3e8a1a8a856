"""What the files beside a checkpoint's weights say: sentence-transformers' modules, a chat template, an adapter."""

import dataclasses
import json
import re
from typing import Any

from bertgpt.checkpoints.hf.files import CHAT_TEMPLATE, Files
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.utils import console
from bertgpt.utils.errors import require

_POOLINGS = {"cls": "first", "cls_token": "first", "mean": "mean", "mean_tokens": "mean", "lasttoken": "last"}
_NO_LIMIT = 10**9  # `transformers` writes 1e30.


def apply(files: Files, template: TokenTemplate, tokenizer: Tokenizer | None) -> TokenTemplate:
    advice = "merge it into the weights with `peft`, or take that file away to use the weights alone"
    require(
        not files.find("adapter_config.json"), f"adapter_config.json adds an adapter, which is not supported: {advice}"
    )
    if files.json("tokenizer_config.json").get("truncation_side") == "left":
        console.say_once("warning: tokenizer_config.json's truncation_side is not obeyed: a long text loses its end")
    template = dataclasses.replace(template, chat=_chat_template(files))
    if modules := files.json("modules.json", list):
        template = dataclasses.replace(template, **_embedding_fields(files, modules, tokenizer))
    return template


def _chat_template(files: Files) -> str | None:
    settings = files.json("tokenizer_config.json")
    template = settings.get("chat_template")
    if path := files.find(CHAT_TEMPLATE):
        template = path.read_text(encoding="utf-8-sig")
    elif isinstance(template, list):  # Several, by name.
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return _with_its_tokens(template, settings) if template else None


def _with_its_tokens(template: str, settings: dict[str, Any]) -> str:
    """Sets the variables, such as `bos_token`, that the template takes from the tokenizer's settings."""
    for name in sorted(set(re.findall(r"\b[a-z]+_token\b", template)) & settings.keys()):
        token = settings[name]["content"] if isinstance(settings[name], dict) else settings[name]
        if f"set {name} " not in template:
            spelling = json.dumps(token or "", ensure_ascii=False)
            # The empty expression keeps Jinja from trimming a line break that the template begins with.
            template = f"{{% set {name} = {spelling} %}}" + "{{ '' }}" + template
    return template


def _embedding_fields(files: Files, modules: list[Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The fields of `TokenTemplate` with which `embed` gives the vectors of `SentenceTransformer.encode`."""
    settings = files.json("sentence_bert_config.json")
    window = settings.get("max_seq_length") or files.json("tokenizer_config.json").get("model_max_length") or 0
    fields: dict[str, Any] = {"embed_window": int(window) if 0 < window < _NO_LIMIT else None}
    unsupported = []
    for module in modules:
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            modes = _pooling_modes(files, module["path"])
            if len(modes) == 1 and modes[0] in _POOLINGS:
                fields["pooling"] = _POOLINGS[modes[0]]
            else:
                unsupported.append(f"the pooling {' and '.join(modes) or 'of a missing config.json'}")
        elif kind == "Normalize":
            fields["normalizes"] = True
        elif kind != "Transformer":
            unsupported.append(f"a {kind} module")

    if settings.get("do_lower_case") and tokenizer and not tokenizer.settings["lowercase"]:
        unsupported.append("do_lower_case")
    usage = files.json("config_sentence_transformers.json")
    if (usage.get("prompts") or {}).get(usage.get("default_prompt_name")):
        unsupported.append(f"the default prompt {usage['default_prompt_name']!r}")
    elif any((usage.get("prompts") or {}).values()):
        console.say_once(f"warning: write this model's prompts before the texts yourself: {usage['prompts']!r}")
    if usage.get("truncate_dim"):
        unsupported.append("truncate_dim")
    similarity = usage.get("similarity_fn_name")
    if similarity not in (None, "cosine") and not fields.get("normalizes"):
        console.say_once(f"warning: this model's vectors are meant to be compared by {similarity}, and not by cosine")
    return fields | {"embed_obstacle": ", ".join(unsupported) or None}


def _pooling_modes(files: Files, folder: str) -> list[str]:
    require(folder.replace("_", "").isalnum(), f"modules.json names the folder {folder!r}, which is not beside it")
    config = files.json(f"{folder}/config.json")
    if modes := config.get("pooling_mode"):
        return [modes] if isinstance(modes, str) else list(modes)
    flags = {"pooling_mode_mean_tokens": bool(config)} | config  # The library's default.
    return [
        key.removeprefix("pooling_mode_") for key, value in flags.items() if key.startswith("pooling_mode_") and value
    ]
