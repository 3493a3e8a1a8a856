"""Run a fine-tuned model: predict a label, a score, entities, an answer or a text for each input.

--input may also be a table (CSV, TSV, JSONL or Parquet). Use one to give many pairs or questions.

examples:
  bertgpt predict runs/reviews "A fine film."
  bertgpt predict hf:distilbert/distilbert-base-cased-distilled-squad "Who wrote it?" --context "Austen wrote Emma."
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common, labelled
from bertgpt.utils import console
from bertgpt.utils.errors import require

if TYPE_CHECKING:
    from bertgpt.pretrained import Model


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_and_texts(parser)
    parser.add_argument("--context", metavar="TEXT", help="the passage that holds the answer, or a pair's second text")
    labelled.add_predictions(parser)


def run(args: Namespace) -> None:
    from bertgpt.data.tables import reading

    predictions_path = labelled.predictions_path(args, [args.input] if args.input else [])
    inputs: list[Any]
    if args.input and reading.has_columns(args.input):
        require(not args.texts, "give TEXT or a table, not both")
        model = common.model(args)
        inputs = _read_table(args, model)
    else:
        model, inputs = common.model_and_texts(args)

    results = model.predict(inputs, args.context)
    rows = [{"input": text, **result} for text, result in zip(inputs, results, strict=True)]
    labelled.write_predictions(predictions_path, rows)
    common.emit(args, {"results": results}, (console.visible(_format_result(result)) for result in results))


def _read_table(args: Namespace, model: "Model") -> list[Any]:
    """Each row's text, or its pair of texts, read as the model's task reads them."""
    from bertgpt import tasks
    from bertgpt.data.tables.columns import Wanted
    from bertgpt.tasks.finetuning.text2text import Text2Text

    task = Text2Text(model.framing.template) if model.task == "text2text" else model.labelled_task(model.task)
    texts_per_row = model.framing.texts
    if args.context is not None:  # The table then holds only questions.
        task = tasks.LABELLED["classify"]()
        texts_per_row = 1
    wanted = Wanted([args.input], args.text, encoding=args.encoding, count=texts_per_row)
    examples = task.read(wanted, labelled=False)
    return [example.texts if len(example.texts) > 1 else example.texts[0] for example in examples]


def _format_result(result: dict[str, Any]) -> str:
    if "label" in result:
        probability = result["scores"][result["label"]]
        return f"{result['label']} ({probability:.1%})"
    if "labels" in result:
        return "; ".join(f"{label} ({result['scores'][label]:.1%})" for label in result["labels"]) or "(none)"
    if "entities" in result:
        return "; ".join(_format_entity(entity) for entity in result["entities"]) or "(none)"
    if "answer" in result:
        if not result["answer"]:
            return "(no answer)"
        return f"{result['answer']} ({result['start']}:{result['end']}, {result['score']:.1%})"
    if "text" in result:
        return result["text"]
    return f"{result['score']:.6g}"


def _format_entity(entity: dict[str, Any]) -> str:
    return f"{entity['text']} ({entity['type']}, {entity['start']}:{entity['end']})"
