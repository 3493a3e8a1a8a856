"""Reads an architecture's name table in both directions."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict

from bertgpt.checkpoints.hf.architectures import Architecture, TaskHead
from bertgpt.model.transformer import Transformer
from bertgpt.utils.errors import require

_TABLES = ("embedding", "positions", "types", "buckets")  # Parameters of ours that are a module of theirs.


class Link(NamedTuple):
    """Where one parameter of ours is among their tensors."""

    path: str
    shape: tuple[int, ...]  # Of one layer.
    names: list[str | None]  # One for each layer of a stack, with `~`. None is a slot that nothing uses.
    stacked: bool
    transposed: bool
    part: int  # Of a fused tensor's
    parts: int  # equal parts.


def links(kind: Architecture, model: Transformer, head: TaskHead | None) -> Iterator[Link]:
    arch, names = model.arch, dict(kind.names)
    if head:
        names |= {f"head_{model.heads[0].name}" if ours == "head" else ours: name for ours, name in head.names.items()}
    for path, leaf in flatten_dict(nn.unbox(model.abstract_params()), sep="/").items():
        key, stacked = path.replace("/layers/", "/*/"), "/layers/" in path
        module, _, last = key.rpartition("/")
        if key in names:
            name, fused = names[key] + ".weight" * (last in _TABLES), [module]
        else:
            name = f"{names[module]}.{'bias' if last == 'bias' else 'weight'}"
            fused = [ours for ours, theirs in names.items() if theirs == names[module]]
        numbers = range(leaf.shape[0] if stacked else 1)
        found: list[str | None] = [name.format(number, gated="_1" * arch.gated) for number in numbers]
        if module.endswith("*/self_norm") and arch.embedding_norm and arch.norm_position == "pre":
            found[0] = None
        transposed = last == "kernel" and (kind.transposed or not stacked)
        yield Link(path, leaf.shape[stacked:], found, stacked, transposed, fused.index(module), len(fused))


def plain_name(name: str, kind: Architecture) -> str:
    """Without the base model's prefix, which files may or may not have, and in today's spelling."""
    for prefix in {"~", kind.prefix, *(head.prefix or "" for head in kind.heads.values())}:
        name = name.removeprefix(prefix)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def gather(link: Link, read: Callable[[str], np.ndarray]) -> np.ndarray:
    """One float32 parameter, from their tensors."""
    wanted, order = (*link.shape[:-1], link.shape[-1] * link.parts), -1 if link.transposed else 1

    def layer(name: str) -> np.ndarray:
        tensor = read(name)
        tensor = tensor.T if link.transposed else tensor[0] if tensor.shape == (1, *wanted) else tensor
        require(
            tensor.shape == wanted,
            f"{name.lstrip('~')} has shape {tensor.shape[::order]}, and config.json implies {wanted[::order]}",
        )
        return np.split(tensor, link.parts, axis=-1)[link.part]

    result = np.array([layer(name) if name else np.ones(link.shape) for name in link.names], np.float32, order="C")
    return result if link.stacked else result[0]


def scatter(found: list[Link], params: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Their tensors, from flat parameters."""
    pieces: dict[str, list[np.ndarray]] = {}
    for link in sorted(found, key=lambda link: link.part):
        for name, layer in zip(link.names, params[link.path] if link.stacked else [params[link.path]], strict=True):
            if name:
                pieces.setdefault(name, []).append(layer)
    transposed = {name for link in found if link.transposed for name in link.names}
    joined = {name: np.concatenate(parts, axis=-1) for name, parts in pieces.items()}
    return {
        name.replace("~", prefix): np.ascontiguousarray(tensor.T if name in transposed else tensor)
        for name, tensor in joined.items()
    }
