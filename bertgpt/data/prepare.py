"""Gets a run's tokenizer and token streams, making each only if no earlier run left it in the cache."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from bertgpt import console, storage, tokenizers
from bertgpt.data import corpus
from bertgpt.data.sources import Source
from bertgpt.errors import require
from bertgpt.settings import Data, TokenizerSettings
from bertgpt.tokenizers import Tokenizer


class Streams(NamedTuple):
    """By each source's short name."""

    train: dict[str, corpus.Stream]
    valid: dict[str, corpus.Stream]


class Text:
    """The sources that `data` names. Missing ones are refused here, before any work is done."""

    def __init__(self, data: Data) -> None:
        require(data.train, "data.train is not set: name your text, as in --config.data.train=corpus/")
        held_out = 0.0 if data.valid else data.held_out
        self._train = [Source(name, data.text, data.encoding, held_out) for name in data.train]
        self._valid = [Source(name, data.text, data.encoding) for name in data.valid]
        self._keys = {source: source.key for source in self._train + self._valid}
        self._cache = storage.to_path(data.cache) if data.cache else storage.default_cache()

    def tokenizer(self, settings: TokenizerSettings) -> Tokenizer:
        key = storage.fingerprint(
            [tokenizers.TRAINER, [self._keys[source] for source in self._train], dataclasses.asdict(settings)]
        )
        directory = self._cache / "tokenizers" / key
        if not tokenizers.exists(directory):
            documents = (text for source in self._train for side, text in source.split() if side == "train")
            tokenizer = tokenizers.train(documents, settings)
            console.say(f"Trained a {settings.kind} tokenizer of {tokenizer.vocab_size:,} pieces.")
            self._make(directory)
            tokenizer.save(directory)
        return tokenizers.load(directory)

    def streams(self, tokenizer: Tokenizer) -> Streams:
        train = self._open(self._train, "train", tokenizer)
        if self._valid:
            return Streams(train, self._open(self._valid, "train", tokenizer))
        return Streams(train, self._open(self._train, "valid", tokenizer))

    def _open(self, sources: list[Source], side: str, tokenizer: Tokenizer) -> dict[str, corpus.Stream]:
        streams: dict[str, corpus.Stream] = {}
        for index, source in enumerate(sources):
            directory = self._cache / "corpora" / storage.fingerprint([self._keys[source], tokenizer.fingerprint])
            if not corpus.is_whole(directory):
                self._make(directory)
                corpus.write(directory, source.split(), tokenizer)
            stream = corpus.open_stream(directory, side)
            require(stream.tokens, f"{source.name} is too short to hold some out: add text, or set data.valid")
            path = Path(source.name)
            name = path.parent.name if "*" in path.name else path.name
            streams[f"{name}-{index + 1}" if name in streams else name] = stream
        return streams

    def _make(self, directory: Path) -> None:
        storage.make_directory(directory, "set data.cache to a folder that you can write to")
