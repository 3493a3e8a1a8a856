"""Gets a run's tokenizer and token streams, making each only if no earlier run left it in the cache."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

from bertgpt.data import corpus, tokenizers, writing
from bertgpt.data.sources import Source, training_text
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.settings import Data, TokenizerSettings
from bertgpt.utils import console, storage
from bertgpt.utils.errors import require


class Streams(NamedTuple):
    """By each source's short name."""

    train: dict[str, corpus.Stream]
    valid: dict[str, corpus.Stream]


class Text:
    """The sources that `data` names."""

    def __init__(self, data: Data, shared_cache: Path | None = None) -> None:
        held_out, own = 0.0 if data.valid else data.held_out, storage.default_cache()
        self._train = [Source(name, data.text, data.encoding, held_out, data.tfds_dir) for name in data.train]
        self._valid = [Source(name, data.text, data.encoding, 0.0, data.tfds_dir) for name in data.valid]
        self._cache = own if storage.is_remote(own) else shared_cache or own
        self._cache = storage.to_path(data.cache) if data.cache else self._cache

    @property
    def is_prepared(self) -> bool:
        return all(source.prepared for source in self._train + self._valid)

    @functools.cached_property
    def carried(self) -> Tokenizer | None:
        """The tokenizer of the first source that is a prepared corpus."""
        folder = next(filter(None, (source.prepared for source in self._train + self._valid)), None)
        return corpus.Corpus(folder).tokenizer() if folder else None

    def check(self, tokenizer: Tokenizer | None) -> None:
        """Refuses a source that is missing, or is in another tokenizer's ids, before any work is done."""
        require(self._train, "data.train is not set: name your text, as in --config.data.train=corpus/")
        for source in self._train + self._valid:
            if not source.prepared:
                source.checked()
            elif tokenizer:
                found = corpus.Corpus(source.prepared)
                advice = "was prepared with another tokenizer than this run's: prepare it with that one"
                require(tokenizer.extends(found.tokenizer()), f"{source.name} {advice}")
                advice = "has no held-out text: set data.valid, or prepare it with --held-out"
                require(found.manifest["valid"] or not self._is_halved(source), f"{source.name} {advice}")

    def _is_halved(self, source: Source) -> bool:
        """With validation text of its own, a run uses all of each source, unless both keys name one corpus."""
        sides = [{other.prepared.resolve() for other in side if other.prepared} for side in (self._train, self._valid)]
        return not self._valid or bool(source.prepared and source.prepared.resolve() in sides[0] & sides[1])

    def tokenizer(self, settings: TokenizerSettings) -> Tokenizer:
        self.check(None)
        key = [tokenizers.TRAINER, [source.key for source in self._train], dataclasses.asdict(settings)]
        directory = self._cache / "tokenizers" / storage.fingerprint(key)
        if not tokenizers.exists(directory):
            tokenizer = tokenizers.train(training_text(self._train), settings)
            console.say(f"Trained a {settings.kind} tokenizer of {tokenizer.vocab_size:,} pieces.")
            self._make(directory)
            tokenizer.save(directory)
        return tokenizers.load(directory)

    def streams(self, tokenizer: Tokenizer) -> Streams:
        self.check(tokenizer)
        opened = {source: self._open(source, tokenizer) for source in self._train + self._valid}

        def side(sources: list[Source], name: str) -> dict[str, corpus.Stream]:
            streams: dict[str, corpus.Stream] = {}
            for index, source in enumerate(sources):
                stream = opened[source].stream(*[name] if self._is_halved(source) else corpus.SIDES)
                require(stream.tokens, f"{source.name} is too short to hold some out: add text, or set data.valid")
                path = Path(
                    source.name.replace("tfds:", "").replace("/", "-" if source.name.startswith("tfds:") else "/")
                )
                short = path.parent.name if "*" in path.name else path.name
                streams[f"{short}-{index + 1}" if short in streams else short] = stream
            return streams

        return Streams(side(self._train, "train"), side(self._valid or self._train, "valid"))

    def _open(self, source: Source, tokenizer: Tokenizer) -> corpus.Corpus:
        if source.prepared:
            return corpus.Corpus(source.prepared)
        directory = self._cache / "corpora" / writing.key([source], tokenizer)
        if not storage.exists(directory / corpus.MANIFEST):
            self._make(directory)
        return writing.write(directory, [source], tokenizer)

    def _make(self, directory: Path) -> None:
        storage.make_directory(directory, "set data.cache to a folder that you can write to")
