"""Score a model on a file, with 95% bootstrap intervals.

TASK is perplexity, last-word, choice, pairs or retrieval; or a fine-tuning task: classify, regress, tag, qa, text2text,
contrastive, causal or masked. A model with no head does classify by prompting. See docs/adapting.md.

examples:
  bertgpt eval hf:openai-community/gpt2 --task perplexity --data wiki.test.raw --window 1024 --stride 512
  bertgpt eval runs/gpt --task classify --data dev.tsv --template '{text} It was' --label-words bad,good --shots 4
"""

import dataclasses
from argparse import ArgumentParser, Namespace

from bertgpt.cli import common, labelled


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("--task", required=True)
    parser.add_argument(
        "--data", required=True, metavar="FILE", help=f"{labelled.FILE_HELP}; for perplexity, any SOURCE"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N examples or documents")
    labelled.add_columns(parser)
    parser.add_argument("--window", type=int, metavar="N", help="the longest row, in tokens (default: the model's)")
    parser.add_argument("--pool", choices=("mean", "cls", "last"), help="for retrieval, as for embed")
    group = parser.add_argument_group("perplexity")
    group.add_argument("--stride", type=int, metavar="N", help="(default: half the window)")
    group.add_argument("--max-tokens", type=int, metavar="N", help="only the first N tokens")
    group = parser.add_argument_group("prompting")
    group.add_argument("--template", help="with {COLUMN} fields. The answer goes at [MASK], or else at the end")
    group.add_argument("--label-words", metavar="WORDS", help="bad,good in the labels' sorted order, or 0=bad,1=good")
    group.add_argument("--choices", metavar="COL,COL", help="the columns that hold the choices")
    group.add_argument("--shots", type=int, default=0, metavar="K", help="solved examples before each one")
    group.add_argument("--shots-from", metavar="FILE", help="(default: the other examples of --data)")
    group.add_argument("--seed", type=int, default=0, metavar="S", help="draws the shots (default: 0)")
    group = parser.add_argument_group("text2text", "As for generate.")
    group.add_argument("--beams", type=int, metavar="N")
    group.add_argument("--max-new-tokens", type=int, metavar="N")
    group.add_argument("--early-stopping", action="store_true", default=None, help="stop once N beams have finished")
    group.add_argument("--plain", action="store_true", help="ignore the checkpoint's own generation settings")


def run(args: Namespace) -> None:
    from bertgpt import evaluate

    args.data, args.shots_from = labelled.files(args.data), labelled.files(args.shots_from)
    options = evaluate.Options(
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(evaluate.Options)}
    )
    path = labelled.destination(args, args.data + args.shots_from)
    scores = evaluate.score(common.model(args), options)
    labelled.write(path, scores.predictions)
    labelled.emit(args, scores, {})
