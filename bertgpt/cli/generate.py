"""Continue texts with a decoder, or answer them with an encoder-decoder.

Decoding follows the checkpoint's own generation settings if it has any, and is otherwise greedy. Flags override both.

examples:
  bertgpt generate runs/gpt "Once upon a time" --temperature 0.8 --top-p 0.95
  bertgpt generate hf:google-t5/t5-small "translate English to German: Good morning." --beams 4
"""

import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common

if TYPE_CHECKING:
    from bertgpt.pretrained import Model

# Each option's type, metavar and help.
_DECODING_OPTIONS: dict[str, tuple[Any, str, str]] = {
    "max_new_tokens": (int, "N", "generate at most N tokens (default: 64)"),
    "min_new_tokens": (int, "N", "forbid the end token (EOS) until N tokens are generated"),
    "temperature": (float, "T", "the sampling temperature; 0 is greedy"),
    "top_k": (int, "K", "sample from the K likeliest tokens"),
    "top_p": (float, "P", "nucleus sampling: sample from the fewest tokens whose probability reaches P"),
    "beams": (int, "N", "use beam search with N beams"),
    "length_penalty": (float, "X", "a finished beam scores log-probability / length ** X (default: 1)"),
    "no_repeat_ngram": (int, "N", "forbid any n-gram of N tokens from occurring twice"),
    "repetition_penalty": (float, "X", "a value above 1 discourages tokens that have already occurred"),
    "forced_first": (int, "ID", "force the first generated token to be this one"),
}


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_and_texts(parser)
    for name, (value_type, metavar, help_text) in _DECODING_OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=value_type, metavar=metavar, help=help_text)
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="stop before this text; may be repeated"
    )
    common.add_chat(parser)
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="the seed for sampling (default: 0)")
    parser.add_argument("--plain", action="store_true", help="ignore the checkpoint's own generation settings")


def run(args: Namespace) -> None:
    import jax

    model, texts = common.model_and_texts(args)
    options = {name: getattr(args, name) for name in (*_DECODING_OPTIONS, "stop", "seed", "plain", "chat", "system")}
    common.hint_at_chat(args, model)
    # Without its sentinels, T5's answer would not show which words fill which gap.
    show_sentinels = model.framing.sentinels and any("[MASK]" in text or "<extra_id_" in text for text in texts)
    is_interactive = sys.stdout.isatty() and not args.json and jax.process_count() == 1
    if is_interactive and len(texts) == 1 and not show_sentinels:
        _stream(model, texts[0], options)
        return

    results = model.generate(texts, **options)
    if show_sentinels and model.tokenizer:
        outputs = [model.tokenizer.decode(result["ids"], specials=True) for result in results]
    else:
        outputs = [_echo(model, text, args.chat) + result["text"] for text, result in zip(texts, results, strict=True)]
    common.emit(args, {"results": results}, ["\n\n".join(outputs)])


def _echo(model: "Model", prompt: str, chat: bool) -> str:
    """What is printed before the generated text: the prompt, if that text continues it."""
    return "" if model.arch.encoder_layers or chat else prompt


def _stream(model: "Model", prompt: str, options: dict[str, Any]) -> None:
    """Prints the text as it is generated. The prompt waits for the first piece, so that no message comes between."""
    unprinted = _echo(model, prompt, options["chat"])

    def print_piece(piece: str) -> None:
        nonlocal unprinted
        print(unprinted + piece, end="", flush=True)
        unprinted = ""

    model.generate([prompt], stream=print_piece, **options)
    print(unprinted)
