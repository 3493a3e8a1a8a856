"""Reads the descriptions of a dataclass's fields from its source.

A field's description is the docstring on the line under it, or else its trailing comment.
"""

import ast
import inspect
import io
import itertools
import re
import tokenize

_TOOL_DIRECTIVE = re.compile(r"#\s*(noqa\b|type:\s*ignore\b)[^#]*")


def descriptions(kind: type) -> dict[str, str]:
    """The description of each field that has one, as one line. A subclass inherits those that it does not replace."""
    by_field: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        by_field |= _declared_in(base)
    return by_field


def _declared_in(kind: type) -> dict[str, str]:
    try:
        source = inspect.getsource(kind)
    except (OSError, TypeError):  # A built-in class, or one that was made at run time, has no source.
        return {}
    if source[0].isspace():  # A nested class is indented, which only parses inside a block.
        source = f"if True:\n{source}"
    definition = next(node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef))
    comments = _comments_by_line(source)

    by_field = {}
    for statement, following in itertools.zip_longest(definition.body, definition.body[1:]):
        if not (isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)):
            continue
        description = _docstring(following) or _trailing_comment(statement, comments)
        if description.strip():
            by_field[statement.target.id] = " ".join(description.split())
    return by_field


def _comments_by_line(source: str) -> dict[int, str]:
    comments = {}
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            line, _ = token.start
            comments[line] = _TOOL_DIRECTIVE.sub("", token.string).removeprefix("#")
    return comments


def _docstring(statement: ast.stmt | None) -> str:
    match statement:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return text
    return ""


def _trailing_comment(statement: ast.stmt, comments: dict[int, str]) -> str:
    """A formatter may have wrapped the field, which leaves its comment on any of its lines."""
    last_line = statement.end_lineno or statement.lineno
    return " ".join(comments.get(line, "") for line in range(statement.lineno, last_line + 1))
