"""Train on Cloud TPU: plan, ship the code, create the TPU, and replace it when it is preempted.

The job releases its own TPU when it ends. Run the same command again to reattach to a running job, or to resume
one that has stopped. See docs/launching.md.

examples:
  bertgpt launch --config gpt:small --config.data.train=gs://bucket/corpora/web --on v6e-8 --via compute --spot \\
      --max-hours 12 --zone us-east5-a --project my-project --workdir gs://bucket/runs/gpt2
  bertgpt launch status gs://bucket/runs/gpt2
  bertgpt launch list --project my-project
"""

import dataclasses
import functools
import json
import math
import shlex
import time
import uuid
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common, launched, plan, sweep
from bertgpt.utils import console, storage
from bertgpt.utils.errors import UserError, require

if TYPE_CHECKING:
    from bertgpt.cloud.backends import Backend
    from bertgpt.cloud.workload import Workload
    from bertgpt.study.trials import Shard

    Part = tuple[Backend, Workload]  # One TPU, and what it runs.

_MAX_TPUS = 64
# The flags that are fields of `Backend`.
_BACKEND_FLAGS = (
    "on",
    "project",
    "slices",
    "spot",
    "flex_start",
    "reservation",
    "max_hours",
    "max_restarts",
    "service_account",
    "tpu",
    "network",
    "subnetwork",
    "internal_ips",
    "runtime_version",
    "image",
    "no_install",
    "queue",
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("status", "logs", "stop", "list"), help="manage earlier launches")
    parser.add_argument("launched", nargs="?", metavar="WORKDIR", help="the workdir of the launch to manage")
    common.add_config(parser, required=False)
    parser.add_argument("--experiment", metavar="NAME", help="run this experiment's sweep")
    sweep.add_seeds(parser)
    parser.add_argument("--tpus", type=int, metavar="N", help="share the sweep's runs out among N such TPUs")
    parser.add_argument("--workdir", metavar="gs://...", help="the run's or the sweep's directory")
    common.add_code_change(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the commands and files, and contact nothing")
    _add_tpu(parser)
    _add_hosts(parser)

    limits = parser.add_argument_group("limits and checks")
    limits.add_argument("--max-hours", type=float, metavar="H", help="save and release the TPU within H hours from now")
    limits.add_argument("--price", type=float, metavar="PER_CHIP_HOUR", help="show the most that it can cost")
    limits.add_argument(
        "--max-restarts", type=int, default=5, metavar="N", help="give up after N restarts in a row (default: 5)"
    )
    limits.add_argument("--no-plan", action="store_true", help="skip the check that the job fits in memory")
    limits.add_argument("--no-permission-check", action="store_true", help="do not ask what the hosts may do")
    limits.add_argument("--no-check", action="store_true", help="do not compare the TPU's attention kernels first")


def _add_tpu(parser: ArgumentParser) -> None:
    plan.add_tpu(parser, required=False)
    group = parser.add_argument_group("getting the TPU")
    group.add_argument("--project", help="the Google Cloud project")
    group.add_argument("--zone", metavar="A,B", help="the zone, as in us-east5-a, or several to try in turn")
    group.add_argument(
        "--via",
        choices=("queued", "compute", "gke"),
        default="queued",
        help="a queued resource (the default), a Compute Engine instance group, or a JobSet in kubectl's context",
    )
    group.add_argument("--spot", action="store_true", help="use a spot TPU, which is cheaper but may be preempted")
    group.add_argument("--flex-start", action="store_true", help="wait for a TPU that is yours for up to 7 days")
    group.add_argument("--reservation", metavar="NAME", help="use this reservation")
    group.add_argument("--queue", metavar="NAME", help="for GKE: the Kueue LocalQueue to wait in")
    group.add_argument("--tpu", metavar="NAME", help="use this existing TPU, and never delete it")


def _add_hosts(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the hosts", "--env, --secret and --label may be repeated.")
    group.add_argument("--service-account", metavar="EMAIL", help="the service account that the hosts run as")
    group.add_argument("--network", help="their VPC network")
    group.add_argument("--subnetwork", help="their subnetwork")
    group.add_argument("--internal-ips", action="store_true", help="give them no external address")
    group.add_argument("--runtime-version", metavar="NAME", help="their runtime, or on Compute Engine an image family")
    group.add_argument("--image", help="for GKE: a container image with bash, gcloud and pip")
    group.add_argument("--no-install", action="store_true", help="use the image's own python3 and packages")
    group.add_argument("--env", action="append", metavar="NAME=VALUE", help="set an environment variable")
    group.add_argument("--secret", action="append", metavar="NAME=SECRET", help="set one from Secret Manager")
    group.add_argument("--label", action="append", metavar="KEY=VALUE", help="label the TPU, as for a billing report")


def run(args: Namespace) -> None:
    if args.action:
        launched.manage(args)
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
    require(
        not args.tpu or args.via == "queued", f"--tpu names a TPU of the Cloud TPU API, and not of --via {args.via}"
    )
    require(args.price is None or 0 <= args.price < math.inf, f"--price must be a number, 0 or more, not {args.price}")
    require(args.image or not args.no_install, "--no-install needs an --image that has bertgpt's dependencies")
    if args.image and args.via != "gke":
        console.warn("--image has no effect without --via gke")
    if args.tpus is not None:
        require(1 <= args.tpus <= _MAX_TPUS, f"--tpus must be from 1 to {_MAX_TPUS}, not {args.tpus}")
        require(args.experiment, "--tpus shares out the runs of an --experiment. One run on several is --slices")
        require(not (args.shard or args.tpu), "--tpus cannot go with --shard or --tpu, which each mean one TPU")
        advice = "run the sweep with --tpus first, then --until on one TPU"
        require(args.tpus == 1 or not args.until, f"--until needs every variant's results: {advice}")


def _launch(args: Namespace) -> None:
    plan.use_cpu_only(args)
    from bertgpt.cloud import launch
    from bertgpt.study import manifest
    from bertgpt.study.trials import Shard

    workdir = storage.to_path(args.workdir)
    shards = [sweep.parse_shard(args)]
    if args.tpus:
        shards = [Shard(number, args.tpus) for number in range(args.tpus)]
    backends = [_make_backend(args, launch.shard_workdir(workdir, shard)) for shard in shards]
    backends[0].start_commands()  # Building them refuses the options that this route cannot take.
    if args.dry_run:
        parts = list(zip(backends, _make_workloads(args, workdir, shards), strict=True))
        _check_jobs(args, parts)
        _show_dry_run(args, parts)
        return
    with manifest.keeping_hub_commits(workdir):  # So the checks read the data that the hosts will.
        _start_or_reattach(args, workdir, shards, backends)


def _start_or_reattach(args: Namespace, workdir: Path, shards: "list[Shard]", backends: "list[Backend]") -> None:
    from bertgpt.cloud import launch, watcher

    under_way = {earlier.workdir: earlier for earlier in launch.release_ended(workdir)}
    require(
        all(launch.split_of(earlier) == shards[0].total for earlier in under_way.values()),
        f"a launch on another number of TPUs is under way in {workdir}: end it with `bertgpt launch stop {workdir}`",
    )
    running = []
    to_start = []
    for backend, workload in zip(backends, _make_workloads(args, workdir, shards), strict=True):
        if earlier := under_way.get(backend.workdir):
            launch.reattach(earlier, backend, workload.files)
            running.append(earlier)
        elif not workload.is_finished():
            to_start.append((backend, workload))
    if not running and not to_start:
        common.emit(args, {"job": "finished"}, [f"{workdir}: already finished"])
        return

    refusal = _start(args, workdir, to_start, running) if to_start else None
    if running[0].delete_permission:  # The routes whose hosts are virtual machines of ours.
        console.say(f"Watching. Ctrl-C leaves the job running. {_about_preemption(running[0])}".strip())
        watcher.watch(running)
    if refusal:
        raise refusal
    launched.show_status(args, [launch.find(backend.workdir) for backend in running])


def _start(args: Namespace, workdir: Path, parts: "list[Part]", running: "list[Backend]") -> UserError | None:
    """Checks all the parts, then starts them and adds them to `running`. Returns the refusal that left some out."""
    from bertgpt.cloud import launch, permissions

    _check_jobs(args, parts)
    if not args.no_permission_check:
        permissions.check(parts[0][0])
    pinned = _pin(workdir, parts)
    parts = [(_with_deadline(backend), workload) for backend, workload in parts]
    console.say(_about_cost(args, parts[0][0], len(parts)))
    for (backend, workload), pinned_files in zip(parts, pinned, strict=True):
        try:
            running.append(launch.start(backend, workload.files, pinned_files))
        except UserError as error:
            if not running:
                raise
            refusal = UserError(f"only {len(running)} of the TPUs started, so launch again for the rest: {error}")
            console.warn(str(refusal))
            return refusal
    return None


def _pin(workdir: Path, parts: "list[Part]") -> list[dict[str, bytes]]:
    """For each part, the files that fix its packages and its hub models."""
    from bertgpt.cloud import pins

    backend, _ = parts[0]
    hub_models = {name for _, workload in parts for name in workload.hub_models}
    hub_data_sets = {name for _, workload in parts for name in workload.hub_data_sets}
    # The user's own TPU or image may be logged in to the hub.
    may_have_token = "HF_TOKEN" in backend.secrets or bool(backend.tpu) or backend.no_install
    variables = json.dumps(pins.hub_commits(hub_models, workdir, may_have_token, hub_data_sets)).encode()
    resolve = functools.cache(pins.resolve)
    pinned = []
    for _, workload in parts:
        files = {"pins.json": variables}
        if not backend.no_install:
            files["resolved.txt"] = resolve(workload.files["requirements.txt"], workload.files["constraints.txt"])
        pinned.append(files)
    return pinned


def _make_backend(args: Namespace, workdir: Path) -> "Backend":
    from bertgpt.cloud.backends import BACKENDS

    options = {name: getattr(args, name) for name in _BACKEND_FLAGS if getattr(args, name) is not None}
    zones = list(dict.fromkeys(zone.strip() for zone in args.zone.split(",")))
    backend = BACKENDS["existing" if args.tpu else args.via](
        workdir=str(workdir),
        id=time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + uuid.uuid4().hex[:8],
        zone=zones[0],
        zones=zones if len(zones) > 1 else [],
        env=_pairs(args.env, "--env"),
        secrets=_pairs(args.secret, "--secret"),
        labels=_pairs(args.label, "--label"),
        **options,
    )
    backend.check_new()
    if len({zone.rpartition("-")[0] for zone in zones}) > 1:
        console.say_once("warning: these zones are in several regions, and reading a bucket from another is billed")
    return _with_deadline(backend)


def _with_deadline(backend: "Backend") -> "Backend":
    if not backend.max_hours:
        return backend
    return dataclasses.replace(backend, deadline=round(time.time() + 3600 * backend.max_hours))


def _pairs(words: list[str] | None, flag: str) -> dict[str, str]:
    pairs = {}
    for word in words or []:
        name, equals, value = word.partition("=")
        require(equals, f"{flag} takes NAME=VALUE")
        require(name not in pairs, f"{flag} sets {name} twice")
        pairs[name] = value
    return pairs


def _make_workloads(args: Namespace, workdir: Path, shards: "list[Shard]") -> "list[Workload]":
    from bertgpt.cloud import bundle, workload
    from bertgpt.study.sweep import Seeds

    name = args.config or args.experiment
    code = common.code(args)
    order = bundle.Order(name, args.overrides, workdir, args.allow_code_change, args.dry_run, code, not args.no_check)
    if not args.experiment:
        return [workload.of_run(order)]
    return workload.of_sweep(order, Seeds(args.seeds, args.until, args.max_seeds), shards)


def _check_jobs(args: Namespace, parts: "list[Part]") -> None:
    """Checks each job against the TPU, prints its plan, and refuses one that does not fit."""
    from bertgpt.cloud.plan import report
    from bertgpt.cloud.workload import check

    hardware = parts[0][0].hardware
    jobs = {name: job for _, workload in parts for name, job in workload.jobs.items()}
    for name, job in jobs.items():
        job_plan = check(job, hardware, args.dry_run, make_plan=not args.no_plan)
        if job_plan is None:
            continue
        heading = [f"{name}:"] if name else []
        job_report = report(job_plan, plan.UTILISATION, args.price)
        console.say("\n".join([*heading, *plan.lines(job_report)]))
        advice = "`bertgpt plan --fit` looks for settings that do"
        if job_plan.estimated:
            advice += ". The memory is an estimate, which --no-plan overrules"
        require(job_plan.fits, f"{name or 'it'} does not fit on {hardware}: {advice}")
        if job_report["hours"] > (args.max_hours or math.inf):
            console.warn(f"{name or 'the run'} will probably not finish within --max-hours. A later launch resumes it")


def _most_cost(args: Namespace, backend: "Backend", tpus: int) -> dict[str, float | None]:
    chips = tpus * backend.slices * backend.hardware.chips
    chip_hours = backend.max_hours * chips if backend.max_hours else None
    has_cost = chip_hours is not None and args.price is not None
    return {"max_chip_hours": chip_hours, "max_cost": chip_hours * args.price if has_cost else None}


def _about_cost(args: Namespace, backend: "Backend", tpus: int) -> str:
    if backend.tpu:
        return f"{backend.tpu} is yours, so it is billed until you delete it."
    most = _most_cost(args, backend, tpus)
    if most["max_chip_hours"] is None:
        return "Nothing limits what this can cost: --max-hours sets a deadline."
    text = f"It takes at most {most['max_chip_hours']:,.6g} chip-hours"
    text += " (--price gives their cost)" if most["max_cost"] is None else f", which cost {most['max_cost']:,.2f}"
    enforcer = "the hosts and the service" if backend.service_enforces_deadline else "the hosts"
    return f"{text}. The deadline is {backend.deadline_text}, and {enforcer} enforce it."


def _about_preemption(backend: "Backend") -> str:
    if not backend.spot:
        return ""
    if backend.recovers_unwatched:
        return "Google replaces the TPU if it is preempted."
    return "If the TPU is then preempted, only launching again replaces it."


def _show_dry_run(args: Namespace, parts: "list[Part]") -> None:
    """The files are those of the first TPU. The others' differ in their names and their shard."""
    backend, workload = parts[0]
    files = backend.files()
    for name, content in workload.files.items():
        if not name.startswith("bertgpt/") and name != "commit":
            files[name] = content.decode(errors="replace")
    commands = []
    for each, _ in parts:
        commands += [*each.start_commands(), each.describe_command(), *each.delete_commands()]

    lines = [f"# Uploads the files below, with bertgpt's source, to {backend.launch_dir}/"]
    for name, text in files.items():
        lines += [f"\n# {name}", text.rstrip()]
    lines.append("\n# Starts it, looks at it, and removes it with:")
    lines += [shlex.join(command) for command in commands]
    lines.append(f"\n# {_about_cost(args, backend, len(parts))}")
    report: dict[str, Any] = {"commands": commands, "files": files}
    common.emit(args, report | _most_cost(args, backend, len(parts)), lines)
