"""The files in a sweep's workdir, and how they are read.

sweep.json        the manifest: variants, seeds, metrics, and what decides each variant's results
code/             copies of the user's Python files
VARIANT/seed-N/   a trial: its run, `then/` for its fine-tuning runs, and `result.json` once all of it is done;
                  for an existing model that was prompted with a suite, also `bootstrap.json`
tuning/VARIANT/   the runs that tuned the variant, and `tuning.json` with what they found
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertgpt.study.experiment import MOST_SEEDS
from bertgpt.study.significance import Until
from bertgpt.training.metrics import to_json
from bertgpt.utils import hub, records, storage
from bertgpt.utils.errors import require
from bertgpt.utils.metric import Metric

FORMAT = 2  # Format 1 has none of the optional keys.
RESULT_FORMAT = 1
MANIFEST = "sweep.json"
RESULT = "result.json"
FAILURE = ".failure"  # Holds the error message of a trial that failed.
DIVERGED = ".diverged"  # Marks a trial that failed because its loss was not finite.
TUNING = "tuning.json"

_BOUND = int | float | None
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
    "declared_metrics?": [{"name": str, "lower_is_better": bool, "low": _BOUND, "high": _BOUND}],
    "until?": {"margin": int | float, "looks": [int]},
    "published?": {"*": int | float},
    "added_seeds?": {"*": int},
    "hub_commits?": {"*": str},
    "hub_model_commits?": {"*": str},
}
_TUNING_SCHEMA = {
    "searches": [{"key": str, "metric": str, "values": list, "scores": [int | float | None], "at_edge": bool}],
    "chosen": dict,
}
_RESULT_SCHEMA = {"metrics": {"*": int | float | str | None}, "steps": {"*": dict}, "seconds": int | float}


def read(root: Path) -> dict[str, Any]:
    """The manifest, or an empty dict if there is no sweep yet."""
    path = root / MANIFEST
    if not storage.exists(path):
        return {}
    record = records.read(path, FORMAT, _MANIFEST_SCHEMA)
    all_have_tags = record["variants"].keys() <= record["tags"].keys()
    until = record.get("until")
    looks = (until["looks"] or [0]) if until else []
    seed_counts = [record["seeds"], *(record.get("added_seeds") or {}).values(), *looks]
    require(
        record["metrics"] and all_have_tags and all(1 <= count <= MOST_SEEDS for count in seed_counts),
        f"{path} is damaged: see its metrics, tags and seeds",
    )
    return record


def read_result(trial_path: Path) -> dict[str, Any] | None:
    """A trial's `result.json`, or None if the trial is unfinished."""
    return _read_if_written(trial_path / RESULT, _RESULT_SCHEMA)


def read_tuning(folder: Path) -> dict[str, Any] | None:
    """A variant's `tuning.json`, or None if its tuning is unfinished."""
    return _read_if_written(folder / TUNING, _TUNING_SCHEMA)


def _read_if_written(path: Path, shape: dict[str, Any]) -> dict[str, Any] | None:
    if not storage.exists(path):
        return None
    remedy = "Delete it and run the sweep again: what was trained is kept"
    return records.read(path, RESULT_FORMAT, shape, remedy)


def seeds_of(record: dict[str, Any], variant: str) -> int:
    """The variant's number of seeds, with those that `--until` added."""
    return max(record.get("seeds", 0), (record.get("added_seeds") or {}).get(variant, 0))


def hub_commits(record: dict[str, Any]) -> dict[str, str]:
    """The commit of each hub data set, as the sweep first saw it."""
    return record.get("hub_commits") or {}


def hub_model_commits(record: dict[str, Any]) -> dict[str, str]:
    """The same for each hub model or tokenizer."""
    return record.get("hub_model_commits") or {}


@contextlib.contextmanager
def keeping_hub_commits(root: Path) -> Iterator[None]:
    """Inside the block, a sweep that has begun reads what its first trials read, even if the hub has changed."""
    record = read(root)
    with hub.pinning(hub_commits(record), hub.DATA_SET_PINS), hub.pinning(hub_model_commits(record), hub.MODEL_PINS):
        yield


def until(record: dict[str, Any]) -> Until | None:
    plan = record.get("until")
    return Until(plan["margin"], plan["looks"]) if plan else None


def as_stored(values: dict[str, Any]) -> dict[str, Any]:
    """The values as they would be read back from JSON, in which what is not finite is null."""
    return json.loads(to_json(values))


def declared_metrics(record: dict[str, Any]) -> list[Metric]:
    metrics = []
    for stored in record.get("declared_metrics") or ():
        bounds = {bound: stored[bound] for bound in ("low", "high") if stored[bound] is not None}
        metrics.append(Metric(stored["name"], stored["lower_is_better"], **bounds))
    return metrics


def all_variants(record: dict[str, Any]) -> dict[str, Any]:
    """The manifest's variants, with those that have since been removed from the experiment."""
    return record.get("removed", {}) | record.get("variants", {})
