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

from bertgpt import console, storage
from bertgpt.cli import common, plan
from bertgpt.errors import require

if TYPE_CHECKING:
    from bertgpt.cloud.places import Place
    from bertgpt.training.job import Job
    from bertgpt.training.record import Recipe


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("status", "logs", "stop"), help="for a launch under way")
    parser.add_argument("launched", nargs="?", metavar="WORKDIR")
    common.add_config(parser, required=False)
    plan.add_tpu(parser, required=False)
    parser.add_argument("--zone")
    parser.add_argument("--project")
    parser.add_argument("--workdir", metavar="gs://...", help="the run directory")
    parser.add_argument("--via", choices=("queued", "gke"), default="queued", help="gke uses kubectl's current context")
    parser.add_argument("--spot", action="store_true", help="cheaper, and may be preempted")
    parser.add_argument("--max-restarts", type=int, default=5, metavar="N", help="in a row (default: 5)")
    parser.add_argument("--tpu", metavar="NAME", help="use this existing TPU, and never delete it")
    parser.add_argument("--service-account", metavar="EMAIL", help="that the hosts act as")
    parser.add_argument("--image", help="for GKE: a container image with bash, gcloud and pip")
    parser.add_argument("--allow-code-change", action="store_true", help="resume although your .py files changed")
    parser.add_argument("--no-plan", action="store_true", help="skip the check that it fits, which needs libtpu")
    parser.add_argument("--dry-run", action="store_true", help="print the commands and files, and contact nothing")


def run(args: Namespace) -> None:
    if args.action:
        return _manage(args)
    missing = [f"--{name}" for name in ("config", "on", "zone", "project", "workdir") if not getattr(args, name)]
    require(not missing, f"launch needs {', '.join(missing)} (see bertgpt launch --help)")
    require(
        storage.is_remote(args.workdir),
        f"--workdir must be in a bucket (gs://...) to outlast the TPU, not {args.workdir}",
    )
    require(not (args.tpu and args.via == "gke"), "--tpu names a TPU VM, so it cannot go with --via gke")
    plan.leave_tpus_alone()
    from bertgpt import config, runs
    from bertgpt.cloud import bundle, launch, places, reach
    from bertgpt.training import record, start

    workdir = runs.Run(storage.to_path(args.workdir))
    given = ("on", "zone", "project", "slices", "spot", "max_restarts", "service_account", "tpu", "image")
    options = {name: getattr(args, name) for name in given if getattr(args, name) is not None}
    stamp = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + uuid.uuid4().hex[:8]
    place = places.PLACES["existing" if args.tpu else args.via](str(workdir.path), stamp, **options)
    commands = [place.start(), place.describe(), *filter(None, [place.remove()])]

    existing = None if args.dry_run or not workdir.exists() else workdir
    recipe = record.recipe(args.config, existing)
    job = start.make_job(config.resolve(config.override(recipe.values, args.overrides)), existing)
    reach.check(job.settings, workdir.path)
    files = bundle.collect(args.config, args.overrides, job.config.flat, workdir.path, args.allow_code_change)

    if args.dry_run:
        _check(job, place, args)
        shown = place.files() | {name: text.decode(errors="replace") for name, text in files.items() if _is_shown(name)}
        lines = [f"# Uploads the files below, with bertgpt's source, to {place.state}/"]
        lines += [line for name, text in shown.items() for line in (f"\n# {name}", text.rstrip())]
        lines += ["\n# Starts it, looks at it, and removes it with:", *map(shlex.join, commands)]
        return common.emit(args, {"commands": commands, "files": shown}, lines)
    if earlier := launch.under_way(place, files):
        place = earlier
    elif existing and _is_finished(job, recipe, args):
        return common.emit(args, {"job": "finished"}, [f"{workdir.path}: already finished, at step {job.steps:,}"])
    else:
        workdir.check_usable()
        _check(job, place, args)
        place = launch.start(place, files)
    if isinstance(place, places.Queued):
        console.say("Watching, to replace the TPU if it is preempted. Ctrl-C leaves the job running.")
        launch.watch(place)
    _show_status(args, place)


def _is_finished(job: "Job", recipe: "Recipe", args: Namespace) -> bool:
    """It also refuses what the run in the workdir cannot resume under."""
    from bertgpt import runs
    from bertgpt.training import record

    assert job.existing
    record.check_code(job, record.user_files(job, recipe), args.allow_code_change)
    record.check_keys(job)
    record.check_length(job)
    if job.text.is_prepared:  # Raw text would have to be tokenized here.
        record.check_text(job)
    return job.steps in runs.saved_steps(job.existing.checkpoints)


def _is_shown(name: str) -> bool:
    return not name.startswith("bertgpt/") and name != "commit"


def _check(job: "Job", place: "Place", args: Namespace) -> None:
    """All that can be refused before a TPU is paid for."""
    from bertgpt import config, sharding
    from bertgpt.cloud import plan as planning
    from bertgpt.training import start
    from bertgpt.training.job import Job

    settings = job.settings
    require(
        settings.data.train, "data.train is not set: name your corpus, as in --config.data.train=gs://bucket/corpus"
    )
    tpu = place.hardware
    mesh = sharding.mesh_sizes(settings.mesh, tpu.slices * tpu.chips * tpu.chip.devices, tpu.slices)
    start.check_batch(settings, mesh["data"] * mesh["fsdp"])
    if not args.dry_run:
        job.check_data()
    elif settings.init or settings.branch:
        return console.say("Not planned: a dry run does not read the model that init or branch names.")
    else:
        job = Job(config.resolve(job.config.flat | {"tokenizer.path": None})).without_bucket()
    assert job.model  # Making it checks the model against the task.
    if not args.no_plan:
        found = planning.make(job, place.hardware)
        console.say("\n".join(plan.lines(planning.report(found, plan.UTILISATION))))
        require(found.fits, f"it does not fit on {place.hardware}: `bertgpt plan --fit` looks for settings that do")


def _manage(args: Namespace) -> None:
    name = args.launched or args.workdir
    require(name and storage.is_remote(name), f"name the launch's workdir: bertgpt launch {args.action} gs://...")
    from bertgpt.cloud import launch

    place = launch.find(storage.to_path(name))
    if args.action == "logs":
        found = [{"host": host, "text": text} for host, text in launch.logs(place)]
        lines = [f"==> {log['host']}\n{log['text']}" for log in found]
        return common.emit(args, {"results": found}, lines or ["No host has written a log yet."])
    if args.action == "stop":
        launch.stop(place)
    _show_status(args, place)


def _show_status(args: Namespace, place: "Place") -> None:
    from bertgpt.cloud import launch

    status = launch.status(place)
    lines = [f"{place.workdir}: {status['job']}", f"  {status['name']}: {status['state'] or 'released'}"]
    lines += (
        [f"  step {status['metrics']['step']:,}, newest checkpoint {status['checkpoint']}"] if status["metrics"] else []
    )
    if status["job"] == "interrupted":
        lines.append("  Launch it again to go on, or run `bertgpt launch stop` to free the quota.")
    common.emit(args, status, lines)
