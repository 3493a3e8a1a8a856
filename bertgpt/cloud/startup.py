"""The shell script that every host of a launch runs: it installs the code, runs `host.py`, and releases the TPU."""

import dataclasses
import json
import shlex
import signal
import sys
import urllib.parse

from bertgpt.cloud import host

UV = "uv==0.13.15"  # It installs Python, since a TPU's image may have too old a version.
DELETE_SECONDS = 120  # The time that is kept for the release, between the run's last save and the deadline.
_INSTALL_SECONDS = 1200  # For each try.

_SCRIPT = r"""
export HOME=${HOME:-/root} PATH=$PATH:/snap/bin:/usr/lib/google-cloud-sdk/bin
home=${BERTGPT_HOST_HOME:-$HOME/.bertgpt}/$id
mkdir -p "$home" && cd "$home" || exit 1
exec 9>lock
flock --nonblock --conflict-exit-code 9 9
(($? == 9)) && exit 0  # It is running already.
exec > >(tee --append log) 2>&1

tries=3 copy_seconds=120
retry() { for _ in $(seq "$tries"); do "$@" && return; sleep "$pause"; done; return 1; }
copy() {  # With a time limit, so that a transfer that hangs cannot hold up the release.
  timeout --foreground --kill-after=10 "$copy_seconds" \
    gcloud storage cp --verbosity=error --no-user-output-enabled "$1" "$2"
}
send_log() {
  { tail --bytes=1000000 log; date -u "+Log sent at %FT%TZ."; } >"$1" &&
    copy "$1" "$state/logs/$(hostname)-$started.log"
}
as_root() { if ((UID == 0)); then "$@"; else sudo --non-interactive "$@"; fi; }
is_late() { ((stop_at && $(date +%s) >= stop_at)); }

# Prints the API's answer, then its HTTP status. Some images' gcloud lacks this command, and Python may be missing.
request_delete() {
  local curl=(curl --disable --silent --show-error --max-time 60)
  local account=http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/instance/service-accounts
  local credentials token_field='"access_token": *"([^"]+)"'
  credentials=$("${curl[@]}" --fail --noproxy '*' --header 'Metadata-Flavor: Google' "$account/default/token")
  [[ $credentials =~ $token_field ]] || { echo "The metadata server gave no token."; return; }
  # Through a pipe, since every user can read a command line.
  echo "Authorization: Bearer ${BASH_REMATCH[1]}" |
    "${curl[@]}" --header @- --request DELETE --write-out ' HTTP %{http_code}' "$release_url"
}

# The TPU is billed for as long as this runs, so it never gives up. A delete that works ends it by ending the host.
release() {
  local answer
  while :; do
    answer=$(request_delete 2>&1 | tr -s '[:space:]' ' ')
    if [[ $answer == *'HTTP 404' && $answer == *'"code": 404'* && $answer == *"$resource"* ]]; then
      echo "The TPU is released."
      return
    fi
    case $answer in
      *'HTTP 200') echo "The TPU is being deleted. That can still fail, so this host will ask again." ;;
      *'HTTP 403') echo "The TPU is not released yet. Does its service account have $role? $answer" ;;
      *) echo "The TPU is not released yet. $answer" ;;  # As while it is being set up, or deleted.
    esac
    send_log last.log
    sleep "$pause"
  done
}

finish() {
  status=$?
  trap '' TERM USR1
  kill "$sender" $alarm 2>/dev/null
  if ((status == interrupted)) && is_late; then
    status=$expired
  fi
  is_late && tries=1 copy_seconds=20
  echo "This host ended with status $status."
  retry send_log last.log
  if is_final; then
    echo "$status" >status
    copy "$state/status" ended 2>/dev/null || retry copy status "$state/status"  # The first status stands.
    if [[ $release_url ]]; then
      trap - TERM  # A shutdown must be able to end the loop.
      sleep "$pause"  # For the other hosts' logs.
      release
    fi
  elif [[ $release_url ]]; then  # The signal may not have been a shutdown, and an idle TPU is billed.
    { trap - TERM; sleep "$shutdown_seconds"; echo "This machine has not shut down."; release; } 9>&- &
  fi
  exit "$status"
}

# An interrupted machine boots again, or its TPU is replaced. After a crash, a JobSet starts the hosts again.
is_final() { ((status != interrupted)) && [[ -z $final_statuses || " $final_statuses " == *" $status "* ]]; }

# Where any of these is not allowed, as in a pod, the job runs without it.
tune_machine() {
  ulimit -n 1048576 || ulimit -n "$(ulimit -Hn)"
  ulimit -l unlimited
  echo always | as_root tee "$BERTGPT_HOST_ROOT/sys/kernel/mm/transparent_hugepage/enabled"  # The TPU starts faster.
}

install() {
  local run=(timeout "$install_seconds" env "${environment[@]}")
  copy "$state/code.tar.gz" . && mkdir -p code && tar -xzf code.tar.gz -C code || return
  [[ $installs ]] || return 0
  if ! python3 -m pip --version; then
    as_root "${run[@]}" apt-get update && as_root "${run[@]}" \
      apt-get install --yes --option DPkg::Lock::Timeout=300 python3-pip
  fi
  "${run[@]}" python3 -m pip install --quiet --upgrade --target tools "$uv" &&
    "${run[@]}" tools/bin/uv venv --clear --python "$python" venv &&
    "${run[@]}" tools/bin/uv pip install --python venv -r code/resolved.txt && touch installed
}

prepare() {
  for _ in {1..15}; do  # At boot, gcloud can take minutes to appear.
    command -v gcloud >/dev/null && break
    sleep "$pause"
  done
  retry send_log first.log || { echo "error: this host cannot write to the bucket"; return 1; }
  if copy "$state/status" ended 2>/dev/null; then  # As when a machine is repaired after the job's end.
    touch has_ended
    return "$(<ended)"
  fi
  [[ -e installed ]] || retry install || { echo "error: the installation failed"; return 1; }
}

started=$(date -u +%Y%m%dT%H%M%SZ)
while sleep "$log_pause"; do send_log recent.log; done >/dev/null 2>&1 9>&- &
sender=$!
trap finish EXIT
trap 'exit "$interrupted"' TERM USR1
if ((stop_at)); then  # First the job is asked to save, and then it is left behind.
  is_late && exit "$interrupted"
  { sleep $((stop_at - $(date +%s))); kill -TERM $$; sleep "$save_seconds"; kill -USR1 $$; } >/dev/null 2>&1 9>&- &
  alarm=$!
fi
tune_machine >/dev/null 2>&1
prepare 9>&- &  # In the background, since a signal's trap waits for a command in the foreground.
wait $! || exit
[[ -e has_ended ]] && exit

interpreter=python3
[[ $installs ]] && interpreter=venv/bin/python
env "${environment[@]}" PYTHONPATH="$home/code" "$interpreter" -m bertgpt.cloud.host "$home/code" "$orders" &
child=$!
trap 'kill -TERM "$child"' TERM
while wait "$child"; kill -0 "$child" 2>/dev/null; do :; done  # A signal ends a wait early.
wait "$child"
status=$?
((status == killed_by_term)) && exit "$interrupted"  # It had not yet set its own handler.
exit "$status"
"""


