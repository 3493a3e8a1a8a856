"""Count a model's parameters and FLOPs, without allocating it.

examples:
  bertgpt info --config gpt:gpt3-175b
  bertgpt info runs/gpt
"""

from argparse import ArgumentParser, Namespace
from typing import Any

from bertgpt.cli import common
from bertgpt.utils.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=common.MODEL_HELP)
    common.add_config(parser, required=False)


def run(args: Namespace) -> None:
    require(bool(args.model) != bool(args.config), "give either MODEL or --config CONFIG")
    require(args.config or not args.overrides, "--config.KEY=VALUE needs --config")
    from bertgpt.checkpoints import checkpoint, formats, runs
    from bertgpt.model import cost
    from bertgpt.model.transformer import Transformer

    extra = {}
    if args.config:
        job = common.job(args)
        model, flops = job.model.module, job.model.flops_per_token
    elif not formats.is_run(args.model):
        stored = formats.find_model(args.model)
        model = Transformer(stored.arch, stored.heads)
        predicted = stored.arch.token_head * (1 if stored.arch.decoder_layers else 0.15)
        flops = cost.flops_per_token(model, stored.arch.context, predicted)
    else:
        run, step = runs.find(args.model)
        model, flops = Transformer(*formats.shape(run.record())[:2]), run.record()["flops_per_token"]
        unsaved = step is None and not runs.saved_steps(run.checkpoints)
        extra = {"step": None if unsaved else checkpoint.pick(run.checkpoints, step)}
    arch, parts = model.arch, cost.parameters(model)
    info: dict[str, Any] = {
        "parameters": sum(parts.values()),
        "non_embedding_parameters": sum(parts.values()) - parts["embeddings"],
        "by_part": parts,
        "per_layer": cost.parameters_per_layer(model),
        "per_layer_estimate": 12 * arch.width**2,
        "flops_per_token": flops,
        **extra,
    }
    rows = {
        "parameters": info["parameters"],
        **{f"  {part}": count for part, count in sorted(parts.items(), key=lambda item: -item[1])},
        "non-embedding": info["non_embedding_parameters"],
        "per layer": info["per_layer"],
        "  12·D² estimate": info["per_layer_estimate"],
        "training FLOPs per token": round(flops),
        **{name: value for name, value in extra.items() if value is not None},
    }
    title = (
        f"{'-'.join(arch.stacks)}: {arch.layers} layers, width {arch.width:,}, "
        f"{arch.heads} heads, vocabulary {arch.vocab_size:,}, context {arch.context:,}"
    )
    common.emit(args, info, [title, *(f"{name:26}{value:>20,}" for name, value in rows.items())])
