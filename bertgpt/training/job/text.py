"""A pretraining run's data: plain text, tokenized into a corpus."""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertgpt import evaluate
from bertgpt.data import stages, tokenizers
from bertgpt.data.corpus import Stream
from bertgpt.data.order import Origin
from bertgpt.data.packing import ceil_div
from bertgpt.data.prepare import Streams, Text
from bertgpt.data.sources import Source, held_out_text
from bertgpt.data.stages import Stage
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.evaluate import corpus
from bertgpt.inference.decoding.options import Generation
from bertgpt.loaders.text import ConstantStream, Handover, LoadedBatch, StagedLoader, TrainLoader, dummy_batch
from bertgpt.model import cost
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.pretrained import Model
from bertgpt.settings import Data as DataSettings
from bertgpt.tasks import Layout
from bertgpt.training import metrics, validation
from bertgpt.training.job.architecture import check_fits_task, resolve_arch
from bertgpt.training.job.data import Data
from bertgpt.training.job.start import Start
from bertgpt.training.step import Trainer
from bertgpt.utils import console, metric
from bertgpt.utils.errors import UserError
from bertgpt.utils.metric import Metric
from bertgpt.utils.scores import Scores

_HARMLESS_EPOCHS = 4  # Up to here, repeated text is almost as good as new (Muennighoff et al. 2023).


