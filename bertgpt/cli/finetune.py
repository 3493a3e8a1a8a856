"""Fine-tune a model, and score its best checkpoint. The same line again resumes.

It is `train` with the finetune config filled in, so any key can be set with --config.KEY=VALUE. See docs/adapting.md.

examples:
  bertgpt finetune hf:distilbert/distilbert-base-uncased --task classify --train reviews.csv --workdir runs/reviews
  bertgpt finetune runs/bert --task tag --train train.conll --valid dev.conll --lora 8 --workdir runs/ner
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common, labelled
from bertgpt.utils import storage
from bertgpt.utils.errors import require

TASKS = ("classify", "regress", "tag", "qa", "text2text", "contrastive", "causal", "masked")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=common.MODEL_HELP)
    parser.add_argument("--task", required=True, choices=TASKS)
    parser.add_argument("--train", required=True, metavar="FILE", help=labelled.FILE_HELP)
    parser.add_argument("--valid", metavar="FILE", help="picks the best checkpoint (default: a tenth of --train)")
    parser.add_argument("--test", metavar="FILE", help="scores it (default: the validation data)")
    parser.add_argument("--epochs", type=float, metavar="N", help="(default: 3, or up to 20 for a small set)")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only an adapter of this rank, and the head")
    parser.add_argument("--frozen", action="store_true", help="train only the head, on a learned mix of the layers")
    parser.add_argument("--template", help="for text2text: what the input is put into, as in 'summarize: {text}'")
    labelled.add_columns(parser)
    common.add_workdir(parser)
    parser.set_defaults(overrides={})


def run(args: Namespace) -> None:
    require(not args.template or args.task == "text2text", "--template is for --task text2text")
    require(not (args.frozen and args.task in ("causal", "masked")), "--frozen needs a task with a head: use --lora")
    train, valid, test = map(labelled.files, (args.train, args.valid, args.test))
    path = labelled.destination(args, train + valid + test)
    flags = {
        f"data.{name}": getattr(args, name) for name in ("train", "valid", "text", "label", "encoding", "tfds_dir")
    }
    flags |= {"epochs": args.epochs, "adapter.rank": args.lora, "task.template": args.template}
    flags |= dict.fromkeys(("adapter.frozen", "model.mix_layers"), args.frozen or None)
    overrides = {key: value for key, value in flags.items() if value is not None} | args.overrides

    from bertgpt.checkpoints import runs
    from bertgpt.devices import hosts, process
    from bertgpt.training.finetune import finetune

    process.prepare()
    hosts.join(args.coordinator, args.processes, args.process_id)
    with hosts.failing_together():
        workdir = runs.Run(storage.to_path(args.workdir))
        scores, facts = finetune(args.model, args.task, overrides, workdir, test, args.allow_code_change)
    if not hosts.is_first():
        return
    labelled.write(path, scores.predictions)
    bias = "." if test else ", which also chose it: give --test for a figure to publish."
    notes = [f"That is step {facts['step']:,} of {args.workdir}, on the {'test' if test else 'validation'} data{bias}"]
    if weights := facts.get("layer_weights"):
        notes.append(f"Layer weights, from the embeddings up: {' '.join(f'{weight:.3f}' for weight in weights)}")
    labelled.emit(args, scores, facts, notes)
