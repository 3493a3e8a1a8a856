"""The files that a launch ships to its hosts: this package, the user's Python files, and its requirements."""

import ast
import gzip
import io
import json
import os
import re
import sys
import tarfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import bertgpt
from bertgpt import config, parts
from bertgpt.cloud import pins
from bertgpt.utils import imports, storage, usercode
from bertgpt.utils.errors import require
from bertgpt.utils.schema import Flat, as_flag_value

_MAX_FILE_BYTES = 10**7  # A larger file is data, and belongs in the bucket.
_USER_FOLDER = Path("work")  # In the archive, it holds the user's files, laid out as they are here.
_FILE_NAME = re.compile(r"(?P<file>[\w.][\w./ -]{,200}\.\w+)(:[\w.-]*)?")  # With an optional :SIZE or :Object.


class Order(NamedTuple):
    """What a run and a sweep both need, to be shipped."""

    name: str
    """The config or the experiment."""
    overrides: dict[str, str]
    workdir: Path
    allow_code_change: bool
    dry_run: bool
    """A dry run reads nothing in the bucket."""
    code: usercode.Code = ()
    check: bool = True
    """Whether the hosts compare their attention kernels before they train."""


def for_run(order: Order, flat: Flat, extras: Collection[str]) -> dict[str, bytes]:
    """The files for `train`, by their names in the archive."""
    name = order.name
    source, size = config.locate(name)
    require(
        storage.is_remote(source) or not source.is_dir(),
        f"{name} is a run on this machine: name its recipe or config file, or copy it to the bucket",
    )
    config_file = config.user_file(name)
    if config_file and not storage.is_remote(config_file):
        name = os.path.relpath(source)
        if size:
            name += f":{size}"
    command = ["train", f"--config={name}", *code_flags(order.code)]
    return _collect(order, command, [config_file, *parts.files(flat).values(), *order.code], extras, folders=[])


def code_flags(code: usercode.Code) -> list[str]:
    return [f"--code={path if storage.is_remote(path) else os.path.relpath(path)}" for path in code]


def for_sweep(
    order: Order, flags: list[str], files: list[Path], extras: Collection[str], folders: list[str]
) -> dict[str, bytes]:
    """The files for `sweep`, by their names in the archive.

    `files` are the user's files that the sweep runs, and `folders` are those that this part of it writes to.
    """
    name = order.name
    if ".py:" in name:
        stem, _, size = name.partition(".py:")
        name = f"{_relative(stem + '.py')}:{size}"
    elif name.endswith(".py"):
        name = _relative(name)
    return _collect(order, ["sweep", *flags, name], files, extras, folders)


def pack(files: dict[str, bytes]) -> bytes:
    """The files as a `.tar.gz`. The same files always give the same bytes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), mtime=0)


def _relative(name: str) -> str:
    return os.path.relpath(storage.to_path(name))


def _collect(
    order: Order, command: list[str], files: Iterable[Path | None], extras: Collection[str], folders: list[str]
) -> dict[str, bytes]:
    local_files = [path for path in files if path and not storage.is_remote(path)]
    user_files, third_party_modules = _with_dependencies(local_files)
    root = Path(os.path.commonpath([Path.cwd(), *user_files]))
    overrides = parts.rename(
        order.overrides, lambda _, name: _relative(name) if usercode.file_of(name) in user_files else name
    )

    flags = [_as_flag(key, value) for key, value in overrides.items()]
    job = {
        "folder": str(_USER_FOLDER / Path.cwd().relative_to(root)),
        "workdir": str(order.workdir),
        "folders": folders,
        "allow_code_change": order.allow_code_change,
        "check": order.check,
        "arguments": [*command, *flags],
    }
    requirements = pins.requirements(third_party_modules, extras)
    constraints = [f"{name}=={version}" for name, version in pins.installed_versions().items()]
    commit, diff = usercode.git_state(user_files[0].parent if user_files else Path.cwd())
    return {
        "job.json": json.dumps(job, indent=2).encode(),
        "requirements.txt": _as_text_file(requirements),
        "constraints.txt": _as_text_file(constraints),
        "commit": (commit or "").encode(),
        "uncommitted.diff": diff,
        **{str(_USER_FOLDER / path.relative_to(root)): path.read_bytes() for path in user_files},
        **_package_files(),
    }


def _as_flag(key: str, value: Any) -> str:
    flag = key if key.startswith("then.") else f"config.{key}"
    return f"--{flag}={as_flag_value(value)}"


def _as_text_file(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _package_files() -> dict[str, bytes]:
    """bertgpt's source, laid out as in a wheel, with any edits that a checkout has."""
    folders = {
        "bertgpt": Path(bertgpt.__file__).parent,
        "bertgpt/configs": usercode.built_in("configs"),
        "bertgpt/experiments": usercode.built_in("experiments"),
    }
    files = {}
    for prefix, folder in folders.items():
        for path in folder.rglob("*.py"):
            files[f"{prefix}/{path.relative_to(folder)}"] = path.read_bytes()
    return files


def _with_dependencies(entry_files: Iterable[Path]) -> tuple[list[Path], set[str]]:
    """The files with all the local files that they import or name, and the third-party modules that they import."""
    files = list(dict.fromkeys(entry_files))
    search_path = [path.parent for path in files]
    other_modules = set()
    for path in files:  # The list grows as this runs.
        dependencies = []
        for module in imports.imported_modules(path):
            module_files = imports.module_files(module, search_path)
            dependencies += module_files
            if not module_files:
                other_modules.add(module)
        dependencies += _named_files(imports.syntax_nodes(path), path.parent)
        files += [file for file in dict.fromkeys(dependencies) if file not in files]
    return files, other_modules - sys.stdlib_module_names


def _named_files(nodes: list[ast.AST], folder: Path) -> Iterator[Path]:
    """The small files that string literals name, as in `get_config("base.py")` or `open("sizes.json")`."""
    literals = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    for literal in literals:
        match = _FILE_NAME.fullmatch(literal)
        if not match:
            continue
        for base in (folder, Path.cwd()):
            path = storage.to_path(base / match["file"])
            if path.is_file() and path.stat().st_size < _MAX_FILE_BYTES:
                yield path
