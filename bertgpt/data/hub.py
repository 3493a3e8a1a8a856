"""Data sets on the Hugging Face hub, named as `hf:OWNER/NAME[:CONFIG][:SPLIT][@REVISION]`.

`datasets` says which files make up a split, and `huggingface_hub` downloads them, all from one commit. The files are
then read as any others are.
"""

import contextlib
import dataclasses
import functools
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import UserError, naming, one_line, require
from bertgpt.utils.hub import DATA_SET_PINS, PREFIX, Revision, ask, split_name, split_revision

KEPT_BYTES = 2 * 10**9  # Of a larger split, only the first file stays on the disk once it has been read.

_LOCATION = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(?P<choices>(:[^:]+){0,2})")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FORMATS = ("parquet", "json", "csv", "text")  # As `datasets` calls them.
# What a data set's card may set, and we either follow or do not need.
_KNOWN_OPTIONS = ("name", "version", "description", "data_dir", "data_files", "features")
_DETECTED_DELIMITERS = (",", "\t", ";")
_LISTING_FORMAT = 1
_LISTING_SHAPE = {"config": str, "split": str, "files": [{"path": str, "size": int, "blob": str}]}


class HubFile(NamedTuple):
    repository: str
    commit: str
    path: str
    size: int
    blob: str
    """A hash of its content."""
    is_kept: bool

    def download(self) -> Path:
        """The file on this machine's disk. One that is there already costs no request."""
        from huggingface_hub import hf_hub_download

        folder = _folder(self.repository, self.commit) / "files"
        local_path = folder / self.path
        if local_path.is_file() and local_path.stat().st_size == self.size:
            return local_path
        local_path.unlink(missing_ok=True)
        where = {"repo_type": "dataset", "revision": self.commit, "local_dir": folder}
        with naming(f"{PREFIX}{self.repository}, {self.path}"):
            ask(functools.partial(hf_hub_download, self.repository, self.path, **where))
        return local_path

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        """`download`, for a file that is not needed again once the block has ended without an interruption."""
        local_path = self.download()
        yield local_path
        if not self.is_kept:
            local_path.unlink(missing_ok=True)


class _Name(NamedTuple):
    repository: str
    choices: tuple[str, ...]
    """The config, the split, both or neither."""
    revision: str | None


def whole_set(name: str) -> str:
    """The name without its config and split. Pins go by this, so that all splits come from one commit."""
    location, revision = split_name(name)
    repository, _, _ = location.partition(":")
    return PREFIX + (repository if revision in (None, "main") else f"{repository}@{revision}")


def _parse(name: str) -> _Name:
    location, _ = split_name(name)
    _, revision = split_revision(whole_set(name), DATA_SET_PINS)
    require("[" not in location, f"{name}: a split cannot be sliced; take its start with data.max_tokens or --limit")
    parsed = _LOCATION.fullmatch(location)
    if not parsed:
        raise UserError(f"{name} is not of the form hf:OWNER/NAME[:CONFIG][:SPLIT][@REVISION]")
    return _Name(parsed["repository"], tuple(parsed["choices"].split(":")[1:]), revision)


def short_name(name: str) -> str:
    """The name without its owner and its revision."""
    repository, choices, _ = _parse(name)
    return "-".join([posixpath.basename(repository), *choices]).replace("/", "-")


def pinned(name: str, commits: Mapping[str, str]) -> str:
    """A source's name, with the commit that `commits` has for it in place of its revision."""
    if name not in commits:
        return name
    location, _ = split_name(name)
    return f"{PREFIX}{location}@{commits[name]}"


def commit(name: str) -> str:
    """A name keeps its commit for as long as this process lives."""
    revision = _parse(name).revision
    return revision if revision and _COMMIT.fullmatch(revision) else look_up(name).commit


def look_up(name: str) -> Revision:
    repository, _, revision = _parse(name)
    with naming(name):
        return _look_up(repository, revision)


@functools.cache
def _look_up(repository: str, revision: str | None) -> Revision:
    from huggingface_hub import HfApi

    info = ask(lambda: HfApi().dataset_info(repository, revision=revision, expand=["sha", "gated", "private"]))
    return Revision(str(info.sha), needs_token=bool(info.gated or info.private))


