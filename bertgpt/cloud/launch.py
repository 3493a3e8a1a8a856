"""Starts, finds and stops a launch. All of its state is in the bucket, so any machine can take over."""

import contextlib
import dataclasses
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertgpt.checkpoints import runs
from bertgpt.cloud import bundle, host, tools
from bertgpt.cloud.backends import BACKENDS, Backend, Existing, Phase, State
from bertgpt.cloud.tools import CommandFailed, call
from bertgpt.study.trials import Shard
from bertgpt.training import metrics
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import Failed, UserError, require

FORMAT = 2  # Format 1 has fewer fields in `place`, and no `progress`.
STOP_SECONDS = 300  # How long `stop` waits for the runs to save.
_DELETE_ATTEMPTS = 30
_SHARD_PREFIX = ".shard-"
_RECORD_SCHEMA = {"via": str, "place": dict, "arguments": [str], "code": str, "progress?": dict}
_JOB_STATES = {
    host.FINISHED: "finished",
    host.USER_ERROR: "refused its input",
    host.STOPPED: "stopped",
    host.EXPIRED: "reached its deadline",
}


def shard_workdir(workdir: Path, shard: Shard) -> Path:
    """Where a launch is recorded. Each shard of a sweep is a launch of its own."""
    return workdir / f"{_SHARD_PREFIX}{shard.number}-of-{shard.total}" if shard.total > 1 else workdir


def _record_path(workdir: str | Path) -> Path:
    return storage.to_path(workdir) / ".launch" / "launch.json"


def _read_record(workdir: str | Path) -> dict[str, Any]:
    return records.read(_record_path(workdir), FORMAT, _RECORD_SCHEMA)


def _update_record(backend: Backend) -> None:
    records.write(
        _record_path(backend.workdir),
        FORMAT,
        _read_record(backend.workdir) | {"format": FORMAT, "place": vars(backend)},
    )


def find(workdir: str | Path) -> Backend:
    """The latest launch in the workdir."""
    require(storage.exists(_record_path(workdir)), f"nothing has been launched in {workdir}")
    record = _read_record(workdir)
    return BACKENDS[record["via"]](**record["place"])


def find_all(workdir: Path) -> list[Backend]:
    """The latest launch in the workdir itself, and that of each shard."""
    shards = [workdir / name for name in storage.names(workdir) if name.startswith(_SHARD_PREFIX)]
    return [find(folder) for folder in (workdir, *shards) if storage.exists(_record_path(folder))]


def split_of(backend: Backend) -> int:
    """The number of shards that the launch is one of."""
    shard = re.search(rf"/{re.escape(_SHARD_PREFIX)}\d+-of-(\d+)$", backend.workdir)
    return int(shard[1]) if shard else 1


def latest_split(backends: list[Backend]) -> list[Backend]:
    """Leaves out the launches from before the sweep was last shared out in another way."""
    latest = max(backends, key=lambda backend: backend.id)  # An id starts with the time.
    return [backend for backend in backends if split_of(backend) == split_of(latest)]


def progress(backend: Backend) -> host.Progress:
    whole_workdir, _, _shard = backend.workdir.partition(f"/{_SHARD_PREFIX}")
    return host.Progress(**_read_record(backend.workdir).get("progress") or {"workdir": whole_workdir})


def exit_status(backend: Backend) -> int | None:
    """The job's exit status, or None until a host reports that the job has ended for good."""
    content = storage.read(backend.launch_dir / "status")
    return int(content) if content else None


def end(backend: Backend, status: int) -> None:
    """Records that the job has ended, unless a host has done so. A host that boots later then only releases its TPU."""
    if exit_status(backend) is None:
        storage.write_whole(backend.launch_dir / "status", str(status).encode())


def is_under_way(backend: Backend) -> bool:
    if exit_status(backend) is not None or backend.is_past_deadline:
        return False
    state = backend.query_state()
    return state is not None and state.is_alive


def release_ended(workdir: Path) -> list[Backend]:
    """Deletes what is left of the workdir's launches that have ended. Returns those that are under way."""
    under_way = []
    for earlier in find_all(workdir):
        if is_under_way(earlier):
            under_way.append(earlier)
        else:
            release(earlier)
    return under_way


def reattach(earlier: Backend, backend: Backend, files: dict[str, bytes]) -> None:
    """Refuses `backend` unless it is the same launch as the one under way."""
    record = _read_record(earlier.workdir)
    changing = ("id", "context", "max_restarts", "deadline", "host_network")
    alike = dataclasses.replace(earlier, **{name: getattr(backend, name) for name in changing})
    is_same_tpu = dataclasses.replace(alike, zone=earlier.all_zones[0]) == backend
    require(
        is_same_tpu and record["arguments"] == json.loads(files["job.json"])["arguments"],
        f"another launch is under way in {earlier.workdir}: end it with `bertgpt launch stop {earlier.workdir}`",
    )
    if record["code"] != storage.fingerprint(bundle.pack(files)):
        console.warn("the code here has changed since the launch, which continues with the code that it was sent")
    console.say(f"{earlier.name} is already launched.")
    if isinstance(earlier, Existing):  # It may have rebooted since. If the script still runs there, a second one exits.
        call(earlier.start_commands()[0])


