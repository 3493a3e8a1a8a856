"""The ways in which files say that a row has no label."""

import re
from collections.abc import Collection

from bertgpt.data.tables import numbers
from bertgpt.utils import console
from bertgpt.utils.errors import UserError

# What a formula that failed leaves in a cell, in several languages and in LibreOffice, or a column too narrow.
_SPREADSHEET_ERROR = re.compile(
    r"#(N/A|NV|N/D|DIV/0!|(VALUE|WERT|VALEUR|REF|BEZUG|NUM|ZAHL|NOMBRE|NULL|NUL|SPILL|CALC|ERROR)!|(NAME|NOM)\?"
    r"|¡(DIV/0|VALOR|REF|NUM|NULO)!|¿NOMBRE\?"
    r"|N/B|(WAARDE|VERW|GETAL|DEEL/0|DELING\.DOOR\.0|VALORE|VALOR|RIF|ЗНАЧ|ДЕЛ/0|ССЫЛКА|ЧИСЛО)!|(NAAM|NOME|ИМЯ)\?|Н/Д"  # noqa: RUF001
    r"|#{4,})|Err:\d{3}"
)
# As R, pandas, SQL and SNLI write a missing value.
_MARKERS = ("NA", "N/A", "n/a", "NaN", "nan", "NAN", "NaT", "<NA>", "NULL", "null", "\\N", "-")
_MARKERS_AMONG_NUMBERS = ("None", "none", "na", "?", ".", "--")  # Among words, these are often classes.
_NO_GOLD = "-1"  # In `datasets` and TFDS.
_IGNORED_INDEX = "-100"  # In PyTorch.
_ADVICE = "--no-label lists the values that mean no label (in a config, data.no_label), and may be empty"


def is_spreadsheet_error(cell: object) -> bool:
    return isinstance(cell, str) and cell.startswith(("#", "Err:")) and bool(_SPREADSHEET_ERROR.fullmatch(cell.strip()))


def among_numbers(values: Collection[str]) -> set[str]:
    """Those of a numeric column's values that stand for no number."""
    return set(values) & {*_MARKERS, *_MARKERS_AMONG_NUMBERS}


def among_classes(labels: Collection[str], known: Collection[str], file: str) -> set[str]:
    """Those of a column's distinct labels that are no class. `known` are a model's classes, or the training data's."""
    candidates = among_numbers(labels) | ({_NO_GOLD} & set(labels))
    classes = set(labels) - candidates
    if _IGNORED_INDEX in classes and all(len(label) <= 2 for label in classes - {_IGNORED_INDEX}):
        classes.remove(_IGNORED_INDEX)
        candidates.add(_IGNORED_INDEX)
    are_numbers = all(numbers.is_number(label) or label in ("true", "false") for label in classes)
    if not are_numbers:
        candidates -= set(_MARKERS_AMONG_NUMBERS)
    if known:
        return candidates - set(known)

    if _NO_GOLD in candidates and classes and are_numbers and _is_minus_one_a_class(classes, file):
        candidates.remove(_NO_GOLD)
    if "+" in classes:
        candidates.discard("-")
    for marker in sorted(candidates):  # As NA is among EU and AS.
        alike = sum(_shape(label) == _shape(marker) for label in classes)
        if marker.isalpha() and 2 * alike > len(classes):
            raise UserError(f"{file}: the label {marker!r} could be a class, or mean that a row has none. {_ADVICE}")
    _warn_of_odd_numbers(set(labels) - candidates, file)
    return candidates


def _warn_of_odd_numbers(classes: set[str], file: str) -> None:
    """As when a spreadsheet has shown -1 as (1), or 2 as 2E+00."""
    odd = {label for label in classes if not re.fullmatch(r"-?[0-9]+", label)}
    if odd and 2 * len(odd) < len(classes):
        console.say_once(f"warning: {file}: most labels are integers, and {min(odd)!r} is taken for another class")


def _is_minus_one_a_class(others: set[str], file: str) -> bool:
    if not all(map(str.isdecimal, others)):  # A scale such as -2 to 2.
        return True
    if "0" in others and others <= {"0", "1"}:
        console.say_once(f"{file}: taking -1 for a class, as in a scale of -1, 0 and 1. Otherwise, pass --no-label=-1.")
    return others <= {"0", "1"}


def _shape(label: str) -> list[tuple[bool, bool]]:
    return [(character.isupper(), character.islower()) for character in label]
