"""Works out which columns of a table hold what: as asked, by their usual names, or else by their content."""

import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bertgpt.data import readers
from bertgpt.data.tables.delimited import is_number, plain_name
from bertgpt.data.tables.reading import Reading, Table, read
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, require

# In each list the first name wins outright. Of the others, a table may have only one.
TEXTS = "text sentence review content body tweet comment message document article utterance input question".split()
LABELS = "label labels gold_label class category sentiment target intent topic emotion is_duplicate quality y".split()
SCORES = "score label labels similarity relatedness_score rating target value y".split()
SOURCES = "source src source_text input_text input inputs prompt instruction article document dialogue".split()
SOURCES += ["question", "text", "sentence"]
TARGETS = "target tgt target_text output_text output targets completion response summary highlights".split()
TARGETS += ["answer", "answers.text", "label"]
WORDS = "tokens words token word form text sentence".split()
TAGS = "tags ner_tags ner tag labels label upos pos_tags".split()
PAIRS = [
    pair.split()
    for pair in (
        *("sentence1 sentence2", "premise hypothesis", "question1 question2", "text1 text2", "text_a text_b"),
        *("sentence_a sentence_b", "text text_pair", "1_string 2_string", "question sentence", "query passage"),
        *("query document", "query positive", "anchor positive", "question context", "question passage"),
    )
]
_ALL = {*TEXTS, *LABELS, *SCORES, *SOURCES, *TARGETS, *WORDS, *TAGS, *(name for pair in PAIRS for name in pair)}


@dataclass(frozen=True)
class Wanted:
    """Files, and what the user said about them."""

    files: Sequence[str]
    text: str | None = None
    label: str | None = None
    encoding: str | None = None
    tfds_dir: str | None = None
    count: int | None = None  # Of texts, if the model is known to take one or a pair.

    def open(self, by_word: bool = False, also: Sequence[str] = ()) -> "Columns":
        asked = [name for name in (*(self.text or "").split(","), self.label or "") if not name.isdecimal()]
        reading = Reading(self.encoding, self.tfds_dir, {*_ALL, *asked, *also} - {""}, by_word)
        return Columns(read(self.files, reading), self)


@dataclass(frozen=True)
class Columns:
    table: Table
    wanted: Wanted

    def named(self, name: str) -> str | None:
        """The column of that name, in any letter case, or of that number."""
        names = list(self.table.columns)
        found = [name] * (name in names) + [other for other in names if plain_name(other) == plain_name(name) != ""]
        found += names[int(name) - 1 : int(name)] if name.isdecimal() and int(name) else []
        return next(iter(found), None)

    def exactly(self, name: str) -> str:
        if (found := self.named(name.strip())) is None:
            raise UserError(f"{self.table.name} has no column {name!r}: it has {self.listing()}")
        return found

    def usual(self, names: Sequence[str], but: Sequence[str] = ()) -> list[str]:
        found = [column for column in map(self.named, names) if column is not None and column not in but]
        return found[:1] if found[:1] == [self.named(names[0])] else list(dict.fromkeys(found))

    def asked_texts(self) -> list[str]:
        text = self.wanted.text
        return [] if not text else list(map(self.exactly, [text] if text in self.table.columns else text.split(",")))

    def label(self, names: Sequence[str], guess: Callable[[], list[str]]) -> str:
        if self.wanted.label:
            return self.exactly(self.wanted.label)
        taken = self.asked_texts()
        return self.one(self.usual(names, taken) or [name for name in guess() if name not in taken], "label")

    def texts(self, but: Sequence[str], counts: Sequence[int] = (1, 2)) -> list[str]:
        """One column, or the two of a pair. `counts` are the numbers that will do."""
        if found := self.asked_texts():
            require(len(found) in counts, f"--text must name {' or '.join(map(str, counts))} column(s) for this task")
            return found
        pairs = ([self.named(name) for name in pair] for pair in PAIRS if 2 in counts)
        if pair := next((pair for pair in pairs if None not in pair and not set(pair) & set(but)), None):
            return list(map(str, pair))
        found = (1 in counts and self.usual(TEXTS, but)) or self.prose(but)
        # Under a header, two texts with unusual names may as well be a title and a body as a pair.
        if len(found) == 2 and 2 in counts and (1 not in counts or not self.table.named):
            return found
        return [self.one(found, "text") if 1 in counts else self.one([], "text", "COL,COL")]

    def one(self, found: Sequence[str], role: str, form: str = "COL") -> str:
        if len(found) != 1:
            doubt = f"{' or '.join(map(repr, found))} could be" if found else "cannot tell which column is"
            raise UserError(f"{self.table.name}: {doubt} the {role}; choose with --{role} {form} from {self.listing()}")
        return found[0]

    def listing(self) -> str:
        shown = [
            repr(name) if self.table.named else f"{name} ({str(cells[0])[:20]!r})"
            for name, cells in list(self.table.columns.items())[:30]
        ]
        return ", ".join(shown)

    def prose(self, but: Sequence[str] = ()) -> list[str]:
        """The column with the longest texts, and any others that are mostly of several words."""
        texts = {name: cells for name, cells in self._filled().items() if name not in but}
        texts = {name: cells for name, cells in texts.items() if not all(map(is_number, cells))}
        longest = max(texts, key=lambda name: sum(map(len, texts[name])), default=None)
        return [
            name for name, cells in texts.items() if name == longest or 2 * sum(" " in c for c in cells) > len(cells)
        ]

    def classes(self) -> list[str]:
        """The columns whose values repeat. If some of those are numbers, only they."""
        filled = self._filled()
        longest = max(filled, key=lambda name: sum(map(len, filled[name])), default=None)
        found = [
            name for name, cells in filled.items() if name != longest and 1 < len(set(cells)) <= max(2, len(cells) / 2)
        ]
        return [name for name in found if all(map(is_number, filled[name]))] or found

    def numbers(self) -> list[str]:
        """Without those that only count the rows."""
        numeric = {name: cells for name, cells in self._filled().items() if all(map(is_number, cells))}
        return [name for name, cells in numeric.items() if not _counts_up(cells)]

    def _filled(self) -> dict[str, list[str]]:
        """A sample from all over each column that is mostly filled in."""
        every = len(self.table.places) // 2000 | 1
        found = {
            n: [str(c).strip() for c in cells[::every] if not is_blank(c)] for n, cells in self.table.columns.items()
        }
        return {name: cells for name, cells in found.items() if 2 * len(cells) > len(self.table.places[::every])}

    def rows(
        self, roles: Mapping[str, Sequence[str]], may_be_blank: Sequence[str] = ()
    ) -> Iterator[tuple[str, list[Any]]]:
        """Each row's place, and its cells in these columns. It prints the choice, and how many rows it dropped."""
        table, names = self.table, [name for names in roles.values() for name in names]
        kept, dropped = [], []
        for where, *cells in zip(table.places, *(table.columns[name] for name in names), strict=True):
            blank = [
                name for name, cell in zip(names, cells, strict=True) if name not in may_be_blank and is_blank(cell)
            ]
            dropped += [f"{where} has no {blank[0]!r}"] if blank else []
            kept += [] if blank else [(where, cells)]
        choice = "; ".join(f"{role}: column {', '.join(map(repr, names))}" for role, names in roles.items() if names)
        console.say(f"{table.name}: {len(kept):,} rows{'' if table.named else ', no header'}; {choice}.")
        if dropped:
            console.warn(f"dropped {len(dropped):,} of {len(table.places):,} rows for a blank cell ({dropped[0]})")
        require(kept, f"{table.name} has no row with all of {', '.join(map(repr, names))} filled in")
        return iter(kept)


