"""Stands in for gcloud, and for a host's curl and installers. A TPU's hosts are local processes that run its script.

It is called as `stand_in.py TOOL ARGUMENTS...`, and keeps its state in $STAND_IN.
"""

import argparse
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
RESOURCE = ROOT / "resource"  # The queued resource's full name.
TOKEN = "ya29.c.stand-in_token"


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


def note(call):
    with (ROOT / "calls").open("a") as file:
        print(call, file=file)


def gcloud(words, flags):
    on_host = "STAND_IN_HOST" in os.environ
    if on_host and os.environ.get("STAND_IN_GCLOUD") == "broken":
        sys.exit("ERROR: gcloud failed to load")
    if words[:2] == ["storage", "cp"]:
        return copy(*words[2:])
    if on_host and words[2] == "queued-resources":  # The v5e image's gcloud has it only under `alpha`.
        sys.exit("ERROR: (gcloud.compute.tpus) Invalid choice: 'queued-resources'.")
    action, tpu = words[3], json.loads(TPU.read_text()) if TPU.exists() else None
    if action != "describe":
        note(f"{action} by laptop")
    if action == "create":
        assert tpu is None, "ALREADY_EXISTS"
        RESOURCE.write_text(f"projects/{flags['--project']}/locations/{flags['--zone']}/queuedResources/{words[4]}")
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


def curl(arguments):
    """Answers for the metadata server and the TPU API itself, and opens no connection."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for switch in ("--disable", "--silent", "--show-error", "--fail"):
        parser.add_argument(switch, action="store_true")
    for option in ("--max-time", "--noproxy", "--request", "--header", "--write-out"):
        parser.add_argument(option)
    parser.add_argument("url")
    request = parser.parse_args(arguments)
    header = sys.stdin.read().strip() if request.header == "@-" else request.header

    metadata = f"http://{os.environ['GCE_METADATA_HOST']}/computeMetadata/v1"
    if request.url == f"{metadata}/instance/service-accounts/default/token":
        assert header == "Metadata-Flavor: Google"
        print(json.dumps({"access_token": TOKEN, "expires_in": 3599, "token_type": "Bearer"}, separators=(",", ":")))
        return
    assert request.url == f"https://tpu.googleapis.com/v2/{RESOURCE.read_text()}?force=true"
    assert request.request == "DELETE"
    code, body = delete() if header == f"Authorization: Bearer {TOKEN}" else error(401, "UNAUTHENTICATED", "No token")
    print(body + request.write_out.replace("%{http_code}", str(code)), end="")


def error(code, status, message):
    return code, json.dumps({"error": {"code": code, "message": message, "status": status}}, indent=2)


def delete():
    """The service's answer. $STAND_IN_DELETES lists what becomes of the first requests, which delete nothing."""
    name = RESOURCE.read_text()
    answers = {
        "forbidden": error(403, "PERMISSION_DENIED", f"Permission denied on '{name}'"),
        "busy": error(400, "FAILED_PRECONDITION", "The resource is PROVISIONING"),
        "no-project": error(404, "NOT_FOUND", "Resource 'projects/my-project' was not found"),
        "no-page": (404, f"<p>The requested URL <code>/v2/{name}</code> was not found on this server."),
        "fails-later": (200, json.dumps({"name": "operations/operation-1", "done": False})),
        "gone": error(404, "NOT_FOUND", f"Resource '{name}' was not found"),
    }
    setbacks = os.environ.get("STAND_IN_DELETES", "").split()
    earlier = (ROOT / "calls").read_text().count("delete by host")
    note("delete by host")
    if earlier < len(setbacks):
        if setbacks[earlier] == "unreachable":
            sys.exit("curl: (28) Connection timed out")
        return answers[setbacks[earlier]]
    with contextlib.suppress(FileNotFoundError):
        groups = json.loads(TPU.read_text())["groups"]
        TPU.unlink()
        power_off(groups)
    return answers["gone"]


def save(state, groups):
    TPU.with_suffix(".new").write_text(json.dumps({"state": state, "groups": groups}))
    TPU.with_suffix(".new").replace(TPU)


tool, *arguments = sys.argv[1:]
with (ROOT / "command-lines").open("a") as lines:
    print(*sys.argv[1:], file=lines)
if tool == "curl":
    curl(arguments)
elif tool == "gcloud":
    gcloud([a for a in arguments if not a.startswith("--")], dict(a.split("=", 1) for a in arguments if "=" in a))
elif tool == "python3":  # Asked to install uv.
    program(Path("tools/bin/uv"), f'exec "{sys.executable}" -S "{__file__}" uv "$@"')
elif arguments[0] == "venv":  # The tests' own environment serves.
    program(Path("venv/bin/python"), f'exec "{sys.executable}" "$@"')
elif os.environ.get("STAND_IN_INSTALL") == "fails":
    sys.exit("No solution found")
