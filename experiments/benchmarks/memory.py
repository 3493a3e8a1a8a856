"""Peak memory per chip: our estimate, the TPU compiler's figure if the `tpu` extra is installed, and MaxText's.

    python experiments/benchmarks/memory.py

MaxText's figures are for its version 0.2.7 with libtpu 0.0.51: its GPT-3 block, Adam, full remat and default loss.
"""

import jax

from bertgpt import config
from bertgpt.cloud import plan
from bertgpt.devices import tpus
from bertgpt.training.job import Job

FULL = "remat=full tokenizer.vocab_size=50304"
WIDE = "remat=full tokenizer.vocab_size=32768 model.decoder_layers=48 model.width=3072 model.windows=0"
CASES = [
    (f"gpt:small batch_size=128 {FULL}", "v5e-8", 3_992_717_312),
    (f"gpt:gpt3-125m batch_size=128 {WIDE}", "v6e-32", 7_411_168_064),
    (f"gpt:gpt3-175b batch_size=2048 mesh.tensor=8 {FULL}", "v5p-1024", 32_160_473_504),
    ("gpt:gpt3-175b remat=full", "v5p-1024", None),
    ("t5:11b remat=full", "v6e-256", None),
]

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    print("| Config | TPU | Estimated, GB | Compiled, GB | MaxText, GB |\n|---|---|---|---|---|")
    for case, on, theirs in CASES:
        name, *pairs = case.split()
        values = config.override(config.to_flat(config.get_config(name)), dict(pair.split("=") for pair in pairs))
        job, tpu = Job(config.resolve(values)), tpus.find(on)
        compiled = plan.make(job, tpu).peak if plan.can_compile(tpu) else None
        sizes = (f"{size / 1e9:.2f}" if size else "" for size in (plan.estimate(job, tpu).peak, compiled, theirs))
        print(f"| `{case}` | {on} | {' | '.join(sizes)} |", flush=True)