def files(name: str) -> list[HubFile]:
    """The files of a split, in their order. None is downloaded."""
    repository, choices, _ = _parse(name)
    at_commit = commit(name)
    listing_path = _folder(repository, at_commit) / f"{storage.fingerprint(choices)}.json"
    try:
        listing = records.read(listing_path, _LISTING_FORMAT, _LISTING_SHAPE)
    except UserError:
        with naming(name):
            listing = ask(lambda: _list(repository, at_commit, choices))
        records.write(listing_path, _LISTING_FORMAT, listing)

    entries = listing["files"]
    size = sum(entry["size"] for entry in entries)
    full_name = f"{PREFIX}{repository}:{listing['config']}:{listing['split']}@{at_commit}"
    console.say_once(f"{full_name} has {len(entries):,} file(s), of {size / 1e6:,.0f} MB in all.")
    return [
        HubFile(repository, at_commit, **entry, is_kept=entry is entries[0] or size <= KEPT_BYTES) for entry in entries
    ]


def _folder(repository: str, at_commit: str) -> Path:
    from huggingface_hub import cached_assets_path

    return cached_assets_path("bertgpt", namespace=repository, subfolder=at_commit)


def _list(repository: str, at_commit: str, choices: tuple[str, ...]) -> dict[str, Any]:
    from huggingface_hub import HfApi, RepoFile

    HfApi().auth_check(repository, repo_type="dataset")
    config, split, urls = _find_split(repository, at_commit, choices)
    root = f"hf://datasets/{repository}@{at_commit}/"
    for url in urls:
        require(url.startswith(root), f"its card names {url}, which is not one of its own files")
    paths = [url.removeprefix(root) for url in urls]

    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    tree = HfApi().list_repo_tree(repository, folder, recursive=True, revision=at_commit, repo_type="dataset")
    by_path = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    entries = [{"path": path, "size": by_path[path].size, "blob": by_path[path].blob_id} for path in paths]
    return {"config": config, "split": split, "files": entries}


def _find_split(repository: str, at_commit: str, choices: tuple[str, ...]) -> tuple[str, str, list[str]]:
    """The config, the split and its files' URLs. A lone choice is a config if there is one of that name."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report the use to a host that is not the hub.
    datasets.disable_progress_bars()
    location = f"hf://datasets/{repository}"  # Without the scheme, a local folder of that name would win.
    folder = _folder(repository, at_commit)
    with _refusing_layout():
        configs = datasets.get_dataset_config_names(location, revision=at_commit)
    remaining = list(choices)
    config = remaining.pop(0) if remaining and remaining[0] in configs else None
    listed_configs = ", ".join(configs[:20])
    require(len(remaining) < 2, f"there is no config {choices[0] if choices else ''!r}: it has {listed_configs}")
    with _refusing_layout(advice=f"name one of its configs: {listed_configs}"):
        builder = datasets.load_dataset_builder(location, config, revision=at_commit, cache_dir=str(folder))
    _require_plain_files(builder)

    splits = {str(split): list(urls) for split, urls in builder.config.data_files.items()}
    default_split = next(iter(splits)) if len(splits) == 1 else "train"
    split = remaining[0] if remaining else default_split
    alternatives = f"it has the splits {', '.join(splits)}, and the configs {listed_configs}"
    require(splits.get(split), f"there is no split {split!r}: {alternatives}")
    return builder.config.name, split, splits[split]


@contextlib.contextmanager
def _refusing_layout(advice: str = "") -> Iterator[None]:
    """For what `datasets` finds wrong with a repository, as opposed to failures of the network."""
    from datasets.data_files import EmptyDatasetError
    from datasets.exceptions import DataFilesNotFoundError

    try:
        yield
    except (DataFilesNotFoundError, EmptyDatasetError):
        advice = "for files of another kind, such as .bin, run `hf download`, and name the files"
        raise UserError(f"it has no Parquet, JSONL, CSV or text files: {advice}") from None
    except ValueError as error:
        raise UserError(advice if advice and "Config name" in str(error) else one_line(error, limit=200)) from None
    except RuntimeError as error:
        require("scripts" not in str(error), "it is loaded by a script, which is never run: name a copy in Parquet")
        raise


def _require_plain_files(builder: Any) -> None:
    kind = builder.info.builder_name
    require(kind in _FORMATS, f"its files are {kind}, and only Parquet, JSONL, CSV and text are read")
    defaults = type(builder.config)()
    for field in dataclasses.fields(defaults):
        value = getattr(builder.config, field.name)
        is_followed = field.name in _KNOWN_OPTIONS or value == getattr(defaults, field.name)
        is_followed |= field.name in ("sep", "delimiter") and value in _DETECTED_DELIMITERS
        advice = "load it with `datasets`, save it as Parquet, and name that"
        require(is_followed, f"its card sets {field.name}={value!r}, which bertgpt does not follow: {advice}")
