"""The files in a sweep's workdir, and how they are read.

sweep.json        the manifest: variants, seeds, metrics, and what decides each variant's results
code/             copies of the user's Python files
VARIANT/seed-N/   a trial: its run, `then/` for its fine-tuning runs, and `result.json` once all of it is done
"""

from pathlib import Path
from typing import Any

from bertgpt.study.experiment import MOST_SEEDS
from bertgpt.utils import records, storage
from bertgpt.utils.errors import require

FORMAT = 1
MANIFEST = "sweep.json"
RESULT = "result.json"
FAILURE = ".failure"  # Holds the error message of a trial that failed.

_MANIFEST_SCHEMA = {
    "experiment": str,
    "question": str,
    "variants": {"*": dict},
    "removed": {"*": dict},
    "tags": {"*": dict},
    "recipes": {"*": {"task": {"name": str}}},
    "against": {"*": str},
    "code": {"*": str},
    "baseline": str | None,
    "metrics": [str],
    "lower_is_better": bool | None,
    "seeds": int,
}
_RESULT_SCHEMA = {"metrics": {"*": int | float | str | None}, "steps": {"*": dict}, "seconds": int | float}


def read(root: Path) -> dict[str, Any]:
    """The manifest, or an empty dict if there is no sweep yet."""
    path = root / MANIFEST
    if not storage.exists(path):
        return {}
    record = records.read(path, FORMAT, _MANIFEST_SCHEMA)
    all_have_tags = record["variants"].keys() <= record["tags"].keys()
    require(
        record["metrics"] and all_have_tags and 1 <= record["seeds"] <= MOST_SEEDS,
        f"{path} is damaged: see its metrics, tags and seeds",
    )
    return record


def read_result(trial_path: Path) -> dict[str, Any] | None:
    """A trial's `result.json`, or None if the trial is unfinished."""
    path = trial_path / RESULT
    if not storage.exists(path):
        return None
    remedy = "Delete it and run the sweep again: what was trained is kept"
    return records.read(path, FORMAT, _RESULT_SCHEMA, remedy)


def all_variants(record: dict[str, Any]) -> dict[str, Any]:
    """The manifest's variants, with those that have since been removed from the experiment."""
    return record.get("removed", {}) | record.get("variants", {})
