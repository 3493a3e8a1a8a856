"""A callback that logs the weights' norm, and at each validation writes a sample of text to the workdir.

bertgpt train --config modern_gpt --workdir runs/samples --config.log.callbacks=examples/samples_callback.py:Samples
"""

import jax
import optax

import bertgpt

weight_norm = jax.jit(optax.tree.norm)  # Compiled, so that the devices exchange their shards' sums once.


class Samples:
    prompt = "The"

    def measure(self, progress: bertgpt.Progress) -> dict[str, float]:
        """What it returns joins this step's line of metrics."""
        metrics = {"weight_norm": float(weight_norm(progress.params))}
        if progress.validates:
            (sample,) = progress.model.generate(self.prompt, max_new_tokens=12)
            metrics["distinct_tokens"] = len(set(sample["ids"]))
            if progress.is_first_host:
                (progress.workdir / f"sample-{progress.step}.txt").write_text(self.prompt + sample["text"])
        return metrics
