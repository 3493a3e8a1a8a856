"""What a Python file imports, read from its source, and an importer that gives it the very modules beside it."""

import ast
import functools
import importlib.abc
import site
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any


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
                files = module_files(name, [path.parent])
                modules[name] = [] if files and _is_installed(name) else files
                unread += modules[name]
    return {name: files for name, files in modules.items() if files}


def _is_installed(module: str) -> bool:
    """An installed module wins over a file of the same name."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return module in sys.stdlib_module_names or PathFinder.find_spec(module, folders) is not None


class _SourceLoader(SourceFileLoader):
    """Neither reads nor writes bytecode, which need not match the source that was hashed."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _LocalImporter(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._folders: dict[str, Path] = {}
        self._versions: dict[str, dict[Path, bytes]] = {}

    def serve(self, path: Path) -> None:
        """Makes a file's imports give the modules beside it as they are now.

        Python would give a module of that name in the current folder, or one that it imported before an edit.
        """
        modules = local_modules(path)
        versions = {name: {file: file.read_bytes() for file in files} for name, files in modules.items()}
        if all(self._versions.get(name) == version for name, version in versions.items()):
            return
        for name in list(sys.modules):
            if name.partition(".")[0] in modules:
                del sys.modules[name]
        self._folders |= dict.fromkeys(modules, path.parent)
        self._versions |= versions
        importlib.invalidate_caches()
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        folder = self._folders.get(name.partition(".")[0])
        if folder is None:
            return None
        spec = PathFinder.find_spec(name, path or [str(folder)])
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SourceLoader(name, spec.origin)
        return spec


LOCAL_IMPORTER = _LocalImporter()
