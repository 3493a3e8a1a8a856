"""What `log.layers` costs: the step that measures the layers, against the plain one.

python experiments/benchmarks/layer_statistics.py
"""

import statistics
import time
from typing import Any

import jax
import numpy as np

from bertgpt import config
from bertgpt.devices import process
from bertgpt.training import setup
from bertgpt.training.job import Job
from bertgpt.utils import console

ROUNDS = 15
STEPS = 4
CASES: dict[str, dict[str, Any]] = {
    "tiny": {},
    "6 layers of 256, rows of 512": {"model.width": 256, "model.decoder_layers": 6, "seq_len": 512, "batch_size": 4},
}


def measure(name: str, overrides: dict[str, Any]) -> None:
    job = Job(config.resolve(config.override(config.to_flat(config.get_config("modern_gpt")), overrides)))
    trainer = setup.make_trainer(job)
    batch = jax.device_put(job.data.loader.at(0).batch)
    plain_step = trainer.compile(batch)
    measuring_step = setup.measuring_layers(trainer).compile(batch)
    state = trainer.new_state(np.uint32(0))

    def seconds(step: Any) -> float:
        nonlocal state
        began = time.perf_counter()
        for _ in range(STEPS):
            state, result = step(state, batch, np.uint32(0), np.uint32(0), np.float32(1e-3))
            jax.device_get(result)
        return time.perf_counter() - began

    extras = [seconds(measuring_step) / seconds(plain_step) - 1 for _ in range(ROUNDS)]
    extra = statistics.median(extras)
    every = job.settings.log.every
    print(
        f"| {name} | {extra:.1%} ({min(extras):.0%} to {max(extras):.0%}) | {extra / every:.2%} at log.every={every} |"
    )


if __name__ == "__main__":
    process.prepare()
    console.muted = True
    print(f"| JAX {jax.__version__} | A step that logs | The run |\n|---|---|---|")
    for name, overrides in CASES.items():
        measure(name, overrides)
