"""Works out which columns of a table hold what: as asked, by their usual names, or else by their content."""

import contextlib
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

from bertgpt.data import readers
from bertgpt.data.tables import missing
from bertgpt.data.tables.delimited import plain_name
from bertgpt.data.tables.numbers import is_any_number, is_number
from bertgpt.data.tables.reading import Reading, Table, read
from bertgpt.utils import console, editions
from bertgpt.utils.errors import UserError, require

# The usual names of each role's column. The first name in a list wins outright. Of the others, a table may have one.
TEXTS = "text sentence review content body tweet comment message document article utterance input question".split()
LABELS = "label labels gold_label class category sentiment target intent topic emotion is_duplicate quality y".split()
SCORES = "score label labels similarity relatedness_score rating target value y".split()
SOURCES = (
    "source src source_text input_text input inputs prompt instruction article document dialogue question text sentence"
).split()
TARGETS = (
    "target tgt target_text output_text output targets completion response summary highlights answer answers.text label"
).split()
WORDS = "tokens words token word form text sentence".split()
TAGS = "tags ner_tags ner tag labels label upos pos_tags".split()
PAIRS = [
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question1", "question2"],
    ["text1", "text2"],
    ["text_a", "text_b"],
    ["sentence_a", "sentence_b"],
    ["text", "text_pair"],
    ["1_string", "2_string"],
    ["question", "sentence"],
    ["query", "passage"],
    ["query", "document"],
    ["query", "positive"],
    ["anchor", "positive"],
    ["question", "context"],
    ["question", "passage"],
]
_USUAL_NAMES = set(itertools.chain(TEXTS, LABELS, SCORES, SOURCES, TARGETS, WORDS, TAGS, *PAIRS))

_SAMPLE_ROWS = 2000  # About this many are looked at to judge a column by its content.
_LISTED_COLUMNS = 30  # In a message.


@dataclass(frozen=True)
class Wanted:
    """Labelled files, and what the user said about them."""

    files: Sequence[str]
    text: str | None = None
    label: str | None = None
    encoding: str | None = None
    tfds_dir: str | None = None
    count: int | None = None  # The texts in an example, if the model is known to take one or a pair.
    no_label: str | None = None  # The values that mean no label, between commas. None stands for the usual ones.
    classes: Collection[str] = ()  # The model's, or the training data's, if they are known.
    edition: int = editions.CURRENT

    @property
    def asked_markers(self) -> set[str]:
        return {as_label(value, "--no-label") for value in (self.no_label or "").split(",")} - {""}

    def markers(self, labels: Collection[str], classes: Collection[str] = ()) -> set[str]:
        """Those of a file's distinct labels that mean that a row has none."""
        if self.no_label is not None:
            return self.asked_markers
        known = classes or self.classes
        if self.edition > editions.FIRST:
            return missing.among_classes(labels, known, self.files[0])
        with contextlib.suppress(UserError):
            if missing.among_classes(labels, known, self.files[0]):
                editions.keeps_fault(self.edition, "took a label such as -1 or NA, which means none, for a class")
        return set()

    def open(self, by_word: bool = False, also: Sequence[str] = ()) -> "Columns":
        """Reads the files. `by_word` reads text files as CoNLL, and `also` has more names that mark a header."""
        asked = [*(self.text or "").split(","), self.label or ""]
        asked_names = [name for name in asked if not name.isdecimal()]
        header_names = {*_USUAL_NAMES, *asked_names, *also} - {""}
        reading = Reading(self.encoding, self.tfds_dir, header_names, by_word, self.edition)
        return Columns(read(self.files, reading), self)


