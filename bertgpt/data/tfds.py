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
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt.data import readers
from bertgpt.utils import storage
from bertgpt.utils.errors import UserError, require

PREFIX = "tfds:"
_NAME = re.compile(r"tfds:(\w+)(?:/([\w.-]+))?(?::(\d+\.\d+\.\d+))?(?::([A-Za-z].*))?")


class Shard(NamedTuple):
    """Some records of one file."""

    file: storage.File
    skip: int
    take: int


def shards(name: str, data_dir: str | None) -> list[Shard]:
    """For `tfds:NAME[/CONFIG][:VERSION][:SPLIT]`. By default: the default config, the newest version, and `train`."""
    require(importlib.util.find_spec("tensorflow_datasets"), f"{name} needs TFDS: pip install 'bertgpt[tfds]'")
    if not (parts := _NAME.fullmatch(name)):
        raise UserError(f"{name} is not of the form tfds:NAME[/CONFIG][:VERSION][:SPLIT]")
    root = storage.to_path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    with storage.reaching(root):
        folder = _locate(root, *parts.groups()[:3])
    splits = _info(folder).splits
    try:
        wanted = splits[parts[4] or "train"].file_instructions
    except (KeyError, ValueError, AssertionError):
        raise UserError(f"{name}: there is no split {parts[4] or 'train'!r}; it has {', '.join(splits)}") from None
    files = {file.path.name: file for file in storage.files(folder)}
    missing = [name for part in wanted if (name := os.path.basename(part.filename)) not in files]
    require(not missing, f"{folder} lacks {len(missing)} of its files, such as {min(missing, default='')}")
    return [Shard(files[os.path.basename(part.filename)], part.skip, part.take) for part in wanted]


def _locate(root: Path, name: str, config: str | None, version: str | None) -> Path:
    def versions(folder: Path) -> list[str]:
        found = [entry for entry in storage.names(folder) if re.fullmatch(r"\d+\.\d+\.\d+", entry)]
        return sorted(found, key=lambda entry: [*map(int, entry.split("."))])

    folder, default = root / name, root / name / ".config" / "metadata.json"
    configs = [entry for entry in storage.names(folder) if not entry.startswith(".") and (folder / entry).is_dir()]
    if not config and not versions(folder) and configs:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # Missing, or damaged.
            config = json.loads(storage.read(default) or b"")["default_config_name"]
        config = config if config in configs else configs[0] if len(configs) == 1 and not config else None
        require(config, f"{folder} has no prepared default config: name one of {', '.join(configs)}")
    folder /= config or ""
    there = versions(folder)
    if not there or (version and version not in there):
        asked = name + f"/{config}" * bool(config) + f":{version}" * bool(version)
        found = f" (it has {', '.join(there or configs)})" * bool(there or configs)
        raise UserError(
            f"{root} has no prepared copy of {asked}{found}: name its folder with --tfds-dir (in a config, "
            f"data.tfds_dir), or make one with `tfds build {asked} --file_format=array_record`"
        )
    return folder / (version or there[-1])


@functools.cache
def _info(folder: Path) -> Any:
    import tensorflow_datasets

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # It warns that TensorFlow is absent.
    try:
        return tensorflow_datasets.builder_from_directory(str(storage.plain(folder))).info
    except Exception as error:  # Of many kinds, from its parsers.
        raise UserError(f"{folder} is not a whole TFDS dataset: {' '.join(str(error).split())[:160]}") from None


def examples(shard: Shard) -> Iterator[dict[str, Any]]:
    """Each record's features, as plain Python values. Text is bytes, and a class is its name, or None if hidden."""
    features, path = _info(shard.file.path.parent).features, shard.file.path
    with (
        readers.reading(path),
        contextlib.closing((_array_records if "array_record" in path.name else _tf_records)(path)) as raw,
    ):
        count = 0
        for count, record in enumerate(itertools.islice(raw, shard.skip, shard.skip + shard.take), 1):
            try:
                yield _plain(features.deserialize_example_np(record), features)
            except (ValueError, KeyError, RuntimeError) as error:
                raise UserError(f"{path}, record {shard.skip + count}: {' '.join(str(error).split())[:160]}") from None
        require(count == shard.take, f"{path} ends early: it should have {shard.skip + shard.take:,} records")


def documents(shard: Shard, field: str | None) -> Iterator[str]:
    for number, example in enumerate(examples(shard), shard.skip + 1):
        where = f"{shard.file.path}, record {number}"
        field = readers.text_field(example, field, where)
        yield readers.as_text(example[field], field, where)


def _plain(value: Any, feature: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(part, feature[name]) for name, part in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [_plain(item, feature) for item in value]
    return (feature.int2str(value) if value >= 0 else None) if hasattr(feature, "int2str") else value


def _array_records(path: Path) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        with storage.on_disk(path) as local, contextlib.closing(ArrayRecordReader(str(storage.plain(local)))) as reader:
            for start in range(0, total := reader.num_records(), 256):
                yield from reader.read(start, min(start + 256, total))
    except RuntimeError:
        raise UserError(f"{path} is damaged or cut short") from None


def _tf_records(path: Path) -> Any:
    """A record is its length, then its bytes, each followed by a masked CRC-32C."""
    import google_crc32c

    def checked(size: int) -> bytes:
        data, check = file.read(size), file.read(4)
        crc = google_crc32c.value(data)
        require(
            check == struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32),
            f"{path} is damaged or cut short",
        )
        return data

    end = storage.describe(path).size
    with path.open("rb") as file:
        while file.tell() < end:
            (length,) = struct.unpack("<Q", checked(8))
            require(length < 4 * readers.LONGEST_RECORD, f"{path} has a record of {length:,} bytes, which is too large")
            yield checked(length)
