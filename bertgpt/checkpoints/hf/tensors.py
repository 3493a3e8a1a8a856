"""Maps our parameters to Hugging Face's (HF's) tensors and back, by an architecture's name table."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict

from bertgpt.checkpoints.hf.architectures import Architecture, TaskHead
from bertgpt.model.arch import Filled
from bertgpt.model.stacking import inside_block, is_stacked, layer_indices
from bertgpt.model.transformer import Transformer
from bertgpt.utils.errors import require

_EMBEDDING_TABLES = ("embedding", "positions", "types", "buckets")  # Each is one parameter here, and a module in HF.


class Link(NamedTuple):
    """Where one of our parameters is among HF's tensors."""

    path: str
    leading_shape: tuple[int, ...]  # The parameter's axes of layers and of experts, which HF stores apart.
    shape: tuple[int, ...]  # The shape for one layer and one expert.
    names: list[str | None]  # Each one's tensor, with `~` for the prefix. None where a layer has no use for it.
    transposed: bool
    part: int  # Which of the tensor's parts it is.
    parts: int  # How many equal parts are fused in the tensor: 3 for a fused QKV projection.


def links(family: Architecture, model: Transformer, head: TaskHead | None) -> Iterator[Link]:
    """Yields a link for each parameter of the model. `head` describes its task head, if it has one."""
    table = dict(family.names)
    if head:
        table |= head.names
        table[f"head_{model.heads[0].name}"] = table.pop("head")
    for path, leaf in flatten_dict(nn.unbox(model.abstract_params()), sep="/").items():
        yield _link(family, model.arch, table, path, leaf.shape)


def _link(family: Architecture, arch: Filled, table: dict[str, str], path: str, shape: tuple[int, ...]) -> Link:
    keys = tuple(path.split("/"))
    stacked = is_stacked(keys)
    key = "/".join([keys[0], "*", *inside_block(keys)]) if stacked else path
    module, _, leaf_name = key.rpartition("/")
    if key in table:
        template = f"{table[key]}.weight" if leaf_name in _EMBEDDING_TABLES else table[key]
        fused_modules = [module]
    else:
        template = f"{table[module]}.bias" if leaf_name == "bias" else f"{table[module]}.weight"
        fused_modules = [other for other, hf_name in table.items() if hf_name == table[module]]

    has_experts = "{expert}" in template
    leading_axes = stacked + has_experts
    layers = layer_indices(keys, shape[0]) if stacked else range(1)
    experts = range(shape[1] if has_experts else 1)
    gated_suffix = "_1" if arch.gated else ""  # T5's `wi` becomes `wi_1`.
    names: list[str | None] = []
    for layer, expert in itertools.product(layers, experts):
        names.append(template.format(layer, expert=expert, gated=gated_suffix))
    if module.endswith("*/self_norm") and arch.embedding_norm and arch.norm_position == "pre":
        names[0] = None  # The embedding's norm stands in for it.

    tensor_shape = shape[leading_axes:]
    is_matrix = len(tensor_shape) == 2 and leaf_name not in (*_EMBEDDING_TABLES, "table")
    transposed = is_matrix and (family.transposed or not stacked)
    part = fused_modules.index(module)
    return Link(path, shape[:leading_axes], tensor_shape, names, transposed, part, len(fused_modules))


def canonical_name(name: str, family: Architecture) -> str:
    """Drops the base model's prefix, which files may or may not have, and respells older files' gamma and beta."""
    head_prefixes = [head.prefix for head in family.heads.values() if head.prefix]
    for prefix in ("~", family.prefix, *head_prefixes):
        name = name.removeprefix(prefix)
    name = re.sub(r"\.gamma$", ".weight", name)
    return re.sub(r"\.beta$", ".bias", name)


def gather(link: Link, read: Callable[[str], np.ndarray]) -> np.ndarray:
    """Returns one float32 parameter, from the HF tensors that `read` gives by name."""
    layers = [_one_layer(link, name, read(name)) if name else np.ones(link.shape) for name in link.names]
    return np.array(layers, np.float32, order="C").reshape(link.leading_shape + link.shape)


def _one_layer(link: Link, name: str, tensor: np.ndarray) -> np.ndarray:
    expected_shape = (*link.shape[:-1], link.shape[-1] * link.parts)
    if link.transposed:
        expected_shape = expected_shape[::-1]
    elif tensor.shape == (1, *expected_shape):  # BART's `final_logits_bias`.
        tensor = tensor[0]
    require(
        tensor.shape == expected_shape,
        f"{name.lstrip('~')} has shape {tensor.shape}, and config.json implies {expected_shape}",
    )
    if link.transposed:
        tensor = tensor.T
    return np.split(tensor, link.parts, axis=-1)[link.part]


def scatter(model_links: list[Link], params: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Returns HF's tensors by name, from flat parameters. It is the inverse of `gather`."""
    parts: dict[str, list[np.ndarray]] = {}
    transposed = set()
    for link in sorted(model_links, key=lambda link: link.part):
        layers = params[link.path].reshape(-1, *link.shape)
        for name, layer in zip(link.names, layers, strict=True):
            if name:
                parts.setdefault(name, []).append(layer)
        if link.transposed:
            transposed.update(link.names)

    tensors = {}
    for name, arrays in parts.items():
        tensor = np.concatenate(arrays, axis=-1)
        if name in transposed:
            tensor = tensor.T
        tensors[name.replace("~", prefix)] = np.ascontiguousarray(tensor)
    return tensors