@dataclass(frozen=True)
class Columns:
    """A table, and the ways to choose its columns. An argument `but` lists columns that are taken already."""

    table: Table
    wanted: Wanted

    def named(self, name: str) -> str | None:
        """The column of that name, in any letter case, or of that number, counting from 1."""
        names = list(self.table.columns)
        if name in names:
            return name
        if plain := plain_name(name):
            for other in names:
                if plain_name(other) == plain:
                    return other
        if name.isdecimal() and 1 <= int(name) <= len(names):
            return names[int(name) - 1]
        return None

    def exactly(self, name: str) -> str:
        """Like `named`, but a missing column is refused."""
        column = self.named(name.strip())
        if column is None:
            raise UserError(f"{self.table.name} has no column {name!r}: it has {self.listing()}")
        return column

    def usual(self, names: Sequence[str], but: Sequence[str] = ()) -> list[str]:
        """The column with the first of the names, or else all the columns that have one of the others."""
        matches = [column for column in map(self.named, names) if column is not None and column not in but]
        if matches and matches[0] == self.named(names[0]):
            return [matches[0]]
        return list(dict.fromkeys(matches))

    def asked_texts(self) -> list[str]:
        """The columns that `--text` names."""
        asked = self.wanted.text
        if not asked:
            return []
        names = [asked] if asked in self.table.columns else asked.split(",")
        return [self.exactly(name) for name in names]

    def label(self, names: Sequence[str], guess: Callable[[], list[str]]) -> str:
        """The label's column: as asked, or by one of its usual `names`, or else the one that `guess` returns."""
        if self.wanted.label:
            return self.exactly(self.wanted.label)
        taken = self.asked_texts()
        candidates = self.usual(names, taken)
        if not candidates:
            candidates = [name for name in guess() if name not in taken]
        return self.one(candidates, "label")

    def texts(self, but: Sequence[str], counts: Sequence[int] = (1, 2)) -> list[str]:
        """The text's column, or the two of a pair. `counts` are the numbers of columns that the task accepts."""
        if asked := self.asked_texts():
            require(len(asked) in counts, f"--text must name {' or '.join(map(str, counts))} column(s) for this task")
            return asked
        accepts_one = 1 in counts
        accepts_pair = 2 in counts
        pair = self._usual_pair(but) if accepts_pair else None
        if pair:
            return pair
        candidates = self.usual(TEXTS, but) if accepts_one else []
        if not candidates:
            candidates = self.prose(but)
        # Under a header, two texts with unusual names may as well be a title and a body as a pair.
        is_ambiguous = accepts_one and self.table.named
        if len(candidates) == 2 and accepts_pair and not is_ambiguous:
            return candidates
        if accepts_one:
            return [self.one(candidates, "text")]
        return [self.one([], "text", "COL,COL")]

    def _usual_pair(self, but: Sequence[str]) -> list[str] | None:
        for names in PAIRS:
            pair = [column for column in map(self.named, names) if column is not None and column not in but]
            if len(pair) == 2:
                return pair
        return None

    def one(self, found: Sequence[str], role: str, form: str = "COL") -> str:
        """The only column in `found`. With none or several, the user is asked to choose with `--ROLE FORM`."""
        if len(found) == 1:
            return found[0]
        doubt = f"{' or '.join(map(repr, found))} could be" if found else "cannot tell which column is"
        raise UserError(f"{self.table.name}: {doubt} the {role}; choose with --{role} {form} from {self.listing()}")

    def listing(self) -> str:
        """The columns, for a message. Without a header, each is shown with the start of its first cell."""
        shown = list(self.table.columns.items())[:_LISTED_COLUMNS]
        if self.table.named:
            return ", ".join(repr(name) for name, _ in shown)
        return ", ".join(f"{name} ({str(cells[0])[:20]!r})" for name, cells in shown)

    def prose(self, but: Sequence[str] = ()) -> list[str]:
        """The column with the longest texts, and any others that are mostly of several words."""
        samples = {name: cells for name, cells in self._samples().items() if name not in but and not _is_numeric(cells)}
        longest = _longest_column(samples)
        return [name for name, cells in samples.items() if name == longest or _is_mostly_phrases(cells)]

    def varied_texts(self) -> list[str]:
        """The columns that hold neither numbers nor classes."""
        return [name for name, cells in self._samples().items() if not _is_numeric(cells) and not _repeats(cells)]

    def classes(self) -> list[str]:
        """The columns whose values repeat. If some of those are numeric, only the numeric ones."""
        samples = self._samples()
        longest = _longest_column(samples)
        repeating = [name for name, cells in samples.items() if name != longest and _repeats(cells)]
        numeric = [name for name in repeating if _is_numeric(samples[name])]
        return numeric or repeating

    def numbers(self) -> list[str]:
        """The numeric columns, without those that only count the rows."""
        return [name for name, cells in self._samples().items() if _is_numeric(cells) and not _counts_up(cells)]

    def _samples(self) -> dict[str, list[str]]:
        """For each column that is mostly filled in, filled cells from all over it."""
        # The stride is odd, or it could see only one of two labels that alternate.
        stride = (len(self.table.places) // _SAMPLE_ROWS) | 1
        samples = {}
        for name, column in self.table.columns.items():
            sampled = column[::stride]
            filled = [str(cell).strip() for cell in sampled if not is_blank(cell)]
            if 2 * len(filled) > len(sampled):
                samples[name] = filled
        return samples

    def no_class(self, name: str, classes: Collection[str] = ()) -> dict[str, set[str]]:
        """For `rows`: the values of a column of classes that mean that a row has none."""
        return {name: self.wanted.markers(self._distinct(name), classes)}

    def no_number(self, *names: str) -> dict[str, set[str]]:
        """For `rows`: the values of these columns of numbers that mean that a row has none."""
        return {name: missing.among_numbers(self._distinct(name)) | self.wanted.asked_markers for name in names}

    def _distinct(self, name: str) -> set[str]:
        cells = {cell for cell in self.table.columns[name] if isinstance(cell, str | Number)}
        return {as_label(cell, name) for cell in cells if not is_blank(cell) and not missing.is_spreadsheet_error(cell)}

    def rows(
        self,
        roles: Mapping[str, Sequence[str]],
        may_be_blank: Sequence[str] = (),
        markers: Mapping[str, Collection[str]] | None = None,
    ) -> Iterator[tuple[str, list[Any]]]:
        """Each row's place, and its cells in these columns. It prints the choice, and how many rows it dropped.

        It drops those with a blank cell, a spreadsheet's error, or one of that column's `markers`.
        """
        table = self.table
        names = list(itertools.chain.from_iterable(roles.values()))
        lacking: dict[int, str] = {}  # For each row to drop, what it has.
        for name in names:
            if name not in may_be_blank:
                lacking = self._lacking(name, (markers or {}).get(name, ())) | lacking
        all_rows = enumerate(zip(table.places, *(table.columns[name] for name in names), strict=True))
        kept = [(where, cells) for index, (where, *cells) in all_rows if index not in lacking]

        choices = [f"{role}: column {', '.join(map(repr, chosen))}" for role, chosen in roles.items() if chosen]
        header_note = "" if table.named else ", no header"
        console.say(f"{table.name}: {len(kept):,} rows{header_note}; {'; '.join(choices)}.")
        if lacking:
            first = min(lacking)
            counts = f"{len(lacking):,} of {len(table.places):,} rows"
            example = f"{table.places[first]} has {lacking[first]}"
            require(kept, f"{table.name} has no row with all of {', '.join(map(repr, names))} filled in ({example})")
            console.warn(f"dropped {counts} for a blank cell or a missing value ({example})")
        return iter(kept)

    def _lacking(self, name: str, markers: Collection[str]) -> dict[int, str]:
        lacking = {}
        for index, cell in enumerate(self.table.columns[name]):
            if is_blank(cell):
                lacking[index] = f"no {name!r}"
            elif missing.is_spreadsheet_error(cell):
                if not editions.keeps_fault(self.wanted.edition, "took a spreadsheet's error, such as #N/A, for data"):
                    lacking[index] = f"{cell!r} in {name!r}"
            elif markers and isinstance(cell, str | Number) and as_label(cell, name) in markers:
                lacking[index] = f"{cell!r} in {name!r}"
        return lacking


def _longest_column(samples: dict[str, list[str]]) -> str | None:
    return max(samples, key=lambda name: sum(map(len, samples[name])), default=None)


def _is_numeric(cells: list[str]) -> bool:
    figures = [cell for cell in cells if not missing.is_spreadsheet_error(cell) and not missing.among_numbers([cell])]
    return bool(figures) and all(is_number(cell) or is_any_number(cell) for cell in figures)


def _is_mostly_phrases(cells: list[str]) -> bool:
    return 2 * sum(" " in cell for cell in cells) > len(cells)


def _repeats(cells: list[str]) -> bool:
    """Whether there are several values, but at most two or half as many as cells."""
    return 1 < len(set(cells)) <= max(2, len(cells) / 2)


def _counts_up(cells: list[str]) -> bool:
    """Whether the cells are rising integers, as row numbers are."""
    values = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 20]
    return len(cells) > 2 and len(values) == len(cells) and values == sorted(set(values))


