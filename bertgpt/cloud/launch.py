"""Starts, watches and stops a launch. All that is known of it is in the bucket, so any machine can take over."""

import dataclasses
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertgpt.checkpoints import runs
from bertgpt.cloud import bundle, host
from bertgpt.cloud.backends import PLACES, Backend, Existing, Gke, Queued, Refused, call
from bertgpt.training import metrics
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import Failed, Stopped, UserError, require

FORMAT = 1
SILENT_LOOKS = 60  # 20 minutes. A running host sends its log every minute.
STOP_SECONDS = 300  # How long `stop` waits for the run to save.
_SHAPE = {"via": str, "place": dict, "arguments": [str], "code": str}
_ENDINGS = {0: "finished", 2: "refused its input", host.STOPPED: "stopped"}


def home(workdir: Path, shard: tuple[int, int]) -> Path:
    """Where a launch is recorded. Each shard of a sweep is a launch of its own."""
    return workdir / ".shard-{}-of-{}".format(*shard) if shard[1] > 1 else workdir


def _record(workdir: Path) -> Path:
    return workdir / ".launch" / "launch.json"


def find(workdir: Path) -> Backend:
    """The latest launch."""
    require(storage.exists(_record(workdir)), f"nothing has been launched in {workdir}")
    record = records.read(_record(workdir), FORMAT, _SHAPE)
    return PLACES[record["via"]](**record["place"])


def exit_status(backend: Backend) -> int | None:
    """None until a host says that the job has ended for good."""
    found = storage.read(backend.state / "status")
    return int(found) if found else None


def under_way(backend: Backend, files: dict[str, bytes]) -> Backend | None:
    """The same launch, if it was made before and has not ended. Another one in this workdir is refused."""
    workdir = storage.to_path(backend.workdir)
    if not storage.exists(_record(workdir)):
        return None
    earlier, record = find(workdir), records.read(_record(workdir), FORMAT, _SHAPE)
    if exit_status(earlier) is not None or earlier.look() in (None, *earlier.ended):
        return None
    same = dataclasses.replace(earlier, id=backend.id, context=None, max_restarts=backend.max_restarts) == backend
    require(
        same and record["arguments"] == json.loads(files["job.json"])["arguments"],
        f"another launch is under way in {workdir}: end it with `bertgpt launch stop {workdir}`",
    )
    if record["code"] != storage.fingerprint(bundle.pack(files)):
        console.warn("the code here has changed since the launch, which goes on with the code that it has")
    console.say(f"{earlier.name} is already launched.")
    if isinstance(earlier, Existing):  # It may have been rebooted since. Where the script runs, a second one exits.
        call(earlier.start())
    return earlier


def start(backend: Backend, files: dict[str, bytes]) -> Backend:
    workdir = storage.to_path(backend.workdir)
    if storage.exists(_record(workdir)):
        _remove(find(workdir))
    if isinstance(backend, Gke):
        backend = dataclasses.replace(backend, context=call(["kubectl", "config", "current-context"]).strip())

    code = bundle.pack(files)
    for name, content in {
        "code.tar.gz": code,
        **{name: text.encode() for name, text in backend.files().items()},
    }.items():
        storage.write_whole(backend.state / name, content)
    # The record comes first, so that no TPU can exist that `stop` would not find.
    record = {
        "via": backend.via,
        "place": vars(backend),
        "arguments": json.loads(files["job.json"])["arguments"],
        "code": storage.fingerprint(code),
    }
    records.write(_record(workdir), FORMAT, record)
    try:
        call(backend.start(), backend.files())
    except Refused:
        if not backend.remove():  # The TPU's own state cannot show that the job never began.
            storage.write_whole(backend.state / "status", b"1")
        raise
    console.say(f"Launched {backend.name}.")
    return backend


