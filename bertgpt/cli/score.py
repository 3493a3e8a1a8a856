"""Compute the log-probability of each text, in nats. For an encoder it is the pseudo-log-likelihood.

example:
  bertgpt score runs/gpt "The cats sleep." "The cats sleeps."
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_and_texts(parser)


def run(args: Namespace) -> None:
    model, texts = common.model_and_texts(args)
    results = model.score(texts)
    lines = ["log probability  tokens  text"]
    for text, result in zip(texts, results, strict=True):
        lines.append(f"{result['log_probability']:15.3f}  {result['tokens']:6}  {text}")
    common.emit(args, {"results": results}, lines)
