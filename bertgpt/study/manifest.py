"""A sweep's own files.

sweep.json        the plan: variants, seeds, metrics, and what decides each variant's results
code/             the user's experiment file
VARIANT/seed-N/   a run, with `then/` for its fine-tuning runs and `result.json` once all of it is done
"""

from pathlib import Path
from typing import Any

from bertgpt.study.experiment import MOST_SEEDS
from bertgpt.utils import records, storage
from bertgpt.utils.errors import require

FORMAT = 1
RECORD, RESULT, FAILURE = "sweep.json", "result.json", ".failure"
_SHAPE = {
    **dict.fromkeys(("experiment", "question"), str),
    **{name: {"*": dict} for name in ("variants", "removed", "tags")},
    "recipes": {"*": {"task": {"name": str}}},
    **{name: {"*": str} for name in ("against", "code")},
    "baseline": str | None,
    "metrics": [str],
    "lower_is_better": bool | None,
    "seeds": int,
}
_RESULT_SHAPE = {"metrics": {"*": int | float | str | None}, "steps": {"*": dict}, "seconds": int | float}


def read(root: Path) -> dict[str, Any]:
    """Empty if there is no sweep yet."""
    if not storage.exists(root / RECORD):
        return {}
    record = records.read(root / RECORD, FORMAT, _SHAPE)
    whole = record["metrics"] and record["variants"].keys() <= record["tags"].keys()
    require(
        whole and 1 <= record["seeds"] <= MOST_SEEDS, f"{root / RECORD} is damaged: see its metrics, tags and seeds"
    )
    return record


def result(folder: Path) -> dict[str, Any] | None:
    remedy = "Delete it and run the sweep again: what was trained is kept"
    return records.read(folder / RESULT, FORMAT, _RESULT_SHAPE, remedy) if storage.exists(folder / RESULT) else None


def ever_planned(record: dict[str, Any]) -> dict[str, Any]:
    """The variants, with those that have since been taken out of the experiment."""
    return record.get("removed", {}) | record.get("variants", {})
