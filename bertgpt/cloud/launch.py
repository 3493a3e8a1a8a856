"""Starts, watches and stops a launch. All of its state is in the bucket, so any machine can take over."""

import dataclasses
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertgpt.checkpoints import runs
from bertgpt.cloud import bundle, host
from bertgpt.cloud.backends import BACKENDS, Backend, CommandFailed, Existing, Gke, Queued, call
from bertgpt.study.trials import Shard
from bertgpt.training import metrics
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import Failed, Stopped, UserError, require

FORMAT = 1
SILENT_LOOKS = 60  # The polls, 20 minutes' worth, before the watcher gives up. A running host logs every minute.
STOP_SECONDS = 300  # How long `stop` waits for the run to save.
_DELETE_ATTEMPTS = 30
_RECORD_SCHEMA = {"via": str, "place": dict, "arguments": [str], "code": str}
_RUNNING_STATES = ("ACTIVE", "Active", "READY")  # Of a queued resource, a JobSet and a TPU VM.
_JOB_STATES = {host.FINISHED: "finished", host.USER_ERROR: "refused its input", host.STOPPED: "stopped"}


def shard_workdir(workdir: Path, shard: Shard) -> Path:
    """Where a launch is recorded. Each shard of a sweep is a launch of its own."""
    return workdir / f".shard-{shard.number}-of-{shard.total}" if shard.total > 1 else workdir


def _record_path(workdir: Path) -> Path:
    return workdir / ".launch" / "launch.json"


def _read_record(workdir: Path) -> dict[str, Any]:
    return records.read(_record_path(workdir), FORMAT, _RECORD_SCHEMA)


def _job_arguments(files: dict[str, bytes]) -> list[str]:
    return json.loads(files["job.json"])["arguments"]


def find(workdir: Path) -> Backend:
    """The latest launch in the workdir."""
    require(storage.exists(_record_path(workdir)), f"nothing has been launched in {workdir}")
    record = _read_record(workdir)
    return BACKENDS[record["via"]](**record["place"])


def exit_status(backend: Backend) -> int | None:
    """The job's exit status, or None until a host reports that the job has ended for good."""
    content = storage.read(backend.launch_dir / "status")
    return int(content) if content else None


def _write_exit_status(backend: Backend, status: int) -> None:
    storage.write_whole(backend.launch_dir / "status", str(status).encode())


def reattach(backend: Backend, files: dict[str, bytes]) -> Backend | None:
    """The launch that is under way in this workdir, or None. It is refused unless it is the same launch as this."""
    workdir = storage.to_path(backend.workdir)
    if not storage.exists(_record_path(workdir)):
        return None
    earlier = find(workdir)
    record = _read_record(workdir)
    if exit_status(earlier) is not None or earlier.query_state() in (None, *earlier.terminal_states):
        return None

    is_same_tpu = (
        dataclasses.replace(earlier, id=backend.id, context=None, max_restarts=backend.max_restarts) == backend
    )
    require(
        is_same_tpu and record["arguments"] == _job_arguments(files),
        f"another launch is under way in {workdir}: end it with `bertgpt launch stop {workdir}`",
    )
    if record["code"] != storage.fingerprint(bundle.pack(files)):
        console.warn("the code here has changed since the launch, which continues with the code that it was sent")
    console.say(f"{earlier.name} is already launched.")
    if isinstance(earlier, Existing):  # It may have rebooted since. If the script still runs there, a second one exits.
        call(earlier.start_command())
    return earlier


