"""Orbax checkpoints, one folder per step, each with `params`, `optimizer` and `progress`."""

import json
import logging
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from bertgpt import console, storage
from bertgpt.errors import Diverged, UserError, require
from bertgpt.settings import Checkpointing

FORMAT = 1

logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns about its own internals.


class Restored(NamedTuple):
    step: int
    trees: dict[str, Any]
    progress: dict[str, Any]


def steps(directory: Path) -> list[int]:
    """The steps whose save finished, oldest first. Orbax names a folder for its step only then."""
    return sorted(int(path.name) for path in directory.glob("*") if path.name.isdecimal())


def pick(directory: Path, step: int | None) -> int:
    """`step` if it was kept, or the newest for None."""
    found, run = steps(directory), directory.parent
    require(found, f"{run} has no checkpoint yet")
    require(step is None or step in found, f"{run} has no checkpoint at step {step}; it has {found}")
    return found[-1] if step is None else step


@jax.jit
def _audit(trees: dict[str, Any]) -> tuple[dict[str, jax.Array], jax.Array]:
    """A checksum of each tree, and whether all is finite. Integer sums do not depend on the mesh."""

    def checksum(tree: Any) -> jax.Array:
        words = (jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in jax.tree.leaves(tree))
        return jnp.stack([leaf.sum(dtype=jnp.uint32) for leaf in words]).sum(dtype=jnp.uint32)

    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)]).all()
    return {name: checksum(tree) for name, tree in trees.items()}, finite


def restore(directory: Path, like: dict[str, Any], step: int | None = None) -> Restored:
    """Reads the trees named in `like`, with its shapes and shardings.

    With no `step`, it reads the newest checkpoint that is intact.
    """
    newest = pick(directory, step)
    faults = []
    for candidate in [newest] if step is not None else steps(directory)[::-1]:
        try:
            restored = Restored(candidate, *_read(directory / str(candidate), like))
        except (UserError, MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax raises a bare Exception for a truncated file.
            faults.append(f"{directory / str(candidate)} is damaged ({' '.join(str(error).split())[:100]})")
        else:
            for fault in faults:
                console.warn(f"{fault}; using step {candidate}")
            return restored
    raise UserError(f"no checkpoint could be read: {'; '.join(faults)}")


def _read(path: Path, like: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    record = json.loads((path / "progress" / "metadata").read_bytes())
    if record.pop("fingerprint") != storage.fingerprint(record):
        raise ValueError("its progress record has changed")
    require(record["format"] <= FORMAT, f"{path} has format {record['format']}, newer than this bertgpt: upgrade it")
    reader = ocp.Checkpointer(ocp.StandardCheckpointHandler())
    trees = {name: reader.restore(path / name, args=ocp.args.StandardRestore(tree)) for name, tree in like.items()}
    for name, checksum in _audit(trees)[0].items():
        if int(checksum) != record["checksums"][name]:
            raise ValueError(f"the checksum of {name} is wrong")
    return trees, record["progress"]


class Saver:
    """Writes checkpoints in the background, and prunes old ones only once a new one is whole."""

    def __init__(self, directory: Path, settings: Checkpointing, start: int) -> None:
        self._directory, self._settings = directory, settings
        directory.mkdir(exist_ok=True)
        for unfinished in [*directory.glob("*.orbax-checkpoint-tmp*"), *directory.glob(f"*{storage.PARTIAL}")]:
            shutil.rmtree(unfinished)
        for step in steps(directory):
            if step > start:  # `restore` passed over it.
                self._rename(step, ".damaged")
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._background = ThreadPoolExecutor(1, "checkpoint")
        self._finished = self._background.submit(self._finish)

    def save(self, step: int, trees: dict[str, Any], progress: dict[str, Any]) -> None:
        """Returns once the arrays have left the devices, so the next step may overwrite them."""
        checksums, finite = jax.device_get(_audit(trees))
        if not finite:
            raise Diverged(f"the parameters or optimizer state are not finite at step {step}")
        record = {"format": FORMAT, "checksums": jax.tree.map(int, checksums), "progress": progress}
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        note = ocp.args.JsonSave({**record, "fingerprint": storage.fingerprint(record)})
        self._finished.result()
        self._writer.save(self._directory / str(step), args=ocp.args.Composite(**items, progress=note))
        self._finished = self._background.submit(self._finish)

    def close(self) -> None:
        with self._background:
            self._finished.result()
        self._writer.close()

    def _finish(self) -> None:
        self._writer.wait_until_finished()
        found, every = steps(self._directory), self._settings.keep_every
        for step in found:
            kept = self._directory / str(step) / "KEPT"  # It outlasts a resume with another `keep_every`.
            if every and step % every == 0:
                kept.touch()
            if step not in found[-self._settings.keep :] and not kept.exists():
                shutil.rmtree(self._rename(step, storage.PARTIAL))  # Half deleted, it must not look like a step.

    def _rename(self, step: int, suffix: str) -> Path:
        return (self._directory / str(step)).rename(self._directory / f"{step}-{uuid.uuid4().hex[:6]}{suffix}")
