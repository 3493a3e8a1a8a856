"""Count a model's parameters and FLOPs, without allocating it.

examples:
  bertgpt info --config gpt:gpt3-175b
  bertgpt info runs/gpt
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common
from bertgpt.utils.errors import naming, require

if TYPE_CHECKING:
    from bertgpt.model.transformer import Transformer
    from bertgpt.training.job import Job

_USUAL_MASK_RATE = 0.15
_RUN_LABELS = {
    "batch_size": "batch size, in rows",
    "flops": "training FLOPs",
    "lr": "peak learning rate",
    "weight_decay": "weight decay",
    "width_ratio": "width over the base width",
    "branch_scale": "factor on each sublayer",
    "logit_scale": "factor on the logits",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=common.MODEL_HELP)
    common.add_config(parser, required=False)
    parser.add_argument("--parameters", action="store_true", help="list each parameter's path, shape and role")


def run(args: Namespace) -> None:
    require(bool(args.model) != bool(args.config), "give either MODEL or --config CONFIG")
    require(args.config or not args.overrides, "--config.KEY=VALUE needs --config")
    from bertgpt.checkpoints import formats

    if args.config:
        job = common.job(args)
        _show(args, job.model.module, job.model.flops_per_token, {}, _run_of(job))
    elif formats.is_run(args.model):
        _show_run(args)
    else:
        _show_stored_model(args)


def _run_of(job: "Job") -> dict[str, float]:
    """For a config with the transfer rules on: the run that follows from it."""
    arch = job.model.arch
    if not arch.base_width or job.counts_epochs:
        return {}
    return {
        "tokens": job.tokens or job.positions,
        "batch_size": job.settings.batch_rows,
        "steps": job.estimated_steps,
        "flops": job.total(job.flops_per_step, job.estimated_steps),
        "lr": job.optim.lr,
        "weight_decay": job.optim.weight_decay,
        "width_ratio": arch.width_ratio,
        "branch_scale": arch.branch_scale,
        "logit_scale": arch.logit_scale,
    }


def _show_run(args: Namespace) -> None:
    from bertgpt.checkpoints import checkpoint, formats, runs
    from bertgpt.model.transformer import Transformer

    workdir, step = runs.find(args.model)
    record = workdir.record()
    with naming(str(workdir.path)):
        arch, heads, _template = formats.shape(record, common.code(args))
    if step is not None or runs.saved_steps(workdir.checkpoints):
        step = checkpoint.pick(workdir.checkpoints, step)
    _show(args, Transformer(arch, heads), record["flops_per_token"], {"step": step})


def _show_stored_model(args: Namespace) -> None:
    """An export or a Hugging Face model records no FLOPs, so they are counted for the usual pretraining objective."""
    from bertgpt.checkpoints import formats
    from bertgpt.model import cost
    from bertgpt.model.transformer import Transformer

    stored = formats.find_model(args.model, common.code(args))
    arch = stored.arch
    predicted_share: float = 0  # The share of positions that go through the LM head.
    if arch.token_head:
        predicted_share = 1 if arch.decoder_layers else _USUAL_MASK_RATE
    model = Transformer(arch, stored.heads)
    _show(args, model, cost.flops_per_token(model, arch.context, predicted_share), {})


def _show(
    args: Namespace,
    model: "Transformer",
    flops_per_token: float,
    extra_fields: dict[str, Any],
    run: dict[str, float] | None = None,
) -> None:
    from bertgpt.model import cost

    arch = model.arch
    by_part = cost.parameters(model)
    total = sum(by_part.values())
    info: dict[str, Any] = {
        "parameters": total,
        "active_parameters": cost.active_parameters(model),
        "non_embedding_parameters": total - by_part["embeddings"],
        "by_part": by_part,
        "per_layer": cost.parameters_per_layer(model),
        "per_layer_estimate": 12 * arch.width**2,
        "flops_per_token": flops_per_token,
        **extra_fields,
    }
    largest_first = sorted(by_part, key=lambda part: -by_part[part])
    rows = {
        "parameters": total,
        **{f"  {part}": by_part[part] for part in largest_first},
        "active for a token": info["active_parameters"],
        "non-embedding": info["non_embedding_parameters"],
        "per layer": info["per_layer"],
        "  12·D² estimate": info["per_layer_estimate"],
        "training FLOPs per token": round(flops_per_token),
        **{name: value for name, value in extra_fields.items() if value is not None},
    }
    if info["active_parameters"] == total:
        del rows["active for a token"]
    title = (
        f"{'-'.join(arch.stacks)}: {arch.layers} layers, width {arch.width:,}, "
        f"{arch.heads} heads, vocabulary {arch.vocab_size:,}, context {arch.context:,}"
    )
    lines = [title, *(f"{name:26}{value:>20,}" for name, value in rows.items())]
    if run:
        info["run"] = run
        for name, value in run.items():
            shown = f"{value:,}" if isinstance(value, int) else f"{value:.3g}"
            lines.append(f"{_RUN_LABELS.get(name, name):26}{shown:>20}")
    if args.parameters:
        info["results"] = _parameters(model)
        lines += ["", *(f"{row['role']:11}{row['shape']!s:24}{row['path']}" for row in info["results"])]
    common.emit(args, info, lines)


def _parameters(model: "Transformer") -> list[dict[str, Any]]:
    from flax.traverse_util import flatten_dict

    from bertgpt.model import roles

    boxed = model.abstract_params()
    role_of = flatten_dict(roles.of(boxed), sep="/")
    params = flatten_dict(boxed, sep="/")
    return [{"path": path, "shape": list(param.value.shape), "role": role_of[path]} for path, param in params.items()]
