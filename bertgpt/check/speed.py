"""Times a config's train step on synthetic text, and tunes the settings that change its speed but not its results."""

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
MIN_SPEEDUP = 1.02  # A setting must be this much faster to be chosen, or noise would decide.
LEARNING_RATE = np.float32(1e-5)
SEED = np.uint32(0)


class Speed(NamedTuple):
    tokens_per_second: float
    mfu: float

    def __str__(self) -> str:
        return f"{self.tokens_per_second:,.0f} tokens/s, MFU {self.mfu:.1%}"


def synthetic_batch(job: Job, trainer: Trainer) -> LoadedBatch:
    """One batch of synthetic text for the largest stage, already on the devices."""
    data = job.data.largest
    settings = data.settings
    layout = Layout(tokenizers.plain_bytes(), settings.seq_len, data.target_len, settings.data.isolate)
    loaded = synthetic(job.task, layout, settings.batch_rows)
    prefetcher = Prefetcher(trainer.mesh, settings.batch_rows)
    rows_of_this_host = jax.tree.map(lambda x_B: x_B[prefetcher.rows], loaded.batch)
    return loaded._replace(batch=prefetcher.place(rows_of_this_host))


def measure(job: Job) -> Speed | None:
    """The speed of the step alone, as the median of a few rounds. None if it does not fit in memory."""
    trainer = setup.largest_trainer(job)
    loaded = synthetic_batch(job, trainer)
    try:
        seconds = _seconds_per_step(trainer, loaded)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    flops = job.flops_per_step(job.largest_stage)
    peak = hardware.peak_flops(trainer.mesh, trainer.model.compute.dtype)
    return Speed(tokens_per_second=loaded.tokens / seconds, mfu=flops / seconds / peak)


def _seconds_per_step(trainer: Trainer, loaded: LoadedBatch) -> float:
    train_step = trainer.compile(loaded.batch)
    state = trainer.new_state(SEED)

    def time_steps(count: int) -> float:
        nonlocal state
        start = time.perf_counter()
        for step in range(count):
            state, result = train_step(state, loaded.batch, SEED, np.uint32(step), LEARNING_RATE)
            hardware.wait_if_simulated(trainer.mesh, result)
        jax.block_until_ready(state)
        seconds = time.perf_counter() - start
        return hosts.broadcast(seconds / count)  # So that all hosts decide alike.

    time_steps(1)  # A warmup, since the first step also allocates.
    steps_per_round = math.ceil(ROUND_SECONDS / time_steps(1))
    return float(np.median([time_steps(steps_per_round) for _ in range(ROUNDS)]))


def tune(job: Job, speed: Speed | None) -> tuple[dict[str, Any], Speed | None]:
    """The fastest config overrides, and their speed. `speed` is that of the job as it is.

    The search is greedy: it tries each setting's values in turn, with the other settings at their best so far.
    """
    best = _tunable_settings(setup.make_trainer(job))
    best_speed = speed
    for change in _changes_to_try(job, best):
        candidate = best | change
        if candidate == best:
            continue
        try:
            variant = job.with_config(config.resolve(config.override(job.config.flat, candidate)))
            candidate_speed = measure(variant) if _may_fit(variant) else None
        except UserError:  # The change does not suit this model or these devices.
            continue
        label = " ".join(f"{key}={value}" for key, value in change.items())
        console.say(f"{label}: {candidate_speed or 'out of memory'}")
        if _is_faster(candidate_speed, best_speed):
            best = candidate
            best_speed = candidate_speed
    return best, best_speed


def _is_faster(candidate: Speed | None, best: Speed | None) -> bool:
    """None stands for a step that ran out of memory."""
    if candidate is None:
        return False
    return best is None or candidate.tokens_per_second > MIN_SPEEDUP * best.tokens_per_second


def _tunable_settings(trainer: Trainer) -> dict[str, Any]:
    """The config keys that can affect this trainer's speed, with their present values."""
    compute = trainer.model.compute
    values: dict[str, Any] = {"remat": compute.remat, "loss_chunk": compute.loss_chunk}
    if compute.cross_kernel.startswith("splash"):
        values |= {f"splash.{name}": value for name, value in vars(compute.splash).items()}
    if compute.cross_kernel != "xla":
        values["attention_kernel"] = compute.cross_kernel.removesuffix("-interpreted")
    if trainer.accumulate > 1 and trainer.mesh.shape["fsdp"] > 1 and compute.can_map_replicas:
        values["gather_once"] = compute.gather_once
    return values


def _changes_to_try(job: Job, initial: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for policy in remat.POLICIES:
        if policy != initial["remat"]:
            yield {"remat": policy}
    if "gather_once" in initial:
        yield {"gather_once": not initial["gather_once"]}
    if "splash.block_q" in initial:
        for size in (256, 512, 1024, 2048):
            if size <= max(job.settings.seq_len, job.data.target_len):
                yield {"splash.block_q": size, "splash.block_kv": size}
        yield {"splash.fused_backward": not initial["splash.fused_backward"]}
    if "attention_kernel" in initial:
        yield {"attention_kernel": "xla"}
    for factor in (0.25, 0.5, 2, 4):
        yield {"loss_chunk": math.ceil(factor * initial["loss_chunk"])}


def _may_fit(job: Job) -> bool:
    """False for a step that is far too large to try. On a CPU it would swap rather than fail."""
    trainer = setup.make_trainer(job)
    estimate = memory.Footprint(job.settings, trainer.model, job.data.target_len, trainer.mesh).peak
    return estimate <= memory.MARGIN * hardware.usable_bytes(sharding.device(trainer.mesh))
