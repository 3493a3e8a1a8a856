"""The well-known benchmarks. Each is recognised by its columns, and prompted as lm-evaluation-harness prompts it."""

import re
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bertgpt.data.tables import columns
from bertgpt.data.tables.columns import Columns
from bertgpt.data.tables.delimited import plain_name

GAP = re.compile(r"(?<!\w)_(?!\w)")  # WinoGrande's.
PASSAGE_COLUMNS = ("context", "passage", "article")
_MMLU_FILE = re.compile(r"(?P<subject>[a-z_]+)_(dev|val|test)\.csv")
_MMLU_WIDTH = 6


class Posed(NamedTuple):
    """How one row is put to the model."""

    prompt: str
    choices: Sequence[str]
    after: str | None = None
    """What follows the choice, if it fills a gap."""
    heading: str = ""
    """It stands once, before any solved examples."""
    space: str = " "
    """Between the prompt and a choice that fills no gap."""
    scores_rest: bool = False


class Row(NamedTuple):
    texts: list[str]
    choices: list[str]
    where: str


class Benchmark(NamedTuple):
    name: str
    texts: Sequence[str]
    choices: Sequence[str]
    """One column of lists, or a column for each choice. With none, the choices are no and yes."""
    answer: str
    pose: Callable[[Row], Posed]
    first_number: int = 0


def _question(row: Row) -> Posed:
    return Posed(f"Question: {row.texts[0]}\nAnswer:", row.choices)


def _continuation(row: Row) -> Posed:
    return Posed(row.texts[0], row.choices)


def _lettered(question: str, choices: Sequence[str]) -> Posed:
    letters = string.ascii_uppercase[: len(choices)]
    listing = "".join(f"\n{letter}. {choice}" for letter, choice in zip(letters, choices, strict=False))
    return Posed(f"{question}{listing}\nAnswer:", list(letters))


def _mmlu(row: Row) -> Posed:
    """The makers' files have their subject only in their name."""
    question, *subjects = row.texts
    file, _, _line = row.where.rpartition(",")
    if named := _MMLU_FILE.match(file.rpartition("/")[2]):
        subjects.append(named["subject"])
    posed = _lettered(question.strip(), row.choices)
    if not subjects or not subjects[0]:
        return posed
    subject = subjects[0].replace("_", " ")
    return posed._replace(heading=f"The following are multiple choice questions (with answers) about {subject}.\n\n")


def _commonsense_qa(row: Row) -> Posed:
    return _lettered(f"Question: {row.texts[0].strip()}", row.choices)


def _hellaswag(row: Row) -> Posed:
    activity, sentences, last_words = row.texts
    prompt = _without_markup(f"{activity}: {sentences} {last_words.capitalize()}")
    return Posed(prompt, [_without_markup(ending) for ending in row.choices])


def _without_markup(text: str) -> str:
    """HellaSwag's texts from wikiHow have marks such as [title] and [step]."""
    with_stops = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[.*?\]", "", with_stops).replace("  ", " ")


def with_gap(row: Row) -> Posed:
    sentence = row.texts[0]
    gap = GAP.search(sentence) or re.search("_", sentence)
    if not gap:
        return _continuation(row)
    rest = sentence[gap.end() :]
    return Posed(sentence[: gap.start()], row.choices, after=rest, scores_rest=bool(rest.strip()))


def _copa(row: Row) -> Posed:
    """The premise and a choice make one sentence."""
    premise, relation = row.texts
    connective = "because" if relation == "cause" else "therefore"
    return Posed(f"{premise.rstrip('. ')} {connective}", [choice[:1].lower() + choice[1:] for choice in row.choices])


def _social_iqa(row: Row) -> Posed:
    context, question = row.texts
    return Posed(f"Q: {context} {question}\nA:", row.choices)


def _boolq(row: Row) -> Posed:
    passage, question = row.texts
    return Posed(f"{passage}\nQuestion: {question}?\nAnswer:", row.choices)


