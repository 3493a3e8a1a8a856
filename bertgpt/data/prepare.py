"""Gets a run's tokenizer and token streams, making each only if no earlier run left it in the cache."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bertgpt.data import corpus, hub, tfds, tokenizers, verifying, writing
from bertgpt.data.sources import Source, training_text
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.settings import Data, TokenizerSettings
from bertgpt.utils import console, editions, storage
from bertgpt.utils.errors import UserError, require

_MOST_FOR_TUNING = 0.1  # As a share of the training text.


class Streams(NamedTuple):
    """A run's token streams, by each source's short name."""

    train: dict[str, corpus.Stream]
    valid: dict[str, corpus.Stream]


class Text:
    """The training and validation sources that `data` names."""

    def __init__(self, data: Data, shared_cache: Path | None = None, edition: int = editions.CURRENT) -> None:
        def sources(names: Sequence[str], held_out: float, max_tokens: int | None) -> list[Source]:
            return [
                Source(name, data.text, data.encoding, held_out, data.tfds_dir, edition=edition, max_tokens=max_tokens)
                for name in names
            ]

        self._train = sources(data.train, 0.0 if data.valid else data.held_out, data.max_tokens)
        self._valid = sources(data.valid, 0.0, max_tokens=None)
        self._held_out = sources(() if data.valid else data.held_out_of, data.held_out, data.max_tokens)
        self._verified: set[Source] = set()
        self._sources = self._train + self._valid + self._held_out
        self._is_tuning = data.tuning
        self._cache = _cache_folder(data, shared_cache)

    @property
    def is_prepared(self) -> bool:
        """Whether every source is a prepared corpus."""
        return all(source.prepared for source in self._sources)

    @functools.cached_property
    def carried(self) -> Tokenizer | None:
        """The tokenizer of the first source that is a prepared corpus."""
        for source in self._sources:
            if source.prepared:
                return corpus.Corpus(source.prepared).tokenizer()
        return None

    def check(self, tokenizer: Tokenizer | None) -> None:
        """Refuses a source that is missing, or is in another tokenizer's ids, before any work is done."""
        require(self._train, "data.train is not set: name your text, as in --config.data.train=corpus/")
        for source in self._sources:
            if not source.prepared:
                source.checked()
                continue
            prepared = corpus.Corpus(source.prepared)
            if source not in self._verified:
                verifying.require_whole(prepared)
                self._verified.add(source)
            if tokenizer:
                require(
                    tokenizer.extends(prepared.tokenizer()),
                    f"{source.name} was prepared with another tokenizer than this run's: prepare it with that one",
                )
                require(
                    prepared.manifest["valid"] or not self._uses_split(source),
                    f"{source.name} has no held-out text: set data.valid, or prepare it with a larger --held-out",
                )

    def tokenizer(self, settings: TokenizerSettings) -> Tokenizer:
        """A tokenizer trained on the training text."""
        self.check(None)
        key = [tokenizers.TRAINER, [source.key for source in self._train], dataclasses.asdict(settings)]
        directory = self._cache / "tokenizers" / storage.fingerprint(key)
        if tokenizers.exists(directory):
            with _rebuilding_on_damage(directory):
                return tokenizers.load(directory)
        tokenizer = tokenizers.train(training_text(self._train), settings)
        console.say(f"Trained a {settings.kind} tokenizer of {tokenizer.vocab_size:,} pieces.")
        _make_cache_folder(directory)
        tokenizer.save(directory)
        return tokenizers.load(directory)

    def streams(self, tokenizer: Tokenizer) -> Streams:
        """Every source, tokenized."""
        self.check(tokenizer)
        corpora = {source: self._open(source, tokenizer) for source in self._sources}
        train = self._streams_of("train", self._train, corpora)
        valid = self._streams_of("valid", self._valid or self._held_out or self._train, corpora)
        streams = Streams(train, valid)
        return _for_tuning(streams) if self._is_tuning else streams

    def _streams_of(
        self, side: str, sources: list[Source], corpora: dict[Source, corpus.Corpus]
    ) -> dict[str, corpus.Stream]:
        streams: dict[str, corpus.Stream] = {}
        for number, source in enumerate(sources, 1):
            sides = (side,) if self._uses_split(source) else corpus.SIDES
            stream = corpora[source].stream(*sides)
            advice = "raise data.max_tokens" if source.max_tokens else "add text"
            require(stream.tokens, f"{source.name} is too short to hold some out: {advice}, or set data.valid")
            if source.prepared and side == "train" and source.max_tokens and stream.tokens > source.max_tokens:
                stream = corpus.Excerpt(stream, 0, source.max_tokens)
            name = _short_name(source)
            if name in streams:
                name = f"{name}-{number}"
            streams[name] = stream
        return streams

    def _uses_split(self, source: Source) -> bool:
        """Whether the run trains on the source's training split, and validates on its validation split.

        With validation text of its own, a run uses all of each source, unless both keys name one corpus.
        """
        if not self._valid:
            return True
        named_by_both = _prepared_folders(self._train) & _prepared_folders(self._valid)
        return source.prepared is not None and source.prepared.resolve() in named_by_both

    def _open(self, source: Source, tokenizer: Tokenizer) -> corpus.Corpus:
        if source.prepared:
            return corpus.Corpus(source.prepared)
        directory = self._cache / "corpora" / writing.key([source], tokenizer)
        if not storage.exists(directory / corpus.MANIFEST):
            _make_cache_folder(directory)
        if storage.names(directory):
            with _rebuilding_on_damage(directory):
                writing.require_own_folder(directory, [source], tokenizer)
        cached = writing.write(directory, [source], tokenizer)
        if verifying.damaged_shards(cached, tokenizer):
            return writing.write(directory, [source], tokenizer, verify=True)
        return cached


@contextlib.contextmanager
def _rebuilding_on_damage(directory: Path) -> Iterator[None]:
    """Removes an entry of the cache that cannot be read. The code after the block then makes it again."""
    try:
        yield
    except UserError as error:
        console.warn(f"making an entry of the cache again, since {error}")
        storage.remove_tree(directory)


def _for_tuning(streams: Streams) -> Streams:
    """The ends of the training streams take the place of the validation text, and have about its size."""
    train_tokens = sum(stream.tokens for stream in streams.train.values())
    valid_tokens = sum(stream.tokens for stream in streams.valid.values())
    share = min(valid_tokens / train_tokens, _MOST_FOR_TUNING)
    tuning = Streams(train={}, valid={})
    for name, stream in streams.train.items():
        cut = stream.tokens - math.ceil(share * stream.tokens)
        tuning.train[name] = corpus.Excerpt(stream, 0, cut)
        tuning.valid[name] = corpus.Excerpt(stream, cut, stream.tokens)
    return tuning


def _cache_folder(data: Data, shared_cache: Path | None) -> Path:
    default = storage.default_cache()
    if data.cache:
        return storage.to_path(data.cache)
    if shared_cache and not storage.is_remote(default):
        return shared_cache
    return default


def _make_cache_folder(directory: Path) -> None:
    storage.make_directory(directory, "set data.cache to a folder that you can write to")


def _prepared_folders(sources: list[Source]) -> set[Path]:
    return {source.prepared.resolve() for source in sources if source.prepared}


def _short_name(source: Source) -> str:
    """What the metrics call a source: its file or folder, or for a glob, the folder that it is in."""
    if source.is_on_hub:
        return hub.short_name(source.name)
    name = source.name.replace(tfds.PREFIX, "")
    if source.name.startswith(tfds.PREFIX):
        name = name.replace("/", "-")
    path = Path(name)
    return path.parent.name if "*" in path.name else path.name
