"""On an NVIDIA GPU: checks bfloat16 and cuDNN attention against the CPU, then times us and `transformers`.

    python experiments/benchmarks/gpu.py [check] [ours] [peer]

`peer` needs torch and transformers. Each part runs in a process of its own, which has the whole GPU.
"""

import statistics
import subprocess
import sys
import time
from typing import Any

CASES = ["gpt:small batch_size=64 data.isolate=false", "gpt:small batch_size=64", "bert:base batch_size=128"]
CHECKED = [
    "gpt data.isolate=false",
    "gpt",
    "gpt model.windows=0,16 data.isolate=false unroll=false",
    "modern_gpt model.kv_heads=2",
    "bert model.dropout=0.1",
    "modern_bert model.windows=0,16",
    "bart",
]
PATHS = [("float32", "xla", 1e-3), ("bfloat16", "xla", 0.05), ("bfloat16", "cudnn", 0.05)]  # With tolerances.


def check() -> None:
    """The first gradient and 30 steps' losses on each GPU path, against float32 on the CPU."""
    import jax
    import numpy as np
    from jax.flatten_util import ravel_pytree

    from bertgpt import config, hardware, sharding
    from bertgpt.training.job import Job
    from bertgpt.training.step import Trainer

    def run(case: str, platform: str, precision: str, kernel: str) -> tuple[np.ndarray, np.ndarray]:
        name, *pairs = case.split()
        # Zero-initialised projections would hide attention from the first gradient.
        overrides = {"precision": precision, "attention_kernel": kernel, "model.residual_init": "same"}
        overrides |= {"seq_len": "128", "batch_size": "8", **dict(pair.split("=") for pair in pairs)}
        job = Job(config.resolve(config.override(config.to_flat(config.get_config(name)), overrides)))
        mesh = sharding.make_mesh(job.settings.mesh, jax.devices(platform)[:1])
        model = job.model.clone(compute=hardware.choose(job.settings, job.model, job.target_len, mesh))
        trainer = Trainer(model, job.task, job.settings.optim, 1, mesh)
        state, losses = trainer.new_state(np.uint32(0)), []
        gradient = ravel_pytree(jax.jit(trainer.gradients)(state.params, job.batches.at(0).batch, None)[0])[0]
        for step in range(30):
            state, result = trainer.step(state, job.batches.at(step).batch, 0, step, 1e-3)
            losses.append(result.losses["tokens"] / result.weights["tokens"])
        return np.asarray(gradient), np.array(losses)

    print("| Config | Path | Gradient, relative error | Loss, largest difference |\n|---|---|---|---|")
    failed = False
    for case in CHECKED:
        gradient, losses = run(case, "cpu", "float32", "xla")
        for precision, kernel, tolerance in PATHS:
            got, got_losses = run(case, "gpu", precision, kernel)
            errors = (np.linalg.norm(got - gradient) / np.linalg.norm(gradient), np.abs(got_losses - losses).max())
            failed |= not all(error < tolerance for error in errors)
            print(f"| `{case}` | {precision}, {kernel} | {errors[0]:.1e} | {errors[1]:.1e} |", flush=True)
    sys.exit("a GPU path is out of tolerance" if failed else 0)


def ours() -> None:
    import throughput

    throughput.main(CASES)


def peer() -> None:
    """A bare step on random ids: bfloat16 autocast, `torch.compile`, SDPA and fused AdamW."""
    import torch
    import transformers as hf

    gpt = hf.GPT2Config(vocab_size=50_304, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    bert = hf.BertConfig(vocab_size=30_528, attention_probs_dropout_prob=0)  # Padded sizes are faster.
    print(f"| transformers {hf.__version__}, torch {torch.__version__} | Tokens/s: median (range) |\n|---|---|")
    cases: list[Any] = [(hf.GPT2LMHeadModel, gpt, (64, 1024)), (hf.BertForMaskedLM, bert, (128, 512))]
    for build, settings, shape in cases:
        model: Any = torch.compile(build(settings).cuda().train())
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        ids = torch.randint(2048, shape, device="cuda")
        labels = ids if settings is gpt else torch.where(torch.rand(shape, device="cuda") < 0.15, ids, -100)
        speeds = []
        for _ in range(6):
            start = time.perf_counter()
            for _ in range(10):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(input_ids=ids, labels=labels).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            torch.cuda.synchronize()
            speeds.append(10 * ids.numel() / (time.perf_counter() - start))
        low, middle, high = min(speeds[1:]), statistics.median(speeds[1:]), max(speeds[1:])
        print(f"| {build.__name__}, {shape[0]} x {shape[1]} | {middle:,.0f} ({low:,.0f} to {high:,.0f}) |", flush=True)


if __name__ == "__main__":
    parts = {"check": check, "ours": ours, "peer": peer}
    if len(sys.argv) == 2:
        parts[sys.argv[1]]()
    else:
        sys.exit(max(subprocess.call([sys.executable, __file__, part]) for part in sys.argv[1:] or parts))
