"""Score a model on a file, with 95% bootstrap confidence intervals.

TASK is perplexity, last-word, choice, pairs or retrieval; or a fine-tuning task: classify, multilabel, regress, tag,
qa, text2text, contrastive, causal or masked. A model with no classification head is prompted instead.
See docs/adapting.md.

examples:
  bertgpt eval hf:openai-community/gpt2 --task perplexity --data wiki.test.raw --window 1024 --stride 512
  bertgpt eval runs/gpt --task classify --data dev.tsv --template '{text} It was' --label-words bad,good --shots 4
"""

import dataclasses
from argparse import ArgumentParser, Namespace

from bertgpt.cli import common, labelled


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("--task", required=True, help="one of the tasks above")
    parser.add_argument(
        "--data", required=True, metavar="FILE", help=f"{labelled.FILE_HELP}; for perplexity, any SOURCE"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="score only the first N examples or documents")
    labelled.add_columns(parser)
    parser.add_argument(
        "--window", type=int, metavar="N", help="the longest sequence, in tokens (default: the model's)"
    )
    parser.add_argument(
        "--pool", choices=("mean", "cls", "last"), help="for retrieval: how to pool over tokens, as in embed"
    )
    group = parser.add_argument_group("perplexity")
    group.add_argument("--stride", type=int, metavar="N", help="the tokens between windows (default: half the window)")
    group.add_argument("--max-tokens", type=int, metavar="N", help="score only the first N tokens")
    common.add_chat(parser)
    group = parser.add_argument_group("prompting")
    group.add_argument(
        "--template", help="a prompt with {COLUMN} fields; the answer goes at [MASK], or else at the end"
    )
    group.add_argument(
        "--label-words", metavar="WORDS", help="a word for each label: bad,good in sorted order, or 0=bad,1=good"
    )
    group.add_argument("--choices", metavar="COL,COL", help="the columns that hold the choices")
    group.add_argument("--first-choice", type=int, choices=(0, 1), help="the answers' number for the first choice")
    group.add_argument("--shots", type=int, default=0, metavar="K", help="put K solved examples before each prompt")
    group.add_argument(
        "--shots-from", metavar="FILE", help="draw the shots from this file (default: the rest of --data)"
    )
    group.add_argument("--seed", type=int, default=0, metavar="S", help="the seed for drawing the shots (default: 0)")
    group = parser.add_argument_group("text2text", "These work as in `bertgpt generate`.")
    group.add_argument("--beams", type=int, metavar="N", help="use beam search with N beams")
    group.add_argument("--max-new-tokens", type=int, metavar="N", help="generate at most N tokens")
    group.add_argument("--early-stopping", action="store_true", default=None, help="stop once N beams have finished")
    group.add_argument("--plain", action="store_true", help="ignore the checkpoint's own generation settings")


def run(args: Namespace) -> None:
    from bertgpt import evaluate
    from bertgpt.evaluate.options import TASKS

    args.data = labelled.files(args.data)
    args.shots_from = labelled.files(args.shots_from)
    option_names = [field.name for field in dataclasses.fields(evaluate.Options)]
    options = evaluate.Options(**{name: getattr(args, name) for name in option_names})
    predictions_path = labelled.predictions_path(args, args.data + args.shots_from)
    model = common.model(args)
    if "chat" in TASKS[options.task] and not model.heads:
        common.hint_at_chat(args, model)
    scores = evaluate.score(model, options)
    labelled.write_predictions(predictions_path, scores.predictions)
    labelled.emit_scores(args, scores, {})
