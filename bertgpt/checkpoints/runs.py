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

FORMAT = 1
SCORE_KEY = "merit"  # In a checkpoint's progress: its `eval.best` metric, signed so that higher is better.
COMMITTED = "commit_success.txt"  # What Orbax writes last to a checkpoint in a bucket.
# In a bucket, Orbax reads a path as a URL and as a glob, and there are no links to give it instead.
_UNFIT_FOR_BUCKET = re.compile(r"[*?[#;\t]|gs:(?=/|$)")
_INNER_PATH_BYTES = 256  # More than a run's deepest file adds to the workdir's path.
MODEL = {"arch": dict, "heads": [dict], "framing": dict, "generation?": dict}  # An export's record has these too.
_SHAPE = MODEL | {
    "config": {"batch_size": int, "eval": {"tokens": int}},
    "recipe?": {"name": str, "own": bool, "values": {"task": {"name": str}}},
    "parent?": {"path": str, "step?": int},
    "data": {side: [{"fingerprint": str}] for side in ("train", "valid")},
    "order": {"pace": [int | float], "block?": int, "origin?": [int]},
    "code": {"*": str},
    "earlier": list,
    "steps": int,
    "precision": str,
    "tokenizer": str,
    "flops_per_token": int | float,
}


@dataclass(frozen=True)
class Run:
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
        """For what several hosts must share, or what must outlast a host."""
        return self.path / ".cache"

    def exists(self) -> bool:
        return storage.exists(self.path / "run.json")

    def record(self) -> dict[str, Any]:
        return records.read(self.path / "run.json", FORMAT, _SHAPE)

    def write_record(self, record: dict[str, Any]) -> None:
        records.write(self.path / "run.json", FORMAT, record)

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
        limit = 1024
    else:
        limit = os.pathconf("/", "PC_PATH_MAX")
    length = len(os.fsencode(path))
    longest = limit - _INNER_PATH_BYTES
    require(length <= longest, f"the workdir's path has {length:,} bytes: choose one of at most {longest:,}")


def dropout_bits(record: dict[str, Any]) -> Any:
    """The generator that a run's dropout uses. A record that names none means threefry."""
    return record.get("compute", {}).get("dropout_bits", "threefry")


def saved_steps(checkpoints: Path) -> list[int]:
    """The steps whose save finished, oldest first. On a disk, Orbax names a folder for its step only then."""
    found = sorted(int(name) for name in storage.names(checkpoints) if name.isdecimal())
    if storage.is_remote(checkpoints):
        return [step for step in found if storage.exists(checkpoints / str(step) / COMMITTED)]
    return found


def progress(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's record. It raises ValueError if that is not as it was written."""
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        return records.unseal(json.loads(storage.read(checkpoint / "progress" / "metadata") or b""))
    raise ValueError("its progress record is missing or has changed")


def checkpoint_scores(checkpoints: Path) -> dict[int, float]:
    """For the checkpoints that were judged by `eval.best`. Higher is better."""
    found = {}
    for step in saved_steps(checkpoints):
        try:
            found[step] = progress(checkpoints / str(step)).get("progress", {}).get(SCORE_KEY)
        except ValueError as fault:
            console.say_once(f"warning: {checkpoints / str(step)} is damaged ({fault}), so the best may be lost")
    return {step: score for step, score in found.items() if score is not None}


def best_step(checkpoints: Path) -> int | None:
    """The later one wins a tie."""
    found = checkpoint_scores(checkpoints)
    return max(found, key=lambda step: (found[step], step), default=None)


def find(name: str | os.PathLike[str]) -> tuple[Run, int | None]:
    """The run and the step that `RUN`, `RUN@last`, `RUN@best` or `RUN@8000` names. None is the last step."""
    name, which = os.fspath(name), None
    if not storage.exists(storage.to_path(name)) and (parts := re.fullmatch(r"(.+)@([^/]*)", name, re.DOTALL)):
        name, which = parts.groups()
    run = Run(storage.to_path(name))
    require(run.path.exists(), f"{name}: no such directory (a model on the hub is written hf:NAME)")
    if not run.exists():
        children = storage.names(run.path)[:100] if run.path.is_dir() else []
        inside = [child for child in children if (run.path / child).is_dir() and Run(run.path / child).exists()]
        hint = f". Those inside it are {', '.join(inside[:5])}" * bool(inside)
        raise UserError(f"{name} is not a run directory: it has no run.json{hint}")
    if which in (None, "best"):
        judged = run.config().get("eval.best")
        best = best_step(run.checkpoints) if judged else None
        why = "has no evaluated checkpoint yet" if judged else "is a pretraining run, which keeps no best checkpoint"
        require(best is not None or not which, f"{name} {why}: use @last or @STEP")
        return run, best
    require(which == "last" or which.isdecimal(), f"{name}@{which}: after @ comes a step, 'last' or 'best'")
    return run, None if which == "last" else int(which)


def logs(folder: Path) -> list[storage.File]:
    """In a bucket, what shows the progress of a run or of a sweep: its metrics, and its checkpoints' marks."""
    return [file for file in storage.objects(folder) if file.path.name in ("metrics.jsonl", COMMITTED)]


def saves(folder: Path) -> list[str]:
    """In a bucket, the checkpoints of a run or of all a sweep's runs."""
    return [
        str(file.path) for file in logs(folder) if file.path.name == COMMITTED and file.path.parent.name.isdecimal()
    ]
