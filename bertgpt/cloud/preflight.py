"""Whether a TPU's hosts can reach all that a config names."""

import shlex
from pathlib import Path

from bertgpt.data.sources import BUILTIN
from bertgpt.settings import Settings, TokenizerSettings
from bertgpt.tasks import Labelled
from bertgpt.training.job import Job
from bertgpt.utils import storage
from bertgpt.utils.errors import UserError, require


def is_local(name: str) -> bool:
    return not (name == BUILTIN or name.startswith(("gs://", "hf:", "tfds:")))


def check(job: Job, workdir: Path) -> None:
    """Refuses what is only on this machine, with the commands that put it in the bucket."""
    settings = job.settings
    bucket, data = "/".join(str(workdir).split("/")[:3]), settings.data
    sources = {"data.train": data.train, "data.valid": data.valid}
    for key, names in sources.items():
        if isinstance(job.task, Labelled):  # Labelled files are read as they are.
            places = [data.tfds_dir or "~/tensorflow_datasets" if name.startswith("tfds:") else name for name in names]
            local = next(filter(is_local, places), None)
            require(not local, f"{key}: {local} is only on this machine; copy it to {bucket}, and name it there")
            continue
        if any(name.startswith("tfds:") for name in names):
            raise UserError(
                f"{key} names a TFDS set, which is too slow to tokenize on a TPU: {_mend(settings, bucket)}"
            )
        if local := next(filter(is_local, names), None):
            raise UserError(f"{key}={local} is only on this machine: {_mend(settings, bucket)}")
    if data.cache and is_local(data.cache):
        raise UserError(f"data.cache={data.cache} is on this machine: unset it, or name a folder in {bucket}")
    for key, name in {
        "init": settings.init,
        "branch": settings.branch,
        "tokenizer.path": settings.tokenizer.path,
    }.items():
        if name and is_local(name):
            path, at, step = name.rpartition("@") if "@" in name and not Path(name).exists() else (name, "", "")
            target = f"{bucket}/models/{Path(path).name}"
            copy = ["gcloud", "storage", "cp", "--recursive", path, target]
            flag = shlex.quote(f"--config.{key}={target}{at}{step}")
            raise UserError(f"{key}={name} is only on this machine: run `{shlex.join(copy)}`, and launch with {flag}")


def _mend(settings: Settings, bucket: str) -> str:
    data, own, lines, flags = settings.data, settings.tokenizer, [], []
    reading = {"text": data.text, "encoding": data.encoding, "tfds-dir": data.tfds_dir}
    options = [f"--{name}={value}" for name, value in reading.items() if value]
    folder = f"{bucket}/corpora/{storage.fingerprint([data.train, options, settings.init, vars(own)])[:8]}"
    held_out = f"--held-out={0 if data.valid else data.held_out}"
    if not (tokenizer := settings.init or settings.branch or own.path):
        tokenizer = f"{folder}/tokenizer"
        lines.append(["tokenizer", "train", *data.train, *options, *_flags(own), held_out, f"--out={tokenizer}"])
    for side, names in {"train": data.train, "valid": data.valid}.items():
        outs = [f"{folder}/{side}-{number}" for number in range(len(names))]
        for name, out in zip(names, outs, strict=True):
            lines.append(["prepare", name, *options, f"--tokenizer={tokenizer}", held_out, f"--out={out}"])
        flags += [f"--config.data.{side}={','.join(outs)}"] * bool(outs)
    flags += ["--config.tokenizer.path=none"] * bool(own.path)  # A corpus carries its tokenizer.
    return f"run `{' && '.join(shlex.join(['bertgpt', *line]) for line in lines)}`, and launch with {shlex.join(flags)}"


def _flags(own: TokenizerSettings) -> list[str]:
    flags = [f"--kind={own.kind}", f"--vocab-size={own.vocab_size}", *["--lowercase"] * own.lowercase]
    return (
        flags + [f"--normalize={own.normalize}"] * (own.normalize != "none") + [f"--special={s}" for s in own.special]
    )
