"""The `builtin` source: the documentation in Python's standard library, read without importing it."""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "lib2to3", "pydoc_data"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)

# What a paragraph needs to count as prose.
_FEWEST_WORDS = 4
_LEAST_SHARE_OF_LETTERS = 0.72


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
        packages = directory.relative_to(root).parts
        if _SKIPPED.isdisjoint(packages) and all(map(str.isidentifier, packages)):
            yield from map(_module_text, sorted(directory.glob("*.py")))


def _module_text(path: Path) -> str:
    """All of a module's docstrings, or nothing if it cannot be parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return "\n\n".join(_docstrings(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return ""


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DOCUMENTED):
        yield ast.get_docstring(node) or ""
        for child in node.body:
            yield from _docstrings(child)


def _prose(text: str) -> Iterator[str]:
    """The text's paragraphs, on one line each, without code, tables and headings."""
    for block in re.split(r"\n\s*\n", text):
        paragraph = " ".join(block.split())
        words = re.findall(r"[A-Za-z]+", paragraph)
        is_mostly_letters = sum(map(len, words)) > _LEAST_SHARE_OF_LETTERS * len(paragraph)
        if len(words) >= _FEWEST_WORDS and is_mostly_letters and ">>>" not in paragraph:
            yield paragraph
