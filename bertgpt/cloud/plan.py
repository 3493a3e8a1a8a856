"""The memory and time that the train step would need on accelerators that are not here.

With libtpu, a TPU's memory comes from its own compiler. Everything else is estimated from shapes.
"""

import dataclasses
import importlib.util
import itertools
import math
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
from bertgpt.training import setup
from bertgpt.training.job import Job
from bertgpt.training.step import Trainer
from bertgpt.utils import console
from bertgpt.utils.errors import UserError


@dataclass(frozen=True)
class Plan:
    job: Job
    tpu: Tpu
    trainer: Trainer
    roofline: roofline.Roofline
    peak: int | None
    """Bytes per device, like `memory`. None if the compiler gave up without saying."""
    memory: int
    estimated: bool = True
    """Whether `peak` is our estimate, rather than the compiler's."""
    compiled: Any = None
    overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def fits(self) -> bool:
        was_refused = not self.estimated and self.compiled is None
        return not was_refused and self.peak is not None and self.peak <= self.memory

    @property
    def steps(self) -> int:
        settings = self.job.settings
        if settings.tokens:
            return (
                math.ceil(settings.tokens / (self.job.data.dummy_batch().tokens * settings.batch_size))
                - self.job.start.first_step
            )
        return self.job.steps - self.job.start.first_step

    def hours(self, utilisation: float) -> float:
        """At that share of the peak FLOP/s, unless the roofline allows less."""
        flops = self.job.model.flops_per_token * self.job.settings.batch_size * self.job.settings.seq_len
        seconds = flops / (utilisation * self.tpu.chip.tflops * 1e12 * self.tpu.chips * self.tpu.slices)
        return self.steps * max(seconds, self.roofline.step_seconds) / 3600


def can_compile(tpu: Tpu) -> bool:
    return tpu.chip.platform == "tpu" and importlib.util.find_spec("libtpu") is not None


def devices(tpu: Tpu) -> list[Any]:
    """Devices for libtpu to compile for. They cannot run anything."""
    options: dict[str, Any] = {"num_slices": tpu.slices}
    options |= {"chip_config_name": "megacore"} if tpu.generation == "v4" else {}  # As Cloud TPU sets it up.
    options |= {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    # Loading libtpu, it would look for a metadata server and take the lock that a TPU's one user holds.
    offline = {"TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    quiet = {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_LOG_DIR": "disabled"}
    flags = {"LIBTPU_INIT_ARGS": xla_flags.for_tpu(tpu.generation)}
    with mock.patch.dict(os.environ, offline | quiet | flags):
        return list(topologies.get_topology_desc(f"{tpu.generation}:{tpu.shape}", "tpu", **options).devices)


def make(job: Job, tpu: Tpu) -> Plan:
    estimated = estimate(job, tpu)
    return _compiled(estimated) if can_compile(tpu) else estimated


def estimate(job: Job, tpu: Tpu) -> Plan:
    trainer = setup.trainer_on(job, sharding.abstract_mesh(job.settings.mesh, tpu))
    settings, target_len = job.data.step_shapes(job.settings)
    step = memory.Footprint(settings, trainer.model, target_len, trainer.mesh)
    return Plan(
        job, tpu, trainer, roofline.estimate(step, job.model.flops_per_token, tpu), step.peak, tpu.chip.usable_bytes
    )


def _compiled(plan: Plan) -> Plan:
    found = devices(plan.tpu)
    trainer = setup.make_trainer(plan.job, found)
    plan = dataclasses.replace(plan, trainer=trainer, memory=found[0].device_memory_bytes_limit, estimated=False)
    try:
        compiled = trainer.compile(plan.job.data.abstract_batch())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return dataclasses.replace(plan, peak=_bytes_wanted(str(error)))
    return dataclasses.replace(plan, peak=compiled.memory_analysis().peak_memory_in_bytes, compiled=compiled)


def _bytes_wanted(message: str) -> int | None:
    if used := re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])", message):
        return round(float(used[1]) * 1024 ** (1 + "KMGT".index(used[2])))
    single = re.search(r"Allocation \(size=(\d+)\)", message)
    return int(single[1]) if single else None


