"""Use a fine-tuned model: a label, a score, entities, an answer or a text for each input.

--input may also be a table (CSV, TSV, JSONL or Parquet), which is how to give many pairs or questions.

examples:
  bertgpt predict runs/reviews "A fine film."
  bertgpt predict hf:distilbert/distilbert-base-cased-distilled-squad "Who wrote it?" --context "Austen wrote Emma."
"""

from argparse import ArgumentParser, Namespace
from typing import Any

from bertgpt.cli import common, labelled
from bertgpt.utils import console
from bertgpt.utils.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_and_texts(parser)
    parser.add_argument("--context", metavar="TEXT", help="the passage that holds the answer, or a pair's second text")
    labelled.add_predictions(parser)


def run(args: Namespace) -> None:
    from bertgpt import tasks
    from bertgpt.data.tables import reading
    from bertgpt.data.tables.columns import Wanted
    from bertgpt.tasks.finetuning.text2text import Text2Text

    path = labelled.destination(args, filter(None, [args.input]))
    is_table = args.input and reading.has_columns(args.input)
    require(not (is_table and args.texts), "give TEXT or a table, not both")
    inputs: list[Any] = [] if is_table else common.texts(args)
    model = common.model(args)
    if is_table:
        task = Text2Text(model.framing.template) if model.task == "text2text" else tasks.LABELLED[model.task]()
        task = task if args.context is None else tasks.LABELLED["classify"]()  # The table then holds only questions.
        examples = task.read(
            Wanted(
                [args.input],
                args.text,
                encoding=args.encoding,
                count=model.framing.texts if args.context is None else 1,
            ),
            labelled=False,
        )
        inputs = [example.texts if example.texts[1:] else example.texts[0] for example in examples]
    results = model.predict(inputs, args.context)
    labelled.write(path, [{"input": text, **result} for text, result in zip(inputs, results, strict=True)])
    common.emit(args, {"results": results}, (console.visible(_line(result)) for result in results))


def _line(result: dict[str, Any]) -> str:
    if "label" in result:
        return f"{result['label']} ({result['scores'][result['label']]:.1%})"
    if "entities" in result:
        return "; ".join(f"{e['text']} ({e['type']}, {e['start']}:{e['end']})" for e in result["entities"]) or "(none)"
    if "answer" in result:
        return (
            f"{result['answer']} ({result['start']}:{result['end']}, {result['score']:.1%})"
            if result["answer"]
            else "(no answer)"
        )
    return result["text"] if "text" in result else f"{result['score']:.6g}"
