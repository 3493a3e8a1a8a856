"""Watches launches from the user's machine, to replace lost TPUs, try other zones, and release what hosts cannot."""

import contextlib
import json
import time
import uuid
from collections.abc import Sequence

from bertgpt.cloud import host, launch
from bertgpt.cloud.backends import Backend, Phase, State
from bertgpt.cloud.tools import CommandFailed
from bertgpt.training import metrics
from bertgpt.utils import console, storage
from bertgpt.utils.errors import Failed, Stopped, UserError

# These count polls, of which there are three a minute.
SILENT_POLLS = 60  # Of a running TPU that sends no log. A host sends one every minute.
WAITING_POLLS = 90  # In one zone's queue, before the next zone is tried.
_MISSING_POLLS = 3  # A new resource may not be listed at once.

_LEASE_SECONDS = 30 * 60  # For replacing a TPU, during which other watchers of the launch keep out.

Outcome = int | str
"""The job's exit status, or the reason for giving up."""


class _Watcher:
    def __init__(self, backend: Backend, is_one_of_several: bool) -> None:
        self.backend = backend
        self._heading = f"{backend.name}: " if is_one_of_several else ""
        self._zones = list(backend.all_zones)  # Those that have not refused for good.
        self._checkpoints: list[str] | None = None
        self._losses = 0  # TPUs lost in a row with no new checkpoint.
        self._id = uuid.uuid4().hex
        self._lease = backend.launch_dir / "replacing"
        self._is_replacing = False
        self._failed_requests = 0
        self._logs: list[storage.File] | None = None
        self._phase: Phase | None = None
        self._polls_unchanged = 0  # With the same phase and logs.
        self._last_message = ""

    def poll(self) -> Outcome | None:
        """Returns None to keep watching."""
        latest = launch.find(self.backend.workdir)
        if latest.id != self.backend.id:
            return "another launch has taken this one's place"
        self.backend = backend = latest
        # The state is read first, because a host writes the status before it releases the TPU.
        state = backend.query_state()
        status = launch.exit_status(backend)
        if status is not None:
            return status
        if backend.is_past_deadline:
            return host.EXPIRED
        if self._checkpoints is None:
            self._checkpoints = launch.progress(backend).saves()
        if self._another_is_replacing():
            self._say("Another `launch` is replacing the TPU.")
            self._is_replacing = False
            self._polls_unchanged = 0
            return None
        self._count_unchanged(state)

        if self._is_replacing:
            return self._replace_tpu()
        if state is None:
            reason = f"{backend.name} is gone and left no status: it was deleted, or its hosts cannot reach the bucket"
            return reason if self._polls_unchanged >= _MISSING_POLLS else None
        if state.phase == Phase.RUNNING and self._polls_unchanged >= SILENT_POLLS:
            return "the hosts have sent no log for 20 minutes: may their service account write to the bucket?"
        self._say(f"{state.name}  {state.reason or _latest_metrics(backend)}".strip())
        return self._react(state)

    def _count_unchanged(self, state: State | None) -> None:
        phase = state.phase if state else None
        logs = storage.objects(self.backend.launch_dir / "logs")
        is_unchanged = phase == self._phase and logs == self._logs
        self._polls_unchanged = self._polls_unchanged + 1 if is_unchanged else 0
        self._phase = phase
        self._logs = logs

    def _react(self, state: State) -> str | None:
        zone = self.backend.zone
        has_other_zones = any(other != zone for other in self._zones)
        if state.phase == Phase.REFUSED:
            if not has_other_zones:
                return f"{zone} refused the TPU, and would again: {state.reason}"
            self._zones = [other for other in self._zones if other != zone]
        elif state.phase == Phase.LOST:
            self._count_loss()
            if self._losses > self.backend.max_restarts:
                advice = "launch again, or in another zone"
                return f"the TPU was lost {self._losses} times in a row before a checkpoint: {advice}"
            self._say(f"The TPU was lost. Asking for another: {self._losses} of {self.backend.max_restarts}.")
        elif state.phase != Phase.WAITING or not has_other_zones or self._polls_unchanged < WAITING_POLLS:
            return None
        self._zones.sort(key=lambda other: other == zone)  # This zone goes last.
        self._is_replacing = True
        return self._replace_tpu()

    def _count_loss(self) -> None:
        checkpoints = launch.progress(self.backend).saves()
        if checkpoints != self._checkpoints:
            self._losses = 0
        self._losses += 1
        self._checkpoints = checkpoints

    def _replace_tpu(self) -> str | None:
        """Deletes what is left of the TPU, and requests another. Returns the reason for giving up, if there is one."""
        if not self._take_lease():
            return None
        launch.release(self.backend)
        # The delete takes minutes.
        if not launch.is_latest(self.backend) or launch.exit_status(self.backend) is not None:
            return None
        try:
            self.backend = launch.request(self.backend, self._zones)
        except CommandFailed as error:
            self.backend = launch.find(self.backend.workdir)
            self._failed_requests += 1
            if not self._zones or self._failed_requests >= SILENT_POLLS:
                return str(error)
            raise
        self._say(f"Asked for a TPU in {self.backend.zone}.")
        self._is_replacing = False
        self._failed_requests = 0
        self._phase = None
        storage.write_whole(self._lease, b"")
        return None

    def _take_lease(self) -> bool:
        lease = {"watcher": self._id, "until": time.time() + _LEASE_SECONDS}
        storage.write_whole(self._lease, json.dumps(lease).encode())
        time.sleep(host.PAUSE_SECONDS)  # Of two that write at once, the later one has it.
        return not self._another_is_replacing()

    def _another_is_replacing(self) -> bool:
        content = storage.read(self._lease)
        if not content:
            return False
        lease = json.loads(content)
        return lease["watcher"] != self._id and time.time() < lease["until"]

    def _say(self, message: str) -> None:
        if message != self._last_message:
            console.say(self._heading + message)
            self._last_message = message


