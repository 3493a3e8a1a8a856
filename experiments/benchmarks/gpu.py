"""On one NVIDIA GPU: checks and tunes each family, times it through the real `train` loop, then times `transformers`.

    python experiments/benchmarks/gpu.py [ours] [peer]

`peer` needs torch and transformers. Each measurement runs in a process of its own, which has the whole GPU.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

CASES = [
    "gpt:small batch_size=64 data.isolate=false",
    "gpt:small batch_size=64",
    "bert:base batch_size=128 data.isolate=false",
    "t5:base batch_size=64 data.isolate=false optim.name=adamw",
]


def ours() -> None:
    for case in CASES:
        name, *pairs = case.split()
        flags = [f"--config={name}", *(f"--config.{pair}" for pair in pairs)]
        check = [sys.executable, "-m", "bertgpt", "check", *flags, "--tune", "--json"]
        report = json.loads(subprocess.run(check, stdout=subprocess.PIPE, check=True).stdout)
        tuned = [f"{key}={str(value).lower()}" for key, value in report["overrides"].items()]
        throughput = Path(__file__).with_name("throughput.py")
        subprocess.run([sys.executable, throughput, " ".join([case, *tuned])], check=True)


def peer() -> None:
    """A bare step on random ids: bfloat16 autocast, `torch.compile`, SDPA and fused AdamW."""
    import torch
    import transformers as hf

    gpt = hf.GPT2Config(vocab_size=50_304, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    bert = hf.BertConfig(vocab_size=30_528, attention_probs_dropout_prob=0)  # Padded sizes are faster.
    t5 = hf.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12, decoder_start_token_id=0, use_cache=False)
    print(f"| transformers {hf.__version__}, torch {torch.__version__} | Tokens/s: median (range) |\n|---|---|")
    cases: list[Any] = [
        (hf.GPT2LMHeadModel, gpt, (64, 1024)),
        (hf.BertForMaskedLM, bert, (128, 512)),
        (hf.T5ForConditionalGeneration, t5, (64, 512)),
    ]
    for build, settings, shape in cases:
        model: Any = torch.compile(build(settings).cuda().train())
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        ids = torch.randint(2048, shape, device="cuda")
        labels = ids
        if settings is bert:
            labels = torch.where(torch.rand(shape, device="cuda") < 0.15, ids, -100)
        if settings is t5:
            labels = ids[:, :128].contiguous()  # As long as our targets.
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
    parts = {"ours": ours, "peer": peer}
    if len(sys.argv) == 2:
        parts[sys.argv[1]]()
    else:
        sys.exit(max(subprocess.call([sys.executable, __file__, part]) for part in sys.argv[1:] or parts))
