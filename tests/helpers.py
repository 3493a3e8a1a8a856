"""Small text, small configs and ways to run the command line."""

import contextlib
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from environment import free_port

from bertgpt import config
from bertgpt.batch import Batch, Tokens
from bertgpt.model.transformer import Transformer
from bertgpt.training import metrics
from bertgpt.training.job import Job
from bertgpt.utils import storage

RECIPES = ["gpt", "modern_gpt", "bert", "roberta", "modern_bert"]
KINDS = ["unigram", "sp-bpe", "bpe", "byte-bpe", "wordpiece"]
PAIRED = ["t5", "bart"]
SMALL = {
    "tokenizer.vocab_size": 440,
    "model.width": 32,
    "seq_len": 32,
    "batch_size": 8,
    "steps": 12,
    "precision": "float32",
    "optim.warmup": 2,
    "log.every": 2,
    "eval.every": 6,
    "eval.tokens": 500,
    "checkpoint.every": 5,
}
EXAMPLES = Path(__file__).parents[1] / "examples"
DIFFERENTIAL = f"{EXAMPLES}/differential_attention.py:DifferentialAttention"
CONVOLUTION = f"{EXAMPLES}/short_convolution.py:ShortConvolution"
PARALLEL = f"{EXAMPLES}/parallel_block.py:Parallel"
OWN = Path(__file__).with_name("own_parts.py")
TIMINGS = ("seconds", "tokens_per_second", "mfu")
_ANIMALS = {"cat": "purrs", "dog": "barks", "cow": "moos", "owl": "hoots", "frog": "croaks", "lion": "roars"}


