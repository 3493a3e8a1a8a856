"""Continue texts with a decoder, or answer them with an encoder-decoder.

It follows the checkpoint's own generation settings, if it has any, and is otherwise greedy. A flag wins over both.

examples:
  bertgpt generate runs/gpt "Once upon a time" --temperature 0.8 --top-p 0.95
  bertgpt generate hf:google-t5/t5-small "translate English to German: Good morning." --beams 4
"""

import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from bertgpt.cli import common

_SETTINGS: dict[str, tuple[Any, str, str]] = {
    "max_new_tokens": (int, "N", "(default: 64)"),
    "min_new_tokens": (int, "N", "forbid the end token before this many"),
    "temperature": (float, "T", "0 is greedy"),
    "top_k": (int, "K", "sample from the K likeliest tokens"),
    "top_p": (float, "P", "sample from the fewest whose probability reaches P"),
    "beams": (int, "N", "beam search"),
    "length_penalty": (float, "X", "a finished beam scores log-probability / length ** X (default: 1)"),
    "no_repeat_ngram": (int, "N", "let no run of N tokens occur twice"),
    "repetition_penalty": (float, "X", "above 1, discourage tokens that have occurred"),
    "forced_first": (int, "ID", "the first token to write"),
}


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_and_texts(parser)
    for name, (kind, metavar, meaning) in _SETTINGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end before this; may be repeated")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    parser.add_argument("--plain", action="store_true", help="ignore the checkpoint's own generation settings")


def run(args: Namespace) -> None:
    import jax

    model, texts = common.model_and_texts(args)
    options = {name: getattr(args, name) for name in (*_SETTINGS, "stop", "seed", "plain")}
    leads = ["" if model.arch.encoder_layers else text for text in texts]
    # Without its sentinels, T5's answer would not show which words fill which gap.
    numbered = model.framing.sentinels and any("[MASK]" in text or "<extra_id_" in text for text in texts)
    if len(texts) == 1 and sys.stdout.isatty() and not (args.json or numbered or jax.process_count() > 1):
        model.generate(
            texts, stream=lambda new: print(leads.pop() + new if leads else new, end="", flush=True), **options
        )
        print(*leads)
        return
    results = model.generate(texts, **options)
    whole = [lead + result["text"] for lead, result in zip(leads, results, strict=True)]
    if numbered and model.tokenizer:
        whole = [model.tokenizer.decode(result["ids"], specials=True) for result in results]
    common.emit(args, {"results": results}, ["\n\n".join(whole)])
