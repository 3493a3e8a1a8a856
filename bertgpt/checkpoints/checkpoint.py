"""Orbax checkpoints, one folder per step, each with the train step's state and the meter's `progress`."""

import collections
import contextlib
import json
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from bertgpt.checkpoints import arrays, runs
from bertgpt.checkpoints.quiet import quiet_orbax
from bertgpt.devices import hosts
from bertgpt.settings import Checkpointing
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import Diverged, Failed, UserError, one_line, require, writing

FORMAT = 1  # Every format must keep the record's `fingerprint`, which tells a newer one from a damaged one.
FEW_DEVICES = 8  # Up to this many write a plain object for each shard to a bucket.
_FAULT_CHARACTERS = 100  # How much of a library's error a message quotes.
_DAMAGED = ".damaged"  # Ends the name of a checkpoint that was set aside.


class Restored(NamedTuple):
    step: int
    trees: dict[str, Any]
    progress: dict[str, Any]


class _Unreadable(Exception):
    """A checkpoint is damaged, in the way that the message says."""


def pick(directory: Path, step: int | None) -> int:
    """Returns `step` if it has a checkpoint, or the newest step for None."""
    saved = runs.saved_steps(directory)
    run = directory.parent
    require(saved, f"{run} has no checkpoint yet")
    if step is None:
        return saved[-1]
    require(step in saved, f"{run} has no checkpoint at step {step}; it has {saved}")
    return step


def restore(directory: Path, like: dict[str, Any], step: int | None = None) -> Restored:
    """Reads the trees named in `like`, with its shapes and shardings.

    With no `step`, it reads the newest checkpoint that is intact.
    """
    pick(directory, step)  # Refuses a step that was not saved.
    saved = runs.saved_steps(directory)
    candidates = saved[::-1] if step is None else [step]
    faults: list[str] = []
    for candidate in candidates:
        path = directory / str(candidate)
        try:
            trees, progress = _read_and_check(path, like)
        except _Unreadable as fault:
            faults.append(f"{path} is damaged ({fault})")
            continue
        for message in faults:
            console.warn(f"{message}; using step {candidate}")
        return Restored(candidate, trees, progress)

    message = f"no checkpoint could be read: {'; '.join(faults)}"
    if untried := [other for other in saved if other not in candidates]:
        message += f". RUN@STEP names another: the run also has {untried}"
    raise UserError(message)


