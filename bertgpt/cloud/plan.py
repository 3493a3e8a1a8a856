"""The memory and time that the train step would need on accelerators that are not attached.

With libtpu, a TPU's memory comes from its own compiler. Everything else is estimated from shapes.
"""

import dataclasses
import importlib.util
import itertools
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from bertgpt import config
from bertgpt.cloud import roofline
from bertgpt.devices import memory, sharding, xla_flags
from bertgpt.devices.memory import bytes_per_device
from bertgpt.devices.tpus import Tpu
from bertgpt.model import remat
from bertgpt.settings import MeshShape
from bertgpt.training import setup
from bertgpt.training.job import Job
from bertgpt.training.step import Trainer
from bertgpt.utils import console
from bertgpt.utils.errors import UserError

_AXIS_SIZES = (1, 2, 4, 8, 16)  # What `fit` tries for mesh.tensor and mesh.context.
_BYTE_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class Plan:
    """What one job would need on one accelerator. Its memory and its step are those of the largest stage."""

    job: Job
    tpu: Tpu
    trainer: Trainer
    roofline: roofline.Roofline
    peak: int | None
    """The peak memory in bytes per device. None if the compiler ran out of memory without giving a figure."""
    memory: int
    """The bytes that a device has."""
    estimated: bool = True
    """Whether `peak` is our estimate, rather than the compiler's."""
    compiled: Any = None
    overrides: dict[str, Any] = field(default_factory=dict)
    """The config keys that `fit` chose."""

    @property
    def fits(self) -> bool:
        failed_to_compile = not self.estimated and self.compiled is None
        return not failed_to_compile and self.peak is not None and self.peak <= self.memory

    @property
    def steps(self) -> int:
        """The number of steps that the run takes."""
        return self.job.estimated_steps - self.job.start.first_step

    def hours(self, utilisation: float) -> float:
        """The training time at that share of the peak FLOP/s (the MFU), or at the roofline if that is slower."""
        job = self.job
        flops_per_step = job.flops_per_step(job.largest_stage)
        flops_per_second = utilisation * self.tpu.chip.tflops * 1e12 * self.tpu.chips * self.tpu.slices
        step_seconds = max(flops_per_step / flops_per_second, self.roofline.step_seconds)
        flops = job.total(job.flops_per_step, job.estimated_steps, job.start.first_step)
        return flops / flops_per_step * step_seconds / 3600


def can_compile(tpu: Tpu) -> bool:
    return tpu.chip.platform == "tpu" and importlib.util.find_spec("libtpu") is not None


def devices(tpu: Tpu) -> list[Any]:
    """Devices for libtpu to compile for. They cannot run anything."""
    options: dict[str, Any] = {"num_slices": tpu.slices}
    if tpu.generation == "v4":
        options["chip_config_name"] = "megacore"  # As Cloud TPU sets it up.
    if tpu.chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    # Without these, loading libtpu would look for a metadata server and take the lock that a TPU's one user holds.
    offline = {"TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    quiet = {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_LOG_DIR": "disabled"}
    flags = {"LIBTPU_INIT_ARGS": xla_flags.for_tpu(tpu.generation)}
    with mock.patch.dict(os.environ, offline | quiet | flags):
        return list(topologies.get_topology_desc(f"{tpu.generation}:{tpu.shape}", "tpu", **options).devices)


def make(job: Job, tpu: Tpu) -> Plan:
    """The plan with the compiler's memory figure if libtpu is installed, or else the estimate."""
    estimated = estimate(job, tpu)
    return _compile(estimated) if can_compile(tpu) else estimated


def estimate(job: Job, tpu: Tpu) -> Plan:
    """The plan from shapes alone."""
    stage = job.largest_stage
    trainer = setup.trainer_on(job, sharding.abstract_mesh(job.settings.mesh, tpu), stage)
    footprint = setup.footprint(job, trainer)
    step_roofline = roofline.estimate(footprint, job.flops_per_token(stage), tpu)
    return Plan(job, tpu, trainer, step_roofline, peak=footprint.peak, memory=tpu.chip.usable_bytes)


def _compile(plan: Plan) -> Plan:
    """Compiles the step ahead of time, and replaces the plan's estimates of memory with the compiler's figures."""
    tpu_devices = devices(plan.tpu)
    trainer = setup.largest_trainer(plan.job, tpu_devices)
    plan = dataclasses.replace(plan, trainer=trainer, memory=tpu_devices[0].device_memory_bytes_limit, estimated=False)
    try:
        compiled = trainer.compile(plan.job.data.largest.abstract_batch())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return dataclasses.replace(plan, peak=_bytes_needed(str(error)))
    return dataclasses.replace(plan, peak=compiled.memory_analysis().peak_memory_in_bytes, compiled=compiled)


def _bytes_needed(out_of_memory_message: str) -> int | None:
    if total := re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])", out_of_memory_message):
        amount, unit = total.groups()
        return round(float(amount) * _BYTE_UNITS[unit])
    if allocation := re.search(r"Allocation \(size=(\d+)\)", out_of_memory_message):
        return int(allocation[1])
    return None


