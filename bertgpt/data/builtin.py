"""The `builtin` source: the documentation in Python's standard library, read without importing it."""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "lib2to3", "pydoc_data"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def documents() -> Iterator[str]:
    """One document for each topic of the language reference and each module. Repeated paragraphs are dropped."""
    seen: set[str] = set()
    for text in _texts():
        paragraphs = [paragraph for paragraph in dict.fromkeys(_prose(text)) if paragraph not in seen]
        seen.update(paragraphs)
        if paragraphs:
            yield "\n".join(paragraphs)


def _texts() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from topics.values()
    root = Path(sysconfig.get_path("stdlib"))
    for directory in sorted({root, *root.glob("*/"), *root.glob("*/*/")}):
        parts = directory.relative_to(root).parts
        if not _SKIPPED.intersection(parts) and all(map(str.isidentifier, parts)):
            yield from map(_docstrings, sorted(directory.glob("*.py")))


def _docstrings(path: Path) -> str:
    def walk(node: ast.AST) -> Iterator[str]:
        if isinstance(node, _DOCUMENTED):
            yield ast.get_docstring(node) or ""
            for child in node.body:
                yield from walk(child)

    try:
        with warnings.catch_warnings(action="ignore"):
            return "\n\n".join(walk(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return ""


def _prose(text: str) -> Iterator[str]:
    """Paragraphs on one line each, without code, tables and headings."""
    for block in re.split(r"\n\s*\n", text):
        paragraph = " ".join(block.split())
        words = re.findall(r"[A-Za-z]+", paragraph)
        if len(words) >= 4 and ">>>" not in paragraph and sum(map(len, words)) > 0.72 * len(paragraph):
            yield paragraph
