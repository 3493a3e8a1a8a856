"""A dropless mixture of experts, which takes the MLP's place through the same seam as a user's layer.

E counts the experts, A those that are active for one token, F an expert's hidden units, and N a device's tokens.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from bertgpt.model import partition
from bertgpt.model.arch import Filled
from bertgpt.model.context import AttentionContext
from bertgpt.model.grouped import grouped_matmul
from bertgpt.model.layers import ACTIVATIONS, init_std, normal_param
from bertgpt.model.matmul import project
from bertgpt.utils.errors import require

Matrices = dict[str, Array]  # `up` and `gate` are [E, D, F], and `down` is [E, F, D].


class Experts(nn.Module):
    """A router sends each token to a few of many MLPs, and sums their outputs, weighted by its probabilities."""

    arch: Filled
    experts: int = 8  # The number of experts. Each is an MLP with no biases.
    active: int = 2  # The number of experts that each token goes to (top-k).
    width: int | None = None  # The hidden width of each expert. If unset, `model.mlp_width`.
    renormalize: bool | None = None
    """Rescale the chosen experts' probabilities to sum to 1. If unset, they are whenever more than one is active."""
    balance_loss: float = 0.01
    """The weight of Switch Transformer's load-balancing loss, which is 1 in each layer whose routing is even."""
    router_z_loss: float = 0.001  # The weight of each layer's mean of logsumexp(router logits)^2.

    has_cache = True
    tunable = ("balance_loss", "router_z_loss")

    def __post_init__(self) -> None:
        require(
            1 <= self.active <= self.experts,
            f"model.mlp.active must be from 1 to model.mlp.experts ({self.experts}), not {self.active}",
        )
        require(self.width is None or self.width > 0, f"model.mlp.width must be positive, not {self.width}")
        for name in self.tunable:
            require(getattr(self, name) >= 0, f"model.mlp.{name} must be at least 0")
        super().__post_init__()

    @property
    def hidden_width(self) -> int:
        return self.width or self.arch.mlp_width

    @property
    def renormalizes(self) -> bool:
        return self.active > 1 if self.renormalize is None else self.renormalize

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        chosen_BLA, weights_BLA = self.route(x_BLD, context)
        activation = ACTIVATIONS[self.arch.activation]
        textbook = context.compute.kernel == "textbook"

        def mlps(x_MD: Array, matrices: Matrices, sizes_E: Array) -> Array:
            hidden_MF = grouped_matmul(x_MD, matrices["up"], sizes_E, textbook)
            if "gate" in matrices:
                hidden_MF *= activation(grouped_matmul(x_MD, matrices["gate"], sizes_E, textbook))
            else:
                hidden_MF = activation(hidden_MF)
            return grouped_matmul(hidden_MF, matrices["down"], sizes_E, textbook)

        matrices = {name: matrix.astype(x_BLD.dtype) for name, matrix in self.matrices().items()}
        if partition.is_split():
            return _dispatch_over_mesh(mlps, matrices, x_BLD, chosen_BLA, weights_BLA)
        return _dispatch(mlps, matrices, x_BLD, chosen_BLA, weights_BLA)

    def route(self, x_BLD: Array, context: AttentionContext) -> tuple[Array, Array]:
        """Each token's experts, and the weight of each. It also sows the router's losses and the experts' load."""
        D = self.arch.width
        router_DE = normal_param(self, "router", init_std(self.arch, D), embed=D, classes=self.experts)
        logits_BLE = partition.constrain(project(x_BLD.astype(jnp.float32), router_DE), "batch", "length")
        probabilities_BLE = jax.nn.softmax(logits_BLE)
        _, chosen_BLA = jax.lax.top_k(jax.lax.stop_gradient(probabilities_BLE), self.active)
        is_chosen_BLAE = chosen_BLA[..., None] == jnp.arange(self.experts)
        weights_BLA = jnp.where(is_chosen_BLAE, probabilities_BLE[:, :, None], 0).sum(-1)
        if self.renormalizes:
            weights_BLA /= weights_BLA.sum(-1, keepdims=True)

        is_text_BL11 = context.segments[..., None, None] > 0
        counts_E = (is_chosen_BLAE & is_text_BL11).sum((0, 1, 2))
        load_E = self.experts * counts_E / jnp.maximum(counts_E.sum(), 1)  # 1 is an even share.
        self.sow("metrics", "expert_load_max", load_E.max())
        self.sow("metrics", "expert_load_min", load_E.min())
        self.sow("losses", "balance", self.balance_loss * (load_E * probabilities_BLE).sum(-1))
        self.sow("losses", "router_z", self.router_z_loss * jax.nn.logsumexp(logits_BLE, -1) ** 2)
        return chosen_BLA, weights_BLA

    def matrices(self) -> Matrices:
        arch = self.arch
        E = self.experts
        D = arch.width
        F = self.hidden_width
        matrices = {}
        for name in ("up", "gate") if arch.gated else ("up",):
            matrices[name] = normal_param(self, f"experts_{name}", init_std(arch, D), experts=E, expert_embed=D, mlp=F)
        down_std = init_std(arch, F, residual=True)
        matrices["down"] = normal_param(self, "experts_down", down_std, experts=E, mlp=F, expert_embed=D)
        return matrices


