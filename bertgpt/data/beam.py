"""Has Apache Beam's workers tokenize a corpus's parts."""

import contextlib
import importlib.util
import math
import pickle
import shlex
from pathlib import Path
from typing import Any

from bertgpt.data import shards, tokenizers
from bertgpt.data.shards import Part
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.utils import storage
from bertgpt.utils.errors import UserError, one_line, require


def check(options: str) -> None:
    """Refuses what would fail later, before anything is written."""
    _pipeline(options)


def write(options: str, directory: Path, tokenizer: Tokenizer, parts_by_source: list[list[Part]]) -> None:
    """One pipeline does it all, unless a source has a limit on tokens. Then each goes as far as seems to be needed."""
    tokens_by_part: dict[int, int] = {}
    while wave := [part for parts in parts_by_source for part in _next_parts(parts, tokens_by_part)]:
        _run(_pipeline(options), directory, wave)
        for part in wave:
            tokens_by_part[part.number] = sum(
                record["tokens"] for record in shards.write_part(directory, tokenizer, part)
            )


def _next_parts(parts: list[Part], tokens_by_part: dict[int, int]) -> list[Part]:
    """Those of a source's parts that should reach its limit, going by the tokens in a byte of the finished ones."""
    finished = [part for part in parts if part.number in tokens_by_part]
    waiting = parts[len(finished) :]
    tokens = sum(tokens_by_part[part.number] for part in finished)
    tokens_left = parts[0].max_tokens - tokens
    if math.isinf(tokens_left):
        return waiting
    if not tokens:
        return waiting[:1]

    bytes_left = tokens_left * sum(part.size for part in finished) / tokens
    chosen = []
    for part in waiting:
        if bytes_left <= 0:
            break
        chosen.append(part)
        bytes_left -= part.size
    return chosen


def _pipeline(options: str) -> Any:
    require(importlib.util.find_spec("apache_beam"), "--apache-beam needs Apache Beam: pip install 'bertgpt[beam]'")
    import apache_beam

    try:
        return apache_beam.Pipeline(argv=shlex.split(options))
    except (ValueError, SystemExit) as error:
        raise UserError(f"--apache-beam: {one_line(error, limit=300)}") from None


def _run(pipeline: Any, directory: Path, parts: list[Part]) -> None:
    import apache_beam

    pickled_parts = pipeline | apache_beam.Create([pickle.dumps(part) for part in parts]) | apache_beam.Reshuffle()
    _ = pickled_parts | apache_beam.Map(_work, str(directory))
    pipeline.run().wait_until_finish()


def _work(pickled_part: bytes, folder: str) -> None:
    directory = storage.to_path(folder)
    # A user's error is raised when the caller comes to this part, where Beam would bury it in a traceback.
    with contextlib.suppress(UserError):
        tokenizer = tokenizers.load(directory / "tokenizer")
        list(shards.write_part(directory, tokenizer, pickle.loads(pickled_part)))
