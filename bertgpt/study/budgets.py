"""How long each arm trains: its cost, the budget that it shares with the baseline, and where it branches."""

import dataclasses
from collections.abc import Mapping, Sequence

from bertgpt import config
from bertgpt.data import stages
from bertgpt.model import cost
from bertgpt.study.arm import Arm
from bertgpt.study.experiment import RUNG, Experiment
from bertgpt.study.scaling import pitfalls, points
from bertgpt.training.job import Job
from bertgpt.utils import console
from bertgpt.utils.errors import require

# What a loss depends on, and the size dial changes.
_SAME_ALONG_A_LADDER = ("seq_len", "tokenizer.vocab_size", "eval.tokens", "data.train")


def _job(arm: Arm) -> Job:
    return arm.job if arm.reads_buckets else arm.job.without_bucket()


def with_cost(arm: Arm) -> Arm:
    """Fills in `steps` and `flops_per_step` from the arm's config. With stages, that is the mean of its own steps."""
    job = _job(arm)
    steps = job.estimated_steps
    flops = job.total(job.flops_per_step, steps, arm.first_step)
    return dataclasses.replace(arm, steps=steps, flops_per_step=flops / (steps - arm.first_step))


def parameters(arm: Arm) -> int:
    """Of the model that it pretrains, with the embeddings."""
    return cost.total_parameters(_job(arm).model.module)


def steps_for_flops(arm: Arm, flops: float) -> int:
    job = _job(arm)
    return max(1, round(job.steps_for(flops, job.flops_per_step)))


def _steps_for_budget(experiment: Experiment, arm: Arm, budget: float) -> int:
    """That many times the arm's length. With stages, twice the FLOPs or tokens need not be twice the steps."""
    counts_steps = experiment.equal not in ("flops", "tokens") and arm.flat["steps"]
    if counts_steps or not arm.flat["data.stages"]:
        return max(1, round(arm.steps * budget))
    if experiment.equal == "flops":
        return steps_for_flops(arm, budget * arm.flops)
    job = _job(arm)
    tokens = budget * job.total(job.estimated_tokens_per_step, arm.steps)
    return max(1, round(job.steps_for(tokens, job.estimated_tokens_per_step)))


def match(experiment: Experiment, arm: Arm, baseline: Arm) -> Arm:
    """Gives the arm the baseline's steps, tokens or FLOPs, as `experiment.equal` says, times its variant's `length`."""
    if not arm.recipe:
        return arm
    variant = experiment.each[arm.name]

    def with_length(key: str, budget: float) -> Arm:
        length = max(1, round(budget * variant.length))
        return with_cost(dataclasses.replace(arm, flat=config.override(arm.flat, {key: length})))

    of_size = experiment.ladder.get(variant.tags.get(RUNG, ""), {}) if isinstance(experiment.ladder, Mapping) else {}
    own_keys = [key for key, value in variant.config.items() if key not in of_size or value != of_size[key]]
    sets_length = any(key in own_keys for key in config.LENGTH_KEYS)
    if sets_length or not experiment.equal or not baseline.recipe:
        return arm if variant.length == 1 else with_length("steps", arm.steps)
    if not arm.flat["batch_size"]:  # Left to follow, it would differ between the arms, and confound them.
        arm = with_cost(dataclasses.replace(arm, flat=arm.flat | {"batch_size": _rows_like(baseline, arm)}))
    if experiment.equal == "flops":
        job = _job(arm)
        return with_length("steps", job.steps_for(baseline.flops, job.flops_per_step))
    if baseline.flat["tokens"]:
        return with_length("tokens", baseline.flat["tokens"])
    if experiment.equal == "tokens":
        job = _job(baseline)
        return with_length("tokens", job.total(job.estimated_tokens_per_step, baseline.steps))
    return with_length("steps", baseline.steps)


