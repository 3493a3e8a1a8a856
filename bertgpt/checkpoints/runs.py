"""The run directory: where its parts are, its record, and the lock against a second writer."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertgpt.utils import console, locks, records, schema, storage
from bertgpt.utils.errors import UserError, require

FORMAT = 2  # Format 1 has no layers of a user's, no experts, and no hashes of imported modules.
SCORE_KEY = "merit"  # In a checkpoint's progress: its `eval.best` metric, signed so that higher is better.
COMMITTED = "commit_success.txt"  # What Orbax writes last to a checkpoint in a bucket.
# In a bucket, Orbax reads a path as a URL and as a glob, and there are no links to give it instead.
_UNFIT_FOR_BUCKET = re.compile(r"[*?[#;\t]|gs:(?=/|$)")
_INNER_PATH_BYTES = 256  # More than a run's deepest file adds to the workdir's path.
_OBJECT_NAME_BYTES = 1024  # The longest that a bucket allows.
_FOLDERS_SEARCHED = 100  # For the hint that names the runs inside a folder.
_RUNS_SUGGESTED = 5
_STAGE_SHAPE = {"first_step": int, "batch_size": int, "seq_len": int, "weights": [int | float]}
# The part of a run's record that an export's has too.
MODEL_SHAPE = {"arch": dict, "heads": [dict], "framing": dict, "generation?": dict, "code?": {"*": str}}
SHAPE = MODEL_SHAPE | {
    "config": {"batch_size": int, "eval": {"tokens": int}},
    "recipe?": {"name": str, "own": bool, "values": {"task": {"name": str}}},
    "parent?": {"path": str, "step?": int},
    "data": {side: [{"fingerprint": str}] for side in ("train", "valid")},
    "order": {
        "pace": [int | float],
        "block?": int,
        "origin?": [int],
        "stages?": [_STAGE_SHAPE],
        "handover?": {"step": int, "turns": {"*": [int]}},
    },
    "code": {"*": str},
    "parameters?": {"*": int},
    "trained_parameters?": int,
    "validation_task?": str,
    "git_commit?": str,
    "versions?": dict,
    "devices?": dict,
    "mesh?": dict,
    "compute?": dict,
    "earlier": [{"until_step": int, "code?": {"*": str}}],
    "steps": int,
    "horizon?": int,
    "hub_commits?": {"*": str},
    "evaluated?": {"*": str},
    "edition?": int,
    "precision": str,
    "tokenizer": str,
    "flops_per_token": int | float,
}


@dataclass(frozen=True)
class Run:
    """A run directory, which need not exist yet."""

    path: Path

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def base(self) -> Path:
        """The parameters that an adapter leaves frozen, as one checkpoint."""
        return self.path / "base"

    @property
    def cache(self) -> Path:
        """The folder for what several hosts must share, or what must outlast a host."""
        return self.path / ".cache"

    def exists(self) -> bool:
        return storage.exists(self.path / "run.json")

    def record(self) -> dict[str, Any]:
        return records.read(self.path / "run.json", FORMAT, SHAPE)

    def write_record(self, record: dict[str, Any]) -> None:
        records.write(self.path / "run.json", FORMAT, record | {"format": FORMAT})

    def config(self) -> schema.Flat:
        return schema.flatten(self.record()["config"])

    def check_usable(self) -> None:
        """Refuses a directory that holds something other than a run."""
        check_workdir(self.path)
        require(
            self.exists() or storage.is_vacant(self.path),
            f"the workdir {self.path} is not empty and holds no run: name a new folder",
        )

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Makes the directory if need be, and keeps other writers out."""
        self.check_usable()
        return locks.exclusive(self.path, f"another process is training in {self.path}: wait for it, or stop it")


def check_workdir(path: Path) -> None:
    """Refuses a path under which checkpoints could not be written."""
    if storage.is_remote(path):
        if unfit := _UNFIT_FOR_BUCKET.search(str(path).removeprefix("gs://")):
            raise UserError(f"the workdir {path} is in a bucket, so it cannot contain {unfit[0]!r}: choose another")
        limit = _OBJECT_NAME_BYTES
    else:
        limit = os.pathconf("/", "PC_PATH_MAX")
    length = len(os.fsencode(path))
    longest = limit - _INNER_PATH_BYTES
    require(length <= longest, f"the workdir's path has {length:,} bytes: choose one of at most {longest:,}")


