"""Opens a Hugging Face checkpoint."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from bertgpt.checkpoints.hf import configs, tensors, vocabulary
from bertgpt.checkpoints.hf.architectures import ARCHITECTURES, HEAD_CLASSES, Architecture, Config, TaskHead
from bertgpt.checkpoints.hf.files import Files, Tensors
from bertgpt.checkpoints.stored import Stored
from bertgpt.data.tokenizers.huggingface import HuggingFace
from bertgpt.data.tokenizers.template import HABITS, TokenTemplate
from bertgpt.devices import sharding
from bertgpt.model.arch import NEXT_SENTENCE, Filled, Head
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.utils import schema
from bertgpt.utils.errors import UserError, naming, require

_BUFFERS = r".*\.(position_ids|token_type_ids)"
# Left in some files whose class has no use for them.
_PRETRAINING = ("pooler", "transform", "output", "head_next_sentence")


@contextlib.contextmanager
def interpreting(name: str) -> Iterator[None]:
    """Their JSON files have no schema, so a value of the wrong kind shows only where it is used."""
    with naming(name):
        try:
            yield
        except (TypeError, AttributeError, LookupError, ValueError, ArithmeticError) as error:
            raise UserError(f"one of its JSON files holds a value of the wrong kind ({error!r:.120})") from error


def open_checkpoint(name: str) -> Stored:
    with interpreting(name):
        files = Files(name)
        config = files.json("config.json")
        model_type = str(config.get("model_type"))
        require(config, "there is no config.json")
        require(
            model_type in ARCHITECTURES,
            f"model type {model_type!r} is not supported; these are: {', '.join(ARCHITECTURES)}",
        )
        require(not config.get("quantization_config"), "quantised checkpoints are not supported")
        kind = ARCHITECTURES[model_type]
        body = configs.to_arch(kind, config)  # Before the weights are downloaded.
        require(body.layers, "config.json gives it no layers")
        source = Tensors(files)
        names = {tensors.plain_name(found, kind): found for found in source.names}
        model, head = _shape(kind, config, body, names, source)
        links = list(tensors.links(kind, model, head))
        _account(kind, links, names)
        tokenizer = vocabulary.read(files)
        settings = files.json("generation_config.json") or config
        generation = configs.to_generation(settings, model.arch.encoder_layers > 0)
        framing = _framing(config | settings, tokenizer, model.arch)

    def read(like: Params) -> tuple[Params, None]:
        shapes = flatten_dict(like, sep="/")
        with naming(name):
            arrays = (
                (link.path, tensors.gather(link, lambda n: source.read(names[tensors.plain_name(n, kind)])))
                for link in links
            )
            # One at a time, so that the host never holds the whole model.
            flat = {path: sharding.put(array, shapes[path]) for path, array in arrays}
        return unflatten_dict(flat, sep="/"), None

    return Stored(files.name, model.arch, model.heads, framing, tokenizer, read, generation)


def _shape(
    kind: Architecture, config: Config, arch: Filled, names: dict[str, str], source: Tensors
) -> tuple[Transformer, TaskHead | None]:
    """The class in the config says which task head there is. The tensors say which other parts are there."""
    class_name = (config.get("architectures") or [""])[0]

    def has(part: str) -> bool:
        return part in kind.names and any(n.startswith(tensors.plain_name(kind.names[part], kind)) for n in names)

    if len(arch.stacks) == 2 and not any(name.startswith("decoder.") for name in names):
        arch = dataclasses.replace(arch, decoder_layers=0, causal=False, token_head=False)
    if task := next((task for task in kind.heads if class_name.endswith(HEAD_CLASSES[task])), None):
        spec = kind.heads[task]
        # `transformers` leaves the default two labels out of the file.
        require(config.get("num_labels", 2) < 2**20, "num_labels is too large")
        labels = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
        labels = ("start", "end") if task == "qa" else tuple(labels[key] for key in sorted(labels, key=int))
        pooling: Any = "mean" if (spec.pooling, config.get("classifier_pooling")) == ("first", "mean") else spec.pooling
        head = Head(task, len(labels), pooling, spec.through, spec.bias, labels)
        return Transformer(dataclasses.replace(arch, token_head=False, pooler=spec.pooler), (head,)), spec  # type: ignore[arg-type]

    if arch.positions == "buckets" and not has("output"):  # `transformers` 5 ties a new T5 whatever its config says.
        arch = dataclasses.replace(arch, tied=True)
    token_head = arch.token_head and (has("transform/dense") if arch.output_transform else arch.tied or has("output"))
    # RoBERTa's pretraining never reached the pooler that its files carry.
    pooler = has("pooler") and (has("head_next_sentence") or kind.stem == "Bert" or not token_head)
    output_bias = arch.output_bias or (has("output/bias") and bool(source.read(names[kind.names["output/bias"]]).any()))
    arch = dataclasses.replace(arch, token_head=token_head, pooler="tanh" if pooler else None, output_bias=output_bias)
    return Transformer(arch, (NEXT_SENTENCE,) * has("head_next_sentence")), None


def _account(kind: Architecture, links: list[tensors.Link], names: dict[str, str]) -> None:
    """Every tensor must be used or knowingly ignored. A copy stands in for its original where that is absent."""
    wanted = {tensors.plain_name(name, kind) for link in links for name in link.names if name}
    first = {link.path: tensors.plain_name(link.names[-1] or "", kind) for link in links}
    for pattern, path in kind.copies.items():
        for name in [name for name in names if re.fullmatch(pattern, name) and name not in wanted]:
            names.setdefault(first.get(path, ""), names.pop(name))
    names.pop("", None)
    spare = tuple(
        tensors.plain_name(name, kind) + "." for ours, name in kind.names.items() if ours.startswith(_PRETRAINING)
    )
    ignored = re.compile(f"{_BUFFERS}|{kind.ignored}")
    unknown = [
        found
        for name, found in names.items()
        if not (name in wanted or name.startswith(spare) or ignored.fullmatch(name))
    ]
    for problem, listed in (("tensors that are not supported", unknown), ("tensors missing", wanted - names.keys())):
        require(not listed, f"it has {len(listed)} {problem}: {', '.join(sorted(listed)[:4])}")


def _framing(config: Config, tokenizer: HuggingFace | None, arch: Filled) -> TokenTemplate:
    prefix, suffix = tokenizer.surroundings() if tokenizer else ((), ())
    ends = config.get("eos_token_id")
    ends = (
        ends if isinstance(ends, list) else [ends] if ends is not None else [tokenizer.special.end] if tokenizer else []
    )
    start = config.get("decoder_start_token_id", config.get("pad_token_id")) if len(arch.stacks) == 2 else None
    own = config["bertgpt"] if isinstance(config.get("bertgpt"), dict) else {}
    habits = {name: own[name] for name in HABITS if name in own}
    framing = schema.build(
        TokenTemplate, {**habits, "decoder_start": start, "ends": ends, "pad": config.get("pad_token_id")}
    )
    return dataclasses.replace(framing, prefix=prefix, suffix=suffix, sentinels=arch.positions == "buckets")
