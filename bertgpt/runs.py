"""The run directory: where its parts are, its record, and the guard against a second writer."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertgpt import console, schema, storage
from bertgpt.errors import UserError, require

FORMAT = 1


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def record(self) -> dict[str, Any]:
        record = storage.read_record(self.path / "run.json", FORMAT)
        require({"config", "arch", "heads"} <= record.keys(), f"{self.path / 'run.json'} is not a bertgpt run's")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        storage.write_record(self.path / "run.json", FORMAT, record)

    def config(self) -> schema.Flat:
        return schema.flatten(self.record()["config"])

    def check_usable(self) -> None:
        """Refuses a directory that holds something other than a run."""
        if self.path.exists() and not self.exists():
            require(self.path.is_dir(), f"the workdir {self.path} is a file: name a folder")
            others = [name for name in os.listdir(self.path) if not name.startswith(".") and name != "lost+found"]
            require(not others, f"the workdir {self.path} is not empty and holds no run: name a new folder")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Makes the directory if need be, and keeps other writers out.

        The kernel holds the lock and drops it when the process ends, however that happens. If the work ends
        with nothing written, the folders made for it are removed.
        """
        self.check_usable()
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        storage.make_directory(self.path, "choose another workdir")
        handle = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                made = []
                raise UserError(f"another process is training in {self.path}: wait for it, or stop it") from None
            except OSError as error:
                console.warn(f"cannot lock {self.path} ({error.strerror}), so a second process would not be refused")
            yield
        finally:
            with contextlib.suppress(OSError):
                for folder in made:
                    folder.rmdir()
            os.close(handle)


def find(name: str | os.PathLike[str]) -> tuple[Run, int | None]:
    """The run and the step that `RUN`, `RUN@last`, `RUN@best` or `RUN@8000` names. None is the last step."""
    name, which = os.fspath(name), "last"
    if not storage.to_path(name).exists() and (parts := re.fullmatch(r"(.+)@([^/]*)", name)):
        name, which = parts.groups()
    run = Run(storage.to_path(name))
    require(run.path.exists(), f"{name}: no such directory (a model on the hub is written hf:NAME)")
    require(run.exists(), f"{name} is not a run directory: it has no run.json")
    require(which != "best", f"{name} is a pretraining run, which keeps no best checkpoint: use @last or @STEP")
    require(which == "last" or which.isdecimal(), f"{name}@{which}: after @ comes a step or 'last'")
    return run, None if which == "last" else int(which)