def script(
    orders: host.Orders, env: dict[str, str], deadline: int | None, installs: bool, release_url: str, role: str
) -> str:
    """`release_url` is the resource to delete when the job ends, if any, and `role` is what allows that."""
    stop_at = deadline - round(orders.save_seconds + DELETE_SECONDS) if deadline else 0
    kind_and_name = urllib.parse.urlsplit(release_url).path.split("/")[-2:]
    final_statuses = (host.FINISHED, *host.FINAL_FAILURES) if orders.restarts is None else ()
    variables = {
        "id": orders.launch_dir.rpartition("/")[2],
        "state": orders.launch_dir,
        "orders": json.dumps(dataclasses.asdict(orders)),
        "installs": "yes" if installs else "",
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "uv": UV,
        "pause": orders.pause,
        "log_pause": 3 * orders.pause,
        "shutdown_seconds": 30 * orders.pause,
        "install_seconds": _INSTALL_SECONDS,
        "save_seconds": orders.save_seconds,
        "stop_at": stop_at,
        "release_url": release_url,
        "resource": "/".join(kind_and_name),
        "role": role,
        "interrupted": host.INTERRUPTED,
        "expired": host.EXPIRED,
        "killed_by_term": 128 + signal.SIGTERM,
        "final_statuses": " ".join(map(str, final_statuses)),
    }
    assignments = [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]
    environment = shlex.join(f"{name}={value}" for name, value in env.items())
    return "\n".join(["#!/bin/bash", *assignments, f"environment=({environment})", _SCRIPT])
