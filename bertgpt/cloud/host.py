"""What runs on each host of a launch: a shell script that installs and releases, around `supervise`."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from bertgpt import console, runs, signals, storage
from bertgpt.errors import UserError

PAUSE_SECONDS = 20  # Between looks at the bucket, and before a second try.
UV = "uv==0.13.15"  # Brings a Python, since a TPU's image may have too old a one.
STOPPED = 76  # A host's status after `launch stop`. Unlike 75, it is final.

_SCRIPT = r"""
export HOME=${HOME:-/root} PATH=$PATH:/snap/bin:/usr/lib/google-cloud-sdk/bin
home=${BERTGPT_HOST_HOME:-$HOME/.bertgpt}/$id
mkdir -p "$home" && cd "$home" || exit 1
exec 9>lock && flock --nonblock 9 || exit 0  # It is running already.
exec > >(tee --append log) 2>&1

retry() { for _ in 1 2 3; do "$@" && return; sleep "$pause"; done; return 1; }
send() { gcloud storage cp --verbosity=error --no-user-output-enabled "$1" "$state/$2"; }
send_log() { tail --bytes=1000000 log >"$1" && send "$1" "logs/$(hostname)-$started.log"; }

finish() {
  status=$?
  kill "$sender" 2>/dev/null
  echo "This host ended with status $status."
  retry send_log last.log
  case $status in $final)
    echo "$status" >status && retry send status status
    if ((${#release[@]})); then
      sleep "$pause"  # For the other hosts' logs.
      retry "${release[@]}" || echo "The TPU was not released: its service account needs roles/tpu.admin."
      send_log last.log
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
[[ -e installed ]] || retry install || { echo "The installation failed."; exit 1; }

PYTHONPATH=$home/code venv/bin/python -m bertgpt.cloud.host "$home/code" "$state" "$restarts" "$pause" &
child=$!
trap 'kill -TERM "$child"' TERM
while wait "$child"; status=$?; kill -0 "$child" 2>/dev/null; do :; done
exit "$status"
"""


def script(state: Path, restarts: int | None, release: list[str]) -> str:
    """`restarts` is None where something else restarts the hosts. `release` is the command that deletes the TPU."""
    values = {
        "id": state.name,
        "state": state,
        "python": "{}.{}".format(*sys.version_info),
        "uv": UV,
        "pause": PAUSE_SECONDS,
        "restarts": restarts or 0,
    }
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]
    # 75 is a machine on its way down. Its TPU is recreated or it boots again, so the launch has not ended.
    final = f"0 | 2 | {STOPPED})" if restarts is None else "75) ;;\n  *)"
    return "\n".join(["#!/bin/bash", *lines, f"release=({shlex.join(release)})", _SCRIPT.replace("$final)", final)])


def supervise(code: Path, state: Path, restarts: int, pause: float) -> int:
    """Runs the job again after a crash, until `restarts` tries in a row have saved nothing new."""
    job = json.loads((code / "job.json").read_bytes())
    run, folder = runs.Run(storage.to_path(job["workdir"])), code / job["folder"]
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "bertgpt", *job["arguments"], f"--workdir={run.path}"]
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(run.cache / "xla"),
        **os.environ,
        "BERTGPT_LAUNCHED_FROM": str(code),
    }
    ending: list[int] = []
    fruitless, saved = 0, runs.saved_steps(run.checkpoints)
    with signals.handled(lambda: ending.append(75)):
        while not (ending or _is_stopped(state)):
            process, told = subprocess.Popen(command, cwd=folder, env=environment), False
            looked = time.monotonic()
            while process.poll() is None:
                time.sleep(0.2)
                if time.monotonic() - looked > pause:
                    looked = time.monotonic()
                    ending += [STOPPED] * _is_stopped(state)
                if ending and not told:
                    process.send_signal(signal.SIGTERM)
                    told = True
            if process.returncode in (0, 2):
                return process.returncode
            if ending:
                break
            before, saved = saved, runs.saved_steps(run.checkpoints)
            fruitless = 1 if saved != before else fruitless + 1
            if fruitless > restarts:
                return 75 if process.returncode == 75 and not restarts else 1
            console.say(f"Training ended with status {process.returncode}. Restart {fruitless} of {restarts}.")
            time.sleep(pause)
    return STOPPED if _is_stopped(state) else 75


def _is_stopped(state: Path) -> bool:
    try:
        return storage.exists(state / "stop")
    except UserError:  # An outage is no reason to end the run.
        return False


if __name__ == "__main__":
    sys.exit(supervise(Path(sys.argv[1]), storage.to_path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