def fit(job: Job, tpu: Tpu, fixed: Collection[str] = ()) -> Plan:
    """The fastest mesh, remat and accumulation that fit, or else those that need least memory. `fixed` keys stay."""
    plans = sorted(_variants(job, tpu, fixed), key=_rank)
    if not plans:
        return make(job, tpu)
    smallest = min(plans, key=lambda plan: plan.peak or 0)
    if not can_compile(tpu):
        return next((plan for plan in plans if (plan.peak or 0) * memory.MARGIN <= plan.memory), smallest)

    too_large = smallest.memory * memory.MARGIN  # An estimate from here on is not worth compiling.
    for plan in plans:
        if plan is smallest or (plan.peak or 0) < too_large:
            console.say(f"Compiling {' '.join(f'{key}={value}' for key, value in plan.overrides.items())}")
            tried = _compiled(plan)
            if tried.fits or plan is smallest:
                break
            too_large = plan.peak or 0
    return tried


def _rank(plan: Plan) -> tuple[float, ...]:
    """Exchanges never hide behind computation as fully as a roofline supposes, so half of their time is added."""
    seconds = plan.roofline.seconds
    exposed = (seconds["interconnect"] + seconds["network"]) / 2
    policy = remat.POLICIES.index(plan.trainer.model.compute.remat)
    return plan.roofline.step_seconds + exposed, plan.trainer.accumulate, policy


def _variants(job: Job, tpu: Tpu, fixed: Collection[str]) -> Iterator[Plan]:
    rows = job.settings.batch_size
    choices: dict[str, list[Any]] = {
        "remat": list(remat.POLICIES),
        "accumulate": [count for count in range(1, rows + 1) if rows % count == 0],
    }
    choices = {key: values for key, values in choices.items() if key not in fixed}
    meshes = [{}] if any(key.startswith("mesh.") for key in fixed) else _meshes(job, tpu)
    for mesh, values in itertools.product(meshes, itertools.product(*choices.values())):
        overrides = dict(zip(choices, values, strict=True)) | mesh
        variant = job.having(config.resolve(config.override(job.config.flat, overrides)))
        try:
            yield dataclasses.replace(estimate(variant, tpu), overrides=overrides)
        except UserError:  # This mesh does not divide the batch, the rows or the heads.
            continue


def _meshes(job: Job, tpu: Tpu) -> Iterator[dict[str, int]]:
    in_slice = tpu.devices // tpu.slices
    for tensor, context in itertools.product((1, 2, 4, 8, 16), repeat=2):
        if job.model.arch.kv_heads % tensor == 0 and in_slice % (tensor * context) == 0:
            fsdp = in_slice // (tensor * context)
            mesh = {"mesh.tensor": tensor, "mesh.data": tpu.slices, "mesh.fsdp": fsdp}
            yield mesh | {"mesh.context": context} if context > 1 else mesh


def report(plan: Plan, utilisation: float, price: float | None = None) -> dict[str, Any]:
    """The fields of `plan --json`."""
    trainer, hours = plan.trainer, plan.hours(utilisation)
    trained, optimizer, frozen = map(bytes_per_device, trainer.abstract_state)
    parameters = trained + frozen
    compute = trainer.model.compute
    return {
        "tpu": str(plan.tpu),
        "fits": plan.fits,
        "estimated": plan.estimated,
        "peak_bytes": plan.peak,
        "memory_bytes": plan.memory,
        "parameter_bytes": parameters,
        "optimizer_bytes": optimizer,
        "activation_bytes": plan.peak and max(0, plan.peak - parameters - optimizer),
        "mesh": dict(trainer.mesh.shape),
        "uneven": sorted(sharding.place(trainer.mesh, trainer.model.abstract_params())[1]),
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
