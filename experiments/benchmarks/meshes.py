"""Trains each family on 8 simulated devices, under three meshes, and compares the losses with one device's.

python experiments/benchmarks/meshes.py SOURCE
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from bertgpt import config
from bertgpt.checkpoints import runs
from bertgpt.devices import sharding
from bertgpt.training import metrics
from bertgpt.training.loop import run_job
from bertgpt.utils import console

RECIPES = ("modern_gpt", "modern_bert", "t5")
MESHES = {"fsdp 8": {}, "fsdp 4 x tensor 2": {"mesh.tensor": 2}, "fsdp 4 x context 2": {"mesh.context": 2}}
RUN = {"steps": 60, "log.every": 1, "eval.every": 30, "eval.tokens": 20_000, "precision": "float32", "remat": "full"}


def losses(recipe: str, source: str, overrides: dict[str, int]) -> np.ndarray:
    """Every step's training loss, and the validation losses."""
    values = config.override(config.to_flat(config.get_config(recipe)), RUN | {"data.train": source} | overrides)
    with tempfile.TemporaryDirectory() as folder:
        run_job(config.resolve(values), runs.Run(Path(folder)), None, allow_code_change=False)
        lines = metrics.read(Path(folder))
    return np.array([line[key] for line in lines for key in ("train/loss", "valid/loss") if key in line])


def main(source: str) -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    console.muted = True
    make_mesh = sharding.make_mesh
    print(f"| Recipe | First and last loss | {' | '.join(MESHES)} |\n|---|---|---|---|---|")
    for recipe in RECIPES:
        sharding.make_mesh = lambda shape, devices=None: make_mesh(shape, jax.devices()[:1])
        alone = losses(recipe, source, {})
        sharding.make_mesh = make_mesh
        differences = (np.abs(losses(recipe, source, mesh) - alone).max() for mesh in MESHES.values())
        cells = " | ".join(f"{difference:.1e}" for difference in differences)
        print(f"| `{recipe}` | {alone[0]:.2f}, {alone[-1]:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
