"""Stands in for gcloud and a host's installers. A TPU's hosts are local processes that run its script.

It is called as `stand_in.py TOOL ARGUMENTS...`, and keeps its state in $STAND_IN.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

ROOT = Path(os.environ["STAND_IN"])
TPU = ROOT / "tpu.json"


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


def boot(command):
    """Each host has a disk, a name and a process group of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hosts, groups = int(os.environ.get("STAND_IN_HOSTS", 1)), []
    for number in range(hosts):
        own = {"HOME": str(ROOT / f"disk-{port}-{number}"), "STAND_IN_HOST": f"host-{number}"}
        if hosts > 1:  # JAX finds the others here as it would in a Slurm job.
            own |= {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}", "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
            own |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_LOCALID": "0"}
            own |= {"SLURM_NTASKS": str(hosts), "SLURM_STEP_NUM_TASKS": str(hosts), "SLURM_PROCID": str(number)}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        groups.append(subprocess.Popen(command, env=os.environ | own, cwd=ROOT, start_new_session=True, **quiet).pid)
    return groups


def power_off(groups):
    for group in sorted(groups, key=lambda group: group == os.getpgrp()):  # The caller's own last.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


def copy(source, target):
    server = os.environ["STORAGE_EMULATOR_HOST"]
    bucket, name = (source if source.startswith("gs://") else target).removeprefix("gs://").split("/", 1)
    name = urllib.parse.quote(name, safe="")
    if source.startswith("gs://"):
        content = urllib.request.urlopen(f"{server}/download/storage/v1/b/{bucket}/o/{name}?alt=media").read()
        Path(source.rpartition("/")[2] if target == "." else target).write_bytes(content)
    else:
        address = f"{server}/upload/storage/v1/b/{bucket}/o?uploadType=media&name={name}"
        urllib.request.urlopen(
            urllib.request.Request(address, Path(source).read_bytes(), {"Content-Type": "text/plain"})
        )


def gcloud(words, flags):
    if words[:2] == ["storage", "cp"]:
        return copy(*words[2:])
    action, tpu = words[3], json.loads(TPU.read_text()) if TPU.exists() else None
    if action != "describe":
        with (ROOT / "calls").open("a") as file:
            print(action, "by", "host" if "STAND_IN_HOST" in os.environ else "laptop", file=file)
    if action == "create":
        assert tpu is None, "ALREADY_EXISTS"
        script = ROOT / "startup.sh"
        script.write_text(Path(flags["--metadata-from-file"].removeprefix("startup-script=")).read_text())
        save("ACTIVE", boot(["bash", script]))
    elif action == "ssh":
        boot(["bash", "-c", flags["--command"]])
    elif words[2] == "tpu-vm":
        print(json.dumps({"state": "READY"}))
    elif tpu is None:
        sys.exit("ERROR: (gcloud) NOT_FOUND: Resource was not found")
    elif action == "describe":
        print(json.dumps({"state": {"state": tpu["state"]}}))
    else:
        save("SUSPENDED", []) if action == "preempt" else TPU.unlink(missing_ok=True)
        power_off(tpu["groups"])


def save(state, groups):
    TPU.with_suffix(".new").write_text(json.dumps({"state": state, "groups": groups}))
    TPU.with_suffix(".new").replace(TPU)


tool, *arguments = sys.argv[1:]
if tool == "gcloud":
    gcloud([a for a in arguments if not a.startswith("--")], dict(a.split("=", 1) for a in arguments if "=" in a))
elif tool == "python3":  # Asked to install uv.
    program(Path("tools/bin/uv"), f'exec "{sys.executable}" -S "{__file__}" uv "$@"')
elif arguments[0] == "venv":  # The tests' own environment serves.
    program(Path("venv/bin/python"), f'exec "{sys.executable}" "$@"')
elif os.environ.get("STAND_IN_INSTALL") == "fails":
    sys.exit("No solution found")
