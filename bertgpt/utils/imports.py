"""What a Python file imports, read from its source without running it."""

import ast
import functools
from collections.abc import Sequence
from pathlib import Path


def syntax_nodes(path: Path) -> list[ast.AST]:
    return _parse(path.read_bytes()) if path.suffix == ".py" else []


@functools.lru_cache(maxsize=256)
def _parse(source: bytes) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Then nothing imports it.
        return []


def imported_modules(path: Path) -> list[str]:
    """The top-level names of a file's absolute imports, other than bertgpt."""
    names = []
    for node in syntax_nodes(path):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return sorted({name.split(".")[0] for name in names} - {"bertgpt"})


def module_files(module: str, folders: Sequence[Path]) -> list[Path]:
    """The module's file, or all the Python files of the package of that name."""
    files: list[Path] = []
    for folder in folders:
        files += folder.glob(f"{module}.py")
        files += sorted((folder / module).rglob("*.py"))
    return files


def local_modules(path: Path) -> dict[str, list[Path]]:
    """The modules beside a file that it imports, directly or through each other, with the files of each."""
    modules: dict[str, list[Path]] = {}
    unread = [path]
    while unread:
        for name in imported_modules(unread.pop()):
            if name not in modules:
                modules[name] = module_files(name, [path.parent])
                unread += modules[name]
    return {name: files for name, files in modules.items() if files}