def _read_and_check(path: Path, like: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a checkpoint's trees and progress. If any host finds damage, all of them raise `_Unreadable`."""
    fault = None
    try:
        with quiet_orbax():
            trees, record = _read(path, like)
    except (UserError, Failed, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises a bare Exception for a truncated file.
        fault = one_line(error, _FAULT_CHARACTERS) or repr(error)
        if storage.is_outage(error):
            raise Failed(f"cannot read {path} just now: try again ({fault})") from None
    for host_fault in hosts.gather(fault):  # Each host reads only its own shards, so only one may see the damage.
        if host_fault:
            raise _Unreadable(host_fault)

    checksums, _ = arrays.checksums_and_soundness(trees)
    for name, checksum in checksums.items():
        if int(checksum) != record["checksums"][name]:
            raise _Unreadable(f"the checksum of {name} is wrong")
    return trees, record["progress"]


def _read(path: Path, like: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    record = runs.progress(path)  # Its fingerprint is checked first, since damage can raise the format too.
    require(record["format"] <= FORMAT, f"{path} has format {record['format']}, newer than this bertgpt: upgrade it")
    handler = ocp.StandardCheckpointHandler()  # A `Checkpointer` would wait for a host that has failed.
    trees = {}
    for name, abstract_tree in like.items():
        with _readable(path / name) as folder:
            tree = handler.restore(epath.Path(folder), args=ocp.args.StandardRestore(arrays.storable(abstract_tree)))
        trees[name] = arrays.from_storable(tree, abstract_tree)
    return trees, record


@contextlib.contextmanager
def _readable(tree: Path) -> Iterator[Path]:
    """Yields the folder from which Orbax can read a tree.

    Stored runs may hold every host's shards and lack the index that joins them: Orbax leaves it out if it is given a
    path with brackets. The index is then made in a temporary folder, so that reading never changes a run.
    """
    names = [] if storage.is_remote(tree) else storage.names(tree)
    lacks_index = "ocdbt.process_0" in names and "manifest.ocdbt" not in names
    if not lacks_index:
        yield storage.plain(tree)
        return
    with storage.scratch() as folder:
        for name in set(names) - {"d"}:  # The index's own files go there.
            Path(folder, name).symlink_to(tree / name)
        ocp.StandardCheckpointHandler().finalize(epath.Path(folder))
        yield Path(folder)


def _check_whole(tree: Path, array_count: int, use_ocdbt: bool) -> None:
    """Raises ValueError unless the tree has that many arrays, and each array has all of its chunks.

    It reads the list of chunks and one byte of each array, on one host and no device.
    """
    if not storage.exists(tree / "_METADATA"):
        raise ValueError(f"{tree.name} has no _METADATA")
    if use_ocdbt:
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
    if len(headers) != array_count:
        raise ValueError(f"{tree.name} has {len(headers)} of its {array_count} arrays")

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

    def __init__(self, directory: Path, settings: Checkpointing, start: int, keeps_best: bool = False) -> None:
        """`start` is the step that training goes on from. `keeps_best` also keeps the highest-scoring checkpoint."""
        self._directory = directory
        self._settings = settings
        self._keeps_best = keeps_best
        with hosts.first_then_others():
            if hosts.is_first():
                self._clean_up(start)
        # OCDBT packs shards into a few files, which a pod needs. Its manifests need a store with true generations,
        # which emulators lack, so a few devices write a plain object for each shard.
        self._use_ocdbt = not storage.is_remote(directory) or jax.device_count() > FEW_DEVICES
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for name in ("params", "optimizer", "ema", "spikes"):
            handlers.add(name, ocp.args.StandardSave, ocp.StandardCheckpointHandler(use_ocdbt=self._use_ocdbt))
        handlers.add("progress", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        self._checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers))
        self._background = ThreadPoolExecutor(1, "checkpoint")
        self._pending = self._background.submit(self._prune)

    def save(self, step: int, trees: dict[str, Any], progress: dict[str, Any]) -> None:
        """Starts a save, and returns once the arrays have left the devices, so the next step may overwrite them."""
        checksums, is_sound = jax.device_get(arrays.checksums_and_soundness(trees))
        if not is_sound:
            raise Diverged(f"the parameters or optimizer state are not finite at step {step}")
        record = {"format": FORMAT, "checksums": jax.tree.map(int, checksums), "progress": progress}
        trees = arrays.storable(trees)
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        args = ocp.args.Composite(**items, progress=ocp.args.JsonSave(records.seal(record)))
        array_counts = {name: len(jax.tree.leaves(tree)) for name, tree in trees.items()}

        self._pending.result()
        with contextlib.ExitStack() as quiet, self._writing() as directory:
            quiet.enter_context(quiet_orbax())
            self._checkpointer.save(directory / str(step), args=args)
            self._pending = self._background.submit(self._finish, step, array_counts, quiet.pop_all())

    def close(self) -> None:
        """Waits for the last save, and raises its error if it had one."""
        with self._background:
            self._pending.result()
        self._checkpointer.close()

    def _clean_up(self, start: int) -> None:
        """Removes what a kill left half written, and sets aside the steps that `restore` passed over."""
        storage.make_directory(self._directory, "choose another workdir")
        saved = runs.saved_steps(self._directory)
        for name in storage.names(self._directory):
            is_uncommitted = name.isdecimal() and int(name) not in saved
            if is_uncommitted or ".orbax-checkpoint-tmp" in name or name.endswith(storage.PARTIAL):
                storage.remove_tree(self._directory / name)
        for step in saved:
            if step > start:
                self._set_aside(step)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Path]:
        """Yields the directory as Orbax must be given it. A full disk is still reported under the user's own path."""
        directory = storage.plain(self._directory)
        try:
            with writing():
                yield directory
        except Failed as error:
            raise Failed(str(error).replace(str(directory), str(self._directory))) from None

    def _finish(self, step: int, array_counts: dict[str, int], quiet: contextlib.ExitStack) -> None:
        """Runs in the background. `quiet` keeps Orbax's reports hidden until the save has ended."""
        with quiet, self._writing():
            self._checkpointer.wait_until_finished()
        if hosts.is_first():
            self._verify(step, array_counts)
        self._prune()

    def _verify(self, step: int, array_counts: dict[str, int]) -> None:
        """Checks a finished save, since Orbax can report success for a checkpoint that cannot be read."""
        path = self._directory / str(step)
        try:
            runs.progress(path)
            for name, count in array_counts.items():
                _check_whole(path / name, count, self._use_ocdbt)
        except ValueError as error:
            fault = one_line(error, _FAULT_CHARACTERS)
            if storage.is_outage(error):
                raise Failed(f"cannot check {path} just now: try again ({fault})") from None
            if step in runs.saved_steps(self._directory):
                self._set_aside(step)
            advice = "Earlier checkpoints are kept: check the storage, and run the same command"
            raise Failed(f"{path} was not saved whole ({fault}). {advice}") from None

    def _prune(self) -> None:
        """Deletes each checkpoint that is not among the newest, the best, or one to keep for good."""
        if not hosts.is_first():
            return
        settings = self._settings
        saved = runs.saved_steps(self._directory)
        newest = saved[-settings.keep :]
        best = runs.best_step(self._directory) if saved and self._keeps_best else None
        for step in saved:
            marker = self._directory / str(step) / "KEPT"  # It outlasts a resume with another `keep_every`.
            if marker.exists():
                continue
            is_periodic = settings.keep_every and step % settings.keep_every == 0
            if is_periodic or step in settings.keep_steps:
                storage.write_whole(marker, b"")
            elif step not in newest and step != best:
                self._delete(step)

    def _delete(self, step: int) -> None:
        """First makes the folder stop counting as a checkpoint, so that a kill cannot leave half of one."""
        path = self._directory / str(step)
        if storage.is_remote(path):
            (path / runs.COMMITTED).unlink()
        else:
            path = path.rename(self._unique_path(step, storage.PARTIAL))
        storage.remove_tree(path)

    def _set_aside(self, step: int) -> None:
        """Keeps a damaged checkpoint under a name that is not a step's."""
        path = self._directory / str(step)
        new_path = self._unique_path(step, _DAMAGED)
        if storage.is_remote(path):  # A bucket cannot rename.
            storage.copy_objects(path, new_path)
            self._delete(step)
        else:
            path.rename(new_path)

    def _unique_path(self, step: int, suffix: str) -> Path:
        return self._directory / f"{step}-{uuid.uuid4().hex[:6]}{suffix}"
