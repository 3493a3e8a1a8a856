"""Train on Cloud TPU: plan, ship the code, create the TPU, and replace it when it is preempted.

The job releases its own TPU when it ends. Run the same command again to reattach to a running job, or to resume
one that has stopped. See docs/tpu.md.

examples:
  bertgpt launch --config gpt:small --config.data.train=gs://bucket/corpora/web --on v5e-32 --spot \\
      --zone us-west4-a --project my-project --workdir gs://bucket/runs/gpt2
  bertgpt launch status gs://bucket/runs/gpt2
"""

import shlex
import time
import uuid
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from bertgpt.cli import common, plan, sweep
from bertgpt.utils import console, storage
from bertgpt.utils.errors import require

if TYPE_CHECKING:
    from bertgpt.cloud.backends import Backend
    from bertgpt.cloud.workload import Workload
    from bertgpt.study.trials import Shard

# The flags that are fields of `Backend`.
_BACKEND_FLAGS = ("on", "zone", "project", "slices", "spot", "max_restarts", "service_account", "tpu", "image")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("status", "logs", "stop"), help="manage an earlier launch")
    parser.add_argument("launched", nargs="?", metavar="WORKDIR", help="that launch's workdir")
    common.add_config(parser, required=False)
    parser.add_argument(
        "--experiment",
        metavar="NAME",
        help="run this experiment's sweep; to use several TPUs, give each its own --shard",
    )
    sweep.add_seeds(parser)
    plan.add_tpu(parser, required=False)
    parser.add_argument("--zone", help="the Google Cloud zone, as in us-east5-a")
    parser.add_argument("--project", help="the Google Cloud project")
    parser.add_argument("--workdir", metavar="gs://...", help="the run's or the sweep's directory")
    parser.add_argument(
        "--via",
        choices=("queued", "gke"),
        default="queued",
        help="create a queued resource, or a JobSet in kubectl's current context (default: queued)",
    )
    parser.add_argument("--spot", action="store_true", help="use a spot TPU, which is cheaper but may be preempted")
    parser.add_argument(
        "--max-restarts", type=int, default=5, metavar="N", help="give up after N restarts in a row (default: 5)"
    )
    parser.add_argument("--tpu", metavar="NAME", help="use this existing TPU, and never delete it")
    parser.add_argument("--service-account", metavar="EMAIL", help="the service account that the hosts run as")
    parser.add_argument("--image", help="for GKE: a container image with bash, gcloud and pip")
    common.add_code_change(parser)
    parser.add_argument("--no-plan", action="store_true", help="skip the check that the job fits in memory")
    parser.add_argument("--dry-run", action="store_true", help="print the commands and files, and contact nothing")


def run(args: Namespace) -> None:
    if args.action:
        _manage(args)
    else:
        _check_arguments(args)
        _launch(args)


def _check_arguments(args: Namespace) -> None:
    missing = []
    if not args.config and not args.experiment:
        missing.append("--config or --experiment")
    missing += [f"--{name}" for name in ("on", "zone", "project", "workdir") if not getattr(args, name)]
    require(not missing, f"launch needs {', '.join(missing)} (see bertgpt launch --help)")
    require(not (args.config and args.experiment), "give --config or --experiment, not both")
    require(args.experiment or not (args.seeds or args.shard), "--seeds and --shard go with --experiment")
    require(
        storage.is_remote(args.workdir),
        f"--workdir must be in a bucket (gs://...) to outlast the TPU, not {args.workdir}",
    )
    require(not (args.tpu and args.via == "gke"), "--tpu names a TPU VM, so it cannot go with --via gke")


def _launch(args: Namespace) -> None:
    plan.use_cpu_only(args)
    from bertgpt.cloud import backends, launch

    workdir = storage.to_path(args.workdir)
    shard = sweep.parse_shard(args)
    backend = _make_backend(args, launch.shard_workdir(workdir, shard))
    # Building the commands refuses the options that this back end cannot take.
    commands = [backend.start_command(), backend.describe_command()]
    if delete_command := backend.delete_command():
        commands.append(delete_command)
    workload = _make_workload(args, workdir, shard)

    if args.dry_run:
        _check_jobs(args, workload, backend)
        _show_dry_run(args, workload, backend, commands)
        return
    if earlier := launch.reattach(backend, workload.files):
        backend = earlier
    elif workload.is_finished():
        common.emit(args, {"job": "finished"}, [f"{workdir}: already finished"])
        return
    else:
        _check_jobs(args, workload, backend)
        backend = launch.start(backend, workload.files)

    if isinstance(backend, backends.Queued):
        console.say("Watching, to replace the TPU if it is preempted. Ctrl-C leaves the job running.")
        launch.watch(backend)
    _show_status(args, backend)


