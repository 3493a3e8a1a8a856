"""Writes a corpus: shares its sources' files among parts, has each tokenized, and ends with the manifest."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path

from bertgpt.data import beam, corpus, hub, shards, tokenizers
from bertgpt.data.corpus import FORMAT, SIDES
from bertgpt.data.packing import ceil_div
from bertgpt.data.shards import Part, Record
from bertgpt.data.sources import Source, read_all
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import require

PART_BYTES = 2**26  # Small files are grouped into parts of about this size.
TOLERATED_UNKNOWN = 0.01  # A greater share of unknown tokens gets a warning.

_MEGABYTE = 10**6
_QUIET_MEGABYTES = 10  # Up to this much text gets no progress line.
_BEGUN_SHAPE = {"key": str, "hub_commits?": {"*": str}}
_SHARD_FILE = re.compile(r"\d{5,}-\d{5,}\.(train|valid|json)")


def key(sources: Sequence[Source], tokenizer: Tokenizer) -> str:
    """A fingerprint of everything that decides a corpus's bytes."""
    source_keys = [source.key for source in sources]
    return storage.fingerprint([source_keys, tokenizer.fingerprint, PART_BYTES, shards.SHARD_CHARACTERS])


def write(
    directory: Path,
    sources: Sequence[Source],
    tokenizer: Tokenizer,
    beam_options: str | None = None,
    verify: bool = False,
) -> corpus.Corpus:
    """Makes whatever the corpus lacks. Two processes may do so at once, since they write the same bytes.

    `beam_options` is a command line for Apache Beam. `verify` checks the hash of each shard that is there.
    """
    wanted_key = key(sources, tokenizer)
    stored_key = _begun(directory).get("key")
    if stored_key != wanted_key:
        _require_nothing_to_lose(directory, stored_key)
    elif storage.exists(directory / corpus.MANIFEST):
        with contextlib.suppress(records.Damaged):  # The manifest is made again from the shards' records.
            finished = corpus.Corpus(directory)
            if finished.is_whole() and not verify:
                return finished

    sources = [dataclasses.replace(source, tokenizer=tokenizer) for source in sources]
    parts_by_source = _split_into_parts(sources)
    if beam_options is not None:
        beam.check(beam_options)
    if stored_key != wanted_key:
        _try_each_local_file(sources, tokenizer)
        if stored_key:
            storage.remove_tree(directory / "tokenizer")
        records.write(directory / corpus.BEGUN, FORMAT, _begun_record(wanted_key, sources, hub_commits(directory)))
    if not tokenizers.exists(directory / "tokenizer"):
        tokenizer.save(directory / "tokenizer")
    if beam_options is not None:
        beam.write(beam_options, directory, tokenizer, parts_by_source)

    written: list[Record] = []
    for source, parts in zip(sources, parts_by_source, strict=True):
        source_records = _write_source(directory, tokenizer, parts, verify)  # After Beam, this reads their records.
        _check_amount(source, sum(record["tokens"] for record in source_records))
        written += source_records
    if any(source.max_tokens for source in sources):
        _remove_surplus(directory, written)
    _write_manifest(directory, tokenizer, written)
    return corpus.Corpus(directory)


def _begun_record(wanted_key: str, sources: Sequence[Source], earlier_commits: dict[str, str]) -> Record:
    commits = earlier_commits | {source.name: hub.commit(source.name) for source in sources if source.is_on_hub}
    return {"key": wanted_key, "hub_commits": commits} if commits else {"key": wanted_key}


def hub_commits(directory: Path) -> dict[str, str]:
    """The commit of each hub data set with which the corpus in this folder was begun."""
    return _begun(directory).get("hub_commits") or {}


def require_own_folder(directory: Path, sources: Sequence[Source], tokenizer: Tokenizer) -> None:
    """Refuses a folder in which `write` could not go on with this corpus."""
    stored_key = _begun(directory).get("key")
    if stored_key != key(sources, tokenizer):
        _require_nothing_to_lose(directory, stored_key)


def _begun(directory: Path) -> Record:
    """The record of the corpus that was begun in the folder. It is empty if none was."""
    if not storage.exists(directory / corpus.BEGUN):
        return {}
    return records.read(directory / corpus.BEGUN, FORMAT, _BEGUN_SHAPE)


