"""Fine-tune a model, and score its best checkpoint. Run the same command again to resume.

This is `train` with the finetune config, so any key can be set with --config.KEY=VALUE. See docs/adapting.md.

examples:
  bertgpt finetune hf:distilbert/distilbert-base-uncased --task classify --train reviews.csv --workdir runs/reviews
  bertgpt finetune runs/bert --task tag --train train.conll --valid dev.conll --lora 8 --workdir runs/ner
"""

from argparse import ArgumentParser, Namespace
from typing import Any

from bertgpt.cli import common, labelled
from bertgpt.utils import storage
from bertgpt.utils.errors import require

TASKS = ("classify", "multilabel", "regress", "tag", "qa", "text2text", "contrastive", "causal", "masked")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=common.MODEL_HELP)
    parser.add_argument("--task", required=True, choices=TASKS, help="what to fine-tune for")
    parser.add_argument("--train", required=True, metavar="FILE", help=labelled.FILE_HELP)
    parser.add_argument(
        "--valid",
        metavar="FILE",
        help="validation data, which selects the best checkpoint (default: a tenth of --train)",
    )
    parser.add_argument(
        "--test", metavar="FILE", help="test data, on which that checkpoint is scored (default: the validation data)"
    )
    parser.add_argument(
        "--epochs", type=float, metavar="N", help="passes over --train (default: 3, or up to 20 for a small set)"
    )
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only a LoRA adapter of this rank, and the head")
    parser.add_argument("--frozen", action="store_true", help="train only the head, on a learned mix of the layers")
    parser.add_argument("--template", help="for text2text: a prompt for each input, as in 'summarize: {text}'")
    labelled.add_columns(parser)
    common.add_code(parser)
    common.add_workdir(parser)
    parser.set_defaults(overrides={})


def run(args: Namespace) -> None:
    require(not args.template or args.task == "text2text", "--template is for --task text2text")
    require(not (args.frozen and args.task in ("causal", "masked")), "--frozen needs a task with a head: use --lora")
    train_files = labelled.files(args.train)
    valid_files = labelled.files(args.valid)
    test_files = labelled.files(args.test)
    predictions_path = labelled.predictions_path(args, train_files + valid_files + test_files)

    from bertgpt.checkpoints import runs
    from bertgpt.devices import hosts, process
    from bertgpt.training.finetune import finetune

    process.prepare()
    hosts.join(args.coordinator, args.processes, args.process_id)
    with hosts.failing_together():
        workdir = runs.Run(storage.to_path(args.workdir))
        scores, facts = finetune(
            args.model, args.task, _overrides(args), workdir, test_files, args.allow_code_change, code=common.code(args)
        )
    if not hosts.is_first():
        return
    labelled.write_predictions(predictions_path, scores.predictions)
    labelled.emit_scores(args, scores, facts, _notes(args.workdir, facts, has_test_data=bool(test_files)))


def _overrides(args: Namespace) -> dict[str, Any]:
    """The config keys that the flags stand for. An explicit --config.KEY takes precedence."""
    keys = {
        "data.train": args.train,
        "data.valid": args.valid,
        "data.text": args.text,
        "data.label": args.label,
        "data.no_label": args.no_label,
        "data.encoding": args.encoding,
        "data.tfds_dir": args.tfds_dir,
        "epochs": args.epochs,
        "adapter.rank": args.lora,
        "task.template": args.template,
    }
    if args.frozen:
        keys |= {"adapter.frozen": True, "model.mix_layers": True}
    return {key: value for key, value in keys.items() if value is not None} | args.overrides


def _notes(workdir: str, facts: dict[str, Any], has_test_data: bool) -> list[str]:
    checkpoint = f"That is step {facts['step']:,} of {workdir}"
    if has_test_data:
        notes = [f"{checkpoint}, on the test data."]
    else:
        notes = [f"{checkpoint}, on the validation data, which also chose it: give --test for a figure to publish."]
    if weights := facts.get("layer_weights"):
        listing = " ".join(f"{weight:.3f}" for weight in weights)
        notes.append(f"Layer weights, from the embeddings up: {listing}")
    return notes
