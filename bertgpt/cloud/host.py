"""What runs on each host of a launch: a shell script installs the code, runs `supervise`, and releases the TPU."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bertgpt.checkpoints import runs
from bertgpt.utils import console, signals, storage

PAUSE_SECONDS = 20  # Between polls of the bucket, and before a retry.
SAVE_SECONDS = 240  # How long a run has to save and exit after SIGTERM.
HUNG_SECONDS = 3 * 3600  # A run that logs and saves nothing for this long is killed.
UV = "uv==0.13.15"  # It installs Python, since a TPU's image may have too old a version.

# A host's exit statuses.
FINISHED = 0
FAILED = 1
USER_ERROR = 2
INTERRUPTED = 75  # By a signal, as when the machine shuts down. The job is to be resumed.
STOPPED = 76  # By `launch stop`. This is final.

_SCRIPT = r"""
export HOME=${HOME:-/root} PATH=$PATH:/snap/bin:/usr/lib/google-cloud-sdk/bin
home=${BERTGPT_HOST_HOME:-$HOME/.bertgpt}/$id
mkdir -p "$home" && cd "$home" || exit 1
exec 9>lock && flock --nonblock 9 || exit 0  # It is running already.
exec > >(tee --append log) 2>&1

retry() { for _ in 1 2 3; do "$@" && return; sleep "$pause"; done; return 1; }
send() {  # With a time limit, so that an upload that hangs cannot hold up the release.
  timeout --foreground --kill-after=10 120 gcloud storage cp --verbosity=error --no-user-output-enabled "$1" "$state/$2"
}
send_log() {
  { tail --bytes=1000000 log; date -u "+Log sent at %FT%TZ."; } >"$1" && send "$1" "logs/$(hostname)-$started.log"
}

# Prints the TPU API's answer, then its HTTP status. Some images' gcloud lacks this command, and Python may be missing.
request_delete() {
  local curl=(curl --disable --silent --show-error --max-time 60)
  local account=http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/instance/service-accounts
  local credentials token_field='"access_token": *"([^"]+)"'
  credentials=$("${curl[@]}" --fail --noproxy '*' --header 'Metadata-Flavor: Google' "$account/default/token")
  [[ $credentials =~ $token_field ]] || { echo "The metadata server gave no token."; return; }
  # Through a pipe, since every user can read a command line.
  echo "Authorization: Bearer ${BASH_REMATCH[1]}" |
    "${curl[@]}" --header @- --request DELETE --write-out ' HTTP %{http_code}' \
      "https://tpu.googleapis.com/v2/$queued_resource?force=true"
}

# The TPU is billed for as long as this runs, so it never gives up. A delete that works ends it by ending the host.
release() {
  local answer name=queuedResources/${queued_resource##*/}
  while :; do
    answer=$(request_delete 2>&1 | tr -s '[:space:]' ' ')
    if [[ $answer == *'HTTP 404' && $answer == *'"NOT_FOUND"'* && $answer == *"$name"* ]]; then
      echo "The TPU is released."
      return
    fi
    case $answer in
      *'HTTP 200') echo "The TPU is being deleted. That can still fail, so this host will ask again." ;;
      *'HTTP 403') echo "The TPU is not released yet. Does its service account have roles/tpu.admin? $answer" ;;
      *) echo "The TPU is not released yet. $answer" ;;  # As while it is being set up, or deleted.
    esac
    send_log last.log
    sleep "$pause"
  done
}

finish() {
  status=$?
  kill "$sender" 2>/dev/null
  echo "This host ended with status $status."
  retry send_log last.log
  case $status in $final)
    echo "$status" >status && retry send status status
    if [[ $queued_resource ]]; then
      trap - TERM  # A shutdown must be able to end the loop.
      sleep "$pause"  # For the other hosts' logs.
      release
    fi
  esac
  exit "$status"
}

install() {
  gcloud storage cp "$state/code.tar.gz" . && mkdir -p code && tar -xzf code.tar.gz -C code &&
    python3 -m pip install --quiet --upgrade --target tools "$uv" &&
    tools/bin/uv venv --clear --python "$python" venv &&
    tools/bin/uv pip install --python venv -r code/requirements.txt -c code/constraints.txt && touch installed
}

started=$(date -u +%Y%m%dT%H%M%SZ)
while sleep "$log_pause"; do send_log recent.log; done >/dev/null 2>&1 9>&- &
sender=$!
trap finish EXIT
trap 'exit 75' TERM
for _ in {1..15}; do  # At boot, gcloud can take minutes to appear.
  command -v gcloud >/dev/null && break
  sleep "$pause"
done
[[ -e installed ]] || retry install || { echo "The installation failed."; exit 1; }

