"""Parameter groups: each parameter's share of the learning rate, and its weight decay."""

import fnmatch
from dataclasses import dataclass

from flax.traverse_util import flatten_dict

from bertgpt.model.stacking import Params, Path, map_with_path
from bertgpt.settings import Group, Optim
from bertgpt.utils import console
from bertgpt.utils.errors import nearest, require


@dataclass(frozen=True)
class Rule:
    group: str
    lr_scale: float
    weight_decay: float


def rules(optim: Optim, roles: Params) -> Params:
    """A `Rule` for each parameter."""

    def rule(path: Path, role: str) -> Rule:
        own_groups = {name: group for name, group in optim.own_groups if _matches(group.match, path)}
        names = " and ".join(own_groups)
        require(len(own_groups) < 2, f"{'/'.join(path)} is in both optim.groups {names}: narrow a pattern")

        lr_scale = 1.0
        weight_decay = 0.0 if role == "vectors" else optim.weight_decay
        for group in (getattr(optim.groups, role), *own_groups.values()):
            lr_scale *= group.lr_scale
            if group.weight_decay is not None:
                weight_decay = group.weight_decay
        return Rule(names or role, lr_scale, weight_decay)

    return map_with_path(rule, roles)


def check(optim: Optim, roles: Params) -> None:
    """Refuses a group of the user's that has no parameter, and warns of a role's group that is set and has none."""
    flat_roles = flatten_dict(roles)
    for name, group in optim.own_groups:
        closest = nearest(group.match, map("/".join, flat_roles))
        require(
            any(_matches(group.match, path) for path in flat_roles),
            f"optim.groups.{name}.match={group.match} matches no trained parameter: the nearest is {closest}",
        )
    for role, group in vars(optim.groups).items():
        if group != Group() and role not in flat_roles.values():
            console.warn(f"optim.groups.{role} has no trained parameter, so it has no effect: see info --parameters")
    rules(optim, roles)


def _matches(pattern: str, path: Path) -> bool:
    return fnmatch.fnmatchcase("/".join(path), f"*{pattern}*")