def start(backend: Backend, files: dict[str, bytes]) -> Backend:
    """Deletes any earlier launch's resource, uploads the files, and starts the job. Returns the launch as recorded."""
    workdir = storage.to_path(backend.workdir)
    if storage.exists(_record_path(workdir)):
        _delete_resource(find(workdir))
    if isinstance(backend, Gke):
        backend = dataclasses.replace(backend, context=call(["kubectl", "config", "current-context"]).strip())

    archive = bundle.pack(files)
    backend_files = backend.files()
    storage.write_whole(backend.launch_dir / "code.tar.gz", archive)
    for name, text in backend_files.items():
        storage.write_whole(backend.launch_dir / name, text.encode())
    # The record is written before the TPU is created, so that no TPU can exist that `stop` would not find.
    record = {
        "via": backend.via,
        "place": vars(backend),
        "arguments": _job_arguments(files),
        "code": storage.fingerprint(archive),
    }
    records.write(_record_path(workdir), FORMAT, record)
    try:
        call(backend.start_command(), backend_files)
    except CommandFailed:
        if not backend.delete_command():  # An existing TPU's state cannot show that the job never began.
            _write_exit_status(backend, host.FAILED)
        raise
    console.say(f"Launched {backend.name}.")
    return backend


@dataclasses.dataclass
class _Watcher:
    """What `watch` remembers from one poll to the next."""

    backend: Queued
    checkpoints: list[str] | None = None
    preemptions: int = 0  # TPUs lost in a row with no new checkpoint.
    is_replacing: bool = False
    failed_requests: int = 0  # Requests in a row for a new TPU that gcloud refused.
    logs: list[storage.File] | None = None
    silent_polls: int = 0
    last_message: str = ""

    def poll(self) -> int | str | None:
        """Returns the job's exit status, or the reason for giving up, or None to keep watching."""
        backend = self.backend
        # The state is read first, because a host writes the status before it releases the TPU.
        state = backend.query_state()
        status = exit_status(backend)
        if status is not None:
            return status

        if self.checkpoints is None:
            self.checkpoints = self._list_checkpoints()
        if state in backend.terminal_states and not self.is_replacing:
            self._count_preemption()
            self.is_replacing = True
        if self.is_replacing and state in (None, *backend.terminal_states):
            return self._replace_tpu()
        if state is None:
            return f"{backend.name} is gone and left no status: it was deleted, or its hosts cannot write to the bucket"

        self._count_silence(state)
        self.is_replacing = False
        if self.silent_polls >= SILENT_LOOKS:
            return "the hosts have sent no log for 20 minutes: may their service account write to the bucket?"
        message = f"{state}  {_progress(backend)}".strip()
        if message != self.last_message:
            console.say(message)
            self.last_message = message
        return None

    def _list_checkpoints(self) -> list[str]:
        whole_workdir = re.sub(r"/\.shard-\d+-of-\d+$", "", self.backend.workdir)
        return runs.saves(storage.to_path(whole_workdir))

    def _count_preemption(self) -> None:
        checkpoints = self._list_checkpoints()
        if checkpoints != self.checkpoints:
            self.preemptions = 0
        self.preemptions += 1
        self.checkpoints = checkpoints

    def _count_silence(self, state: str) -> None:
        logs = storage.objects(self.backend.launch_dir / "logs")
        is_silent = state == "ACTIVE" and logs == self.logs
        self.silent_polls = self.silent_polls + 1 if is_silent else 0
        self.logs = logs

    def _replace_tpu(self) -> str | None:
        """Deletes the lost TPU and requests another. Returns the reason for giving up, if there is one."""
        backend = self.backend
        if self.preemptions > backend.max_restarts:
            advice = "launch again, or in another zone"
            return f"the TPU was lost {self.preemptions} times in a row before a checkpoint: {advice}"
        _delete_resource(backend)
        if not _is_latest(backend):
            return "another launch has taken this one's place"
        console.say(f"The TPU was lost. Asking for another: {self.preemptions} of {backend.max_restarts}.")
        try:
            call(backend.start_command(), backend.files())
        except CommandFailed as error:
            self.failed_requests += 1
            if self.failed_requests >= SILENT_LOOKS:
                return str(error)
            raise
        self.is_replacing = False
        self.failed_requests = 0
        return None


