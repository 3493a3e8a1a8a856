"""How an architecture is described, and the pieces that several descriptions share.

In a name table, the left side is a parameter or module of ours, with `*` for "layers". The right side is its name in
Hugging Face's (HF's) files, with `{}` for the layer's number, `{expert}` for an expert's, and `~` for the base model's
prefix. Modules of ours that share an HF name are fused into one tensor there, in the order listed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bertgpt.model.arch import Filled
from bertgpt.utils.errors import UserError, require

Config = dict[str, Any]

# HF's name, and ours. An export takes the first HF name that fits.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class TaskHead:
    """What follows the body in an HF task class, such as `BertForSequenceClassification`."""

    names: dict[str, str]  # A name table, in which "head" is the classifier itself.
    pooling: Any = "token"  # This field and the next two are those of `Head`.
    through: Any = "none"
    bias: bool = True
    pooler: Any = None  # As in `Arch`.
    prefix: str | None = None  # The base model's prefix, where this class has another than the usual one.


@dataclass(frozen=True)
class Architecture:
    """A family of HF models, such as BERT or Llama."""

    stem: str  # How its class names begin.
    prefix: str  # Of the base model's tensors, in a class that has a head.
    language_model: str  # How the name of its class with an LM head ends.
    fixed: dict[str, Any]  # The `Arch` fields that its config has no key for.
    keys: dict[str, tuple[str, Any]]  # For each other `Arch` field: the HF key, and its default.
    names: dict[str, str]  # The name table.
    heads: dict[str, TaskHead]  # By task.
    required: Config = field(default_factory=dict)  # HF keys of which we implement only this one value.
    read: Callable[[Config], dict[str, Any]] = lambda config: {}  # Gives the `Arch` fields that `keys` cannot.
    write: Callable[[Filled], Config] = lambda arch: {}  # The inverse of `read`.
    copies: dict[str, str] = field(default_factory=dict)  # A pattern for tied tensors, and the parameter they repeat.
    ignored: str = ""  # A pattern for buffers, and for tensors that the HF model does not use either.
    transposed: bool = True  # Whether layers' matrices are stored (out, in).


def our_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise UserError(f"the activation {name!r} is not supported")
    return ACTIVATIONS[name]


def hf_activation(name: str) -> str:
    return next(hf_name for hf_name, our_name in ACTIVATIONS.items() if our_name == name)


def layer_names(stack: str, hf_stack: str, **names: str) -> dict[str, str]:
    """Returns the name table of a stack's layers. The keyword `a__b` stands for our module `a/b`."""
    return {f"{stack}/*/{name.replace('__', '/')}": f"{hf_stack}.{{}}.{hf_name}" for name, hf_name in names.items()}


def attention_names(module: str, hf_module: str, hf_projections: str) -> dict[str, str]:
    """Returns the keywords of `layer_names` for an attention module's four projections."""
    pairs = zip(("query", "key", "value", "out"), hf_projections.split(), strict=True)
    return {f"{module}__{name}": f"{hf_module}.{hf_name}" for name, hf_name in pairs}


def rotary_base(rope: Config | None, config: Config, old_key: str, default: float) -> float:
    """Returns RoPE's base frequency, which older configs hold under `old_key`."""
    rope = rope or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require(rope_type == "default", f"rotary scaling of type {rope_type!r} is not supported")
    return rope.get("rope_theta") or config.get(old_key) or default


def rope_parameters(base: float) -> Config:
    return {"rope_type": "default", "rope_theta": base}


def shortest_pattern(values: list[bool], layers: int) -> list[bool]:
    """Returns the shortest start of `values` that, repeated, gives every layer its value."""
    for period in range(1, len(values)):
        if all(values[layer] == values[layer % period] for layer in range(layers)):
            return values[:period]
    return [values[layer] for layer in range(layers)]


SIZES = {
    "vocab_size": ("vocab_size", None),
    "width": ("hidden_size", None),
    "heads": ("num_attention_heads", None),
    "mlp_width": ("intermediate_size", None),
    "context": ("max_position_embeddings", None),
}
TAGGER = TaskHead({"head": "classifier"})
SPANS = TaskHead({"head": "qa_outputs"})
