"""`launch status`, `launch logs`, `launch stop` and `launch list`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common, sweep
from bertgpt.utils import console, storage
from bertgpt.utils.errors import Failed, require

if TYPE_CHECKING:
    from bertgpt.cloud.backends import Backend

# Of several launches, the first of these that any has stands for all.
_JOB_STATES = ("under way", "refused its input", "failed", "interrupted", "reached its deadline", "stopped", "finished")


def manage(args: Namespace) -> None:
    if args.action == "list":
        require(not args.launched, "launch list takes no workdir: it shows all of --project")
        _list(args)
        return
    workdir = args.launched or args.workdir
    require(workdir and storage.is_remote(workdir), f"name the launch's workdir: bertgpt launch {args.action} gs://...")
    from bertgpt.cloud import launch

    root = storage.to_path(workdir)
    if args.shard:
        backends = [launch.find(launch.shard_workdir(root, sweep.parse_shard(args)))]
    else:
        backends = launch.find_all(root)
        require(backends, f"nothing has been launched in {root}")
    if args.action == "stop":
        launch.stop(backends)

    backends = launch.latest_split(backends)
    if args.action == "logs":
        logs = [{"host": host, "text": text} for backend in backends for host, text in launch.logs(backend)]
        lines = [f"==> {log['host']}\n{log['text']}" for log in logs]
        common.emit(args, {"results": logs}, lines or ["No host has written a log yet."])
    else:
        show_status(args, backends)


def show_status(args: Namespace, backends: "list[Backend]") -> None:
    from bertgpt.cloud import launch

    statuses = [launch.status(backend) for backend in backends]
    lines = [line for status in statuses for line in _status_lines(status)]
    if len(statuses) == 1:
        common.emit(args, statuses[0], lines)
    else:
        job = min((status["job"] for status in statuses), key=_JOB_STATES.index)
        common.emit(args, {"job": job, "results": statuses}, lines)


def _status_lines(status: dict[str, Any]) -> Iterator[str]:
    yield f"{status['workdir']}: {status['job']}"
    yield f"  {status['name']}: {status['state'] or 'released'}"
    if status["reason"]:
        yield f"  {status['reason']}"
    if status["metrics"]:
        yield f"  step {status['metrics']['step']:,}, newest checkpoint {status['checkpoint']}"
    if status["job"] == "under way" and status["deadline"]:
        yield f"  The deadline is {status['deadline']}."
    if status["job"] == "interrupted":
        yield "  Launch it again to resume, or run `bertgpt launch stop` to free the quota."


def _list(args: Namespace) -> None:
    from bertgpt.cloud import inventory
    from bertgpt.study.grids import Grid

    found = inventory.take(args.project)
    rows = [resource._asdict() for resource in found.resources]
    if rows:
        lines = [Grid(rows).text(), "`bertgpt launch stop WORKDIR` removes all that a launch has left."]
    else:
        lines = [] if found.unchecked else ["No launch has left anything."]
    if found.context:
        lines.append(
            f"JobSets were looked for in {console.visible(found.context)}. Its nodes are billed by themselves."
        )
    else:
        lines.append("No JobSets were looked for, since kubectl has no context.")
    common.emit(args, {"results": rows, "context": found.context, "unchecked": found.unchecked}, lines)
    if found.unchecked:
        raise Failed(f"more may be billing, since this could not list {'; '.join(found.unchecked)}")
