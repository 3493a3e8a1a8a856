"""Reads the records of labelled JSON and Parquet files."""

import json
import re
from collections.abc import Iterator
from typing import Any

from bertgpt.data import readers
from bertgpt.utils.errors import UserError, require

_NOT_SPACE = re.compile(r"\S")
_PARQUET_BATCH_ROWS = 64

Records = Iterator[tuple[str, Any]]  # Each record, after its place in the file.


def json_records(text: str, name: str) -> Records:
    """Reads one object on each line, an array of objects, or SQuAD's layout."""
    decode = json.JSONDecoder(strict=False).raw_decode
    line = 1
    end = 0
    while next_value := _NOT_SPACE.search(text, end):
        start = next_value.start()
        line += text.count("\n", end, start)
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or too deeply nested")
            # A record that is cut short is noticed only on a later line, but the fault is on its own.
            spans_lines = "\n" in text[start : getattr(error, "pos", 0)].strip()
            if spans_lines:
                line = getattr(error, "lineno", line)
            raise UserError(f"{name}, line {line}: not JSON ({reason})") from None
        if isinstance(value, dict) and isinstance(value.get("data"), list) and value.keys() <= {"data", "version"}:
            value = _unnest_squad(value["data"], name)
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield f"{name}, record {number}", item
        else:
            yield f"{name}, line {line}", value
        line += text.count("\n", start, end)


def _unnest_squad(articles: list[Any], name: str) -> list[Any]:
    """One record for each question, with its context. A list of anything but SQuAD's articles is left as it is."""
    if not (articles and isinstance(articles[0], dict) and "paragraphs" in articles[0]):
        return articles
    records = []
    try:
        for article in articles:
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    record = {"context": paragraph["context"], **question}
                    if question.get("is_impossible"):
                        record["answers"] = []
                    records.append(record)
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{name} is not in SQuAD's layout: data, paragraphs, and in each context and qas") from None
    return records


def parquet_records(stream: Any, name: str) -> Records:
    """Reads every row. Classes get the names that Hugging Face's `datasets` keeps in the metadata."""
    with readers.parquet(stream, name) as file:
        rows = _read_within_limit(file, name)
        class_names = parquet_class_names(file)
    for number, row in enumerate(rows, 1):
        for column in class_names.keys() & row.keys():
            name_of = class_names[column].get
            cell = row[column]
            row[column] = list(map(name_of, cell)) if isinstance(cell, list) else name_of(cell)
        yield f"{name}, row {number}", row


def _read_within_limit(file: Any, name: str) -> list[dict[str, Any]]:
    too_large = f"{name} is too large: the limit is {readers.LARGEST:,} bytes"
    stated_size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
    require(max(stated_size, readers.ROW_OVERHEAD * file.metadata.num_rows) <= readers.LARGEST, too_large)
    rows = []
    size = 0
    for batch in file.iter_batches(_PARQUET_BATCH_ROWS):
        size += batch.nbytes  # The stated size counts a repeated value only once.
        require(size <= readers.LARGEST, too_large)
        rows += batch.to_pylist()
    return rows


def parquet_class_names(file: Any) -> dict[str, dict[int, str]]:
    """For each column of classes, or of lists of classes, the name of each class number."""
    metadata = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    class_names = {}
    try:
        for column, feature in json.loads(metadata)["info"]["features"].items():
            item_feature = feature.get("feature", feature)
            if names := item_feature.get("names"):
                class_names[column] = dict(enumerate(names))
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
    return class_names
