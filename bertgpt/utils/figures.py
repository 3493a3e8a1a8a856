"""What every plot shares: its style, and how it gets to a file. Matplotlib is imported only when one is drawn."""

import io
from pathlib import Path
from typing import Any

from bertgpt.utils import storage
from bertgpt.utils.errors import require

_STYLE: Any = {
    "text.parse_math": False,  # Names come from users, so a dollar sign in one must not start a formula.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}


def styled(for_print: bool = False) -> Any:
    """Returns a context in which figures take the shared style. In print, text has the size of a caption's."""
    import matplotlib

    return matplotlib.rc_context(_STYLE | {"font.size": 8, "figure.dpi": 300} if for_print else _STYLE)


def check(name: str) -> Path:
    """Returns the path that `--plot` names, once it is known that a figure can be saved there."""
    path = storage.to_path(name)
    require(
        path.suffix.lower() in (".pdf", ".png", ".svg") and not path.is_dir(),
        f"--plot must name a .pdf, .png or .svg file, not {name}",
    )
    storage.make_directory(path.parent, "choose another --plot")
    return path


def render(figure: Any, kind: str) -> bytes:
    """Returns the figure as the content of a "pdf", "png" or "svg" file."""
    content = io.BytesIO()
    with styled():
        figure.savefig(content, format=kind, dpi=max(110, figure.dpi))
    return content.getvalue()


def save(figure: Any, path: Path) -> None:
    kind = path.suffix.lower().removeprefix(".")
    storage.write_whole(path, render(figure, kind))
