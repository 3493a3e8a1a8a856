"""Find the documents nearest to each text, by the cosine of their vectors.

example:
  bertgpt search hf:sentence-transformers/all-MiniLM-L6-v2 --documents notes.txt "how do I resume?"
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common, embed


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_and_texts(parser)
    parser.add_argument("--documents", required=True, metavar="FILE", help="one document a line, or JSONL")
    parser.add_argument("--top", type=int, default=5, metavar="K", help="(default: 5)")
    embed.add_pooling(parser)


def run(args: Namespace) -> None:
    documents = common.read_texts(args.documents, args.text, args.encoding)
    model, texts = common.model_and_texts(args)
    results, lines = model.search(texts, documents, args.top, args.pool, args.layer), []
    for text, result in zip(texts, results, strict=True):
        lines += [
            text,
            *(f"  {h['score']:6.3f} {h['index']:6}  {' '.join(h['text'].split())[:100]}" for h in result["hits"]),
        ]
    common.emit(args, {"results": results}, lines)
