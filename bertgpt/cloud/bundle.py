"""What a launch ships to its hosts: this package, the user's Python files, and the versions installed here."""

import ast
import gzip
import importlib.metadata
import io
import json
import os
import re
import sys
import tarfile
from collections.abc import Iterable
from pathlib import Path

import bertgpt
from bertgpt import config, tasks
from bertgpt.utils import storage, usercode
from bertgpt.utils.errors import require
from bertgpt.utils.schema import Flat

_LARGE = 10**7  # Bytes. A larger file is data, and belongs in the bucket.
WORK = "work"  # Holds the user's files, laid out as they are here.


def collect(
    name: str, overrides: dict[str, str], flat: Flat, workdir: Path, allow_code_change: bool
) -> dict[str, bytes]:
    """The files for `train --config name`, by their names in the archive."""
    source, size = config.locate(name)
    require(
        storage.is_remote(source) or not source.is_dir(),
        f"{name} is a run on this machine: name its recipe or config file, or copy it to the bucket",
    )
    config_file, task_file = config.user_file(name), tasks.file_of(flat["task.name"])
    if config_file and not storage.is_remote(config_file):
        name = os.path.relpath(source) + f":{size}" * bool(size)
    return _ship(["train", f"--config={name}"], overrides, [config_file, task_file], workdir, allow_code_change)


def collect_sweep(
    name: str, flags: list[str], overrides: dict[str, str], files: list[Path], workdir: Path, allow_code_change: bool
) -> dict[str, bytes]:
    """The files for `sweep name`. `files` are the user's that it runs."""
    stem, colon, size = name.partition(".py:")
    if stem.endswith(".py") or colon:
        name = os.path.relpath(storage.to_path(stem + ".py" * bool(colon))) + f":{size}" * bool(colon)
    return _ship(["sweep", *flags, name], overrides, files, workdir, allow_code_change)


def _ship(
    command: list[str], overrides: dict[str, str], files: Iterable[Path | None], workdir: Path, allow_code_change: bool
) -> dict[str, bytes]:
    own, imported = _with_imports(path for path in files if path and not storage.is_remote(path))
    root = Path(os.path.commonpath([Path.cwd(), *own]))
    if tasks.file_of(overrides.get("task.name", "")) in own:
        overrides = overrides | {"task.name": os.path.relpath(storage.to_path(overrides["task.name"]))}
    flags = [f"--{'' if key.startswith('then.') else 'config.'}{key}={value}" for key, value in overrides.items()]
    job = {
        "folder": str(WORK / Path.cwd().relative_to(root)),
        "workdir": str(workdir),
        "allow_code_change": allow_code_change,
    }
    commit, diff = usercode.git_state(own[0].parent if own else Path.cwd())
    return {
        "job.json": json.dumps({**job, "arguments": [*command, *flags]}, indent=2).encode(),
        "requirements.txt": "".join(
            f"{line}\n" for line in _requirements(imported, "tfds" in " ".join(flags))
        ).encode(),
        "constraints.txt": "".join(f"{name}=={version}\n" for name, version in _installed().items()).encode(),
        "commit": (commit or "").encode(),
        "uncommitted.diff": diff,
        **{str(WORK / path.relative_to(root)): path.read_bytes() for path in own},
        **_package(),
    }


def pack(files: dict[str, bytes]) -> bytes:
    """A `.tar.gz`. The same files give the same bytes."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return gzip.compress(content.getvalue(), mtime=0)


def _package() -> dict[str, bytes]:
    """As a wheel lays it out, with any edits that a checkout has."""
    folders = {"bertgpt": Path(bertgpt.__file__).parent}
    folders |= {f"bertgpt/{name}": usercode.built_in(name) for name in ("configs", "experiments")}
    found = ((top, folder, path) for top, folder in folders.items() for path in folder.rglob("*.py"))
    return {f"{top}/{path.relative_to(folder)}": path.read_bytes() for top, folder, path in found}


def _with_imports(files: Iterable[Path]) -> tuple[list[Path], set[str]]:
    """The files, with the modules and packages beside them that they import; and the names of other imports."""
    own, imported = list(dict.fromkeys(files)), set()
    folders = [path.parent for path in own]
    for path in own:  # It grows.
        try:
            nodes = list(ast.walk(ast.parse(path.read_bytes()))) if path.suffix == ".py" else []
        except (SyntaxError, ValueError):  # Then nothing imports it.
            continue
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
        for top in sorted({name.partition(".")[0] for name in names} - {"bertgpt"}):
            beside = [file for at in folders for file in (*at.glob(f"{top}.py"), *sorted((at / top).rglob("*.py")))]
            own += [file for file in dict.fromkeys(beside) if file not in own]
            imported |= set() if beside else {top}
        # As in `get_config("base.py")` or `open("sizes.json")`.
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        named = [found[1] for text in texts if (found := re.fullmatch(r"([\w.][\w./ -]{,200}\.\w+)(:[\w.-]*)?", text))]
        near = (storage.to_path(at / name) for name in named for at in (path.parent, Path.cwd()))
        own += [
            file for file in dict.fromkeys(near) if file.is_file() and file.stat().st_size < _LARGE and file not in own
        ]
    return own, imported - sys.stdlib_module_names


def _installed() -> dict[str, str]:
    """Without a local suffix, such as `+cpu`, which no index has."""
    found = {re.sub(r"[-_.]+", "-", dist.name).lower(): dist.version for dist in importlib.metadata.distributions()}
    return {name: version.partition("+")[0] for name, version in sorted(found.items()) if name != "bertgpt"}


def _requirements(imported: set[str], reads_tfds: bool) -> list[str]:
    """What to install. `constraints.txt` pins these and all that they need."""
    listed = [line.partition(";") for line in importlib.metadata.requires("bertgpt") or []]
    ours = [name for name, _, extra in listed if not extra or (reads_tfds and "tfds" in extra)]
    providers = importlib.metadata.packages_distributions() if imported else {}
    return ["jax[tpu]", *ours, *sorted({name for module in imported for name in providers.get(module, [])})]