@dataclass(frozen=True)
class TextData(Data):
    shared_cache: Path | None = None

    @functools.cached_property
    def text(self) -> Text:
        return Text(self.sources, self.shared_cache, self.start.edition)

    @functools.cached_property
    def _inherited(self) -> dict[str, Any]:
        return _trunk_validation(self.settings.data, self.start) if self.settings.branch else {}

    @property
    def named_sources(self) -> DataSettings:
        return dataclasses.replace(self.settings.data, **self._inherited)

    def overridden_keys(self) -> dict[str, Any]:
        inherited = {f"data.{field}": list(sources) for field, sources in self._inherited.items()}
        return super().overridden_keys() | inherited

    @property
    def corpus_tokenizer(self) -> Tokenizer | None:
        return self.text.carried

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.given_tokenizer or self.text.tokenizer(self.settings.tokenizer)

    @functools.cached_property
    def streams(self) -> Streams:
        return self.text.streams(self.tokenizer)

    @functools.cached_property
    def layout(self) -> Layout:
        return self._layout_for(self.tokenizer)

    def _layout_for(self, tokenizer: Tokenizer) -> Layout:
        return Layout(tokenizer, self.settings.seq_len, self.target_len, self.settings.data.isolate, self.start.edition)

    @functools.cached_property
    def loader(self) -> TrainLoader:
        return TrainLoader(self.streams.train, self.config.task, self.layout, self.settings, self._origin())

    @property
    def is_staged(self) -> bool:
        """A new mixture in a branch is a stage too."""
        if super().is_staged or self.start.record or not self.start.trunk:
            return super().is_staged
        trunk = self.start.earlier_record["config"]["data"]
        data = self.settings.data
        return (tuple(trunk["train"]), tuple(trunk["weights"])) != (data.train, data.weights)

    def staged_loader(self, run_stages: Sequence[Stage]) -> StagedLoader:
        return self._staged_loader(self.streams.train, run_stages, self._handover)

    def _staged_loader(
        self, streams: Mapping[str, Stream], run_stages: Sequence[Stage], handover: Handover
    ) -> StagedLoader:
        unmixed = dataclasses.replace(self.settings.data, train=tuple(streams), weights=(), stages=())
        settings = dataclasses.replace(self.settings, data=unmixed)
        each_stage = []
        for stage, steps in stages.spans(run_stages, handover.step, sys.maxsize):
            origin = Origin(steps.start) if steps.start else self._origin()
            layout = self.in_stage(stage._replace(weights=()))._layout_for(self.tokenizer)
            each_stage.append((origin, layout, stage.apply(settings)))
        return StagedLoader(streams, self.config.task, each_stage, handover)

    @functools.cached_property
    def _handover(self) -> Handover:
        """In a branch with other sources, each that is at its old place in the list goes on from its trunk's turns."""
        record = self.start.earlier_record
        inherited = Handover(**record.get("order", {}).get("handover", {}))
        if self.start.record or not self.start.trunk:
            return inherited
        trunk_sources = record["data"]["train"]
        old = [source["fingerprint"] for source in trunk_sources]
        new = [stream.fingerprint for stream in self.streams.train.values()]
        if old == new:
            return inherited

        streams = {one["name"]: ConstantStream(0, one["tokens"], one["documents"]) for one in trunk_sources}
        trunk_loader = self._staged_loader(streams, stages.recorded(record), inherited)
        turns = {}
        for seq_len, old_turns in trunk_loader.turns_before(self.start.first_step).items():
            by_place = dict(zip(enumerate(old), old_turns, strict=True))
            turns[seq_len] = [by_place.get(place, 0) for place in enumerate(new)]
        return Handover(self.start.first_step, turns)

    def _stage_loader(self, stage: Stage) -> TrainLoader:
        """For the counts of a stage's steps, and not for their order."""
        shaped = self.in_stage(stage)
        return TrainLoader(
            self.streams.train, self.config.task, shaped._layout_for(self.tokenizer), shaped.settings, Origin()
        )

    def tokens_per_step(self, stage: Stage) -> float:
        if not self.is_staged:
            return self.pace.tokens_per_step
        return self._stage_loader(stage).tokens_per_step

    def _origin(self) -> Origin:
        """Where in the data order the run begins. A branch with another batch size goes on from its trunk's place."""
        if self.start.record:
            return Origin(*self.start.record["order"].get("origin", ()))
        trunk = self.start.trunk
        if not trunk:
            return Origin()
        trunk_order = trunk.record()["order"]
        trunk_batch_size = trunk.config()["batch_size"]
        origin = Origin(*trunk_order["origin"])
        if self.is_staged or trunk_batch_size == self.settings.batch_rows:
            return origin
        return origin.after(self.start.first_step, trunk_order["block"], trunk_batch_size)

    def dummy_batch(self) -> LoadedBatch:
        return dummy_batch(self.config.task, self._layout_for(tokenizers.plain_bytes()))

    def new_model(self) -> Transformer:
        given = self.given_tokenizer
        vocab_size = given.vocab_size if given else self.settings.tokenizer.vocab_size
        longest = max(self.each_shape, key=lambda data: data.settings.seq_len)
        arch = resolve_arch(longest.settings, self.start, vocab_size, longest.target_len)
        check_fits_task(arch, self.config)
        return Transformer(arch, self.config.task.heads())

    def flops_per_token(self, module: Transformer) -> float:
        seq_len = self.settings.seq_len
        task = self.config.task
        flops = cost.flops_per_token(module, seq_len, task.predicted(seq_len), self.target_len)
        return flops + task.other_flops(module.arch, seq_len)

    @property
    def template(self) -> TokenTemplate:
        if self.start.shape:
            return self.start.shape.template
        own = self.config.task.framing(self.tokenizer)
        if not (own.ends and self.start.parent):
            return own
        ends = dict.fromkeys(own.ends + self.start.parent.framing.ends)  # The parent may have more EOS tokens.
        return dataclasses.replace(own, ends=tuple(ends), chat=self.start.parent.framing.chat)

    @property
    def generation(self) -> Generation:
        """A checkpoint's own settings suit the model that it was, so they are not inherited."""
        return Generation()

    @property
    def valid_metrics(self) -> dict[str, Metric]:
        if self.config.task.for_validation().scores_all_text:
            return metric.by_name("loss", "bits_per_byte")
        return metric.by_name("loss")

    def validate(self, trainer: Trainer, params: Params) -> metrics.Line:
        return validation.on_text(trainer, params, self.streams.valid, self.layout, self.settings)

    def test_set(self, files: Sequence[str]) -> Iterable[Any]:
        if not files and self.settings.data.tuning:
            return [text for stream in self.streams.valid.values() for text in stream.decoded(self.tokenizer)]
        if not files:
            return held_out_text(self.sources, self.start.edition, self.tokenizer)
        data = dataclasses.replace(self.settings.data, valid=tuple(files))
        return list(held_out_text(data, tokenizer=self.tokenizer))

    def score(self, model: Model, test_set: Iterable[Any]) -> Scores:
        settings = self.settings
        task = "masked" if model.arch.encoder_layers else "causal"
        options = evaluate.Options(task, settings.data.train, window=settings.seq_len, max_tokens=settings.eval.tokens)
        return corpus.score(model, test_set, options)

    def check(self) -> None:
        self.text.check(self.given_tokenizer)

    def describe(self, steps: int) -> list[str]:
        lines = []
        if self.corpus_tokenizer:
            tokenizer = self.tokenizer
            lines.append(
                f"The tokenizer is the corpus's own ({tokenizer.kind}, {tokenizer.vocab_size:,} pieces), "
                "not the config's."
            )
        spans = list(stages.spans(self.stages_of(steps), self.start.first_step, steps))
        if self.is_staged:
            lines += self._describe_stages(spans, steps)
        loaders = []
        for stage, span in spans:
            loader = self._stage_loader(stage)
            block = loader.order.block if span.stop < steps else 1  # The next stage skips the rest of a round.
            loaders.append((loader, block * ceil_div(len(span), block)))
        for name, stream in self.streams.train.items():
            epochs = sum(loader.epochs_per_step[name] * length for loader, length in loaders)
            lines.append(
                f"{name}: {stream.tokens:,} tokens, {epochs:.3g} epochs in {steps - self.start.first_step:,} steps."
            )
            if self.settings.tokens_per_parameter and epochs > _HARMLESS_EPOCHS:
                lines.append(f"warning: past {_HARMLESS_EPOCHS} epochs a model starts to memorise: give it more text")
        return lines

    def _describe_stages(self, spans: list[tuple[Stage, range]], steps: int) -> list[str]:
        lines = []
        for stage, span in spans:
            mixture = f", mixed as {':'.join(f'{weight:g}' for weight in stage.weights)}" if stage.weights else ""
            batch = f"{stage.batch_size:,} rows of {stage.seq_len:,} tokens"
            lines.append(f"Steps {span.start + 1:,} to {span.stop:,}: {batch}{mixture}.")
        if unreached := [start for start in stages.first_steps(self.settings, steps) if start >= steps]:
            lines.append(f"warning: the run ends before the stage from step {unreached[0]:,}")
        return lines

    @property
    def train_size(self) -> int:
        return sum(stream.documents for stream in self.streams.train.values())

    @property
    def is_quick_to_read(self) -> bool:
        return self.text.is_prepared

    def facts(self) -> dict[str, list[dict[str, Any]]]:
        return {
            split: [
                {
                    "name": name,
                    "fingerprint": stream.fingerprint,
                    "documents": stream.documents,
                    "tokens": stream.tokens,
                    "bytes": stream.bytes,
                }
                for name, stream in streams.items()
            ]
            for split, streams in self.streams._asdict().items()
        }

    def order_facts(self) -> dict[str, Any]:
        order = self.loader.order
        facts = {"block": order.block, "origin": order.origin, "pace": self.pace}
        return facts | {"handover": self._handover._asdict()} if self._handover.step else facts


def _trunk_validation(data: DataSettings, start: Start) -> dict[str, tuple[str, ...]]:
    """The fields of `data` that keep a branch on its trunk's validation text, so that their losses compare."""
    earlier = start.run or start.trunk
    if data.valid or data.held_out_of or not earlier:
        return {}
    earlier_config = earlier.config()
    inherited = {field: tuple(earlier_config.get(f"data.{field}", ())) for field in ("valid", "held_out_of")}
    if start.run:
        return inherited

    trunk_sources = tuple(earlier_config["data.train"])
    if not any(inherited.values()) and trunk_sources != data.train:
        inherited["held_out_of"] = trunk_sources
    try:
        for name in (*inherited["valid"], *inherited["held_out_of"]):
            Source(name, data.text, data.encoding, tfds_dir=data.tfds_dir).checked()
    except UserError as error:
        console.warn(f"the branch validates on its own sources, since its trunk's cannot be read: {error}")
        return {}
    return inherited
