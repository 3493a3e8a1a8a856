"""The `transformers` side of compare.py: SDPA, fused AdamW, no dropout in pretraining, and no input pipeline."""

import contextlib
import itertools
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import jobs
import torch
import transformers as hf

from bertgpt.utils import allocator


def autocast(dtype: str) -> Any:
    return torch.autocast("cpu", torch.bfloat16) if dtype == "bfloat16" else contextlib.nullcontext()


def new_model(recipe: str) -> Any:
    vocab, width, heads, length = (
        jobs.SHAPE[key] for key in ("model.vocab_size", "model.width", "model.heads", "seq_len")
    )
    shared: dict[str, Any] = {"vocab_size": vocab, "use_cache": False}
    if recipe == "t5":
        shared |= {"d_model": width, "d_kv": width // heads, "d_ff": 4 * width, "num_heads": heads, "dropout_rate": 0.0}
        shared["decoder_start_token_id"] = 0
        return hf.T5ForConditionalGeneration(hf.T5Config(num_layers=jobs.LAYERS, **shared))
    if recipe == "gpt":
        shared |= {"n_embd": width, "n_layer": jobs.LAYERS, "n_head": heads, "n_positions": length}
        shared |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        shared |= {"activation_function": "gelu_pytorch_tanh", "bos_token_id": 0, "eos_token_id": 0}  # Fused.
        return hf.GPT2LMHeadModel(hf.GPT2Config(**shared))
    shared |= {"hidden_size": width, "num_hidden_layers": jobs.LAYERS, "num_attention_heads": heads}
    shared |= {"intermediate_size": 4 * width, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return hf.BertForMaskedLM(hf.BertConfig(max_position_embeddings=length, **shared))


def stepper(model: Any, dtype: str, compiled: bool, dynamic: bool = False) -> Callable[..., None]:
    """`step(lr, **inputs)`."""
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == matrices], "weight_decay": 0.1 * matrices}
        for matrices in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    forward = torch.compile(model.train(), dynamic=dynamic) if compiled else model.train()

    def step(lr: float, **inputs: Any) -> None:
        for group in optimizer.param_groups:
            group["lr"] = lr
        with autocast(dtype):
            loss = forward(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def pretrain(args: Namespace) -> jobs.Round:
    step, settings = stepper(new_model(args.job), args.dtype, args.compile), jobs.pretraining(args.job, args.text)
    shape = settings.settings.batch_size, settings.settings.seq_len
    ids = torch.randint(1, 2048, shape)
    labels = {
        "gpt": ids,
        "bert": torch.where(torch.rand(shape) < 0.15, ids, -100),
        "t5": ids[:, : settings.task.target_len(shape[1])].contiguous(),
    }[args.job]
    return jobs.timed(
        jobs.STEPS * ids.numel(), lambda: [step(1e-4, input_ids=ids, labels=labels) for _ in range(jobs.STEPS)]
    )  # type: ignore[func-returns-value]


def finetune(args: Namespace) -> jobs.Round:
    model = hf.AutoModelForSequenceClassification.from_pretrained(jobs.DISTILBERT, attention_dropout=0.0)
    tokenizer, rows = hf.AutoTokenizer.from_pretrained(jobs.DISTILBERT), jobs.examples(args.sst2)
    step, batches = stepper(model, args.dtype, args.compile, dynamic=True), []
    for start in range(0, len(rows), 32):
        texts, labels = zip(*rows[start : start + 32], strict=True)
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt", return_token_type_ids=False)
        batches.append({**inputs, "labels": torch.tensor(labels)})
    return jobs.timed(len(rows), lambda: [step(2e-5, **batch) for batch in batches])  # type: ignore[func-returns-value]


def generate(args: Namespace) -> jobs.Round:
    model: Any = hf.AutoModelForCausalLM.from_pretrained(jobs.GPT2, dtype=getattr(torch, args.dtype)).eval()
    tokenizer, count = hf.AutoTokenizer.from_pretrained(jobs.GPT2), int(args.job.partition("-")[2])
    options: dict[str, Any] = dict.fromkeys(("max_new_tokens", "min_new_tokens"), jobs.NEW_TOKENS)
    if args.compile:
        model.forward, options["cache_implementation"] = torch.compile(model.forward), "static"

    @torch.inference_mode()
    def work() -> object:
        inputs = tokenizer([jobs.PROMPT] * count, return_tensors="pt")
        return tokenizer.batch_decode(model.generate(**inputs, do_sample=False, pad_token_id=0, **options))

    return jobs.timed(count * jobs.NEW_TOKENS, work)


def embed(args: Namespace) -> jobs.Round:
    """In batches of like length, as sentence-transformers does."""
    model: Any = hf.AutoModel.from_pretrained(jobs.MINILM, dtype=getattr(torch, args.dtype)).eval()
    model = torch.compile(model, dynamic=True) if args.compile else model
    tokenizer, texts = hf.AutoTokenizer.from_pretrained(jobs.MINILM), jobs.sentences(args.sentences)

    @torch.inference_mode()
    def work() -> object:
        ordered, vectors = sorted(texts, key=len), []
        for start in range(0, len(ordered), 64):
            inputs = tokenizer(ordered[start : start + 64], padding=True, return_tensors="pt")
            mask = inputs["attention_mask"][..., None]
            vectors.append((model(**inputs).last_hidden_state.float() * mask).sum(1) / mask.sum(1))
        return torch.cat(vectors)

    return jobs.timed(len(texts), work)


def peak(dtype: str) -> float:
    x = torch.randn(1024, 1024, dtype=getattr(torch, dtype))
    return max(jobs.timed(2 * 1024**3, lambda: x @ x)() for _ in range(12))


def learn(job: Any, recipe: str, dtype: str, compiled: bool, lr: float, seconds: float) -> tuple[float, int]:
    """The validation loss and the steps after training on `job`'s batches for so long, compilation left out."""
    from bertgpt.loaders.text import ValidationLoader

    def inputs(batch: Any) -> dict[str, Any]:
        ids, target = torch.tensor(batch.last.ids).long(), batch.targets["tokens"]
        labels, counted = torch.full_like(ids, -100), target.weights > 0
        rows, columns = counted.nonzero()
        labels[rows, columns if target.at is None else target.at[counted]] = torch.tensor(target.labels[counted]).long()
        return {"input_ids": ids, "labels": labels, **({"shift_labels": labels} if recipe == "gpt" else {})}

    torch.manual_seed(0)
    model = new_model(recipe)
    step = stepper(model, dtype, compiled)
    step(0.0, **inputs(job.data.loader.at(0).batch))
    start = time.perf_counter()
    for steps in itertools.count():
        if (done := (time.perf_counter() - start) / seconds) >= 1:
            break
        step(lr * min(done / 0.1, (1 - done) / 0.4, 1), **inputs(job.data.loader.at(steps).batch))

    total, count, settings = 0.0, 0, job.settings
    share = settings.eval.tokens / sum(stream.tokens for stream in job.data.streams.valid.values())
    for stream in job.data.streams.valid.values():
        for rows in ValidationLoader(stream, job.task, job.data.layout, share * stream.tokens, settings.batch_size):
            given = inputs(rows.batch)
            mask = torch.tensor(rows.batch.last.segments > 0) if recipe == "bert" else None
            with torch.no_grad():
                mean, targets = model.eval()(**given, attention_mask=mask).loss, int((given["labels"] >= 0).sum())
            total, count = total + float(mean) * targets, count + targets
    return total / count, steps


def prepare(args: Namespace) -> tuple[jobs.Round, dict[str, Any]]:
    allocator.keep_memory()  # It helps torch too.
    make = {"finetune": finetune, "generate": generate, "embed": embed}.get(args.job.partition("-")[0], pretrain)
    return make(args), {"name": f"transformers {hf.__version__}, torch {torch.__version__}", "peak": peak(args.dtype)}


if __name__ == "__main__":
    jobs.serve(prepare)