@dataclasses.dataclass
class _Watcher:
    backend: Queued
    saved: list[str] | None = None
    losses: int = 0  # TPUs lost in a row with no new checkpoint.
    replacing: bool = False
    refusals: int = 0
    silence: int = 0
    heard: list[storage.File] | None = None
    shown: str = ""

    def look(self) -> int | str | None:
        """The job's exit status, or why it is given up, or None to go on."""
        backend = self.backend
        # In this order, because a host writes the status before it releases the TPU.
        state, status = backend.look(), exit_status(backend)
        if status is not None:
            return status
        if self.saved is None:
            self.saved = self._checkpoints()
        if state in backend.ended and not self.replacing:
            before, self.saved = self.saved, self._checkpoints()
            self.losses, self.replacing = 1 if self.saved != before else self.losses + 1, True
        if self.replacing and state in (None, *backend.ended):
            return self._replace()
        if state is None:
            return f"{backend.name} is gone and left no status: it was deleted, or its hosts cannot write to the bucket"
        before_logs, self.heard = self.heard, storage.objects(backend.state / "logs")
        self.silence = self.silence + 1 if state == "ACTIVE" and self.heard == before_logs else 0
        self.replacing = False
        if self.silence >= SILENT_LOOKS:
            return "the hosts have sent no log for 20 minutes: may their service account write to the bucket?"
        if (now := f"{state}  {_progress(backend)}".strip()) != self.shown:
            console.say(now)
            self.shown = now
        return None

    def _checkpoints(self) -> list[str]:
        return runs.saves(storage.to_path(re.sub(r"/\.shard-\d+-of-\d+$", "", self.backend.workdir)))

    def _replace(self) -> str | None:
        backend = self.backend
        if self.losses > backend.max_restarts:
            return (
                f"the TPU was lost {self.losses} times in a row before a checkpoint: launch again, or in another zone"
            )
        _remove(backend)
        if not _is_latest(backend):
            return "another launch has taken this one's place"
        console.say(f"The TPU was lost. Asking for another: {self.losses} of {backend.max_restarts}.")
        try:
            call(backend.start(), backend.files())
        except Refused as error:
            self.refusals += 1
            if self.refusals >= SILENT_LOOKS:
                return str(error)
            raise
        self.replacing, self.refusals = False, 0
        return None


def watch(backend: Queued) -> None:
    """Until the job ends, replaces each TPU that is preempted. Leaving early leaves the job running."""
    watcher, outcome = _Watcher(backend), None
    while outcome is None:
        try:
            outcome = watcher.look()
        except (UserError, Failed) as error:  # A laptop's network comes and goes.
            console.warn(f"{error}; trying again")
        time.sleep(host.PAUSE_SECONDS)  # After the last look, this lets the hosts send their last logs.
    _remove(backend)
    if isinstance(outcome, str):
        raise Failed(outcome)
    if outcome == host.STOPPED:
        console.say("The launch was stopped. Run the same command to go on.")
        raise Stopped
    if outcome:
        errors = [line for _, text in logs(backend) for line in text.splitlines() if line.startswith("error: ")]
        cause = errors[-1].removeprefix("error: ") if errors else "the job failed"
        message = f"{cause}. The TPU is released; see `bertgpt launch logs {backend.workdir}`"
        raise UserError(message) if outcome == 2 else Failed(message)


def _is_latest(backend: Backend) -> bool:
    """Launches in one workdir share a name, so an earlier one's watcher must leave the TPU alone."""
    return find(storage.to_path(backend.workdir)).id == backend.id


def _remove(backend: Backend) -> None:
    """Returns once it is gone. A delete is refused while a resource passes from one state to another."""
    if not (command := backend.remove()):
        return
    for attempt in range(30):
        if backend.look() is None or not _is_latest(backend):
            return
        try:
            call(command)
        except Refused as error:
            require(attempt < 29 and "PERMISSION_DENIED" not in str(error), f"{backend.name} still exists: {error}")
            time.sleep(host.PAUSE_SECONDS)


def stop(backend: Backend) -> None:
    """Has the run save, and releases a TPU that the launch created."""
    if exit_status(backend) is None:
        storage.write_whole(backend.state / "stop", b"")
        deadline = time.monotonic() + STOP_SECONDS
        console.say("Waiting for the run to save.")
        while exit_status(backend) is None and backend.look() in ("ACTIVE", "Active", "READY"):
            if time.monotonic() > deadline:
                console.warn("the hosts did not answer, so the run keeps only its earlier checkpoints")
                break
            time.sleep(host.PAUSE_SECONDS / 4)
        if exit_status(backend) is None:
            storage.write_whole(backend.state / "status", str(host.STOPPED).encode())
    _remove(backend)


def status(backend: Backend) -> dict[str, Any]:
    state, code, run = backend.look(), exit_status(backend), runs.Run(storage.to_path(backend.workdir))
    if code is None and state == "Failed":  # The JobSet has used up its restarts.
        code = 1
    waiting = "interrupted" if state is None or state in backend.ended else "under way"
    return {
        "name": backend.name,
        "job": waiting if code is None else _ENDINGS.get(code, "failed"),
        "state": state,
        "checkpoint": max(runs.saved_steps(run.checkpoints), default=None),
        "metrics": next(reversed(metrics.read(run.path)), None),
    }


def logs(backend: Backend) -> Iterator[tuple[str, str]]:
    """The end of each host's output, by host and time of starting."""
    for file in storage.objects(backend.state / "logs"):
        yield file.path.stem, file.path.read_bytes().decode(errors="replace")


def _progress(backend: Backend) -> str:
    lines = metrics.read(storage.to_path(backend.workdir))
    return f"step {lines[-1]['step']:,}  loss {lines[-1]['train/loss'] or 0:.3f}" if lines else ""
