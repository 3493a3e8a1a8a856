"""Checks that a small model of the config's family trains alike on all devices and on one, and survives a save."""

import contextlib
import functools
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bertgpt import config
from bertgpt.check import speed
from bertgpt.check.outcome import TOLERANCES, Outcome, attempt, on_host, relative_error
from bertgpt.checkpoints import checkpoint
from bertgpt.devices import hardware, hosts, sharding
from bertgpt.settings import Checkpointing
from bertgpt.training import setup
from bertgpt.training.job import Job
from bertgpt.training.step import State, Trainer
from bertgpt.utils import console, storage

STEPS = 2
LEARNING_RATE = np.float32(1e-4)
SEED = np.uint32(0)
# The reference takes the plainest path, on one device.
REFERENCE = {"precision": "float32", "attention_kernel": "xla", "remat": "none"}


class Trained(NamedTuple):
    trainer: Trainer
    state: State
    losses: list[Any]


def run(job: Job, workdir: Path | None) -> Iterator[Outcome]:
    """Compares training under each layout with the reference, then checks saving."""
    last_trained: Trained | None = None

    @functools.cache
    def reference() -> Trained:
        return train(job, REFERENCE, jax.local_devices()[:1])

    def training_error(overrides: dict[str, Any]) -> float:
        nonlocal last_trained
        actual = train(job, overrides, jax.devices())
        expected = reference()
        last_trained = actual
        loss_error = relative_error(actual.losses, expected.losses)
        gradient_error = relative_error(_moments(actual.state), _moments(expected.state))
        return max(loss_error, gradient_error)

    for name, overrides in _layouts().items():
        dtype = overrides["precision"]
        title = f"{name} in {dtype}, against one device in float32"
        yield attempt(title, TOLERANCES[dtype], functools.partial(training_error, overrides))

    if workdir is None and jax.process_count() > 1:
        console.warn("saving is not checked: on several hosts it needs a --workdir that all of them see")
        return
    yield attempt("save and restore", 0.0, lambda: _saving_error(last_trained or reference(), workdir))


def _layouts() -> dict[str, dict[str, Any]]:
    """The config overrides to check, by name. The first has the mesh and the precision that a run would choose here."""
    devices = jax.devices()
    devices_per_slice = len(devices) // sharding.count_slices(devices)
    dtype = "bfloat16" if hardware.has_fast_bfloat16(devices[0]) else "float32"
    all_devices = f"{len(devices)} devices" if len(devices) > 1 else "1 device"
    layouts: dict[str, dict[str, Any]] = {f"{all_devices} with accumulate=2": {"precision": dtype, "accumulate": 2}}
    if devices_per_slice % 2 == 0:
        layouts[f"{all_devices} with mesh.tensor=2"] = {"precision": "float32", "mesh.tensor": 2}
        layouts[f"{all_devices} with mesh.context=2"] = {"precision": "float32", "mesh.context": 2}
    return layouts


def _small_job(job: Job, overrides: dict[str, Any]) -> Job:
    """The config's block, task and optimizer, at a size that compiles in seconds."""
    arch = job.model.arch
    small: dict[str, Any] = {
        **{f"model.{stack}_layers": 2 for stack in arch.stacks},
        "model.width": 256,
        "model.heads": 4,
        "model.kv_heads": 4 if arch.kv_heads == arch.heads else 2,
        "model.head_size": 64,
        "model.mlp_width": 512,
        "model.vocab_size": None,
        "model.context": None,
        "model.residual_init": "scaled",  # Zeros would hide attention from the first gradients.
        "data.train": [],
        "data.valid": [],
        "data.held_out_of": [],
        "data.weights": [],
        "data.stages": [],
        "tokenizer.path": None,
        "tokenizer.vocab_size": 512,
        "seq_len": 128,
        "target_len": 128 if len(arch.stacks) == 2 else None,
        "batch_size": 2 * jax.device_count(),
        "accumulate": 1,
        "remat": "full",
        "attention_kernel": "auto",
        "unroll": False,
        "loss_chunk": 64,
        "mesh.data": None,
        "mesh.fsdp": None,
        "mesh.tensor": 1,
        "mesh.context": 1,
        "mesh.expert": 1,
        "eval.tasks": [],
        "log.to": [],
        "log.callbacks": [],
    }
    return Job(config.resolve(job.config.flat | small | overrides))


def train(job: Job, overrides: dict[str, Any], devices: Sequence[Any]) -> Trained:
    """Trains a small version of the job for a few steps, on one synthetic batch."""
    job = _small_job(job, overrides)
    trainer = setup.make_trainer(job, devices)
    batch = speed.synthetic_batch(job, trainer).batch
    state = trainer.new_state(SEED)
    losses = []
    for step in range(STEPS):
        state, result = trainer.step(state, batch, SEED, np.uint32(step), LEARNING_RATE)
        losses.append(result.losses)
    return Trained(trainer, state, losses)


def _moments(state: State) -> list[Any]:
    """The optimizer's matrices, which hold the gradients. Parameters have hardly moved, and so would hide errors."""
    return [leaf for leaf in jax.tree.leaves(state.optimizer) if leaf.ndim >= 2]


def _saving_error(trained: Trained, workdir: Path | None) -> float:
    """The relative error of a state that is saved to a temporary checkpoint and restored."""
    parent = workdir or Path(tempfile.gettempdir())
    folder = parent / hosts.broadcast(f"bertgpt-check-{uuid.uuid4().hex[:8]}")
    try:
        with contextlib.closing(checkpoint.Saver(folder, Checkpointing(), 0)) as saver:
            saver.save(STEPS, trained.state.saved, {})
        hosts.gather()  # Waits until every host has saved.
        restored = on_host(checkpoint.restore(folder, trained.trainer.abstract_state.saved).trees)
    finally:
        if hosts.is_first() and storage.exists(folder):
            storage.remove_tree(folder)
    return relative_error(restored, trained.state.saved)