def _require_nothing_to_lose(directory: Path, stored_key: str | None) -> None:
    """A new corpus may begin in an empty folder, or where another one failed before its first shard."""
    if stored_key is None:
        require(storage.is_vacant(directory), f"{directory} is not empty and holds no corpus: name a new folder")
        return
    visible = {name for name in storage.names(directory) if not name.startswith(".")}
    require(
        visible <= {corpus.BEGUN, "tokenizer"},
        f"{directory} holds a corpus of other text, options or tokenizer: name a new folder, or delete it",
    )


def _split_into_parts(sources: Sequence[Source]) -> list[list[Part]]:
    """Each source's parts. They are numbered through the whole corpus."""
    parts_by_source: list[list[Part]] = []
    number = 0
    for source in sources:
        parts = []
        units = []
        size = 0
        for unit in source.units:
            units.append(unit)
            size += unit.size
            if size >= PART_BYTES or unit is source.units[-1]:
                parts.append(Part(number, units, source.hold_out, source.max_tokens or math.inf))
                number += 1
                units = []
                size = 0
        parts_by_source.append(parts)
    return parts_by_source


def _try_each_local_file(sources: Sequence[Source], tokenizer: Tokenizer) -> None:
    """Reads each file's first document, so that a binary file is refused now, and not hours from now."""
    for source in sources:
        for unit in source.units:
            if unit.is_local:
                next(read_all([unit], tokenizer), None)


def _write_source(directory: Path, tokenizer: Tokenizer, parts: list[Part], verify: bool) -> list[Record]:
    """Writes one source's parts in turn, up to its limit on tokens, and returns the records of their shards."""
    max_tokens = parts[0].max_tokens
    megabytes = max(1, ceil_div(sum(part.size for part in parts), _MEGABYTE))
    written = []
    tokens = 0
    earlier_parts_bytes = 0
    with console.progress(0, megabytes, "MB") as show:
        for part in parts:
            text_bytes = 0
            for record in shards.write_part(
                directory, tokenizer, part._replace(max_tokens=max_tokens - tokens), verify
            ):
                written.append(record)
                tokens += record["tokens"]
                text_bytes += record["bytes"]
                part_bytes = part.size if record["last"] else min(text_bytes, part.size)
                if megabytes > _QUIET_MEGABYTES:
                    show((earlier_parts_bytes + part_bytes) // _MEGABYTE, f"tokenized, {tokens:,} tokens")
            earlier_parts_bytes += part.size
            if tokens >= max_tokens:
                break
    return written


def _check_amount(source: Source, tokens: int) -> None:
    require(tokens, f"{source.name} holds no text")
    if source.max_tokens and tokens < source.max_tokens:
        console.say(f"{source.name} has only {tokens:,} tokens, so the limit of {source.max_tokens:,} cut nothing.")


def _remove_surplus(directory: Path, written: list[Record]) -> None:
    """Beam's workers cannot know where the limit on tokens falls, so they may have written shards past it."""
    needed = {entry["file"] for record in written for entry in shards.files_of(record)}
    needed |= {Path(name).with_suffix(".json").name for name in needed}
    for name in storage.names(directory):
        if _SHARD_FILE.fullmatch(name) and name not in needed:
            (directory / name).unlink(missing_ok=True)


def _write_manifest(directory: Path, tokenizer: Tokenizer, written: list[Record]) -> None:
    manifest: Record = {}
    for count in shards.COUNTS:
        manifest[count] = sum(record[count] for record in written)
    unknown_share = manifest["unknown"] / manifest["tokens"]
    if unknown_share > TOLERATED_UNKNOWN:
        console.warn(f"{unknown_share:.0%} of the tokens are unknown to this tokenizer, and their text is lost")
    manifest["dtype"] = shards.dtype(tokenizer)
    manifest["hashes"] = {}
    for side in SIDES:
        manifest[side] = [record[side] for record in written if side in record]
        manifest["hashes"][side] = corpus.join_hashes(manifest[side])
    records.write(directory / corpus.MANIFEST, FORMAT, manifest)