def slow(*values, **options):
    """A parametrised case that is left to `make test-long`."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def exhaustive(*values, **options):
    """A parametrised case that is left to `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def sample(cases, *usual):
    """Parametrised cases, of which all but the `usual` ones are left to `make test-all`."""
    return [case if case in usual else exhaustive(case) for case in cases]


class OptionalModule:
    """Imports a module on first use, or skips the test. Importing torch would add seconds to every collection."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # Collection probes each of a test module's globals.
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)


def stories(count, seed=0):
    """Each animal has one sound, so a model can show that it reads its context."""
    draw = random.Random(seed)

    def sentence():
        animal, name = draw.choice(list(_ANIMALS)), "".join(draw.choices(["bo", "de", "ga", "ki", "lu", "zy"], k=3))
        # SentencePiece learns only those words that are followed by more than one kind of character.
        words = [word + "," * (draw.random() < 0.03) for word in ("The", animal, _ANIMALS[animal], "at")]
        return " ".join([*words, name + "."])

    return [" ".join(sentence() for _ in range(draw.randint(1, 12))) for _ in range(count)]


def write_stories(path, count=400, seed=0):
    path.write_text("\n<|endoftext|>\n".join(stories(count, seed)) + "\n")
    return path


def settings(text, **overrides):
    """`SMALL`, with `a__b` standing for the key `a.b`."""
    values = {**SMALL, "data.train": str(text), **{key.replace("__", "."): v for key, v in overrides.items()}}
    return {key: value for key, value in values.items() if key != "steps" or "tokens" not in values}


def flags(recipe, text, **overrides):
    return ["--config", recipe, *(f"--config.{key}={value}" for key, value in settings(text, **overrides).items())]


def make_job(recipe, text, **overrides):
    values = config.to_flat(config.get_config(recipe))
    return Job(config.resolve(config.override(values, settings(text, **overrides))))


def random_model(recipe, **fields):
    """A small model in which no parameter is zero or one, so that every one matters."""
    overrides = {"model.width": 32, "tokenizer.vocab_size": 50, "seq_len": 32}
    overrides |= {f"model.{name.replace('__', '.')}": value for name, value in fields.items()}
    job = Job(config.resolve(config.override(config.to_flat(config.get_config(recipe)), overrides)))
    draw = np.random.default_rng(0)
    params = jax.tree.map_with_path(
        lambda path, leaf: (0.2 * draw.standard_normal(leaf.shape) + (path[-1].key == "scale")).astype("float32"),
        nn.unbox(job.model.module.abstract_params()),
    )
    return job.model.module, jax.device_put(params)


def rows(model, ids, positions=None, segments=None):
    ids = np.array(ids, ndmin=2)
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape) if positions is None else positions
    tokens = Tokens(ids, np.array(positions, ndmin=2), None if segments is None else np.array(segments, ndmin=2))
    return Batch(decoder=tokens) if model.arch.decoder_layers else Batch(encoder=tokens)


@jax.jit(static_argnums=0)
def logits(model: Transformer, params, batch):
    bound = model.bind({"params": params})
    return bound.logits(bound(batch))


def losses(run):
    return [line[key] for line in results(run) for key in line if "loss" in key]


def results(run):
    """A run's metrics, without what the clock decides."""
    return [
        {key: value for key, value in line.items() if key not in TIMINGS} for line in metrics.read(storage.to_path(run))
    ]


def snapshot(folder):
    """Every file's content and time of writing."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: (hashlib.md5(path.read_bytes()).digest(), path.stat().st_mtime_ns) for path in files}


def start(*arguments, devices=1):
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", "bertgpt", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def on_eight_devices(script, *arguments):
    """Runs a script of the tests in a process of its own, and returns the JSON on its last line of output."""
    tests = Path(__file__).parent
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "8", "PYTHONPATH": str(tests)}
    done = subprocess.run([sys.executable, tests / script, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Involuntary full remat" not in done.stderr, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@contextlib.contextmanager
def on_hosts(*commands, devices=1):
    """Starts each command as one host of a `jax.distributed` job on loopback, and yields the processes."""
    together = f"--coordinator=127.0.0.1:{free_port()}", f"--processes={len(commands)}"
    with contextlib.ExitStack() as stack:
        hosts = []
        for number, command in enumerate(commands):
            host = stack.enter_context(start(*command, *together, f"--process-id={number}", devices=devices))
            stack.callback(host.kill)
            hosts.append(host)
        yield hosts


def wait_for(condition, process, seconds=300, every=0.002):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(every)


def padded(ids, mask, types=None):
    """Rows as `transformers` takes them: with an attention mask."""
    ids, mask = np.array(ids, np.int32), np.array(mask, np.int32)
    return Tokens(ids, np.maximum(mask.cumsum(1) - 1, 0), mask, None if types is None else np.array(types, np.int32))


def batch_of(model, inputs):
    """The `Batch` for a dict of `transformers` inputs."""
    tokens = [padded(inputs["input_ids"], inputs["attention_mask"], inputs.get("token_type_ids"))]
    if "decoder_input_ids" in inputs:
        tokens.append(padded(inputs["decoder_input_ids"], np.ones(inputs["decoder_input_ids"].shape)))
    return Batch(**dict(zip(model.arch.stacks, tokens, strict=True)))


def labelled(count, seed=0):
    """Short stories, each with the animal that it begins with, and where."""
    draw = random.Random(seed)
    for story in stories(count, seed):
        text = " ".join(story.replace(",", "").split()[: 5 * draw.randint(1, 2)])
        yield {"text": text, "animal": text.split()[1], "sound": text.split()[2], "name": text.split()[4][:-1]}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def released(folder, *formats):
    """A copy of what was stored in these formats, or by the first release."""
    root = folder / "copy"
    for name in formats or ["format-1"]:
        shutil.copytree(Path(__file__).with_name("released") / name, root, dirs_exist_ok=True)
    for path in root.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"/ROOT", os.fsencode(root)))
    return root


def write_glue(root):
    """Four of GLUE's tasks, in the layouts of its download. A cat makes the label positive."""

    def examples(count, seed):
        for number, row in enumerate(labelled(count, seed)):
            is_cat = number % 3 == 0
            yield number, f"The {'cat' if is_cat else 'dog'} {row['name']}.", int(is_cat)

    layouts = {
        "CoLA": (None, lambda n, text, label: ["gj04", label, "" if label else "*", text]),
        "SST-2": (["sentence", "label"], lambda n, text, label: [text, label]),
        "MRPC": (
            ["Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"],
            lambda n, text, label: [label, n, n, text, "So"],
        ),
        "MNLI": (
            ["index", "genre", "sentence1_parse", "sentence1", "sentence2", "label1", "gold_label"],
            lambda n, text, label: [n, "fiction", "(ROOT)", text, "So", "neutral", ("neutral", "entailment")[label]],
        ),
    }
    for task, (header, cells) in layouts.items():
        (root / task).mkdir(parents=True)
        splits = {"train": 90} | ({"dev_matched": 30, "dev_mismatched": 20} if task == "MNLI" else {"dev": 30})
        for split, count in splits.items():
            lines = [header] * bool(header) + [cells(*example) for example in examples(count, seed=count)]
            (root / task / f"{split}.tsv").write_text("".join("\t".join(map(str, line)) + "\n" for line in lines))
    return root
