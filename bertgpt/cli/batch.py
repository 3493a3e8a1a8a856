"""Show the rows that a step trains on, with their masks and targets.

A target is marked as [what the model sees→what it must predict]. Where every position predicts the next
token, the targets stand on a line of their own.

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
    parser.add_argument("--step", type=int, default=0, metavar="N", help="counts from 0 (default: 0)")


def run(args: Namespace) -> None:
    require(0 <= args.step < 2**32, f"--step must be from 0 to {2**32 - 1}, not {args.step}")
    job = common.job(args)
    batch = job.data.loader.at(args.step).batch
    rows = [_describe(batch, row, job.data.tokenizer) for row in range(len(batch.last.ids))]
    common.emit(args, {"results": rows}, _lines(rows))


def _describe(batch: "Batch", row: int, tokenizer: "Tokenizer") -> dict[str, Any]:
    ids = batch.last.ids[row].tolist()
    described: dict[str, Any] = {"inputs": tokenizer.decode(ids, specials=True), "targets": "", "input_ids": ids}
    if batch.encoder and batch.decoder:
        ids = batch.encoder.ids[row].tolist()
        described |= {"inputs": tokenizer.decode(ids, specials=True), "input_ids": ids}
    for name, target in batch.targets.items():
        used = target.weights[row] > 0
        labels = target.labels[row][used].tolist()
        if name != "tokens":
            described[name] = labels
            continue
        at = (used.nonzero()[0] if target.at is None else target.at[row][used]).tolist()
        described |= {"targets": tokenizer.decode(labels, specials=True), "target_ids": labels, "target_at": at}
        if target.at is not None:
            marked, start = "", 0
            for place, label in zip(at, labels, strict=True):
                marked += tokenizer.decode(ids[start:place], specials=True)
                marked += f"[{tokenizer.show(ids[place])}→{tokenizer.show(label)}]"
                start = place + 1
            described["marked"] = marked + tokenizer.decode(ids[start:], specials=True)
    return described


def _lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    for index, row in enumerate(rows):
        yield f"row {index}"
        shown = {key: value for key, value in row.items() if not key.endswith(("_ids", "_at"))}
        if marked := shown.pop("marked", None):
            shown["inputs"] = marked
            del shown["targets"]
        for key, value in shown.items():
            yield f"  {key + ':':9}" + console.visible(str(value))
