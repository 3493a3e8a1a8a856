"""Runs as rows, for a data frame."""

import os
from typing import Any

from bertgpt.study import results


def load_runs(*folders: str | os.PathLike[str], history: bool = False) -> list[dict[str, Any]]:
    """A dict for each run at or below the folders, which `pandas.DataFrame` takes as its rows.

    It has `run`, `state`, every config key and the final metrics; and for a sweep's run, `variant` and `seed`. With
    `history`, there is one for each line of metrics instead. Where a metric has a key's name, as `tokens` does, the
    key is `config.tokens`.
    """
    entries, _ = results.gather([os.fspath(folder) for folder in folders])
    metric_names = {"tokens"}.union(*(entry.final_metrics for entry in entries))
    rows = []
    for entry in entries:
        settings = {f"config.{key}" if key in metric_names else key: value for key, value in entry.settings.items()}
        for metrics in entry.history if history else [entry.final_metrics]:
            rows.append({"run": entry.name, "state": entry.state, **settings, **metrics})
    return rows