def start(backend: Backend, files: dict[str, bytes], pinned: dict[str, bytes]) -> Backend:
    """Uploads the files and starts the job. `pinned` are those that a service has filled in. Returns it as recorded."""
    backend = backend.adapted()
    storage.write_whole(backend.launch_dir / "code.tar.gz", bundle.pack(files | pinned))
    job = json.loads(files["job.json"])
    # The record is written before the TPU is created, so that no TPU can exist that `stop` would not find.
    record = {
        "via": backend.via,
        "place": vars(backend),
        "arguments": job["arguments"],
        "code": storage.fingerprint(bundle.pack(files)),
        "progress": {"workdir": job["workdir"], "folders": job["folders"]},
    }
    records.write(_record_path(backend.workdir), FORMAT, record)
    try:
        backend = request(backend, list(backend.all_zones))
    except CommandFailed:
        end(backend, host.FAILED)
        raise
    console.say(f"Launched {backend.name}.")
    return backend


def request(backend: Backend, zones: list[str]) -> Backend:
    """Asks each zone in turn, and returns the launch in the first that accepts. Nothing of it may exist before.

    A zone that refuses for good is removed from `zones`.
    """
    refusals = []
    for zone in list(zones):
        moved = dataclasses.replace(backend, zone=zone, was_refused=False)
        if moved != backend:
            _update_record(moved)
        backend = moved
        try:
            _create(backend)
        except CommandFailed as error:
            refusals.append(f"{zone}: {error}" if backend.zones else str(error))
            if tools.is_lasting(str(error)):
                zones.remove(zone)
                backend = _give_up_zone(backend)
            else:  # The service may have taken the request all the same.
                release(backend)
        else:
            return backend
    raise CommandFailed("; ".join(refusals))


def _create(backend: Backend) -> None:
    files = backend.files()
    for name, text in files.items():
        storage.write_whole(backend.launch_dir / name, text.encode())
    for command in backend.start_commands():
        call(command, files)


def _give_up_zone(backend: Backend) -> Backend:
    """In a zone that does not exist, even asking for the state is an error. That must not block the workdir."""
    try:
        backend.query_state()
    except CommandFailed as error:
        if not tools.is_lasting(str(error)):
            raise
        for command in backend.delete_commands()[1:]:  # What was made before the refusal, and belongs to no zone.
            with contextlib.suppress(CommandFailed):
                call(command)
        backend = dataclasses.replace(backend, was_refused=True)
        _update_record(backend)
    release(backend)
    return backend


def is_latest(backend: Backend) -> bool:
    """Launches in one workdir share a resource name, so an earlier one's watcher must leave the TPU alone."""
    return find(backend.workdir).id == backend.id


def release(backend: Backend) -> None:
    """Returns once everything that the launch created is gone."""
    if backend.was_refused or not backend.delete_commands():
        return
    delete_tpu, *delete_rest = backend.delete_commands()
    for attempt in range(1, _DELETE_ATTEMPTS + 1):
        if _is_superseded(backend):
            return
        try:
            if backend.query_state() is not None:
                call(delete_tpu)
            for command in delete_rest:
                _delete_if_there(command)
            return
        except CommandFailed as error:  # A delete fails while a resource is changing state.
            if error.is_forbidden or attempt == _DELETE_ATTEMPTS:
                advice = f"If it is gone, delete {_record_path(backend.workdir)}"
                raise UserError(f"{backend.name} may still exist: {error}. {advice}") from None
            if attempt == 1:
                console.warn(f"cannot delete {backend.name} yet: {error}")
            time.sleep(host.PAUSE_SECONDS)


def _is_superseded(backend: Backend) -> bool:
    """A bucket that does not answer must not keep a TPU alive, and no later launch can have begun without it."""
    try:
        return not is_latest(backend)
    except Failed:
        return False


def _delete_if_there(command: tools.Command) -> None:
    try:
        call(command)
    except CommandFailed as error:
        if not error.is_not_found:
            raise


def stop(backends: list[Backend]) -> None:
    """Asks each run to save a checkpoint and exit, then releases the TPUs that the launches created."""
    running = [backend for backend in backends if exit_status(backend) is None]
    for backend in running:
        storage.write_whole(backend.launch_dir / "stop", b"")
    deadline = time.monotonic() + STOP_SECONDS
    if running:
        console.say("Waiting for the run to save.")
    for backend in backends:
        if backend in running:
            _wait_for_exit(backend, deadline)
            end(backend, host.STOPPED)
        release(backend)


def _wait_for_exit(backend: Backend, deadline: float) -> None:
    while exit_status(backend) is None and (state := backend.query_state()) and state.phase == Phase.RUNNING:
        if time.monotonic() > deadline:
            console.warn("the hosts did not answer, so the run keeps only its earlier checkpoints")
            return
        time.sleep(host.PAUSE_SECONDS / 4)


def status(backend: Backend) -> dict[str, Any]:
    """The fields of `launch status --json`."""
    state = backend.query_state()
    run = runs.Run(storage.to_path(backend.workdir))
    return {
        "workdir": backend.workdir,
        "name": backend.name,
        "zone": backend.zone,
        "job": _job_state(backend, state),
        "state": state.name if state else None,
        "reason": state.reason if state and state.reason else None,
        "deadline": backend.deadline_text if backend.deadline else None,
        "checkpoint": max(runs.saved_steps(run.checkpoints), default=None),
        "metrics": next(reversed(metrics.read(run.path)), None),
    }


def _job_state(backend: Backend, state: State | None) -> str:
    job_status = exit_status(backend)
    if job_status is not None:
        return _JOB_STATES.get(job_status, "failed")
    if backend.is_past_deadline:
        return _JOB_STATES[host.EXPIRED]
    if state is None or state.phase == Phase.LOST:
        return "interrupted"
    return "under way" if state.is_alive else "failed"


def logs(backend: Backend) -> Iterator[tuple[str, str]]:
    """Yields each log's name, which gives the host and its start time, and the tail of that host's output."""
    for file in storage.objects(backend.launch_dir / "logs"):
        yield file.path.stem, file.path.read_bytes().decode(errors="replace")
