"""Whether runs' values of a metric measure the same thing, and so may be ranked or tested."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bertgpt.checkpoints import runs
from bertgpt.data import tokenizers
from bertgpt.evaluate import during_training
from bertgpt.study.entries import Entry
from bertgpt.utils import storage
from bertgpt.utils.errors import UserError

_BITS_PER_BYTE = "valid/bits_per_byte"
_PER_TOKEN = ("loss", "perplexity", "bits_per_byte")


def why_not_comparable(metric: str, entries: Sequence[Entry]) -> str | None:
    """A note for the user if the entries' values of the metric do not measure the same thing, or else None."""
    entries = _measured(metric, entries)
    confounds = _confounds(metric, entries)
    if not confounds:
        return None
    all_have_bits_per_byte = all(entry.final_metrics.get(_BITS_PER_BYTE) for entry in entries)
    if metric != _BITS_PER_BYTE and all_have_bits_per_byte and not _confounds(_BITS_PER_BYTE, entries):
        remedy = f"{_BITS_PER_BYTE}, which is comparable here"
    else:
        remedy = "a downstream score, or bits per byte on one text (for decoders with lossless tokenizers)"
    differences = " and ".join(confounds)
    return f"{metric} is not comparable, so it is not ranked: the runs differ in {differences}. Compare {remedy}."


def mixed_seed_notes(metric: str, entries: Sequence[Entry]) -> Iterator[str]:
    """A note for each variant whose own seeds are not comparable, as when a file was edited between them."""
    entries = _measured(metric, entries)
    for variant in dict.fromkeys(entry.variant for entry in entries):
        seeds = [entry for entry in entries if entry.variant == variant]
        if confounds := _confounds(metric, seeds):
            differences = " and ".join(confounds)
            yield f"The seeds of {variant} differ in {differences}, so do not use its mean {metric}: use a new workdir."


def _measured(metric: str, entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.final_metrics.get(metric) is not None]


def _confounds(metric: str, entries: Sequence[Entry]) -> list[str]:
    """The conditions of measurement that the metric depends on, and that vary among the entries."""

    def varies(condition: Callable[[Entry], Any]) -> bool:
        return len({repr(condition(entry)) for entry in entries}) > 1

    def varies_where_recorded(condition: Callable[[Entry], str | None]) -> bool:
        return len({condition(entry) for entry in entries} - {None}) > 1

    confounds = []
    prefix, _, quantity = metric.partition("/")
    if prefix == "eval":
        name, _, _ = quantity.partition("/")
        if varies(lambda entry: during_training.parse(entry.settings.get("eval.tasks", ())).get(name)):
            confounds.append("eval.tasks")
        elif varies_where_recorded(lambda entry: (entry.record.get("evaluated") or {}).get(name)):
            confounds.append("the data scored")
        is_per_token = quantity.endswith(("/loss", "/perplexity"))
        is_of_lossy_text = quantity.endswith("/bits_per_byte") and not all(map(_has_lossless_tokenizer, entries))
        if (is_per_token or is_of_lossy_text) and varies(lambda entry: entry.record["tokenizer"]):
            confounds.append("tokenizer")
        return confounds
    if prefix not in ("train", "valid"):  # Then it names a downstream step.
        names_vary = varies(lambda entry: entry.conditions(prefix).get("data"))
        if names_vary or varies_where_recorded(lambda entry: entry.conditions(prefix).get("files")):
            confounds.append("the data scored")
        if quantity in ("loss", "perplexity") and varies(lambda entry: entry.conditions(prefix).get("tokenizer")):
            confounds.append("tokenizer")
        recorded = [entry.conditions(prefix) for entry in entries if "lossy_tokenizer" in entry.conditions(prefix)]
        if quantity == "bits_per_byte" and len({each["lossy_tokenizer"] for each in recorded}) > 1:
            confounds.append("tokenizer")
        return confounds

    split = prefix
    tokenizer_varies = varies(lambda entry: entry.record["tokenizer"])
    is_per_byte = "bits_per_byte" in quantity and all(_has_lossless_tokenizer(entry) for entry in entries)
    if any(word in quantity for word in _PER_TOKEN):
        if tokenizer_varies and not is_per_byte:
            confounds.append("tokenizer")
        if varies(lambda entry: _objective(entry, split)):
            confounds.append("objective")
        if not any("examples" in source for entry in entries for source in entry.record["data"][split]):
            # On packed text, these decide how much context a token is predicted from.
            confounds += [
                key for key in ("seq_len", "data.isolate") if len({entry.settings[key] for entry in entries}) > 1
            ]
    if varies(lambda entry: _data_identity(entry, split, tokenizer_varies)):
        confounds.append("validation set" if split == "valid" else "training set")
    return confounds


def _has_lossless_tokenizer(entry: Entry) -> bool:
    return tokenizers.load(entry.run.tokenizer).lossless


def _objective(entry: Entry, split: str) -> Any:
    task = {key: value for key, value in entry.settings.items() if key.startswith("task.")}
    task.pop("task.z_loss", None)  # It is logged apart.
    if split == "valid" and not entry.settings.get("data.tuning"):  # Tuning validates on the task as it is trained.
        task = entry.record.get("validation_task", task)
    arch = entry.record["arch"]
    return arch["causal"], bool(arch.get("encoder_layers")), arch.get("generator_share") or 0, task


def _data_identity(entry: Entry, split: str, tokenizer_varies: bool) -> Any:
    """A corpus's fingerprint is of its token ids, so across tokenizers its size must identify it."""
    corpora = []
    for corpus in entry.record["data"][split]:
        if tokenizer_varies and "bytes" in corpus:
            corpora.append((corpus["documents"], corpus["bytes"]))
        else:
            corpora.append(corpus["fingerprint"])
    token_limit = entry.settings["eval.tokens"] if split == "valid" else None
    return corpora, token_limit


def mixed_precision_notes(entries: Sequence[Entry]) -> list[str]:
    """One note if runs used two precisions at the same stage of training, as `precision=auto` can on two machines."""
    records_by_stage = collections.defaultdict(list)
    for entry in entries:
        stages = {"": entry.run}
        stages |= {name: runs.Run(entry.path / "then" / name) for name in storage.names(entry.path / "then")}
        for stage, run in stages.items():
            with contextlib.suppress(UserError):  # A trial that pretrains nothing has no record of its own.
                records_by_stage[stage].append(run.record())
    for records in records_by_stage.values():
        if len({record["precision"] for record in records}) > 1:
            chosen_by_auto = {record["precision"] for record in records if record["config"].get("precision") == "auto"}
            cause = "precision=auto chose" if len(chosen_by_auto) > 1 else "The precision was"
            return [f"{cause} bfloat16 for some runs and float32 for others, which may account for a difference."]
    return []