def is_blank(cell: Any) -> bool:
    """Whether the cell is whitespace, null, an empty list or NaN."""
    if isinstance(cell, str | bytes):
        return not cell.strip()
    return cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any, where: str) -> str:
    """A cell as a string. A list, such as a text's sentences, is joined by spaces."""
    if isinstance(cell, list) and not any(isinstance(item, list) for item in cell):
        return " ".join(as_text(item, where).strip() for item in cell)
    if isinstance(cell, Number):
        cell = str(cell)
    if not isinstance(cell, str | bytes | None):
        raise UserError(f"{where}: a cell holds {type(cell).__name__}, not text")
    return readers.as_text(cell, "text", where)


def as_list(cell: Any) -> list[Any]:
    """A cell's values: none if it is blank, and one if it is not a list."""
    if is_blank(cell):
        return []
    return cell if isinstance(cell, list) else [cell]


def as_label(cell: Any, where: str) -> str:
    """A cell as a class's name.

    It is the same for 1, "1" and a spreadsheet's 1.0, for any spelling of a Boolean, and however accents are encoded.
    """
    if isinstance(cell, list | dict):
        advice = "for several labels in a row, use --task multilabel"
        raise UserError(f"{where}: a label must be one value, not a {type(cell).__name__}; {advice}")
    label = unicodedata.normalize("NFC", as_text(cell, where).strip())
    label = re.sub(r"^(-?\d+)[.,]0*$", r"\1", label)
    return label.lower() if label.lower() in ("true", "false") else label