# The first whose columns a table has is the one. Some are listed twice: as the hub has them, and as their makers do.
_KNOWN = [
    Benchmark("MMLU", ["question", "subject"], ["choices"], "answer", _mmlu),
    Benchmark("CommonsenseQA", ["question", "question_concept"], ["choices.text"], "answerKey", _commonsense_qa),
    Benchmark(
        "CommonsenseQA",
        ["question.stem", "question.question_concept"],
        ["question.choices.text"],
        "answerKey",
        _commonsense_qa,
    ),
    Benchmark("OpenBookQA", ["question_stem"], ["choices.text"], "answerKey", _continuation),
    Benchmark("ARC", ["question"], ["choices.text"], "answerKey", _question),
    Benchmark("ARC", ["question.stem"], ["question.choices.text"], "answerKey", _question),
    Benchmark("HellaSwag", ["activity_label", "ctx_a", "ctx_b"], ["endings"], "label", _hellaswag),
    Benchmark("WinoGrande", ["sentence"], ["option1", "option2"], "answer", with_gap, first_number=1),
    Benchmark("PIQA", ["goal"], ["sol1", "sol2"], "label", _question),
    Benchmark("COPA", ["premise", "question"], ["choice1", "choice2"], "label", _copa),
    Benchmark("Social IQa", ["context", "question"], ["answerA", "answerB", "answerC"], "label", _social_iqa, 1),
    Benchmark("SWAG", ["startphrase"], ["ending0", "ending1", "ending2", "ending3"], "label", _continuation),
    Benchmark("BoolQ", ["passage", "question"], [], "answer", _boolq),
    Benchmark("BoolQ", ["passage", "question"], [], "label", _boolq),
]
COLUMN_NAMES = [name for known in _KNOWN for name in (*known.texts, *known.choices, known.answer)]


def find(table: Columns, choice_columns: Sequence[str]) -> Benchmark | None:
    """The benchmark whose layout the table has, with the table's own names for its columns.

    `choice_columns` are all that look like choices, so that a table with one more is not taken for a benchmark.
    """
    if not table.table.named:
        return _headerless_mmlu(table)
    for known in _KNOWN:
        names: list[Any] = [table.named(name) for name in (*known.texts, *known.choices, known.answer)]
        has_same_choices = set(map(plain_name, choice_columns)) == set(map(plain_name, known.choices))
        leaves_a_passage = any(table.named(name) and name not in known.texts for name in PASSAGE_COLUMNS)
        if all(names) and has_same_choices and not leaves_a_passage:
            *texts_and_choices, answer = names
            found = known._replace(
                texts=names[: len(known.texts)], choices=texts_and_choices[len(known.texts) :], answer=answer
            )
            if _has_its_values(found, table):
                return found
    return None


def _has_its_values(benchmark: Benchmark, table: Columns) -> bool:
    """Other data sets share these benchmarks' columns."""
    cells = table.table.columns
    if benchmark.name == "COPA":
        return set(map(str, cells[benchmark.texts[1]])) <= {"cause", "effect"}
    if benchmark.name == "MMLU":
        return _distinct(cells[benchmark.answer]) <= {*"0123ABCD", "-1"}
    if benchmark.name == "BoolQ":
        return _distinct(cells[benchmark.answer]) <= {"true", "false", "0", "1", "-1"}
    return True


def _headerless_mmlu(table: Columns) -> Benchmark | None:
    """A question, four options, and the answer's letter."""
    names = list(table.table.columns)
    if len(names) != _MMLU_WIDTH or not _distinct(table.table.columns[names[-1]]) <= set("ABCD"):
        return None
    question, *options, answer = names
    return Benchmark("MMLU", [question], options, answer, _mmlu)


def _distinct(cells: Sequence[Any]) -> set[str]:
    plain_cells = {str(cell) for cell in cells if not columns.is_blank(cell)}
    return {columns.as_label(cell, "") for cell in plain_cells}
