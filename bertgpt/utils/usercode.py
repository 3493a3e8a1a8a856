"""Runs the Python files that configs and users' own parts live in, and says which version they are."""

import functools
import inspect
import os
import subprocess
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from bertgpt.utils import imports, storage
from bertgpt.utils.errors import require

_PACKAGE = Path(__file__).parents[1]
_GIT_TIMEOUT_SECONDS = 30

Code = tuple[Path, ...]
"""Python files that the user has named, and that may therefore be run."""
CodeArgument = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def built_in(folder: str) -> Path:
    """Returns where `configs` or `experiments` is: inside the package in a wheel, and beside it in a checkout."""
    in_wheel = _PACKAGE / folder
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parent / folder


def as_code(files: CodeArgument) -> Code:
    """The value of `--code`, which is one file or several."""
    names = [files] if isinstance(files, str | os.PathLike) else files
    paths = tuple(storage.to_path(name) for name in names)
    for path in paths:
        require(path.suffix == ".py" and path.is_file(), f"--code {path}: no such Python file")
    return paths


def file_of(name: str) -> Path | None:
    """The file in a name of the form `FILE.py:Object`. None for any other name."""
    path, _, _ = name.rpartition(":")
    return storage.to_path(path) if path.endswith(".py") else None


def find(name: str) -> Any:
    """Runs the file in `FILE.py:Object`, and returns the object."""
    path, _, object_name = name.rpartition(":")
    return load_object(storage.to_path(path), object_name)


def is_same_object(name: str, other: str) -> bool:
    """Whether two names differ at most in their file's folder. A file is compared by its content."""
    return os.path.basename(name) == os.path.basename(other)


def in_file(name: str, path: Path) -> str:
    """`FILE.py:Object`, with another file."""
    _, _, object_name = name.rpartition(":")
    return f"{path}:{object_name}"


def with_imports(path: Path) -> dict[str, bytes]:
    """The contents of a file and of the modules beside it that it imports, by their paths from its folder."""
    files = [path]
    for module_files in imports.local_modules(path).values():
        files += module_files
    return {str(file.relative_to(path.parent)): file.read_bytes() for file in files}


def digest(path: Path) -> str:
    """A hash of a file and of the modules beside it that it imports. The file's own name is no part of it."""
    imported = {name: storage.digest(path.parent / name) for name in with_imports(path) if name != path.name}
    if not imported:
        return storage.digest(path)
    return storage.fingerprint([storage.digest(path), sorted(imported.items())])


def has_digest(path: Path, recorded: str | None) -> bool:
    """Format 1 hashed the file alone."""
    return recorded in (digest(path), storage.digest(path))


def copies(files: Mapping[str, Path]) -> dict[str, bytes]:
    """The contents of a `code/` folder for these files, by role. One whose name is taken goes in its role's folder."""
    contents: dict[str, bytes] = {}
    for role, path in files.items():
        own = with_imports(path)
        is_taken = any(contents.get(name, content) != content for name, content in own.items())
        folder = f"{role}/" if is_taken else ""
        contents |= {folder + name: content for name, content in own.items()}
    return contents


def load_object(path: Path, name: str) -> Any:
    """Returns what a Python file defines as `name`. The file is run again only if it or its imports have changed."""
    require(path.is_file(), f"{path}: no such file")
    sources = b"".join(with_imports(path).values())
    module_name = f"bertgpt_file_{storage.fingerprint(bytes(path) + sources)}"
    if module_name not in sys.modules:
        _run_as_module(path, module_name)
    module = sys.modules[module_name]
    require(hasattr(module, name), f"{path} does not define {name}")
    return getattr(module, name)


def _run_as_module(path: Path, module_name: str) -> None:
    if path.parent not in (built_in("configs"), built_in("experiments")):
        imports.LOCAL_IMPORTER.serve(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # For what it imports by a computed name.
    module = types.ModuleType(module_name)
    module.__file__ = str(path)
    sys.modules[module_name] = module  # Dataclasses look their module up there.
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[module_name]
        raise


def with_size(path: Path, name: str, size: str) -> Callable[[], Any]:
    """Returns a file's `get_config` or `get_experiment`, ready to call.

    With no `size`, the function takes its own default, or "tiny" if it has none.
    """
    function = load_object(path, name)
    parameters = list(inspect.signature(function).parameters.values())
    if size:
        require(parameters, f"{path}: {name} takes no size, and {size!r} was given")
        return functools.partial(function, size)
    if parameters and parameters[0].default is inspect.Parameter.empty:
        return functools.partial(function, "tiny")
    return function


def git_state(folder: Path) -> tuple[str | None, bytes]:
    """Returns the commit and the uncommitted changes of the repository around `folder`, if there is one."""
    if shipped := os.environ.get("BERTGPT_LAUNCHED_FROM"):  # A launched host has no repository.
        commit = Path(shipped, "commit").read_text(encoding="utf-8")
        diff = Path(shipped, "uncommitted.diff").read_bytes()
        return commit or None, diff

    def git(*arguments: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=_GIT_TIMEOUT_SECONDS).stdout

    try:
        commit = git("rev-parse", "HEAD").decode().strip()
        diff = git("diff", "--no-ext-diff", "--no-color", "HEAD")
    except (OSError, subprocess.SubprocessError):
        return None, b""
    return commit, diff