def _counts_up(cells: list[str]) -> bool:
    values = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 20]
    return len(values) == len(cells) > 2 and values == sorted(set(values))


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str | bytes):
        return not cell.strip()
    return cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any, where: str) -> str:
    """A list, such as a text's sentences, is joined by spaces."""
    if isinstance(cell, list) and not any(isinstance(item, list) for item in cell):
        return " ".join(as_text(item, where).strip() for item in cell)
    if not isinstance(cell, str | bytes | numbers.Number | None):
        raise UserError(f"{where}: a cell holds {type(cell).__name__}, not text")
    return readers.as_text(str(cell) if isinstance(cell, numbers.Number) else cell, "text", where)


def as_list(cell: Any) -> list[Any]:
    return [] if is_blank(cell) else cell if isinstance(cell, list) else [cell]


def as_label(cell: Any, where: str) -> str:
    """The same for 1, "1" and a spreadsheet's 1.0, for any spelling of a Boolean, and however accents are encoded."""
    require(not isinstance(cell, list | dict), f"{where}: a label must be one value, not a {type(cell).__name__}")
    label = re.sub(r"^(-?\d+)[.,]0*$", r"\1", unicodedata.normalize("NFC", as_text(cell, where).strip()))
    return label.lower() if label.lower() in ("true", "false") else label


def as_numbers(cells: Sequence[tuple[str, Any]]) -> list[float]:
    """A column's numbers, from its (place, cell) pairs. A comma is a decimal one, unless it may group thousands."""
    texts = [(where, re.sub(r"\s", "", str(cell)).replace("\u2212", "-")) for where, cell in cells]
    grouped = r"[-+]?[1-9]\d{0,2}(%s\d{3})+"
    commas = [(where, text) for where, text in texts if "," in text]
    decimal_comma = any(not re.fullmatch(grouped % "," + r"(\.\d+)?", text) for _, text in commas)
    if commas and not decimal_comma and not any("." in text or text.count(",") > 1 for _, text in texts):
        where, text = commas[0]
        raise UserError(f"{where}: the comma in {text} could be a decimal one or group thousands; write it without")
    values = []
    for where, text in texts:
        separator = "." if decimal_comma else ","
        plain = text.replace(separator, "") if re.match(grouped % re.escape(separator) + r"(\D|$)", text) else text
        value = float(plain.replace(",", ".")) if is_number(plain) else math.nan
        require(abs(value) < 1e30, f"{where}: {text[:40]!r} is not a number")
        values.append(value)
    return values
