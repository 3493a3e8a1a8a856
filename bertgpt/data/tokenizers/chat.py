"""Applies a checkpoint's chat template, which is Jinja, in Jinja's sandbox."""

import functools
import json
import re
import time
import uuid
from typing import Any, NoReturn

from bertgpt.data.tokenizers import marked
from bertgpt.data.tokenizers.tokenizer import Tokenizer
from bertgpt.utils.errors import UserError, one_line, require

_HIDDEN = uuid.uuid4().hex  # With a number, it stands for a special token's spelling in a message.
_GENERATION_TAG = re.compile(r"(\{%-?\s*(end)?)generation\b")  # It only marks text for training, as `with` would.


def prompt(template: str | None, tokenizer: Tokenizer, user: str, system: str | None) -> str:
    """The conversation up to where the assistant's answer begins, with its special tokens marked."""
    require(template, "this model has no chat template, so --chat has nothing to apply")
    spellings: list[str] = []

    def hide(spelling: re.Match[str]) -> str:
        spellings.append(spelling[0])
        return f"{_HIDDEN}{len(spellings) - 1}:"

    def content(text: str) -> str:
        pieces = marked.parts(text)
        pieces[::2] = [marked.spellings(tokenizer).sub(hide, piece) for piece in pieces[::2]]
        return "".join(pieces)

    messages = [{"role": "user", "content": content(user)}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": content(system)})
    special = tokenizer.special
    roles = {"bos": special.start, "eos": special.end, "pad": special.pad}
    tokens = {f"{role}_token": tokenizer.spelling(token) for role, token in roles.items()}
    try:
        text = _compiled(template).render(messages=messages, add_generation_prompt=True, tools=None, **tokens)
    except Exception as error:  # The template is the checkpoint's program, and may fail in any way.
        raise UserError(f"this model's chat template failed: {one_line(error, limit=200)}") from None
    return re.sub(rf"{_HIDDEN}(\d+):", lambda hidden: spellings[int(hidden[1])], marked.mark(text, tokenizer))


@functools.lru_cache(4)
def _compiled(template: str) -> Any:
    """With the settings and the helpers that `transformers` gives a template."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(raise_exception=refuse, strftime_now=time.strftime)
    return jinja.from_string(_GENERATION_TAG.sub(r"\1with", template))
