"""What every plot shares: its style, and how it gets to a file. Matplotlib is imported only when one is drawn."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

from bertgpt.utils import console, storage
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
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        _add_fonts(figure, kind)
        figure.savefig(content, format=kind, dpi=max(110, figure.dpi))
    return content.getvalue()


def _add_fonts(figure: Any, kind: str) -> None:
    """Lets the figure's texts fall back on any installed font that has the characters which the usual one lacks."""
    from matplotlib import font_manager
    from matplotlib.text import Text

    def lacked_by(font_file: str, characters: set[str]) -> set[str]:
        font = font_manager.get_font(font_file)
        return {character for character in characters if not font.get_char_index(ord(character))}

    for axes in figure.axes:  # A tick's label is filled in only when it is asked for.
        axes.get_xticklabels()
        axes.get_yticklabels()
    texts = figure.findobj(Text)
    characters = {character for text in texts for character in text.get_text() if not character.isascii()}
    lacking = lacked_by(font_manager.findfont(font_manager.FontProperties()), characters) if characters else set()
    families = []
    for entry in font_manager.fontManager.ttflist if lacking else ():
        if entry.style == "normal" and not entry.name.startswith("Last Resort") and os.path.exists(entry.fname):
            still_lacking = lacked_by(entry.fname, lacking)
            if still_lacking != lacking:
                families.append(entry.name)
                lacking = still_lacking
    for text in texts if families else ():
        text.set_fontfamily([*text.get_fontfamily(), *families])
    if lacking and kind != "svg":  # An SVG file keeps its text, for its viewer's fonts.
        advice = "install one such as Noto Sans and delete Matplotlib's font cache, or plot to a .svg file"
        console.say_once(f"warning: no font has {console.visible(min(lacking))}, so the plot shows a box: {advice}")


def save(figure: Any, path: Path) -> None:
    kind = path.suffix.lower().removeprefix(".")
    storage.write_whole(path, render(figure, kind))
