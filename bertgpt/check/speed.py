"""Times a config's train step on made-up text, and searches the settings that change its speed and not its results."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from bertgpt import config
from bertgpt.data import tokenizers
from bertgpt.devices import hardware, hosts, memory, sharding
from bertgpt.loaders.prefetch import Prefetcher
from bertgpt.loaders.text import LoadedBatch, synthetic
from bertgpt.model import remat
from bertgpt.tasks import Layout
from bertgpt.training import setup
from bertgpt.training.job import Job
from bertgpt.training.step import Trainer
from bertgpt.utils import console
from bertgpt.utils.errors import UserError

ROUNDS = 3
ROUND_SECONDS = 1.0
GAIN = 1.02  # A setting must be this much faster to be chosen, or noise would decide.


class Speed(NamedTuple):
    tokens_per_second: float
    mfu: float

    def __str__(self) -> str:
        return f"{self.tokens_per_second:,.0f} tokens/s, MFU {self.mfu:.1%}"


def on_devices(job: Job, trainer: Trainer) -> LoadedBatch:
    """One batch of made-up text."""
    settings = job.settings
    layout = Layout(tokenizers.plain_bytes(), settings.seq_len, job.data.target_len, settings.data.isolate)
    rows = synthetic(job.task, layout, settings.batch_size)
    prefetcher = Prefetcher(trainer.mesh, settings.batch_size)
    return rows._replace(batch=prefetcher.place(jax.tree.map(lambda x_B: x_B[prefetcher.rows], rows.batch)))


def measure(job: Job) -> Speed | None:
    """The bare step, at the median of a few rounds. None if it does not fit in memory."""
    trainer = setup.make_trainer(job)
    rows = on_devices(job, trainer)
    try:
        seconds = _seconds_per_step(trainer, rows)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    flops = job.model.flops_per_token * job.settings.batch_size * job.settings.seq_len
    peak = hardware.peak_flops(trainer.mesh, trainer.model.compute.dtype)
    return Speed(rows.tokens / seconds, flops / seconds / peak)


def _seconds_per_step(trainer: Trainer, rows: LoadedBatch) -> float:
    step = trainer.compile(rows.batch)
    state = trainer.new_state(np.uint32(0))

    def time_steps(count: int) -> float:
        nonlocal state
        began = time.perf_counter()
        for number in range(count):
            state, _ = step(state, rows.batch, np.uint32(0), np.uint32(number), np.float32(1e-5))
        jax.block_until_ready(state)
        return hosts.announce((time.perf_counter() - began) / count)  # So that all hosts decide alike.

    time_steps(1)  # The first step also allocates.
    count = math.ceil(ROUND_SECONDS / time_steps(1))
    return float(np.median([time_steps(count) for _ in range(ROUNDS)]))


def tune(job: Job, speed: Speed | None) -> tuple[dict[str, Any], Speed | None]:
    """The best value of each setting in turn, with the others at their best so far. `speed` is the job's own."""
    best = _chosen(setup.make_trainer(job))
    for change in _changes(job, best):
        if best | change == best:
            continue
        try:
            variant = job.having(config.resolve(config.override(job.config.flat, best | change)))
            found = measure(variant) if _may_fit(variant) else None
        except UserError:  # It does not suit this model or these devices.
            continue
        console.say(f"{' '.join(f'{key}={value}' for key, value in change.items())}: {found or 'out of memory'}")
        if found and (not speed or found.tokens_per_second > GAIN * speed.tokens_per_second):
            best = best | change
            speed = found
    return best, speed


def _chosen(trainer: Trainer) -> dict[str, Any]:
    compute = trainer.model.compute
    chosen: dict[str, Any] = {"remat": compute.remat, "loss_chunk": compute.loss_chunk}
    if compute.cross_kernel.startswith("splash"):
        chosen |= {f"splash.{name}": value for name, value in vars(compute.splash).items()}
    if compute.cross_kernel != "xla":
        chosen["attention_kernel"] = compute.cross_kernel.removesuffix("-interpreted")
    if trainer.accumulate > 1 and trainer.mesh.shape["fsdp"] > 1 and compute.kernel != "cudnn":
        chosen["gather_once"] = compute.gather_once
    return chosen


def _changes(job: Job, chosen: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for policy in remat.POLICIES:
        if policy != chosen["remat"]:
            yield {"remat": policy}
    if "gather_once" in chosen:
        yield {"gather_once": not chosen["gather_once"]}
    if "splash.block_q" in chosen:
        for size in (256, 512, 1024, 2048):
            if size <= max(job.settings.seq_len, job.data.target_len):
                yield {"splash.block_q": size, "splash.block_kv": size}
        yield {"splash.fused_backward": not chosen["splash.fused_backward"]}
    if "attention_kernel" in chosen:
        yield {"attention_kernel": "xla"}
    for factor in (0.25, 0.5, 2, 4):
        yield {"loss_chunk": math.ceil(factor * chosen["loss_chunk"])}


def _may_fit(job: Job) -> bool:
    """What is far too large is not tried. On a CPU it would swap rather than fail."""
    trainer = setup.make_trainer(job)
    estimate = memory.Footprint(job.settings, trainer.model, job.data.target_len, trainer.mesh).peak
    return estimate <= memory.MARGIN * hardware.usable_bytes(sharding.device(trainer.mesh))
