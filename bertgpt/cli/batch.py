"""Show the rows that a step trains on, with their masks and targets.

A target is marked as [what the model sees→what it must predict]. If every position predicts the next
token, the targets are shown on a separate line.

example:
  bertgpt batch --config bert --step 0 --config.batch_size=4
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common
from bertgpt.utils import console
from bertgpt.utils.errors import require

if TYPE_CHECKING:
    from bertgpt.batch import Batch
    from bertgpt.data.tokenizers import Tokenizer


def add_arguments(parser: ArgumentParser) -> None:
    common.add_config(parser)
    parser.add_argument(
        "--step", type=int, default=0, metavar="N", help="the step to show, counting from 0 (default: 0)"
    )


def run(args: Namespace) -> None:
    require(0 <= args.step < 2**32, f"--step must be from 0 to {2**32 - 1}, not {args.step}")
    job = common.job(args)
    batch = job.loader.at(args.step).batch
    rows = [_describe_row(batch, row, job.data.tokenizer) for row in range(len(batch.last.ids))]
    common.emit(args, {"results": rows}, _lines(rows))


def _describe_row(batch: "Batch", row: int, tokenizer: "Tokenizer") -> dict[str, Any]:
    input_tokens = batch.first
    ids = input_tokens.ids[row].tolist()
    fields: dict[str, Any] = {"inputs": tokenizer.decode(ids, specials=True), "targets": "", "input_ids": ids}
    for name, target in batch.targets.items():
        is_scored = target.weights[row] > 0
        labels = target.labels[row][is_scored].tolist()
        if name == "replaced":  # The generator decides its labels, on the device.
            continue
        if name not in ("tokens", "generator"):
            fields[name] = labels
            continue
        fields["targets"] = tokenizer.decode(labels, specials=True)
        fields["target_ids"] = labels
        if target.at is None:
            (positions,) = is_scored.nonzero()
            fields["target_at"] = positions.tolist()
        else:
            fields["target_at"] = target.at[row][is_scored].tolist()
            fields["marked"] = _mark_targets(ids, fields["target_at"], labels, tokenizer)
    return fields


def _mark_targets(ids: list[int], positions: list[int], labels: list[int], tokenizer: "Tokenizer") -> str:
    """The row's text, with [input→label] at each position that has a target."""
    text = ""
    start = 0
    for position, label in zip(positions, labels, strict=True):
        text += tokenizer.decode(ids[start:position], specials=True)
        text += f"[{tokenizer.show(ids[position])}→{tokenizer.show(label)}]"
        start = position + 1
    return text + tokenizer.decode(ids[start:], specials=True)


def _lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    for index, row in enumerate(rows):
        yield f"row {index}"
        fields = {key: value for key, value in row.items() if not key.endswith(("_ids", "_at"))}
        if marked := fields.pop("marked", None):
            fields["inputs"] = marked
            del fields["targets"]
        for key, value in fields.items():
            yield f"  {key + ':':9}" + console.visible(str(value))
