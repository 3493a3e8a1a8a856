"""What runs on each host of a launch: it starts the job, and restarts it for as long as that may help."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from bertgpt.checkpoints import runs
from bertgpt.cloud import tools
from bertgpt.utils import console, errors, signals, storage

PAUSE_SECONDS: float = 20  # Between polls of the bucket, and before a retry.
SAVE_SECONDS: float = 240  # How long a run has to save and exit after SIGTERM.
HUNG_SECONDS: float = 3 * 3600  # A run that logs and saves nothing for this long is killed.
SECRET = re.compile(r"(projects/(?P<project>[\w:.-]+)/secrets/)?(?P<name>\w[\w-]*)(/versions/(?P<version>\w[\w-]*))?")

# A host's exit statuses.
FINISHED = 0
FAILED = 1
USER_ERROR = 2
INTERRUPTED = 75  # By a signal, as when the machine shuts down. The job is to be resumed.
STOPPED = 76  # By `launch stop`.
EXPIRED = 77  # By the deadline.
FATAL = errors.FATAL_STATUS  # As after a divergence.
FINAL_FAILURES = (USER_ERROR, STOPPED, EXPIRED, FATAL)


@dataclass(frozen=True)
class Orders:
    """What the launch tells each host."""

    launch_dir: str
    restarts: int | None
    """None leaves restarting to the JobSet."""
    project: str
    secrets: dict[str, str]
    pause: float
    hung_seconds: float
    save_seconds: float


@dataclass(frozen=True)
class Progress:
    """What one launch has written. Each part of a sweep has folders of its own, and other TPUs write to the rest."""

    workdir: str
    folders: Sequence[str] = ()
    """Relative to the workdir. If there are none, all of it."""

    def logs(self) -> list[storage.File]:
        prefixes = tuple(f"{self.workdir}/{folder}/" for folder in self.folders) or ""
        return [file for file in runs.logs(storage.to_path(self.workdir)) if str(file.path).startswith(prefixes)]

    def saves(self) -> list[str]:
        """The commit marker of each checkpoint."""
        markers = [file.path for file in self.logs() if file.path.name == runs.COMMITTED]
        return [str(marker) for marker in markers if marker.parent.name.isdecimal()]


class Supervisor:
    """Runs the job, and restarts it after a crash, until `restarts` restarts in a row have saved nothing new."""

    def __init__(self, code_dir: Path, orders: Orders) -> None:
        self._code_dir = code_dir
        self._orders = orders
        self._launch_dir = storage.to_path(orders.launch_dir)
        self._job = json.loads((code_dir / "job.json").read_bytes())
        self._progress = Progress(self._job["workdir"], self._job["folders"])
        self._must_exit = False
        self._has_hung = False

    def run(self) -> int:
        """Returns the host's exit status."""
        with signals.handled(self._ask_to_exit):
            try:
                secrets = {name: self._read_secret(secret) for name, secret in self._orders.secrets.items()}
            except errors.UserError as error:
                console.error(f"cannot read a secret: {error}")
                return USER_ERROR if tools.is_lasting(str(error)) else FAILED
            return self._run_until_final(secrets)

    def _ask_to_exit(self) -> None:
        self._must_exit = True

    def _run_until_final(self, secrets: dict[str, str]) -> int:
        restarts = self._orders.restarts
        checkpoints = _try_bucket(self._progress.saves)
        if restarts is not None and (_try_bucket(lambda: self._count_boot(checkpoints)) or 0) > restarts + 1:
            console.error(f"this host has started {restarts + 1} times in a row with no new checkpoint")
            return FAILED

        crashes_in_a_row = 0
        while not (self._must_exit or self._has_stop_file()):
            status = self._attempt(secrets)
            if status in (FINISHED, USER_ERROR, FATAL):
                return status
            if self._must_exit:
                break
            if restarts is None:
                return INTERRUPTED if status == INTERRUPTED and not self._has_hung else FAILED

            latest_checkpoints = _try_bucket(self._progress.saves)
            if latest_checkpoints and latest_checkpoints != checkpoints:
                checkpoints = latest_checkpoints
                crashes_in_a_row = 0
            crashes_in_a_row += 1
            if self._has_hung:  # Each hang is billed for hours, so it gets only one more try.
                crashes_in_a_row = max(crashes_in_a_row, restarts)
            if crashes_in_a_row > restarts:
                return FAILED
            console.say(f"Training ended with status {status}. Restart {crashes_in_a_row} of {restarts}.")
            time.sleep(self._orders.pause)
        return STOPPED if self._has_stop_file() else INTERRUPTED

    def _count_boot(self, checkpoints: list[str] | None) -> int:
        """How often this host has started with these checkpoints. A group repairs a machine without limit."""
        name = os.environ.get("HOSTNAME") or os.uname().nodename
        counter = self._launch_dir / "boots" / f"{name}-{storage.fingerprint(checkpoints)}"
        boots = int(storage.read(counter) or 0) + 1
        storage.write_whole(counter, str(boots).encode())
        return boots

    def _read_secret(self, reference: str) -> str:
        secret = SECRET.fullmatch(reference)
        assert secret
        command = ["gcloud", "secrets", "versions", "access", secret["version"] or "latest"]
        command += [f"--secret={secret['name']}", f"--project={secret['project'] or self._orders.project}", "--quiet"]
        return tools.call(command).rstrip("\r\n")  # A secret made with `echo` ends in a line break.

    def _has_stop_file(self) -> bool:
        return bool(_try_bucket(lambda: storage.exists(self._launch_dir / "stop")))

    def _attempt(self, secrets: dict[str, str]) -> int:
        """Runs the job once, and returns its exit status."""
        job = self._job
        run = runs.Run(storage.to_path(job["workdir"]))
        cwd = self._code_dir / job["folder"]
        cwd.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-u", "-m", "bertgpt", *job["arguments"], f"--workdir={run.path}"]
        if job["allow_code_change"]:
            command.append("--allow-code-change")
        if job["check"]:
            command.append("--check")
        environment = {
            "JAX_COMPILATION_CACHE_DIR": str(run.cache / "xla"),
            **os.environ,
            **json.loads((self._code_dir / "pins.json").read_bytes()),
            **secrets,
            "BERTGPT_LAUNCHED_FROM": str(self._code_dir),
        }
        process = subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        copier = threading.Thread(target=_copy_to_log, args=(process.stdout, secrets.values()), daemon=True)
        copier.start()
        status = self._attend(process)
        copier.join(self._orders.pause)  # A process that the job has left behind may hold the pipe open.
        return status

    def _attend(self, process: subprocess.Popen[bytes]) -> int:
        """Waits for the process and returns its exit status. It ends one that is asked to stop, or that has hung."""
        last_poll = time.monotonic()
        last_progress = last_poll
        logs = _try_bucket(self._progress.logs)
        self._has_hung = False
        while process.poll() is None and not (self._must_exit or self._has_hung):
            time.sleep(0.2)
            if time.monotonic() - last_poll < self._orders.pause:
                continue
            last_poll = time.monotonic()
            latest_logs = _try_bucket(self._progress.logs)
            if latest_logs is not None and latest_logs != logs:
                logs = latest_logs
                last_progress = last_poll
            if last_poll - last_progress > self._orders.hung_seconds:
                console.error(f"the job has logged and saved nothing for {self._orders.hung_seconds / 3600:.2g} hours")
                self._has_hung = True
            if self._has_stop_file():
                self._must_exit = True
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(self._orders.save_seconds)
        process.kill()
        return process.wait()


def _copy_to_log(output: IO[bytes], secrets: Collection[str]) -> None:
    """The log goes to the bucket, so any secret that the job prints is taken out."""
    lines = [line.strip() for secret in secrets for line in secret.splitlines()]
    secret_lines = [line.encode() for line in lines if any(map(str.isalnum, line))]  # Not a JSON key's braces.
    for line in output:
        for secret_line in secret_lines:
            line = line.replace(secret_line, b"[secret]")
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def _try_bucket(read: Callable[[], Any]) -> Any:
    """Returns `read()`, or None if the bucket does not answer, which is no reason to end the run."""
    with contextlib.suppress(Exception):
        return read()


if __name__ == "__main__":
    code_dir, orders = sys.argv[1:]
    sys.exit(Supervisor(Path(code_dir), Orders(**json.loads(orders))).run())
