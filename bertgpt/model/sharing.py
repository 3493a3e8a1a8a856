"""`model.share_stacks`: the decoder's layers use the encoder's parameters, wherever the encoder has them."""

from flax.traverse_util import flatten_dict, unflatten_dict

from bertgpt.model.stacking import Params


def _layers(stack: Params) -> Params:
    """Stacked or not. The positions and the norms around the layers are each stack's own."""
    return flatten_dict({name: part for name, part in stack.items() if name.startswith("layer")})


def without_shared(decoder: Params, encoder: Params) -> Params:
    shared = _layers(encoder)
    return unflatten_dict({path: param for path, param in flatten_dict(decoder).items() if path not in shared})


def with_shared(decoder: Params, encoder: Params) -> Params:
    return unflatten_dict(flatten_dict(decoder) | _layers(encoder))
