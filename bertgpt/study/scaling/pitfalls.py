"""What makes a ladder's law wrong (Porian et al. 2024; Muennighoff et al. 2023), where its runs show it."""

from collections.abc import Iterator

from bertgpt.study.scaling.points import Ladder, levels

_LEAST_SHARE_COUNTED = 0.8  # Of 6 N D, with every parameter in N.
MOST_WARMUP = 0.25  # As a share of a run's tokens.
_MOST_EPOCHS = 4
KAPLAN_LIKE_EXPONENT = 0.6


def find(ladder: Ladder) -> Iterator[str]:
    runs = ladder.runs
    extras = ladder.extras
    count = len(runs.loss)
    if copies := count - len(ladder.distinct_runs.loss):
        yield f"{copies} of {count} runs are exact copies of others, and count once"

    if "all_parameters" in extras:
        counted = runs.flops / (6 * extras["all_parameters"] * runs.tokens)
        # An untied table or idle experts are rightly left out too, so this needs an N that is not the total.
        if counted.min() < _LEAST_SHARE_COUNTED and (runs.parameters < extras["all_parameters"]).any():
            yield (
                f"the FLOPs are as little as {counted.min():.0%} of 6 N D with every parameter counted. If they leave "
                "out the head, small models look cheaper than they are, and the best size grows too fast"
            )

    if "warmup_tokens" in extras:
        shares = extras["warmup_tokens"] / runs.tokens
        if long_warmups := int((shares > MOST_WARMUP).sum()):
            yield (
                f"{long_warmups} of {count} runs spend over {MOST_WARMUP:.0%} of their tokens in warmup, up to "
                f"{min(1, shares.max()):.0%}. That makes short runs look worse than they are: shorten the warmup"
            )

    was_searched = "rates_tried" in extras and extras["rates_tried"].max() > 1
    is_scaled = "has_transfer_rules" in extras and extras["has_transfer_rules"].all()
    has_one_rate = "rate" in extras and len(set(extras["rate"])) == 1
    if has_one_rate and len(levels(runs.parameters)) > 1 and not was_searched and not is_scaled:
        yield (
            f"every size has the rate {extras['rate'][0]:g}, and the best rate moves with size: "
            "tune each size, or use the transfer rules"
        )
    if was_searched and (at_edge := int(extras["rate_is_at_edge"].sum())):
        yield f"in {at_edge} of {count} runs the best rate is the highest or lowest tried, so they may be undertuned"

    if "epochs" in extras and (repeating := int((extras["epochs"] > _MOST_EPOCHS).sum())):
        yield (
            f"{repeating} of {count} runs read their text more than {_MOST_EPOCHS} times, up to "
            f"{extras['epochs'].max():.3g}. Repeated tokens are worth less than the law takes them to be"
        )


def of_exponent(interval: list[float] | None) -> Iterator[str]:
    if interval and interval[0] > KAPLAN_LIKE_EXPONENT:
        yield (
            "the best size grows well above FLOPs^0.5. Check that the FLOPs count the head, that the warmup is short "
            "in the smallest runs, and that each size's rate is tuned"
        )
