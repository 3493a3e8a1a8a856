"""Starts, watches and stops a launch. All that is known of it is in the bucket, so any machine can take over."""

import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertgpt import console, metrics, runs, storage
from bertgpt.cloud import bundle, host
from bertgpt.cloud.places import PLACES, Gke, Place, Queued, Refused, call
from bertgpt.errors import Failed, Stopped, UserError, require

FORMAT = 1
STOP_SECONDS = 300  # How long `stop` waits for the run to save.
_ENDINGS = {0: "finished", 2: "refused its input", host.STOPPED: "stopped"}


def _record(workdir: Path) -> Path:
    return workdir / ".launch" / "launch.json"


def find(workdir: Path) -> Place:
    """The latest launch."""
    require(storage.exists(_record(workdir)), f"nothing has been launched in {workdir}")
    record = storage.read_record(_record(workdir), FORMAT)
    return PLACES[record["via"]](**record["place"])


def exit_status(place: Place) -> int | None:
    """None until a host says that the job has ended for good."""
    return int((place.state / "status").read_bytes()) if storage.exists(place.state / "status") else None


def start(place: Place, files: dict[str, bytes]) -> Place:
    """Or finds the launch that is under way in this workdir."""
    workdir = storage.to_path(place.workdir)
    runs.Run(workdir).check_usable()
    if storage.exists(_record(workdir)):
        earlier, record = find(workdir), storage.read_record(_record(workdir), FORMAT)
        if (state := earlier.look()) and state not in earlier.ended and exit_status(earlier) is None:
            same = dataclasses.replace(earlier, id=place.id, context=None, max_restarts=place.max_restarts) == place
            require(
                same and record["job"] == files["job.json"].decode(),
                f"another launch is under way in {workdir}: end it with `bertgpt launch stop {workdir}`",
            )
            if record["code"] != storage.fingerprint(bundle.pack(files)):
                console.warn("the code here has changed since the launch, which goes on with the code that it has")
            console.say(f"{earlier.name} is already launched.")
            return earlier
        _remove(earlier)
    if isinstance(place, Gke):
        place = dataclasses.replace(place, context=call(["kubectl", "config", "current-context"]).strip())

    code = bundle.pack(files)
    for name, content in {"code.tar.gz": code, **{name: text.encode() for name, text in place.files().items()}}.items():
        storage.write_whole(place.state / name, content)
    # The record comes first, so that no TPU can exist that `stop` would not find.
    record = {
        "via": place.via,
        "place": vars(place),
        "job": files["job.json"].decode(),
        "code": storage.fingerprint(code),
    }
    storage.write_record(_record(workdir), FORMAT, record)
    try:
        call(place.start(), place.files())
    except Refused:
        if not place.remove():  # The TPU's own state cannot show that the job never began.
            storage.write_whole(place.state / "status", b"1")
        raise
    console.say(f"Launched {place.name}.")
    return place


def watch(place: Queued) -> None:
    """Until the job ends, replaces each TPU that is preempted. Leaving early leaves the job running."""
    checkpoints = runs.Run(storage.to_path(place.workdir)).checkpoints
    fruitless, saved, shown, replacing = 0, runs.saved_steps(checkpoints), "", False
    while True:
        try:
            # In this order, because a host writes the status before it releases the TPU.
            state, status = place.look(), exit_status(place)
            if status is None and not replacing and storage.exists(place.state / "stop") and state is None:
                status = host.STOPPED
            if status is not None:
                break
            if state in place.ended:
                if not replacing:
                    before, saved = saved, runs.saved_steps(checkpoints)
                    fruitless, replacing = 1 if saved != before else fruitless + 1, True
                _remove(place)
                state = None
            if state is None and (not replacing or fruitless > place.max_restarts):
                break
            if state is None:
                console.say(f"The TPU was lost. Asking for another: {fruitless} of {place.max_restarts}.")
                call(place.start(), place.files())
            replacing = False
            if (now := f"{state or 'CREATING'}  {_progress(place)}".strip()) != shown:
                console.say(shown := now)
        except UserError as error:  # A laptop's network comes and goes.
            console.warn(f"{error}; trying again")
        time.sleep(host.PAUSE_SECONDS)

    if status is None and not replacing:
        raise Failed(
            f"{place.name} is gone and left no status: it was deleted, or its hosts cannot write to the bucket"
        )
    _remove(place, patience=host.PAUSE_SECONDS)
    if status is None:
        raise Failed(
            f"the TPU was lost {fruitless} times in a row before a checkpoint: launch again, or in another zone"
        )
    if status == host.STOPPED:
        console.say("The launch was stopped. Run the same command to go on.")
        raise Stopped
    if status:
        errors = [line for _, text in logs(place) for line in text.splitlines() if line.startswith("error: ")]
        cause = errors[-1].removeprefix("error: ") if errors else "the job failed"
        raise (UserError if status == 2 else Failed)(
            f"{cause}. The TPU is released; see `bertgpt launch logs {place.workdir}`"
        )


def _remove(place: Place, patience: float = 0) -> None:
    """Returns once it is gone. A delete is refused while a resource passes from one state to another."""
    if not (command := place.remove()):
        return
    time.sleep(patience)  # For the hosts' last logs.
    for attempt in range(30):
        if place.look() is None:
            return
        try:
            call(command)
        except Refused as error:
            require(attempt < 29 and "PERMISSION_DENIED" not in str(error), f"{place.name} still exists: {error}")
            time.sleep(host.PAUSE_SECONDS)


def stop(place: Place) -> None:
    """Has the run save, and releases a TPU that the launch created."""
    if exit_status(place) is None:
        storage.write_whole(place.state / "stop", b"")
        deadline = time.monotonic() + STOP_SECONDS
        console.say("Waiting for the run to save.")
        while exit_status(place) is None and place.look() in ("ACTIVE", "Active", "READY"):
            if time.monotonic() > deadline:
                console.warn("the hosts did not answer, so the run keeps only its earlier checkpoints")
                break
            time.sleep(host.PAUSE_SECONDS / 4)
        if exit_status(place) is None:
            storage.write_whole(place.state / "status", str(host.STOPPED).encode())
    _remove(place)


def status(place: Place) -> dict[str, Any]:
    state, code, run = place.look(), exit_status(place), runs.Run(storage.to_path(place.workdir))
    if code is None and state == "Failed":  # The JobSet has used up its restarts.
        code = 1
    waiting = "interrupted" if state is None or state in place.ended else "under way"
    return {
        "name": place.name,
        "job": waiting if code is None else _ENDINGS.get(code, "failed"),
        "state": state,
        "checkpoint": max(runs.saved_steps(run.checkpoints), default=None),
        "metrics": next(reversed(metrics.read(run.path)), None),
    }


def logs(place: Place) -> Iterator[tuple[str, str]]:
    """The end of each host's output, by host and time of starting."""
    for file in storage.objects(place.state / "logs"):
        yield file.path.stem, file.path.read_bytes().decode(errors="replace")


def _progress(place: Place) -> str:
    lines = metrics.read(storage.to_path(place.workdir))
    return f"step {lines[-1]['step']:,}  loss {lines[-1]['train/loss'] or 0:.3f}" if lines else ""
