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
_GIT_TIMEOUT_SECONDS = 30


def built_in(folder: str) -> Path:
    """Returns where `configs` or `experiments` is: inside the package in a wheel, and beside it in a checkout."""
    in_wheel = _PACKAGE / folder
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parent / folder


def load_object(path: Path, name: str) -> Any:
    """Returns what a Python file defines as `name`. The file is run again only if it has changed."""
    require(path.is_file(), f"{path}: no such file")
    source = path.read_bytes()
    module_name = f"bertgpt_file_{fingerprint(bytes(path) + source)}"
    if module_name not in sys.modules:
        _run_as_module(path, source, module_name)
    module = sys.modules[module_name]
    require(hasattr(module, name), f"{path} does not define {name}")
    return getattr(module, name)


def _run_as_module(path: Path, source: bytes, module_name: str) -> None:
    is_built_in = path.parent in (built_in("configs"), built_in("experiments"))
    if not is_built_in and str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that it can import the files beside it.
    module = types.ModuleType(module_name)
    module.__file__ = str(path)
    sys.modules[module_name] = module  # Dataclasses look their module up there.
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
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
