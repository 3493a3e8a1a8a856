"""Train on Cloud TPU: plan, ship the code, create the TPU, and replace it when it is preempted.

The job releases its own TPU when it ends. The same line again re-attaches, or resumes. See docs/tpu.md.

examples:
  bertgpt launch --config gpt:small --config.data.train=gs://bucket/corpora/web --on v5e-32 --spot \\
      --zone us-west4-a --project my-project --workdir gs://bucket/runs/gpt2
  bertgpt launch status gs://bucket/runs/gpt2
"""

import shlex
import time
import uuid
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from bertgpt.cli import common, plan, sweep
from bertgpt.utils import console, storage
from bertgpt.utils.errors import require

if TYPE_CHECKING:
    from bertgpt.cloud.backends import Backend
    from bertgpt.cloud.workload import Workload


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("status", "logs", "stop"), help="for a launch under way")
    parser.add_argument("launched", nargs="?", metavar="WORKDIR")
    common.add_config(parser, required=False)
    parser.add_argument("--experiment", metavar="NAME", help="run this sweep; give each TPU its own --shard")
    sweep.add_seeds(parser)
    plan.add_tpu(parser, required=False)
    parser.add_argument("--zone")
    parser.add_argument("--project")
    parser.add_argument("--workdir", metavar="gs://...", help="the run's or the sweep's directory")
    parser.add_argument("--via", choices=("queued", "gke"), default="queued", help="gke uses kubectl's current context")
    parser.add_argument("--spot", action="store_true", help="cheaper, and may be preempted")
    parser.add_argument("--max-restarts", type=int, default=5, metavar="N", help="in a row (default: 5)")
    parser.add_argument("--tpu", metavar="NAME", help="use this existing TPU, and never delete it")
    parser.add_argument("--service-account", metavar="EMAIL", help="that the hosts act as")
    parser.add_argument("--image", help="for GKE: a container image with bash, gcloud and pip")
    common.add_code_change(parser)
    parser.add_argument("--no-plan", action="store_true", help="skip the check that it fits")
    parser.add_argument("--dry-run", action="store_true", help="print the commands and files, and contact nothing")


def run(args: Namespace) -> None:
    if args.action:
        return _manage(args)
    missing = [f"--{name}" for name in ("on", "zone", "project", "workdir") if not getattr(args, name)]
    missing = ["--config or --experiment"] * (not args.config and not args.experiment) + missing
    require(not missing, f"launch needs {', '.join(missing)} (see bertgpt launch --help)")
    require(not (args.config and args.experiment), "give --config or --experiment, not both")
    require(args.experiment or not (args.seeds or args.shard), "--seeds and --shard go with --experiment")
    require(
        storage.is_remote(args.workdir),
        f"--workdir must be in a bucket (gs://...) to outlast the TPU, not {args.workdir}",
    )
    require(not (args.tpu and args.via == "gke"), "--tpu names a TPU VM, so it cannot go with --via gke")
    plan.leave_tpus_alone()
    from bertgpt.cloud import backends, launch, workload

    workdir, shard = storage.to_path(args.workdir), sweep.shard(args)
    given = ("on", "zone", "project", "slices", "spot", "max_restarts", "service_account", "tpu", "image")
    options = {name: getattr(args, name) for name in given if getattr(args, name) is not None}
    stamp = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + uuid.uuid4().hex[:8]
    backend = backends.PLACES["existing" if args.tpu else args.via](str(launch.home(workdir, shard)), stamp, **options)
    commands = [backend.start(), backend.describe(), *filter(None, [backend.remove()])]
    request = workload.Request(
        args.config or args.experiment, args.overrides, workdir, args.allow_code_change, args.dry_run
    )
    load = workload.of_sweep(request, args.seeds, shard) if args.experiment else workload.of_run(request)

    if args.dry_run:
        _check(load, backend, args)
        shown = {name: text.decode(errors="replace") for name, text in load.files.items() if _is_shown(name)}
        shown = backend.files() | shown
        lines = [f"# Uploads the files below, with bertgpt's source, to {backend.state}/"]
        lines += [line for name, text in shown.items() for line in (f"\n# {name}", text.rstrip())]
        lines += ["\n# Starts it, looks at it, and removes it with:", *map(shlex.join, commands)]
        return common.emit(args, {"commands": commands, "files": shown}, lines)
    if earlier := launch.under_way(backend, load.files):
        backend = earlier
    elif load.is_finished():
        return common.emit(args, {"job": "finished"}, [f"{workdir}: already finished"])
    else:
        _check(load, backend, args)
        backend = launch.start(backend, load.files)
    if isinstance(backend, backends.Queued):
        console.say("Watching, to replace the TPU if it is preempted. Ctrl-C leaves the job running.")
        launch.watch(backend)
    _show_status(args, backend)


def _is_shown(name: str) -> bool:
    return not name.startswith("bertgpt/") and name != "commit"


def _check(load: "Workload", backend: "Backend", args: Namespace) -> None:
    from bertgpt.cloud import workload
    from bertgpt.cloud.plan import report

    for name, job in load.jobs.items():
        if found := workload.check(job, backend.hardware, args.dry_run, not args.no_plan):
            console.say("\n".join([*[f"{name}:"] * bool(name), *plan.lines(report(found, plan.UTILISATION))]))
            advice = "`bertgpt plan --fit` looks for settings that do"
            if found.estimated:
                advice += ". The memory is an estimate, which --no-plan overrules"
            require(found.fits, f"{name or 'it'} does not fit on {backend.hardware}: {advice}")


def _manage(args: Namespace) -> None:
    name = args.launched or args.workdir
    require(name and storage.is_remote(name), f"name the launch's workdir: bertgpt launch {args.action} gs://...")
    from bertgpt.cloud import launch

    backend = launch.find(launch.home(storage.to_path(name), sweep.shard(args)))
    if args.action == "logs":
        found = [{"host": host, "text": text} for host, text in launch.logs(backend)]
        lines = [f"==> {log['host']}\n{log['text']}" for log in found]
        return common.emit(args, {"results": found}, lines or ["No host has written a log yet."])
    if args.action == "stop":
        launch.stop(backend)
    _show_status(args, backend)


def _show_status(args: Namespace, backend: "Backend") -> None:
    from bertgpt.cloud import launch

    status = launch.status(backend)
    lines = [f"{backend.workdir}: {status['job']}", f"  {status['name']}: {status['state'] or 'released'}"]
    lines += (
        [f"  step {status['metrics']['step']:,}, newest checkpoint {status['checkpoint']}"] if status["metrics"] else []
    )
    if status["job"] == "interrupted":
        lines.append("  Launch it again to go on, or run `bertgpt launch stop` to free the quota.")
    common.emit(args, status, lines)