def _rows_like(baseline: Arm, arm: Arm) -> int:
    """The batch size that gives `arm` the baseline's positions in each step."""
    settings = _job(baseline).settings
    return max(1, settings.batch_rows * settings.seq_len // arm.flat["seq_len"])


def link_branch(branch: Arm, trunk: Arm) -> tuple[Arm, Arm]:
    """Returns the branch, which starts at its decay phase, and the trunk, which keeps its checkpoint of that step."""
    for arm in (branch, trunk):
        require(
            arm.flat.get("optim.schedule") == "wsd" and not arm.flat["tokens"],
            f"variant {branch.name}: a branch and its trunk need optim.schedule=wsd, and a length in steps",
        )
    branch_point = _decay_start(branch)
    require(
        0 < branch_point <= _decay_start(trunk),
        f"variant {branch.name}: it must be shorter than {trunk.name}, and longer than its cool-down",
    )
    require(
        _has_trunks_stages(branch, trunk),
        f"variant {branch.name}: its data.stages differ from {trunk.name}'s before step {branch_point}, its cool-down",
    )
    keep_steps = sorted({branch_point, *trunk.flat["checkpoint.keep_steps"]})
    branch = dataclasses.replace(branch, trunk=trunk.name, first_step=branch_point)
    if branch.flat["data.stages"]:
        branch = with_cost(branch)
    trunk = dataclasses.replace(trunk, flat=trunk.flat | {"checkpoint.keep_steps": keep_steps})
    return branch, trunk


def _has_trunks_stages(branch: Arm, trunk: Arm) -> bool:
    """Whether their stages are the same up to the branch point. One that begins at a share of the run may not be."""
    if not (branch.flat["data.stages"] or trunk.flat["data.stages"]):
        return True
    own, trunks = (stages.before(_job(arm).data.stages_of(arm.steps), _decay_start(branch)) for arm in (branch, trunk))
    return own == trunks


def _decay_start(arm: Arm) -> int:
    """The step at which the WSD schedule's decay phase (its cool-down) begins."""
    decay = arm.flat["optim.decay"]
    decay_steps = decay if decay >= 1 else round(decay * arm.steps)
    return int(arm.steps - decay_steps)


def on_ladder(experiment: Experiment, arms: dict[str, Arm]) -> dict[str, Arm]:
    """Gives each rung its budget. A size's shorter runs branch from its longest, and its tuning is the first size's."""
    rungs: dict[str, Arm] = {}
    smallest: dict[str, str] = {}
    longest: dict[tuple[str, str], str] = {}
    for name, variant in experiment.each.items():
        tags = variant.tags
        arm = arms[name]
        steps = _steps_for_budget(experiment, arm, tags["budget"])
        length = {"batch_size": _job(arm).settings.batch_rows, "steps": steps}
        arm = with_cost(dataclasses.replace(arm, flat=config.override(arm.flat, length)))

        first = smallest.setdefault(tags["variant"], name)
        if first != name:
            _check_rung(arm, rungs[first])
            arm = dataclasses.replace(arm, tuned_by=first if arm.tune else None)
        trunk = longest.setdefault((tags["variant"], tags[RUNG]), name)
        if trunk == name:
            _check_growth(
                arm, [rungs[other] for (of, _size), other in longest.items() if of == tags["variant"] and other != name]
            )
        elif _can_branch(arm, rungs[trunk]):
            arm, rungs[trunk] = link_branch(arm, rungs[trunk])
        rungs[name] = arm
    _warn_if_too_few(len(experiment.ladder), len(experiment.budgets))
    _warn_of_long_warmups(list(rungs.values()))
    return rungs


def _check_growth(arm: Arm, earlier_sizes: Sequence[Arm]) -> None:
    for earlier in earlier_sizes:
        require(
            _job(earlier).model.flops_per_token < _job(arm).model.flops_per_token,
            f"{arm.name} is no larger than {earlier.name}: a ladder's sizes must grow, and no variant may set them",
        )


def _warn_if_too_few(sizes: int, budgets: int) -> None:
    fits_law = sizes >= points.MIN_LEVELS and budgets > 1
    fits_curve = min(sizes, budgets) == 1 and sizes * budgets >= points.MIN_CURVE_RUNS
    if not fits_law and not fits_curve:
        console.say_once(
            f"warning: {sizes} sizes with {budgets} budgets will give no law and no multiplier. "
            "That takes three sizes with two budgets, or four of either with one of the other"
        )


def _warn_of_long_warmups(rungs: Sequence[Arm]) -> None:
    """Now, since `scaling` can say so only after all the training."""
    in_steps = [arm for arm in rungs if arm.flat["optim.warmup"] >= 1]
    if short := [arm.name for arm in in_steps if arm.flat["optim.warmup"] > pitfalls.MOST_WARMUP * arm.steps]:
        console.say_once(
            f"warning: warmup takes over {pitfalls.MOST_WARMUP:.0%} of {len(short)} run(s), such as {short[0]}, "
            "which bends the law: shorten optim.warmup, or lengthen them"
        )
    with_decay = [arm for arm in in_steps if arm.flat["optim.schedule"] == "wsd"]
    if whole := [arm.name for arm in with_decay if _decay_start(arm) < arm.flat["optim.warmup"]]:
        console.say_once(
            f"warning: {len(whole)} run(s), such as {whole[0]}, begin to decay during warmup. Each is trained whole, "
            "at the rate for its own length, and not as a cool-down: shorten optim.warmup, or lengthen them"
        )


def _can_branch(arm: Arm, trunk: Arm) -> bool:
    """Whether the trunk passes through the very state at which the arm's decay begins."""
    warmup = arm.flat["optim.warmup"]
    has_same_warmup = warmup == 0 or warmup >= 1  # Otherwise it is a share of each run's length.
    is_wsd = arm.flat["optim.schedule"] == "wsd"
    is_on_plateau = max(1, warmup) <= _decay_start(arm) <= _decay_start(trunk)
    return is_wsd and has_same_warmup and is_on_plateau and _has_trunks_stages(arm, trunk)


def _check_rung(arm: Arm, smallest: Arm) -> None:
    differing = [key for key in _SAME_ALONG_A_LADDER if arm.flat[key] != smallest.flat[key]]
    require(
        not differing,
        f"{arm.name} and {smallest.name} differ in {', '.join(differing)}, so their losses would not compare: "
        "set each in the experiment's config",
    )
    require(
        arm.flat["model.base_width"] or not arm.tune.keys() & arm.flat.keys(),
        f"variant {arm.name}: values tuned at the smallest size need the transfer rules to hold at the others: "
        "use sizes of the dial, or set model.base_width",
    )
