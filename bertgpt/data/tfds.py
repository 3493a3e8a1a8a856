"""Reads a prepared TensorFlow Datasets set, in ArrayRecord or TFRecord files, without TensorFlow."""

import contextlib
import functools
import importlib.util
import itertools
import json
import logging
import os
import re
import struct
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from bertgpt.data import readers
from bertgpt.utils import storage
from bertgpt.utils.errors import UserError, one_line, require

PREFIX = "tfds:"
_NAME = re.compile(r"tfds:(\w+)(?:/([\w.-]+))?(?::(\d+\.\d+\.\d+))?(?::([A-Za-z].*))?")
_RECORDS_PER_READ = 256
_LARGEST_RECORD_BYTES = 4 * readers.LONGEST_RECORD  # A character is up to 4 bytes of UTF-8.
_CRC_MASK_DELTA = 0xA282EAD8  # From the TFRecord format.


class Shard(NamedTuple):
    """The `take` records of one file that follow its first `skip`."""

    file: storage.File
    skip: int
    take: int


def shards(name: str, data_dir: str | None) -> list[Shard]:
    """The shards of `tfds:NAME[/CONFIG][:VERSION][:SPLIT]`: by default the newest version's `train` split."""
    require(importlib.util.find_spec("tensorflow_datasets"), f"{name} needs TFDS: pip install 'bertgpt[tfds]'")
    parsed = _NAME.fullmatch(name)
    if not parsed:
        raise UserError(f"{name} is not of the form tfds:NAME[/CONFIG][:VERSION][:SPLIT]")
    dataset, config, version, split = parsed.groups()
    split = split or "train"
    root = storage.to_path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    with storage.reaching(root):
        folder = _locate(root, dataset, config, version)
    splits = _info(folder).splits
    try:
        instructions = splits[split].file_instructions
    except (KeyError, ValueError, AssertionError):
        raise UserError(f"{name}: there is no split {split!r}; it has {', '.join(splits)}") from None

    files = {file.path.name: file for file in storage.files(folder)}
    needed = [os.path.basename(instruction.filename) for instruction in instructions]
    missing = [file_name for file_name in needed if file_name not in files]
    if missing:
        raise UserError(f"{folder} lacks {len(missing)} of its files, such as {min(missing)}")
    return [
        Shard(files[file_name], instruction.skip, instruction.take)
        for file_name, instruction in zip(needed, instructions, strict=True)
    ]


def _locate(root: Path, name: str, config: str | None, version: str | None) -> Path:
    """The folder of one version of one config of a dataset."""
    folder = root / name
    configs = [entry for entry in storage.names(folder) if not entry.startswith(".") and (folder / entry).is_dir()]
    if not config and not _versions(folder) and configs:
        config = _default_config(folder, configs)
    if config:
        folder /= config
    versions = _versions(folder)
    if versions and (not version or version in versions):
        return folder / (version or versions[-1])

    asked = name
    if config:
        asked += f"/{config}"
    if version:
        asked += f":{version}"
    available = versions or configs
    alternatives = f" (it has {', '.join(available)})" if available else ""
    raise UserError(
        f"{root} has no prepared copy of {asked}{alternatives}: name its folder with --tfds-dir (in a config, "
        f"data.tfds_dir), or make one with `tfds build {asked} --file_format=array_record`"
    )


def _versions(folder: Path) -> list[str]:
    """The versions in a folder, oldest first."""
    versions = [entry for entry in storage.names(folder) if re.fullmatch(r"\d+\.\d+\.\d+", entry)]
    return sorted(versions, key=lambda version: [int(number) for number in version.split(".")])


def _default_config(folder: Path, configs: list[str]) -> str:
    """The config that TFDS recorded as the default, or without such a record, the only one."""
    default = None
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # The record is missing or damaged.
        default = json.loads(storage.read(folder / ".config" / "metadata.json") or b"")["default_config_name"]
    if not default and len(configs) == 1:
        return configs[0]
    if default is None or default not in configs:
        raise UserError(f"{folder} has no prepared default config: name one of {', '.join(configs)}")
    return default


@functools.cache
def _info(folder: Path) -> Any:
    import tensorflow_datasets

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # It warns that TensorFlow is absent.
    try:
        return tensorflow_datasets.builder_from_directory(str(storage.plain(folder))).info
    except Exception as error:  # Its parsers raise many kinds.
        raise UserError(f"{folder} is not a whole TFDS dataset: {one_line(error, limit=160)}") from None


def examples(shard: Shard) -> Iterator[dict[str, Any]]:
    """Each record's features, as plain Python values. Text is bytes, and a class is its name, or None if hidden."""
    path = shard.file.path
    features = _info(path.parent).features
    read_records = _array_records if "array_record" in path.name else _tf_records
    end = shard.skip + shard.take
    with readers.reading(path), contextlib.closing(read_records(path)) as serialized:
        number = shard.skip
        for record in itertools.islice(serialized, shard.skip, end):
            number += 1
            try:
                yield _to_python(features.deserialize_example_np(record), features)
            except (ValueError, KeyError, RuntimeError) as error:
                raise UserError(f"{path}, record {number}: {one_line(error, limit=160)}") from None
        require(number == end, f"{path} ends early: it should have {end:,} records")


def documents(shard: Shard, field: str | None) -> Iterator[str]:
    """The text of each record."""
    for number, example in enumerate(examples(shard), shard.skip + 1):
        where = f"{shard.file.path}, record {number}"
        field = readers.text_field(example, field, where)
        yield readers.as_text(example[field], field, where)


def _to_python(value: Any, feature: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_python(part, feature[name]) for name, part in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return [_to_python(item, feature) for item in value]
    if hasattr(feature, "int2str"):  # A class label.
        return feature.int2str(value) if value >= 0 else None
    return value


def _array_records(path: Path) -> Generator[bytes, None, None]:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        with storage.on_disk(path) as local, contextlib.closing(ArrayRecordReader(str(storage.plain(local)))) as reader:
            total = reader.num_records()
            for start in range(0, total, _RECORDS_PER_READ):
                yield from reader.read(start, min(start + _RECORDS_PER_READ, total))
    except RuntimeError:
        raise UserError(f"{path} is damaged or cut short") from None


def _tf_records(path: Path) -> Generator[bytes, None, None]:
    """A TFRecord is its length, then its bytes, each followed by a checksum. TFDS needs TensorFlow to read one."""
    size = storage.describe(path).size
    with path.open("rb") as file:
        while file.tell() < size:
            (length,) = struct.unpack("<Q", _read_checked(file, 8, path))
            require(length < _LARGEST_RECORD_BYTES, f"{path} has a record of {length:,} bytes, which is too large")
            yield _read_checked(file, length, path)


def _read_checked(file: IO[bytes], size: int, path: Path) -> bytes:
    """The next `size` bytes, which must be followed by their masked CRC-32C."""
    import google_crc32c

    content = file.read(size)
    crc = google_crc32c.value(content)
    rotated = (crc >> 15) | (crc << 17)
    masked = (rotated + _CRC_MASK_DELTA) % 2**32
    require(file.read(4) == struct.pack("<I", masked), f"{path} is damaged or cut short")
    return content
