"""Orbax checkpoints, one folder per step, each with `params`, `optimizer` and `progress`."""

import collections
import contextlib
import functools
import json
import logging
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from bertgpt.checkpoints import runs
from bertgpt.devices import hosts
from bertgpt.settings import Checkpointing
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import Diverged, Failed, UserError, require, writing

FORMAT = 1  # Every format must keep the record's `fingerprint`, which tells a newer one from a damaged one.
FEW_DEVICES = 8


@functools.cache
def _quieten() -> None:
    """Orbax warns about its internals. When a save fails it raises, and also reports each array's unfinished write."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(lambda record: ".orbax-checkpoint-tmp" not in record.getMessage())
    show = sys.unraisablehook
    sys.unraisablehook = lambda report: str(report.exc_value) == "Event loop is closed" or show(report)


class Restored(NamedTuple):
    step: int
    trees: dict[str, Any]
    progress: dict[str, Any]


def pick(directory: Path, step: int | None) -> int:
    """`step` if it was kept, or the newest for None."""
    found, run = runs.saved_steps(directory), directory.parent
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
    _quieten()
    newest, faults = pick(directory, step), []
    for candidate in [newest] if step is not None else runs.saved_steps(directory)[::-1]:
        path, fault = directory / str(candidate), None
        try:
            trees, record = _read(path, like)
        except (UserError, Failed, MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax raises a bare Exception for a truncated file.
            fault = " ".join(str(error).split())[:100] or repr(error)
            if storage.is_outage(error):
                raise Failed(f"cannot read {path} just now: try again ({fault})") from None
        # Each host reads only its own part, so only one may see the damage.
        if fault := next(filter(None, hosts.gather(fault)), None) or _wrong_checksum(trees, record):
            faults.append(f"{path} is damaged ({fault})")
            trees = {}  # Frees the devices for the next try.
            continue
        for fault in faults:
            console.warn(f"{fault}; using step {candidate}")
        return Restored(candidate, trees, record["progress"])
    others = [other for other in runs.saved_steps(directory) if step not in (None, other)]
    hint = f". RUN@STEP names another: the run also has {others}" * bool(others)
    raise UserError(f"no checkpoint could be read: {'; '.join(faults)}{hint}")


def _read(path: Path, like: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    record = runs.progress(path)  # Checked first, since damage can raise the format too.
    require(record["format"] <= FORMAT, f"{path} has format {record['format']}, newer than this bertgpt: upgrade it")
    read = ocp.StandardCheckpointHandler().restore  # A `Checkpointer` would wait for a host that has failed.
    trees = {}
    for name in like:
        with _readable(path / name) as folder:
            trees[name] = read(epath.Path(folder), args=ocp.args.StandardRestore(like[name]))
    return trees, record


@contextlib.contextmanager
def _readable(tree: Path) -> Iterator[Path]:
    """The folder from which Orbax can read a tree.

    Stored runs may hold every host's shards and lack the index that joins them: Orbax leaves it out if it is given a
    path with brackets. The index is then made in a temporary folder, so that reading never changes a run.
    """
    names = [] if storage.is_remote(tree) else storage.names(tree)
    if "manifest.ocdbt" in names or "ocdbt.process_0" not in names:
        yield storage.plain(tree)
        return
    with storage.scratch() as folder:
        for name in set(names) - {"d"}:  # The index's own files go there.
            Path(folder, name).symlink_to(tree / name)
        ocp.StandardCheckpointHandler().finalize(epath.Path(folder))
        yield Path(folder)


def _wrong_checksum(trees: dict[str, Any], record: dict[str, Any]) -> str | None:
    wrong = [name for name, checksum in _audit(trees)[0].items() if int(checksum) != record["checksums"][name]]
    return f"the checksum of {wrong[0]} is wrong" if wrong else None


def _check_whole(tree: Path, arrays: int, packed: bool) -> None:
    """Raises ValueError unless the tree has that many arrays, and each array all of its chunks.

    It reads the list of chunks and one byte of each array, on one host and no device.
    """
    if not storage.exists(tree / "_METADATA"):
        raise ValueError(f"{tree.name} has no _METADATA")
    if packed:
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": storage.key_value_spec(tree)}).result()
        keys = [key.decode() for key in store.list().result()]
    else:  # TensorStore aborts when it lists an emulator's bucket.
        store = storage.key_values(tree)
        keys = [str(file.path.relative_to(tree)) for file in storage.objects(tree)]

    headers = {}
    chunks = collections.defaultdict(list)
    for key in keys:
        array, _, part = key.rpartition("/")
        if part == ".zarray":
            headers[array] = store.read(key)
        else:
            chunks[array].append(key)
    if len(headers) != arrays:
        raise ValueError(f"{tree.name} has {len(headers)} of its {arrays} arrays")

    samples = {}
    for array, header in headers.items():
        layout = json.loads(header.result().value)
        needed = np.ceil(np.divide(layout["shape"], layout["chunks"])).prod()
        if len(chunks[array]) < needed:
            raise ValueError(f"{tree.name}/{array} has {len(chunks[array])} of its {needed:.0f} chunks")
        samples[array] = store.read(chunks[array][-1], byte_range=slice(0, 1))
    for array, sample in samples.items():
        if not sample.result().value:
            raise ValueError(f"the data of {tree.name}/{array} is missing")


class Saver:
    """Writes checkpoints in the background, and prunes old ones only once a new one is whole."""

    def __init__(self, directory: Path, settings: Checkpointing, start: int, judged: bool = False) -> None:
        """If `judged`, the checkpoint with the highest "merit" in its progress is kept too."""
        _quieten()
        self._directory, self._settings, self._judged = directory, settings, judged
        with hosts.first_then_others():
            if hosts.is_first():
                self._clear(start)
        # OCDBT packs shards into a few files, which a pod needs. Its manifests need a store with true generations,
        # which emulators lack, so a few devices write a plain object for each shard.
        self._packed = not storage.is_remote(directory) or jax.device_count() > FEW_DEVICES
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for name in ("params", "optimizer"):
            handlers.add(name, ocp.args.StandardSave, ocp.StandardCheckpointHandler(use_ocdbt=self._packed))
        handlers.add("progress", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers))
        self._background = ThreadPoolExecutor(1, "checkpoint")
        self._finished = self._background.submit(self._prune)

    def save(self, step: int, trees: dict[str, Any], progress: dict[str, Any]) -> None:
        """Returns once the arrays have left the devices, so the next step may overwrite them."""
        checksums, finite = jax.device_get(_audit(trees))
        if not finite:
            raise Diverged(f"the parameters or optimizer state are not finite at step {step}")
        record = {"format": FORMAT, "checksums": jax.tree.map(int, checksums), "progress": progress}
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        note = ocp.args.JsonSave(records.seal(record))
        self._finished.result()
        with self._writing() as directory:
            self._writer.save(directory / str(step), args=ocp.args.Composite(**items, progress=note))
        arrays = {name: len(jax.tree.leaves(tree)) for name, tree in trees.items()}
        self._finished = self._background.submit(self._finish, step, arrays)

    def close(self) -> None:
        with self._background:
            self._finished.result()
        self._writer.close()

    def _clear(self, start: int) -> None:
        """Removes what a kill left half written, and sets aside the steps that `restore` passed over."""
        storage.make_directory(self._directory, "choose another workdir")
        whole = runs.saved_steps(self._directory)
        for name in storage.names(self._directory):
            unfinished = name.isdecimal() and int(name) not in whole
            if unfinished or ".orbax-checkpoint-tmp" in name or name.endswith(storage.PARTIAL):
                storage.remove_tree(self._directory / name)
        for step in whole:
            if step > start:
                self._retire(step, keep_as=".damaged")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Path]:
        """Yields the directory as Orbax must be given it. A full disk is still reported under the user's own path."""
        directory = storage.plain(self._directory)
        try:
            with writing():
                yield directory
        except Failed as error:
            raise Failed(str(error).replace(str(directory), str(self._directory))) from None

    def _finish(self, step: int, arrays: dict[str, int]) -> None:
        with self._writing():
            self._writer.wait_until_finished()
        if hosts.is_first():
            self._verify(step, arrays)
        self._prune()

    def _verify(self, step: int, arrays: dict[str, int]) -> None:
        """Orbax can report success for a checkpoint that cannot be read."""
        path = self._directory / str(step)
        try:
            runs.progress(path)
            for name, count in arrays.items():
                _check_whole(path / name, count, self._packed)
        except ValueError as error:
            fault = " ".join(str(error).split())[:100]
            if storage.is_outage(error):
                raise Failed(f"cannot check {path} just now: try again ({fault})") from None
            if step in runs.saved_steps(self._directory):
                self._retire(step, keep_as=".damaged")
            advice = "Earlier checkpoints are kept: check the storage, and run the same command"
            raise Failed(f"{path} was not saved whole ({fault}). {advice}") from None

    def _prune(self) -> None:
        found, every = runs.saved_steps(self._directory) if hosts.is_first() else [], self._settings.keep_every
        best = runs.best_step(self._directory) if found and self._judged else None
        for step in found:
            kept = self._directory / str(step) / "KEPT"  # It outlasts a resume with another `keep_every`.
            if kept.exists():
                continue
            if (every and step % every == 0) or step in self._settings.keep_steps:
                storage.write_whole(kept, b"")
            elif step not in (best, *found[-self._settings.keep :]):
                self._retire(step)

    def _retire(self, step: int, keep_as: str = "") -> None:
        """Half deleted, it must not look like a step."""
        path = self._directory / str(step)
        aside = self._directory / f"{step}-{uuid.uuid4().hex[:6]}{keep_as or storage.PARTIAL}"
        if storage.is_remote(path):  # A bucket cannot rename.
            if keep_as:
                storage.copy_objects(path, aside)
            (path / runs.COMMITTED).unlink()
            storage.remove_tree(path)
        else:
            path.rename(aside)
            if not keep_as:
                storage.remove_tree(aside)
