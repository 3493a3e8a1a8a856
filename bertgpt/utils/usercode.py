"""Runs the Python files that configs and users' own tasks live in, and says which version they are."""

import functools
import inspect
import os
import subprocess
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bertgpt.utils.errors import require
from bertgpt.utils.storage import fingerprint

_PACKAGE = Path(__file__).parents[1]


def built_in(folder: str) -> Path:
    """`configs` or `experiments`: inside the package in a wheel, beside it in a checkout."""
    return _PACKAGE / folder if (_PACKAGE / folder).is_dir() else _PACKAGE.parent / folder


def load_object(path: Path, name: str) -> Any:
    require(path.is_file(), f"{path}: no such file")
    source = path.read_bytes()
    key = f"bertgpt_file_{fingerprint(bytes(path) + source)}"
    if key not in sys.modules:
        module = sys.modules[key] = types.ModuleType(key)  # Dataclasses look their module up there.
        module.__file__ = str(path)
        if path.parent not in map(built_in, ("configs", "experiments")) and str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # So that it can import the files beside it.
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[key]
            raise
    require(hasattr(sys.modules[key], name), f"{path} does not define {name}")
    return getattr(sys.modules[key], name)


def with_size(path: Path, name: str, size: str) -> Callable[[], Any]:
    """A file's `get_config` or `get_experiment`, ready to call. With no size: its own default, or else "tiny"."""
    function = load_object(path, name)
    parameters = list(inspect.signature(function).parameters.values())
    require(parameters or not size, f"{path}: {name} takes no size, and {size!r} was given")
    needs_size = parameters and parameters[0].default is inspect.Parameter.empty
    return functools.partial(function, size or "tiny") if size or needs_size else function


def git_state(folder: Path) -> tuple[str | None, bytes]:
    """The commit and uncommitted changes of the repository around `folder`, if there is one."""
    if shipped := os.environ.get("BERTGPT_LAUNCHED_FROM"):  # A launched host has no repository.
        return Path(shipped, "commit").read_text() or None, Path(shipped, "uncommitted.diff").read_bytes()

    def git(*arguments: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=30).stdout

    try:
        return git("rev-parse", "HEAD").decode().strip(), git("diff", "--no-ext-diff", "--no-color", "HEAD")
    except (OSError, subprocess.SubprocessError):
        return None, b""
