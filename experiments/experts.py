"""At equal active FLOPs, does a mixture of experts beat a dense MLP?

    bertgpt sweep experts --workdir runs/experts

The active experts together are as wide as the dense MLP, and the routers' FLOPs are paid for with fewer steps.
"""

from typing import Any

from bertgpt import Experiment, dial
from bertgpt.study.scales import scale

MLP_WIDTHS = {"tiny": 192, "base": 2048}


def get_experiment(size: str = "tiny") -> Experiment:
    setup = scale(size)
    depth = dial.depth(size)
    mlp_width = 3 * dial.HEAD_SIZE * depth if depth else MLP_WIDTHS[size]

    def experts(count: int, active: int) -> dict[str, Any]:
        fields = {"name": "experts", "experts": count, "active": active, "width": mlp_width // active}
        return {f"model.mlp.{name}": value for name, value in fields.items()}

    return Experiment(
        base=f"modern_gpt:{setup.decoder}",
        config=setup.config | {"model.mlp_width": mlp_width},
        variants={"dense": {}, "2 of 8 experts": experts(8, 2), "4 of 32 experts": experts(32, 4)},
        equal="flops",
    )
