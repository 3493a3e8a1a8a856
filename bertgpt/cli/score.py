"""Give the log-probability of texts, in nats. An encoder gives the pseudo-log-likelihood.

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
    rows = (f"{r['log_probability']:15.3f}  {r['tokens']:6}  {text}" for text, r in zip(texts, results, strict=True))
    common.emit(args, {"results": results}, ["log probability  tokens  text", *rows])
