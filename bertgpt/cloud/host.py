"""What runs on each host of a launch: a shell script that installs and releases, around `supervise`."""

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

PAUSE_SECONDS = 20  # Between looks at the bucket, and before a second try.
UV = "uv==0.13.15"  # Brings a Python, since a TPU's image may have too old a one.
SAVE_SECONDS = 240  # For a run to save and end, once told to.
HUNG_SECONDS = 3 * 3600  # A run that logs and saves nothing for this long is killed.
STOPPED = 76  # A host's status after `launch stop`. Unlike 75, it is final.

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
while sleep $((3 * pause)); do send_log recent.log; done >/dev/null 2>&1 9>&- &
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


def script(state: Path, restarts: int | None, queued_resource: str = "") -> str:
    """`restarts` is None where something else restarts the hosts.

    `queued_resource` is the full name of the one to delete when the job ends, if any.
    """
    values = {
        "id": state.name,
        "state": state,
        "python": "{}.{}".format(*sys.version_info),
        "uv": UV,
        "pause": PAUSE_SECONDS,
        "restarts": -1 if restarts is None else restarts,
        "queued_resource": queued_resource,
    }
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]
    # 75 is a machine on its way down. Its TPU is recreated or it boots again, so the launch has not ended.
    final = f"0 | 2 | {STOPPED})" if restarts is None else "75) ;;\n  *)"
    return "\n".join(["#!/bin/bash", *lines, _SCRIPT.replace("$final)", final)])


def supervise(code: Path, state: Path, restarts: int, pause: float) -> int:
    """Runs the job again after a crash, until `restarts` tries in a row have saved nothing new."""
    job = json.loads((code / "job.json").read_bytes())
    run, folder = runs.Run(storage.to_path(job["workdir"])), code / job["folder"]
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "bertgpt", *job["arguments"], f"--workdir={run.path}"]
    command += ["--allow-code-change"] * job["allow_code_change"]
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(run.cache / "xla"),
        **os.environ,
        "BERTGPT_LAUNCHED_FROM": str(code),
    }
    told: list[bool] = []
    fruitless, saved = 0, _quietly(lambda: runs.saves(run.path))

    def stopped() -> bool:
        return bool(_quietly(lambda: storage.exists(state / "stop")))

    with signals.handled(lambda: told.append(True)):
        while not (told or stopped()):
            status = _attend(subprocess.Popen(command, cwd=folder, env=environment), run, told, stopped, pause)
            if status in (0, 2):
                return status
            if told:
                break
            if restarts < 0:  # The JobSet restarts it.
                return 75 if status == 75 else 1
            before, saved = saved, _quietly(lambda: runs.saves(run.path)) or saved
            fruitless = 1 if saved != before else fruitless + 1
            if fruitless > restarts:
                return 1
            console.say(f"Training ended with status {status}. Restart {fruitless} of {restarts}.")
            time.sleep(pause)
    return STOPPED if stopped() else 75


def _attend(
    process: subprocess.Popen[bytes], run: runs.Run, told: list[bool], stopped: Callable[[], bool], pause: float
) -> int:
    """Waits for the process, and ends it if it must stop or has hung."""
    looked = changed = time.monotonic()
    seen = None
    while process.poll() is None and not told and time.monotonic() - changed < HUNG_SECONDS:
        time.sleep(0.2)
        if time.monotonic() - looked > pause:
            looked = time.monotonic()
            now = _quietly(lambda: runs.logs(run.path))
            seen, changed = (seen, changed) if now in (None, seen) else (now, looked)
            if stopped():
                told.append(True)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(SAVE_SECONDS)
    process.kill()
    return process.wait()


def _quietly(look: Callable[[], Any]) -> Any:
    """None if the bucket does not answer, which is no reason to end the run."""
    with contextlib.suppress(Exception):
        return look()


if __name__ == "__main__":
    sys.exit(supervise(Path(sys.argv[1]), storage.to_path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
