"""Where a run starts: fresh, from `init`'s parameters, from `branch`'s whole state, or from its own checkpoint."""

import functools
from dataclasses import dataclass, field
from typing import Any

from bertgpt.checkpoints import formats, runs
from bertgpt.checkpoints.stored import Stored
from bertgpt.settings import Settings
from bertgpt.utils import editions
from bertgpt.utils.errors import naming, require
from bertgpt.utils.usercode import Code


@dataclass(frozen=True)
class Start:
    run: runs.Run | None = None
    """The run that is resumed."""
    record: dict[str, Any] = field(default_factory=dict)
    """Its `run.json`, which wins over the config and the parent."""
    parent: Stored | None = None
    """The model that `init` or `branch` names. None once the run has a checkpoint, so a resume needs no parent."""
    trunk: runs.Run | None = None
    """The parent's run, for a branch."""
    first_step: int = 0
    """A branch counts on from its trunk's step. A resume does not change this."""
    shape: formats.Shape | None = None
    """The model that `record` describes."""

    @functools.cached_property
    def earlier_record(self) -> dict[str, Any]:
        """That of the run which this one goes on from: its own, or its trunk's. It is empty for any other."""
        return self.record or (self.trunk.record() if self.trunk else {})

    @functools.cached_property
    def edition(self) -> int:
        """Of the rules that make its batches. A branch goes on with its trunk's."""
        earlier = self.earlier_record
        edition = earlier.get("edition", editions.FIRST) if earlier else editions.CURRENT
        require(
            edition <= editions.CURRENT, f"this run reads its data by edition {edition} of the rules: upgrade bertgpt"
        )
        return edition


def find_start(settings: Settings, existing: runs.Run | None, code: Code) -> Start:
    record = existing.record() if existing else {}
    shape = None
    if existing:
        with naming(str(existing.path)):  # Whether a file may have changed is for `resume.py` to say.
            shape = formats.shape(record, code, may_differ=True)
    has_checkpoint = existing is not None and runs.saved_steps(existing.checkpoints)
    parent = None if has_checkpoint else _find_parent(settings, record, code)
    if not settings.branch:
        return Start(existing, record, parent, shape=shape)

    trunk = runs.find(parent.name)[0] if parent else None
    if record:
        return Start(existing, record, parent, trunk, first_step=record["parent"]["step"], shape=shape)
    assert parent
    return Start(existing, record, parent, trunk, first_step=parent.step or 0)


def _find_parent(settings: Settings, record: dict[str, Any], code: Code) -> Stored | None:
    name = settings.init or settings.branch
    if recorded := record.get("parent"):  # The parent may have trained on since.
        name = recorded["path"]
        if recorded["step"] is not None:
            name = f"{name}@{recorded['step']}"
    if not name:
        return None
    if settings.branch:
        require(formats.is_run(name), f"branch={name} is not a run, so it has no optimizer state: use init")
        require(not runs.names_average(name), f"branch={name} is an average, so it has no optimizer state: use init")
    return formats.find_model(name, code)
