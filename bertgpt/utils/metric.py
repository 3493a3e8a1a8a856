"""What a metric's values mean: which way is better, and the range that they lie in."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Metric:
    """Declares a metric of your own, in `Experiment(metric=...)` or in a fine-tuning task's `metrics`."""

    name: str
    lower_is_better: bool
    low: float = -math.inf
    high: float = math.inf


_ERRORS = ("loss", "nll", "bits_per_byte", "rmse", "mse", "mae", "wer", "cer")
_SHARES = (
    "f1_macro",
    "accuracy",
    "accuracy_norm",
    "chance",
    "f1",
    "f1_binary",
    "precision",
    "recall",
    "exact_match",
    "rouge_l",
    "mrr",
)
_CENTRED_ACCURACIES = ("centred", "centred_norm")
_CORRELATIONS = ("matthews", "pearson", "spearman")
_STANDARD = (
    *(Metric(name, lower_is_better=True, low=0) for name in _ERRORS),
    *(Metric(name, lower_is_better=False, low=0, high=1) for name in _SHARES),
    *(Metric(name, lower_is_better=False, low=-1, high=1) for name in (*_CORRELATIONS, *_CENTRED_ACCURACIES)),
    Metric("truncated_prompts", lower_is_better=True, low=0, high=1),
    Metric("perplexity", lower_is_better=True, low=1),
    Metric("average", lower_is_better=False, low=-1, high=1),  # Of a benchmark suite.
    Metric("bleu", lower_is_better=False, low=0, high=100),
)
_STANDARD_BY_NAME = {metric.name: metric for metric in _STANDARD}
# In a name that nothing declares, such as `unigram_loss`, one of these means that lower is better.
_WORDS_OF_A_LOSS = ("loss", "perplexity", "bits_per_byte", "rmse")


def standard(name: str) -> Metric | None:
    """The declaration of a standard metric, also by a name such as `tag/f1`, `recall@5` or `valid/ema_loss`."""
    _prefix, _, last_part = name.rpartition("/")
    quantity, _, _cutoff = last_part.removeprefix("ema_").removeprefix("mismatched_").partition("@")
    declared = _STANDARD_BY_NAME.get(quantity)
    return replace(declared, name=name) if declared else None


def of(metric: str | Metric) -> Metric:
    """The metric's declaration, or else what its name suggests."""
    if isinstance(metric, Metric):
        return metric
    return standard(metric) or Metric(metric, lower_is_better=any(word in metric for word in _WORDS_OF_A_LOSS))


def by_name(*metrics: str | Metric) -> dict[str, Metric]:
    return {name_of(metric): of(metric) for metric in metrics}


def name_of(metric: str | Metric) -> str:
    return metric.name if isinstance(metric, Metric) else metric
