"""Find the documents nearest to each text, by the cosine similarity of their embeddings.

example:
  bertgpt search hf:sentence-transformers/all-MiniLM-L6-v2 --documents notes.txt "how do I resume?"
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common, embed

_EXCERPT_LENGTH = 100


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_and_texts(parser)
    parser.add_argument(
        "--documents", required=True, metavar="FILE", help="the documents to search: one a line, JSONL or a table"
    )
    parser.add_argument("--top", type=int, default=5, metavar="K", help="show the K nearest documents (default: 5)")
    embed.add_pooling(parser)


def run(args: Namespace) -> None:
    documents = common.read_texts(args.documents, args.text, args.encoding)
    model, texts = common.model_and_texts(args)
    results = model.search(texts, documents, args.top, args.pool, args.layer)
    lines = []
    for text, result in zip(texts, results, strict=True):
        lines.append(text)
        for hit in result["hits"]:
            excerpt = " ".join(hit["text"].split())[:_EXCERPT_LENGTH]
            lines.append(f"  {hit['score']:6.3f} {hit['index']:6}  {excerpt}")
    common.emit(args, {"results": results}, lines)