def watch(backends: Sequence[Backend]) -> None:
    """Ends once every job has ended, and its TPU is released. Interrupting this leaves the jobs running."""
    watchers = [_Watcher(backend, len(backends) > 1) for backend in backends]
    outcomes: dict[_Watcher, Outcome] = {}
    unreleased = []
    while len(outcomes) < len(watchers):
        ended = {}
        for watcher in watchers:
            if watcher not in outcomes and (outcome := _try_poll(watcher)) is not None:
                ended[watcher] = outcome
        time.sleep(host.PAUSE_SECONDS)  # After a job's last poll, this lets its hosts send their last logs.
        for watcher, outcome in ended.items():
            with contextlib.suppress(UserError, Failed):
                launch.end(watcher.backend, outcome if isinstance(outcome, int) else host.FAILED)
            try:
                launch.release(watcher.backend)
            except UserError as error:  # The other TPUs still need their watcher.
                console.warn(str(error))
                unreleased.append(error)
        outcomes |= ended

    if unreleased:
        raise unreleased[0]
    for watcher, outcome in outcomes.items():
        _raise_unless_finished(watcher.backend, outcome)


def _try_poll(watcher: _Watcher) -> Outcome | None:
    try:
        return watcher.poll()
    except (UserError, Failed) as error:  # A laptop's network comes and goes.
        if watcher.backend.is_past_deadline:
            return host.EXPIRED
        console.warn(f"{error}; trying again")
        return None


def _raise_unless_finished(backend: Backend, outcome: Outcome) -> None:
    if isinstance(outcome, str):
        raise Failed(outcome)
    if outcome == host.STOPPED:
        console.say("The launch was stopped. Run the same command again to resume.")
        raise Stopped
    if outcome == host.EXPIRED:  # Not `Stopped`, whose status tells a script to launch again.
        raise Failed("the launch reached its deadline, and the TPU is released. Run the same command again to resume")
    if outcome != host.FINISHED:
        message = f"{_last_error(backend)}. The TPU is released; see `bertgpt launch logs {backend.workdir}`"
        raise UserError(message) if outcome == host.USER_ERROR else Failed(message)


def _last_error(backend: Backend) -> str:
    error = "the job failed"
    for _host, text in launch.logs(backend):
        for line in text.splitlines():
            if line.startswith("error: "):
                error = line.removeprefix("error: ")
    return error


def _latest_metrics(backend: Backend) -> str:
    history = metrics.read(storage.to_path(backend.workdir))
    if not history:
        return ""
    latest = history[-1]
    return f"step {latest['step']:,}  loss {latest['train/loss'] or 0:.3f}"