def _make_backend(args: Namespace, workdir: Path) -> "Backend":
    from bertgpt.cloud.backends import BACKENDS

    backend_class = BACKENDS["existing" if args.tpu else args.via]
    launch_id = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + uuid.uuid4().hex[:8]
    options = {name: getattr(args, name) for name in _BACKEND_FLAGS if getattr(args, name) is not None}
    return backend_class(str(workdir), launch_id, **options)


def _make_workload(args: Namespace, workdir: Path, shard: "Shard") -> "Workload":
    from bertgpt.cloud import workload

    name = args.config or args.experiment
    request = workload.Request(name, args.overrides, workdir, args.allow_code_change, args.dry_run, common.code(args))
    if not args.experiment:
        return workload.of_run(request)
    return workload.of_sweep(request, workload.Seeds(args.seeds, args.until, args.max_seeds), shard)


def _check_jobs(args: Namespace, workload: "Workload", backend: "Backend") -> None:
    """Checks each job against the TPU, prints its plan, and refuses one that does not fit."""
    from bertgpt.cloud.plan import report
    from bertgpt.cloud.workload import check

    for name, job in workload.jobs.items():
        job_plan = check(job, backend.hardware, args.dry_run, make_plan=not args.no_plan)
        if job_plan is None:
            continue
        heading = [f"{name}:"] if name else []
        console.say("\n".join([*heading, *plan.lines(report(job_plan, plan.UTILISATION))]))
        advice = "`bertgpt plan --fit` looks for settings that do"
        if job_plan.estimated:
            advice += ". The memory is an estimate, which --no-plan overrules"
        require(job_plan.fits, f"{name or 'it'} does not fit on {backend.hardware}: {advice}")


def _show_dry_run(args: Namespace, workload: "Workload", backend: "Backend", commands: list[list[str]]) -> None:
    files = backend.files()
    for name, content in workload.files.items():
        if not name.startswith("bertgpt/") and name != "commit":
            files[name] = content.decode(errors="replace")

    lines = [f"# Uploads the files below, with bertgpt's source, to {backend.launch_dir}/"]
    for name, text in files.items():
        lines += [f"\n# {name}", text.rstrip()]
    lines.append("\n# Starts it, looks at it, and removes it with:")
    lines += [shlex.join(command) for command in commands]
    common.emit(args, {"commands": commands, "files": files}, lines)


def _manage(args: Namespace) -> None:
    """`launch status`, `launch logs` and `launch stop`."""
    workdir = args.launched or args.workdir
    require(workdir and storage.is_remote(workdir), f"name the launch's workdir: bertgpt launch {args.action} gs://...")
    from bertgpt.cloud import launch

    backend = launch.find(launch.shard_workdir(storage.to_path(workdir), sweep.parse_shard(args)))
    if args.action == "logs":
        logs = [{"host": host, "text": text} for host, text in launch.logs(backend)]
        lines = [f"==> {log['host']}\n{log['text']}" for log in logs]
        common.emit(args, {"results": logs}, lines or ["No host has written a log yet."])
        return
    if args.action == "stop":
        launch.stop(backend)
    _show_status(args, backend)


def _show_status(args: Namespace, backend: "Backend") -> None:
    from bertgpt.cloud import launch

    status = launch.status(backend)
    lines = [f"{backend.workdir}: {status['job']}", f"  {status['name']}: {status['state'] or 'released'}"]
    if status["metrics"]:
        lines.append(f"  step {status['metrics']['step']:,}, newest checkpoint {status['checkpoint']}")
    if status["job"] == "interrupted":
        lines.append("  Launch it again to resume, or run `bertgpt launch stop` to free the quota.")
    common.emit(args, status, lines)