def fit(job: Job, tpu: Tpu, fixed: Collection[str] = ()) -> Plan:
    """Searches mesh, remat and accumulation for the fastest plan that fits, or else the one that needs least memory.

    The config keys in `fixed` keep their values.
    """
    candidates = sorted(_candidates(job, tpu, fixed), key=_fastest_first)
    if not candidates:
        return make(job, tpu)
    smallest = min(candidates, key=_estimated_peak)
    if not can_compile(tpu):
        fitting = (plan for plan in candidates if _estimated_peak(plan) * memory.MARGIN <= plan.memory)
        return next(fitting, smallest)

    too_large = smallest.memory * memory.MARGIN  # A candidate with this estimate or more is not worth compiling.
    for plan in candidates:
        if plan is not smallest and _estimated_peak(plan) >= too_large:
            continue
        settings = " ".join(f"{key}={value}" for key, value in plan.overrides.items())
        console.say(f"Compiling {settings}")
        compiled = _compile(plan)
        if compiled.fits or plan is smallest:
            break
        too_large = _estimated_peak(plan)
    return compiled


def _estimated_peak(plan: Plan) -> int:
    return plan.peak or 0


def _fastest_first(plan: Plan) -> tuple[float, ...]:
    """A sort key. Collectives never overlap compute as fully as a roofline assumes, so half of their time is added."""
    seconds = plan.roofline.seconds
    exposed_seconds = (seconds["interconnect"] + seconds["network"]) / 2
    remat_level = remat.POLICIES.index(plan.trainer.model.compute.remat)
    return plan.roofline.step_seconds + exposed_seconds, plan.trainer.accumulate, remat_level


def _candidates(job: Job, tpu: Tpu, fixed: Collection[str]) -> Iterator[Plan]:
    """An estimate for each valid combination of mesh, remat and accumulation."""
    batch_size = job.largest_stage.batch_size
    choices: dict[str, list[Any]] = {}
    if "remat" not in fixed:
        choices["remat"] = list(remat.POLICIES)
    if "accumulate" not in fixed:
        choices["accumulate"] = [count for count in range(1, batch_size + 1) if batch_size % count == 0]

    for mesh in _meshes(job, tpu, fixed):
        for values in itertools.product(*choices.values()):
            overrides = dict(zip(choices, values, strict=True)) | mesh
            candidate = job.with_config(config.resolve(config.override(job.config.flat, overrides)))
            try:
                yield dataclasses.replace(estimate(candidate, tpu), overrides=overrides)
            except UserError:  # This mesh does not divide the batch, the sequence or the heads.
                continue


def _meshes(job: Job, tpu: Tpu, fixed: Collection[str]) -> Iterator[dict[str, int]]:
    """Config keys for the axes that are not `fixed`. `data` spans the slices, and `fsdp` takes the other devices."""
    given = job.settings.mesh
    tensor_sizes = [given.tensor] if "mesh.tensor" in fixed else _AXIS_SIZES
    context_sizes = [given.context] if "mesh.context" in fixed else _AXIS_SIZES
    data = given.data if "mesh.data" in fixed else None
    fsdp = given.fsdp if "mesh.fsdp" in fixed else None
    for tensor, context in itertools.product(tensor_sizes, context_sizes):
        try:
            sizes = sharding.mesh_sizes(MeshShape(data, fsdp, tensor, context, given.expert), tpu.devices, tpu.slices)
        except UserError:  # These sizes do not divide the devices.
            continue
        if "mesh.tensor" not in fixed and job.model.arch.kv_heads % tensor:
            continue
        del sizes["expert"]
        if sizes["context"] == given.context == 1:
            del sizes["context"]
        yield {f"mesh.{axis}": size for axis, size in sizes.items() if f"mesh.{axis}" not in fixed}


def report(plan: Plan, utilisation: float, price: float | None = None) -> dict[str, Any]:
    """The fields of `plan --json`. `price` is for one chip and one hour."""
    trainer = plan.trainer
    compute = trainer.model.compute
    state = trainer.abstract_state
    parameter_bytes = bytes_per_device(state.params) + bytes_per_device(state.frozen)
    optimizer_bytes = bytes_per_device((state.optimizer, state.ema))
    activation_bytes = None if plan.peak is None else max(0, plan.peak - parameter_bytes - optimizer_bytes)
    _, uneven_splits = sharding.place(trainer.mesh, trainer.model.abstract_params())
    hours = plan.hours(utilisation)
    return {
        "tpu": str(plan.tpu),
        "fits": plan.fits,
        "estimated": plan.estimated,
        "peak_bytes": plan.peak,
        "memory_bytes": plan.memory,
        "parameter_bytes": parameter_bytes,
        "optimizer_bytes": optimizer_bytes,
        "activation_bytes": activation_bytes,
        "mesh": dict(trainer.mesh.shape),
        "uneven": sorted(uneven_splits),
        "precision": compute.dtype,
        "remat": compute.remat,
        "accumulate": trainer.accumulate,
        "gather_once": compute.gather_once,
        "attention_kernel": compute.kernel,
        "cross_attention_kernel": compute.cross_kernel if len(trainer.model.arch.stacks) == 2 else None,
        "vocab_size": trainer.model.arch.vocab_size,
        "overrides": plan.overrides,
        "exchange_bytes": plan.roofline.exchange_bytes,
        "step_seconds": plan.roofline.step_seconds,
        "limited_by": plan.roofline.limited_by,
        "steps": plan.steps,
        "utilisation": utilisation,
        "hours": hours,
        "cost": None if price is None else hours * price * plan.tpu.chips * plan.tpu.slices,
    }
