"""Works out what a config means: its tokenizer, data, model and length. Nothing here compiles or writes to a run."""

import copy
import dataclasses
import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from bertgpt import console, formats, runs, schema, storage, tokenizers
from bertgpt.batch import Batch
from bertgpt.config import Resolved, resolve
from bertgpt.data.order import Origin
from bertgpt.data.prepare import Streams, Text
from bertgpt.errors import require
from bertgpt.framing import Framing, Generation
from bertgpt.model import cost
from bertgpt.model.arch import Filled
from bertgpt.model.transformer import Transformer
from bertgpt.stored import Stored
from bertgpt.supply.text import Rows, TrainBatches, specimen
from bertgpt.tasks import Layout

_TUNABLE = ("dropout", "attention_dropout")  # The `model.*` keys that a new run may change in an old model.


@dataclass
class Job:
    """Each part is worked out on first use, so `info` reads no text and `batch` needs no device."""

    config: Resolved
    existing: runs.Run | None = None
    """The run that this continues. What it recorded wins, so that a resume needs no parent."""
    shared_cache: Path | None = None
    """Takes the place of this machine's own cache, unless the config names one."""

    def __post_init__(self) -> None:
        self.settings, self.task = self.config.settings, self.config.task
        self.record = self.existing.record() if self.existing else {}

    def without_bucket(self) -> "Job":
        """For planning with no cloud account: `tokenizer.vocab_size` stands for a tokenizer that is in a bucket."""
        data, flat = self.settings.data, self.config.flat
        if any(map(storage.is_remote, data.train + data.valid)):
            flat = flat | {"data.train": [], "data.valid": [], "data.weights": []}
        return type(self)(
            resolve(flat | {"tokenizer.path": None} if storage.is_remote(flat["tokenizer.path"] or "") else flat)
        )

    @functools.cached_property
    def parent(self) -> Stored | None:
        """The model that `init` or `branch` names."""
        name = self.settings.init or self.settings.branch
        if recorded := self.record.get("parent"):
            name = recorded["path"] + ("" if recorded["step"] is None else f"@{recorded['step']}")
        if name and self.settings.branch:
            require(formats.is_run(name), f"branch={name} is not a run, so it has no optimizer state: use init")
        return formats.find_model(name) if name else None

    @functools.cached_property
    def trunk(self) -> runs.Run | None:
        """The run that this is a branch of."""
        return runs.find(self.parent.name)[0] if self.settings.branch and self.parent else None

    @functools.cached_property
    def text(self) -> Text:
        return Text(self.settings.data, self.shared_cache)

    @functools.cached_property
    def given_tokenizer(self) -> tokenizers.Tokenizer | None:
        if self.existing and tokenizers.exists(self.existing.tokenizer):
            return tokenizers.load(self.existing.tokenizer)
        path = self.settings.tokenizer.path
        found = (self.parent and self.parent.tokenizer) or (formats.find_tokenizer(path) if path else self.text.carried)
        require(found or not self.parent, f"init={self.settings.init} has no tokenizer: set tokenizer.path")
        if path and self.settings.init and self.parent and self.parent.tokenizer:
            console.warn(f"tokenizer.path is not used, because {self.settings.init} has a tokenizer")
        return found and found.having(self.task.needs)

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        return self.given_tokenizer or self.text.tokenizer(self.settings.tokenizer)

    @functools.cached_property
    def streams(self) -> Streams:
        return self.text.streams(self.tokenizer)

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.tokenizer, self.settings.seq_len, self.target_len, self.settings.data.isolate)

    @property
    def target_len(self) -> int:
        given = self.settings.target_len
        require(not given or len(self.task.stacks) == 2, "target_len is for encoder-decoders only")
        return given or self.task.target_len(self.settings.seq_len)

    @property
    def framing(self) -> Framing:
        if self.existing:
            return formats.shape(self.record)[2]
        own, inherited = self.task.framing(self.tokenizer), self.parent.framing.ends if self.parent else ()
        return dataclasses.replace(own, ends=tuple(dict.fromkeys(own.ends + inherited))) if own.ends else own

    @property
    def generation(self) -> Generation:
        return self.parent.generation if self.parent and self.model.arch.decoder_layers else Generation()

    @functools.cached_property
    def batches(self) -> Any:
        """With `at(step, rows)`, `tokens_per_step` and `steps_per_epoch`."""
        origin = Origin(*self.record.get("order", {}).get("origin", ()))
        if not self.record and self.trunk:
            order, batch_size = self.trunk.record()["order"], self.trunk.config()["batch_size"]
            origin = Origin(*order["origin"])
            if batch_size != self.settings.batch_size:
                origin = origin.after(self.first_step, order["block"], batch_size)
        return TrainBatches(self.streams.train, self.task, self.layout, self.settings, origin)

    @property
    def first_step(self) -> int:
        if not self.settings.branch:
            return 0
        return self.record["parent"]["step"] if self.record else (self.parent and self.parent.step) or 0

    @property
    def pace(self) -> tuple[float, float]:
        """(a, b), where a + b x step corpus tokens have been read. Only a branch that changes b has an a."""
        if self.record:
            return tuple(self.record["order"]["pace"])
        per_step = self.batches.tokens_per_step
        before, earlier_per_step = self.trunk.record()["order"]["pace"] if self.trunk else (0, 0)
        return before + self.first_step * (earlier_per_step - per_step), per_step

    @property
    def steps(self) -> int:
        settings = self.settings
        if settings.tokens:
            return math.ceil((settings.tokens - self.pace[0]) / self.pace[1] - 1e-9)
        if settings.steps and not settings.epochs:
            return settings.steps
        epochs = settings.epochs or min(max(3, math.ceil(200 / self.batches.steps_per_epoch)), 20)
        return math.ceil(epochs * self.batches.steps_per_epoch - 1e-9)

    @property
    def eval_every(self) -> int:
        return self.settings.eval.every or math.ceil(self.batches.steps_per_epoch)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The `valid/` metrics that can judge a checkpoint."""
        return ("loss", *["bits_per_byte"] * self.task.for_validation().scores_all_text)

    def data_facts(self) -> dict[str, list[dict[str, Any]]]:
        """For `run.json`, like `order`."""
        facts = ("fingerprint", "documents", "tokens", "bytes")
        return {
            side: [
                {"name": name, **{fact: getattr(stream, fact) for fact in facts}} for name, stream in streams.items()
            ]
            for side, streams in self.streams._asdict().items()
        }

    def order(self) -> dict[str, Any]:
        return {"block": self.batches.order.block, "origin": self.batches.order.origin, "pace": self.pace}

    def describe_data(self) -> list[str]:
        lines, steps = [], self.steps - self.first_step
        if self.text.carried:
            kind, size = self.tokenizer.kind, self.tokenizer.vocab_size
            lines.append(f"The tokenizer is the corpus's own ({kind}, {size:,} pieces), not the config's.")
        for name, epochs in self.batches.epochs_per_step.items():
            lines.append(
                f"{name}: {self.streams.train[name].tokens:,} tokens, {epochs * steps:.3g} epochs in {steps:,} steps."
            )
        return lines

    def check_data(self) -> None:
        """Refuses what it can without tokenizing."""
        self.text.check(self.given_tokenizer)

    def specimen(self) -> Rows:
        """A batch of the largest shapes, with any number of rows."""
        settings = self.settings
        return specimen(
            self.task, Layout(tokenizers.plain_bytes(), settings.seq_len, self.target_len, settings.data.isolate)
        )

    def abstract_batch(self) -> Batch:
        """The shapes of the largest batch."""
        rows = self.settings.batch_size
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), self.specimen().batch)

    def having(self, config: Resolved) -> "Job":
        """The same job under a config that differs only in `FREE_KEYS`. What is worked out already is shared."""
        other = copy.copy(self)
        other.config = config
        other.settings = config.settings
        return other

    @property
    def flat(self) -> schema.Flat:
        """The config as it is recorded: with what `init` or `tokenizer.path` put in place of the keys they override."""
        flat = self.config.flat | {"log.profile": False}  # Which is for one start.
        if self.settings.init or self.settings.tokenizer.path or self.text.carried:
            flat["tokenizer.vocab_size"] = self.tokenizer.vocab_size
        if self.settings.init:
            arch = {
                name: value
                for name, value in vars(self.model.arch).items()
                if name not in (*_TUNABLE, "causal", "mix_layers")
            }
            flat |= {f"model.{name}": list(v) if isinstance(v, tuple) else v for name, v in arch.items()}
        return flat

    @functools.cached_property
    def model(self) -> Transformer:
        if self.existing:
            return Transformer(*formats.shape(self.record)[:2])
        return self._new_model()

    def _new_model(self) -> Transformer:
        arch = self._arch()
        require(
            arch.stacks == self.task.stacks,
            f"task.name={self.config.flat['task.name']} needs "
            f"{' and '.join(f'model.{stack}_layers' for stack in self.task.stacks)} above 0 and no other stack, and "
            f"this model has {arch.encoder_layers} encoder and {arch.decoder_layers} decoder layers",
        )
        types = self.task.token_types()
        require(
            not 0 < arch.token_types < types,
            f"this task needs model.token_types={types}, and the model has {arch.token_types}: change it, or task.nsp",
        )
        return Transformer(arch, self.task.heads())

    def _arch(self) -> Filled:
        settings, given = self.settings, self.given_tokenizer
        pieces = given.vocab_size if given else settings.tokenizer.vocab_size
        longest = max(settings.seq_len, self.target_len)
        arch = settings.model.filled(pieces, longest)
        arch = self._inherit(arch, self.parent) if self.parent else arch
        advice = (
            "it lacks special tokens that this task needs; use its own family's recipe" if self.parent else "raise it"
        )
        require(
            arch.vocab_size >= pieces, f"model.vocab_size={arch.vocab_size} is below the tokenizer's {pieces}: {advice}"
        )
        require(longest <= arch.context, f"rows of {longest} tokens are longer than model.context={arch.context}")
        return arch

    def _inherit(self, own: Filled, parent: Stored) -> Filled:
        context = parent.arch.context if parent.arch.positions == "learned" else max(parent.arch.context, own.context)
        arch = dataclasses.replace(parent.arch, context=context, **{name: getattr(own, name) for name in _TUNABLE})
        if not self.trunk:
            causal = arch.causal if self.settings.model.causal is None else own.causal
            return dataclasses.replace(arch, causal=causal, token_head=True, mix_layers=own.mix_layers)
        before, now = self.trunk.config(), self.flat
        adapted = before.get("adapter.rank") or before.get("adapter.frozen")
        require(not adapted, f"{parent.name} trained only an adapter, so it cannot be branched: use init")
        free = [f"model.{name}" for name in (*_TUNABLE, "context")]
        fixed = [key for key in now if key.startswith(("model.", "tokenizer.", "optim.name")) and key not in free]
        changed = [key for key in fixed if before.get(key, now[key]) != now[key]]
        changed += ["the task's heads"] * (parent.heads != self.task.heads())
        require(not changed, f"a branch cannot change {', '.join(changed)}: start from --config {parent.name}")
        return arch

    @functools.cached_property
    def flops_per_token(self) -> float:
        seq_len = self.settings.seq_len
        return cost.flops_per_token(self.model, seq_len, self.task.predicted(seq_len), self.target_len)
