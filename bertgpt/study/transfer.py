"""The `transfer` experiment: does the learning rate that is best for a small model stay the best for larger ones?"""

from collections.abc import Mapping, Sequence
from typing import Any

from bertgpt import config
from bertgpt.model.transfer import scaled_kv_heads
from bertgpt.study import coordinates
from bertgpt.study.experiment import Experiment, Probe, Variant
from bertgpt.training.job import budget
from bertgpt.utils.errors import require

RATE_FACTORS = (0.25, 0.5, 1, 2, 4)


def transfer_experiment(
    base: str,
    widths: Sequence[int] = (64, 128, 256),
    depths: Sequence[int] = (),
    rates: Sequence[float] = (),
    coordinate_widths: Sequence[int] = (64, 128, 256, 512, 1024),
    tokens: int = 1_000_000,
    rules: bool = True,
    settings: Mapping[str, Any] | None = None,
) -> Experiment:
    """Trains the CONFIG `base` at each rate and each size, and runs a coordinate check.

    The depths are tried at the first of `widths`. That width and the first depth are the base shape, unless `base` has
    one. The head size stays as it is. `rates` default to five around `base`'s own. `settings` are keys for every run.
    """
    settings = dict(settings or {})
    resolved = config.resolve(config.override(config.to_flat(config.get_config(base)), settings)).settings
    arch = resolved.model.filled(vocab_size=1, context=1)
    require(widths or coordinate_widths, "a transfer experiment needs widths or coordinate_widths")
    first_width = (widths or coordinate_widths)[0]
    first_depth = depths[0] if depths else arch.depth(arch.stacks[0])
    rates = rates or [factor * resolved.optim.lr for factor in RATE_FACTORS]

    def shape(width: int, depth: int) -> dict[str, Any]:
        require(
            width % arch.head_size == 0, f"the head size, {arch.head_size}, must divide every width, and not {width}"
        )
        keys = {f"model.{stack}_layers": depth for stack in arch.stacks}
        keys |= {"model.width": width, "model.heads": width // arch.head_size}
        if resolved.model.mlp_width:
            keys["model.mlp_width"] = arch.mlp_width * width // arch.width
        if resolved.model.kv_heads:
            keys["model.kv_heads"] = scaled_kv_heads(arch, keys["model.heads"])
        return keys

    sizes = [(width, first_depth) for width in widths] + [(first_width, depth) for depth in depths]
    short_run = {"steps": coordinates.STEPS, "optim.warmup": 0, "optim.schedule": "constant", "eval.tokens": 1}
    if resolved.optim.base_tokens:  # The check stands for the first steps of a long run, so it keeps that run's rate.
        short_run["optim.base_tokens"] = None
    variants = {}
    for width in coordinate_widths:
        variants[f"coordinates at width {width}"] = Variant(
            shape(width, first_depth) | short_run,
            then=Probe("coordinates", coordinates.probe),
            tags={"coordinate_width": width},
        )
    for width, depth in dict.fromkeys(sizes):
        size = f"width {width}, depth {depth}"
        for rate in rates:
            variants[f"{size}, lr {rate:g}"] = Variant(
                shape(width, depth) | {"optim.lr": rate}, tags={"transfer_size": size}
            )

    base_shape: dict[str, Any] = {"model.base_width": first_width, "model.base_depth": first_depth}
    if arch.base_width:  # So that the best rate is a value for the config's own `optim.lr`.
        base_shape = {"model.base_width": arch.base_width, "model.base_depth": arch.base_depth}
    if not rules:
        base_shape = dict.fromkeys(base_shape)
    length = {"tokens": tokens, "eval.every": 10**9}
    if not resolved.batch_size:  # On the dial, it would otherwise grow with the model.
        length["batch_size"] = budget.batch_size(tokens, resolved.seq_len)
    return Experiment(
        base=base,
        config=length | settings | base_shape,
        variants=variants,
        seeds=1,
        equal=None,
        verdicts=False,
        question=f"Does the best learning rate of {base} stay put as the model grows?",
    )