def _dispatch(
    mlps: Callable[..., Array], matrices: Matrices, x_BLD: Array, chosen_BLA: Array, weights_BLA: Array
) -> Array:
    """On one device: sorts the token-expert pairs by expert, runs each expert on its own, and unsorts them.

    A pair whose expert is not among `matrices` gives zero.
    """
    B, L, A = chosen_BLA.shape
    E = len(matrices["up"])
    is_here_BLA = (chosen_BLA >= 0) & (chosen_BLA < E)
    experts_M = jnp.where(is_here_BLA, chosen_BLA, E).ravel()
    order_M = jnp.argsort(experts_M)
    inverse_M = jnp.argsort(order_M)
    sizes_E = (experts_M[:, None] == jnp.arange(E)).sum(0)

    pairs_MD = x_BLD.reshape(B * L, -1).repeat(A, axis=0)
    sorted_outputs_MD = mlps(_permute(pairs_MD, order_M, inverse_M), matrices, sizes_E)
    outputs_BLAD = _permute(sorted_outputs_MD, inverse_M, order_M).reshape(B, L, A, -1)
    return (weights_BLA[..., None] * outputs_BLAD).sum(2).astype(x_BLD.dtype)


@jax.custom_vjp
def _permute(x_MD: Array, order_M: Array, inverse_M: Array) -> Array:
    """`x[order]`. Its gradient is a gather too, where JAX's own would be a scatter, which is slower."""
    return x_MD[order_M]


_permute.defvjp(
    lambda x_MD, order_M, inverse_M: (x_MD[order_M], inverse_M),
    lambda inverse_M, d_y_MD: (d_y_MD[inverse_M], None, None),
)


def _dispatch_over_mesh(
    mlps: Callable[..., Array], matrices: Matrices, x_BLD: Array, chosen_BLA: Array, weights_BLA: Array
) -> Array:
    """Expert parallelism. The devices along `mesh.expert` share their tokens, and each runs its own experts on them.

    Every token reaches every one of those devices, so however unevenly they are routed, none is dropped.
    """
    E, _, F = matrices["up"].shape
    expert_axes = partition.mesh_axes("experts") if E % partition.shards("experts") == 0 else ()
    tensor_axes = partition.mesh_axes("mlp") if F % partition.shards("mlp") == 0 else ()
    by_token = partition.spec(x_BLD.shape, "batch", "length")
    by_expert = dict.fromkeys(matrices, PartitionSpec(expert_axes or None, None, tensor_axes or None))
    by_expert["down"] = PartitionSpec(expert_axes or None, tensor_axes or None, None)

    @jax.shard_map(in_specs=(by_expert, by_token, by_token, by_token), out_specs=by_token, check_vma=False)
    def on_one_device(matrices: Matrices, x_BLD: Array, chosen_BLA: Array, weights_BLA: Array) -> Array:
        if expert_axes:
            tokens = x_BLD, chosen_BLA, weights_BLA
            x_BLD, chosen_BLA, weights_BLA = jax.lax.all_gather(tokens, expert_axes, tiled=True)
            chosen_BLA -= jax.lax.axis_index(expert_axes) * len(matrices["up"])
        y_BLD = _dispatch(mlps, matrices, x_BLD, chosen_BLA, weights_BLA)
        if expert_axes:
            y_BLD = jax.lax.psum_scatter(y_BLD, expert_axes, tiled=True)
        return jax.lax.psum(y_BLD, tensor_axes)

    return on_one_device(matrices, x_BLD, chosen_BLA, weights_BLA)