PYTHONPATH=$home/code venv/bin/python -m bertgpt.cloud.host "$home/code" "$state" "$restarts" "$pause" &
child=$!
trap 'kill -TERM "$child"' TERM
while wait "$child"; status=$?; kill -0 "$child" 2>/dev/null; do :; done
exit "$status"
"""


def script(launch_dir: Path, restarts: int | None, queued_resource: str = "") -> str:
    """The shell script that every host runs.

    `restarts` is None where something else restarts the hosts. `queued_resource` is the full name of the resource to
    delete when the job ends, if any.
    """
    variables = {
        "id": launch_dir.name,
        "state": launch_dir,
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "uv": UV,
        "pause": PAUSE_SECONDS,
        "log_pause": 3 * PAUSE_SECONDS,
        "restarts": -1 if restarts is None else restarts,
        "queued_resource": queued_resource,
    }
    assignments = [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]

    # Patterns, for the script's `case`, of the exit statuses that end the launch. INTERRUPTED never does, since that
    # machine boots again or its TPU is recreated.
    final_under_jobset = f"{FINISHED} | {USER_ERROR} | {STOPPED})"
    all_but_interrupted = f"{INTERRUPTED}) ;;\n  *)"
    final_statuses = final_under_jobset if restarts is None else all_but_interrupted
    return "\n".join(["#!/bin/bash", *assignments, _SCRIPT.replace("$final)", final_statuses)])


def supervise(code_dir: Path, launch_dir: Path, restarts: int, pause: float) -> int:
    """Runs the job, and restarts it after a crash, until `restarts` restarts in a row have saved nothing new.

    A negative `restarts` leaves restarting to the JobSet. Returns the host's exit status.
    """
    job = json.loads((code_dir / "job.json").read_bytes())
    run = runs.Run(storage.to_path(job["workdir"]))
    cwd = code_dir / job["folder"]
    cwd.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "bertgpt", *job["arguments"], f"--workdir={run.path}"]
    if job["allow_code_change"]:
        command.append("--allow-code-change")
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(run.cache / "xla"),
        **os.environ,
        "BERTGPT_LAUNCHED_FROM": str(code_dir),
    }

    def has_stop_file() -> bool:
        return bool(_try_bucket(lambda: storage.exists(launch_dir / "stop")))

    def list_checkpoints() -> list[str] | None:
        return _try_bucket(lambda: runs.saves(run.path))

    exit_requests: list[bool] = []  # Gains an item on a signal, or when `_attend` sees the stop file.
    checkpoints = list_checkpoints()
    crashes_in_a_row = 0
    with signals.handled(lambda: exit_requests.append(True)):
        while not (exit_requests or has_stop_file()):
            process = subprocess.Popen(command, cwd=cwd, env=environment)
            status = _attend(process, run, exit_requests, has_stop_file, pause)
            if status in (FINISHED, USER_ERROR):
                return status
            if exit_requests:
                break
            if restarts < 0:
                return INTERRUPTED if status == INTERRUPTED else FAILED

            latest_checkpoints = list_checkpoints()
            if latest_checkpoints and latest_checkpoints != checkpoints:
                checkpoints = latest_checkpoints
                crashes_in_a_row = 0
            crashes_in_a_row += 1
            if crashes_in_a_row > restarts:
                return FAILED
            console.say(f"Training ended with status {status}. Restart {crashes_in_a_row} of {restarts}.")
            time.sleep(pause)
    return STOPPED if has_stop_file() else INTERRUPTED


def _attend(
    process: subprocess.Popen[bytes],
    run: runs.Run,
    exit_requests: list[bool],
    has_stop_file: Callable[[], bool],
    pause: float,
) -> int:
    """Waits for the process and returns its exit status. It terminates one that is asked to stop, or that has hung."""
    last_poll = time.monotonic()
    last_progress = last_poll
    logs = None
    while process.poll() is None and not exit_requests and time.monotonic() - last_progress < HUNG_SECONDS:
        time.sleep(0.2)
        if time.monotonic() - last_poll > pause:
            last_poll = time.monotonic()
            latest_logs = _try_bucket(lambda: runs.logs(run.path))
            if latest_logs is not None and latest_logs != logs:
                logs = latest_logs
                last_progress = last_poll
            if has_stop_file():
                exit_requests.append(True)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(SAVE_SECONDS)
    process.kill()
    return process.wait()


def _try_bucket(read: Callable[[], Any]) -> Any:
    """Returns `read()`, or None if the bucket does not answer, which is no reason to end the run."""
    with contextlib.suppress(Exception):
        return read()


if __name__ == "__main__":
    code_dir, launch_dir, restarts, pause = sys.argv[1:]
    sys.exit(supervise(Path(code_dir), storage.to_path(launch_dir), int(restarts), float(pause)))