def dropout_bits(record: dict[str, Any]) -> Any:
    """Returns the random generator that a run's dropout uses. A record that names none means threefry."""
    return record.get("compute", {}).get("dropout_bits", "threefry")


def code_at(record: dict[str, Any], step: int) -> dict[str, str]:
    """Returns the hashes of the user's files that made a step's checkpoint. A resume may have changed them since."""
    for conditions in record["earlier"]:
        if step <= conditions["until_step"]:
            return conditions.get("code") or {}
    return record["code"]


def saved_steps(checkpoints: Path) -> list[int]:
    """Returns the steps whose save finished, oldest first. On a disk, Orbax names a folder for its step only then."""
    steps = sorted(int(name) for name in storage.names(checkpoints) if name.isdecimal())
    if storage.is_remote(checkpoints):
        return [step for step in steps if storage.exists(checkpoints / str(step) / COMMITTED)]
    return steps


def progress(checkpoint: Path) -> dict[str, Any]:
    """Returns a checkpoint's record, or raises ValueError if that is not as it was written."""
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        content = storage.read(checkpoint / "progress" / "metadata") or b""
        return records.unseal(json.loads(content))
    raise ValueError("its progress record is missing or has changed")


def checkpoint_scores(checkpoints: Path) -> dict[int, float]:
    """Returns, by step, the scores that `eval.best` gave to checkpoints. Higher is better."""
    scores = {}
    for step in saved_steps(checkpoints):
        path = checkpoints / str(step)
        try:
            record = progress(path)
        except ValueError as fault:
            console.say_once(f"warning: {path} is damaged ({fault}), so the best may be lost")
            continue
        score = record.get("progress", {}).get(SCORE_KEY)
        if score is not None:
            scores[step] = score
    return scores


def best_step(checkpoints: Path) -> int | None:
    """Returns the step with the highest score, if any has one. The later step wins a tie."""
    scores = checkpoint_scores(checkpoints)
    return max(scores, key=lambda step: (scores[step], step), default=None)


def find(name: str | os.PathLike[str]) -> tuple[Run, int | None]:
    """Returns the run and the step that `RUN`, `RUN@last`, `RUN@best` or `RUN@8000` names. None is the last step."""
    folder, selector = _split_selector(_without_average(os.fspath(name)))
    run = Run(storage.to_path(folder))
    require(run.path.exists(), f"{folder}: no such directory (a model on the hub is written hf:NAME)")
    if not run.exists():
        message = f"{folder} is not a run directory: it has no run.json"
        if inside := _runs_inside(run.path):
            message += f". Those inside it are {', '.join(inside[:_RUNS_SUGGESTED])}"
        raise UserError(message)

    if selector == "last":
        return run, None
    if selector is not None and selector != "best":
        require(selector.isdecimal(), f"{folder}@{selector}: after @ comes a step, 'last', 'best' or 'ema'")
        return run, int(selector)

    keeps_best = run.config().get("eval.best")
    best = best_step(run.checkpoints) if keeps_best else None
    if selector == "best" and best is None:
        why = (
            "has no evaluated checkpoint yet" if keeps_best else "is a pretraining run, which keeps no best checkpoint"
        )
        raise UserError(f"{folder} {why}: use @last or @STEP")
    return run, best


def names_average(name: str) -> bool:
    """Whether a run's name has `@ema` in it, before or after any step."""
    return _without_average(name) != name


def _without_average(name: str) -> str:
    without = re.sub(r"@ema(?=(@[^/@]*)?$)", "", name)
    return name if without == name or storage.exists(storage.to_path(name)) else without


def _split_selector(name: str) -> tuple[str, str | None]:
    """Splits `RUN@SELECTOR` in two, unless the whole of it is a path that exists."""
    match = re.fullmatch(r"(?P<folder>.+)@(?P<selector>[^/]*)", name, re.DOTALL)
    if storage.exists(storage.to_path(name)) or not match:
        return name, None
    return match["folder"], match["selector"]


def _runs_inside(folder: Path) -> list[str]:
    if not folder.is_dir():
        return []
    children = storage.names(folder)[:_FOLDERS_SEARCHED]
    return [child for child in children if (folder / child).is_dir() and Run(folder / child).exists()]


def logs(folder: Path) -> list[storage.File]:
    """Returns the objects that show the progress of a run or a sweep in a bucket: metrics, and commit markers."""
    return [file for file in storage.objects(folder) if file.path.name in ("metrics.jsonl", COMMITTED)]
