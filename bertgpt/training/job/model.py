"""A run's model, without parameters: its architecture, its heads and its cost."""

from dataclasses import dataclass

from bertgpt import parts
from bertgpt.config import Resolved, default_values, has_same_value
from bertgpt.model.arch import Filled, Head
from bertgpt.model.transformer import Transformer
from bertgpt.training.job.architecture import TUNABLE
from bertgpt.training.job.data import Data
from bertgpt.training.job.start import Start
from bertgpt.utils.errors import require


@dataclass(frozen=True)
class ModelSpec:
    arch: Filled
    heads: tuple[Head, ...]
    flops_per_token: float

    @property
    def module(self) -> Transformer:
        """With the default `Compute`. A `Trainer` has one that suits its devices."""
        return Transformer(self.arch, self.heads)


def resolve_model(config: Resolved, start: Start, data: Data) -> ModelSpec:
    if start.shape:
        module = Transformer(start.shape.arch, start.shape.heads)
    else:
        _check_branch(config, start, data)
        module = data.new_model()
    return ModelSpec(module.arch, module.heads, data.flops_per_token(module))


def _check_branch(config: Resolved, start: Start, data: Data) -> None:
    """A branch takes over its trunk's parameters and optimizer state, so it cannot change their shapes."""
    if not (start.trunk and start.parent):
        return
    name = start.parent.name
    before = start.trunk.config()
    is_adapter = before.get("adapter.rank") or before.get("adapter.frozen")
    require(not is_adapter, f"{name} trained only an adapter, so it cannot be branched: use init")

    free = [f"model.{field}" for field in (*TUNABLE, "context")]
    for role, part in start.parent.arch.own_parts.items():
        free += [f"model.{role}.{field}" for field in getattr(part.module, "tunable", ())]
    free += data.overridden_keys()
    before = default_values({}) | before
    changed = []
    for key, value in config.flat.items():
        is_fixed = key.startswith(("model.", "tokenizer.", "optim.name")) and key not in free
        if is_fixed and not has_same_value(key, before.get(key, value), value):
            changed.append(key)
    for role, part in start.parent.arch.own_parts.items():
        if not parts.is_same_layer(part, getattr(config.settings.model, role)):
            changed.append(f"the code of model.{role}")
    if start.parent.heads != config.task.heads():
        changed.append("the task's heads")
    require(not changed, f"a branch cannot change {', '.join(changed)}: start from --config {name}")
