"""Compiles the step that `train` runs with the TPU's own compiler, for a TPU that is not here."""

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
import numpy as np
from jax.experimental import topologies

from bertgpt import config, console, sharding
from bertgpt.errors import UserError, require
from bertgpt.tpus import Tpu
from bertgpt.training import start
from bertgpt.training.job import Job
from bertgpt.training.step import Trainer

_REMAT_COST = {"none": 1.0, "minimal": 1.05, "full": 4 / 3}


@dataclass(frozen=True)
class Plan:
    job: Job
    tpu: Tpu
    trainer: Trainer
    steps: int
    peak: int | None
    """Bytes per device, like `memory`. None if the compiler gave up without saying."""
    memory: int
    compiled: Any = None
    overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def fits(self) -> bool:
        return self.compiled is not None and self.peak is not None and self.peak <= self.memory

    def hours(self, utilisation: float) -> float:
        flops = self.steps * self.job.flops_per_token * self.job.settings.batch_size * self.job.settings.seq_len
        return flops / (utilisation * self.tpu.chip.tflops * 1e12 * self.tpu.chips * self.tpu.slices) / 3600


def devices(tpu: Tpu) -> list[Any]:
    """Devices to compile for. They cannot run anything."""
    require(
        importlib.util.find_spec("libtpu"),
        "planning needs the TPU's compiler, which runs on x86-64 Linux: pip install 'bertgpt[tpu]' "
        "(in a checkout, '.[tpu]'). Elsewhere use a container or Cloud Shell, or launch with --no-plan",
    )
    options: dict[str, Any] = {"num_slices": tpu.slices}
    options |= {"chip_config_name": "megacore"} if tpu.generation == "v4" else {}  # As Cloud TPU sets it up.
    options |= {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    # Loading libtpu, it would look for a metadata server and take the lock that a TPU's one user holds.
    offline = {"TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    quiet = {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_LOG_DIR": "disabled"}
    with mock.patch.dict(os.environ, offline | quiet):
        return list(topologies.get_topology_desc(f"{tpu.generation}:{tpu.shape}", "tpu", **options).devices)


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def make(job: Job, tpu: Tpu) -> Plan:
    found, settings = devices(tpu), job.settings
    trainer, memory = start.make_trainer(job, found), found[0].device_memory_bytes_limit
    row = job.specimen()
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((settings.batch_size, *x.shape[1:]), x.dtype), row.batch)
    steps = math.ceil(settings.tokens / (row.tokens * settings.batch_size)) if settings.tokens else job.steps
    steps -= job.first_step
    try:
        compiled = trainer.compile(batch)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Plan(job, tpu, trainer, steps, _bytes_wanted(str(error)), memory)
    return Plan(job, tpu, trainer, steps, compiled.memory_analysis().peak_memory_in_bytes, memory, compiled)


def _bytes_wanted(message: str) -> int | None:
    if used := re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])", message):
        return round(float(used[1]) * 1024 ** (1 + "KMGT".index(used[2])))
    single = re.search(r"Allocation \(size=(\d+)\)", message)
    return int(single[1]) if single else None


def fit(job: Job, tpu: Tpu, fixed: Collection[str] = ()) -> Plan:
    """The cheapest mesh, remat and accumulation that fit, or else the last that was tried. `fixed` keys stay."""
    found, tried = devices(tpu), None
    least: dict[tuple[str, int], float] = {}  # Activations at accumulate=1, going by the failures so far.
    for overrides in _candidates(job, len(found), tpu.slices, fixed):
        variant = start.make_job(config.resolve(config.override(job.config.flat, overrides)))
        try:
            trainer = start.make_trainer(variant, found)
        except UserError:  # This mesh does not divide the batch or the devices.
            continue
        kind = trainer.model.compute.remat, trainer.mesh.shape["tensor"]
        state = bytes_per_device(trainer.abstract_state) + bytes_per_device(trainer.abstract_state.params)
        activations = max(_kept(variant, trainer), least.get(kind, 0)) / trainer.accumulate
        if state + activations > found[0].device_memory_bytes_limit:
            continue
        console.say(f"Compiling {' '.join(f'{key}={value}' for key, value in overrides.items())}")
        tried = dataclasses.replace(make(variant, tpu), overrides=overrides)
        if tried.fits:
            break
        least[kind] = ((tried.peak or 0) - state) * trainer.accumulate
    return tried or make(job, tpu)


def _kept(job: Job, trainer: Trainer) -> float:
    """A lower bound on the bytes that the backward pass keeps on a device, without accumulation."""
    arch, compute = trainer.model.arch, trainer.model.compute
    width = arch.width if compute.remat == "full" else arch.width + 2 * arch.heads * arch.head_size + arch.mlp_width
    tokens = job.settings.seq_len * arch.encoder_layers + job.target_len * arch.decoder_layers
    return job.settings.batch_size * tokens * width * np.dtype(compute.dtype).itemsize / trainer.mesh.size


def _candidates(job: Job, count: int, slices: int, fixed: Collection[str]) -> Iterator[dict[str, Any]]:
    """Cheapest first, by a rule of thumb: the compiler gives no step time."""
    arch, rows = job.model.arch, job.settings.batch_size
    choices: dict[str, list[Any]] = {
        "remat": list(_REMAT_COST),
        "accumulate": [n for n in range(1, rows + 1) if rows % n == 0],
        "mesh.tensor": [n for n in (1, 2, 4, 8, 16) if arch.kv_heads % n == 0 and count // slices % n == 0],
    }
    meshed = any(key.startswith("mesh.") for key in fixed)
    choices = {key: values for key, values in choices.items() if key not in fixed and not (meshed and "mesh" in key)}

    def cost(choice: dict[str, Any]) -> float:
        # Each micro-batch gathers the parameters again, and a split layer exchanges its activations.
        exchanges = (1 + 0.04 * (choice.get("accumulate", 1) - 1)) * (1 + 0.1 * math.log2(choice.get("mesh.tensor", 1)))
        return _REMAT_COST[choice.get("remat", "none")] * exchanges

    for choice in sorted(
        (dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())), key=cost
    ):
        mesh = {} if meshed else {"mesh.data": slices, "mesh.fsdp": count // slices // choice["mesh.tensor"]}
        yield choice | mesh


def report(plan: Plan, utilisation: float, price: float | None = None) -> dict[str, Any]:
    """The fields of `plan --json`."""
    trainer, hours = plan.trainer, plan.hours(utilisation)
    trained, optimizer, frozen = map(bytes_per_device, trainer.abstract_state)
    parameters = trained + frozen
    compute = trainer.model.compute
    return {
        "tpu": str(plan.tpu),
        "fits": plan.fits,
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
        "attention_kernel": compute.kernel,
        "cross_attention_kernel": compute.cross_kernel if len(trainer.model.arch.stacks) == 2 else None,
        "vocab_size": trainer.model.arch.vocab_size,
        "overrides": plan.overrides,
        "steps": plan.steps,
        "utilisation": utilisation,
        "hours": hours,
        "cost": None if price is None else hours * price * plan.tpu.chips * plan.tpu.slices,
    }