def watch(backend: Queued) -> None:
    """Replaces each TPU that is preempted, until the job ends. Interrupting this leaves the job running."""
    watcher = _Watcher(backend)
    outcome = None
    while outcome is None:
        try:
            outcome = watcher.poll()
        except (UserError, Failed) as error:  # A laptop's network comes and goes.
            console.warn(f"{error}; trying again")
        time.sleep(host.PAUSE_SECONDS)  # After the last poll, this lets the hosts send their last logs.
    _delete_resource(backend)

    if isinstance(outcome, str):
        raise Failed(outcome)
    if outcome == host.STOPPED:
        console.say("The launch was stopped. Run the same command again to resume.")
        raise Stopped
    if outcome != host.FINISHED:
        message = f"{_last_error(backend)}. The TPU is released; see `bertgpt launch logs {backend.workdir}`"
        raise UserError(message) if outcome == host.USER_ERROR else Failed(message)


def _last_error(backend: Backend) -> str:
    error = "the job failed"
    for _host, text in logs(backend):
        for line in text.splitlines():
            if line.startswith("error: "):
                error = line.removeprefix("error: ")
    return error


def _is_latest(backend: Backend) -> bool:
    """Launches in one workdir share a resource name, so an earlier one's watcher must leave the TPU alone."""
    return find(storage.to_path(backend.workdir)).id == backend.id


def _delete_resource(backend: Backend) -> None:
    """Returns once the resource is gone. It retries, since a delete fails while a resource is changing state."""
    command = backend.delete_command()
    if not command:
        return
    for attempt in range(1, _DELETE_ATTEMPTS + 1):
        if backend.query_state() is None or not _is_latest(backend):
            return
        try:
            call(command)
        except CommandFailed as error:
            should_retry = attempt < _DELETE_ATTEMPTS and "PERMISSION_DENIED" not in str(error)
            require(should_retry, f"{backend.name} still exists: {error}")
            time.sleep(host.PAUSE_SECONDS)


def stop(backend: Backend) -> None:
    """Asks the run to save a checkpoint and exit, then releases the TPU if the launch created it."""
    if exit_status(backend) is None:
        storage.write_whole(backend.launch_dir / "stop", b"")
        _wait_for_exit(backend)
        if exit_status(backend) is None:
            _write_exit_status(backend, host.STOPPED)
    _delete_resource(backend)


def _wait_for_exit(backend: Backend) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    console.say("Waiting for the run to save.")
    while exit_status(backend) is None and backend.query_state() in _RUNNING_STATES:
        if time.monotonic() > deadline:
            console.warn("the hosts did not answer, so the run keeps only its earlier checkpoints")
            return
        time.sleep(host.PAUSE_SECONDS / 4)


def status(backend: Backend) -> dict[str, Any]:
    """The fields of `launch status --json`."""
    state = backend.query_state()
    run = runs.Run(storage.to_path(backend.workdir))
    return {
        "name": backend.name,
        "job": _job_state(backend, state),
        "state": state,
        "checkpoint": max(runs.saved_steps(run.checkpoints), default=None),
        "metrics": next(reversed(metrics.read(run.path)), None),
    }


def _job_state(backend: Backend, resource_state: str | None) -> str:
    job_status = exit_status(backend)
    if job_status is not None:
        return _JOB_STATES.get(job_status, "failed")
    if resource_state == "Failed":  # The JobSet has used up its restarts.
        return "failed"
    if resource_state is None or resource_state in backend.terminal_states:
        return "interrupted"
    return "under way"


def logs(backend: Backend) -> Iterator[tuple[str, str]]:
    """Yields each log's name, which gives the host and its start time, and the tail of that host's output."""
    for file in storage.objects(backend.launch_dir / "logs"):
        yield file.path.stem, file.path.read_bytes().decode(errors="replace")


def _progress(backend: Backend) -> str:
    history = metrics.read(storage.to_path(backend.workdir))
    if not history:
        return ""
    latest = history[-1]
    return f"step {latest['step']:,}  loss {latest['train/loss'] or 0:.3f}"
