"""The hosts of a stand-in TPU: each has a disk, a name and a session of its own, and a clock that tests can move."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from environment import free_port

HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/enabled"
_PYTHON = f'exec "{sys.executable}" "$@"'
_PROGRAMS = {
    "hostname": 'echo "$STAND_IN_HOST"',
    "sudo": 'shift; exec "$@"',
    "apt-get": "exit 100",
    "date": f"""[[ $1 == +%s ]] || exec {shutil.which("date")} "$@"
echo $(($(printf '%(%s)T') + $(<"$STAND_IN/clock")))""",
    "sleep": f"""((${{1%.*}} < 100)) && exec {shutil.which("sleep")} "$1"
end=$(($(date +%s) + ${{1%.*}}))
while (($(date +%s) < end)); do {shutil.which("sleep")} 0.5; done""",
    # The tests' own environment serves as the installed one.
    "python3": f"""[[ $2 == pip ]] || {_PYTHON}
mkdir -p tools/bin && ln -sf "$STAND_IN/bin/host-uv" tools/bin/uv""",
    "host-uv": """[[ $1 == venv ]] && mkdir -p venv/bin && ln -sf "$STAND_IN/bin/host-python" venv/bin/python && exit
[[ -s ${@: -1} ]] || exit 2
[[ $(<"$STAND_IN/fault") == "a failed install" ]] && echo "No solution found" && exit 1
[[ $(<"$STAND_IN/fault") == "a slow install" ]] && echo "Downloading" && sleep 1000000
exit 0""",
    "host-python": _PYTHON,
}


def install_programs(folder, port):
    shim = Path(__file__).with_name("shim.py")
    shims = {tool: f'exec "{sys.executable}" -IS "{shim}" {port} {tool} "$@"' for tool in ("gcloud", "kubectl", "curl")}
    folder.mkdir(parents=True)
    for name, body in (_PROGRAMS | shims).items():
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)


def boot(root, name, command, count):
    """Starts `count` hosts, each with a new disk, and returns their first processes."""
    address = f"127.0.0.1:{free_port()}"
    hosts = []
    for number in range(count):
        disk = root / f"disk-{len(list(root.glob('disk-*')))}"
        (disk / HUGE_PAGES).parent.mkdir(parents=True)
        own = dict.fromkeys(("HOME", "BERTGPT_HOST_ROOT"), str(disk))
        own |= dict.fromkeys(("STAND_IN_HOST", "HOSTNAME"), f"{name}-w-{number}")
        if count > 1:  # JAX finds the others here as it would in a Slurm job.
            own |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
            own |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_LOCALID": "0"}
            own |= {"SLURM_NTASKS": str(count), "SLURM_STEP_NUM_TASKS": str(count), "SLURM_PROCID": str(number)}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        hosts.append(subprocess.Popen(command, env=os.environ | own, cwd=disk, start_new_session=True, **quiet))
    return hosts


def power_off(hosts):
    """Kills every process in the sessions that `boot` began, with no warning."""
    sessions = {host.pid for host in hosts}
    while members := _members(sessions):
        for process_id in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process_id, signal.SIGKILL)
    for host in hosts:
        host.wait()


def _members(sessions):
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _parent, _group, session, *_ = stat.read_text().rpartition(")")[2].split()
            if int(session) in sessions and state != "Z":
                members.append(int(stat.parent.name))
    return sorted(members, key=lambda process_id: process_id not in sessions)  # The scripts first: they trap nothing.
