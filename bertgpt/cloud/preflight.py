"""Preflight checks: a TPU's hosts must be able to read every file that a launch names."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from bertgpt.data.sources import BUILTIN
from bertgpt.evaluate import during_training
from bertgpt.settings import Settings, TokenizerSettings
from bertgpt.study import steps
from bertgpt.study.arm import Arm
from bertgpt.tasks import Labelled
from bertgpt.training.job import Job
from bertgpt.utils import storage
from bertgpt.utils.errors import UserError, require


def _is_local(name: str) -> bool:
    return not (name == BUILTIN or name.startswith(("gs://", "hf:", "tfds:")))


def check_job(job: Job, workdir: Path) -> None:
    """Refuses a file that is only on this machine. The error gives the commands that put it in the bucket."""
    settings = job.config.settings  # Deriving the batch size would read the corpus.
    data = settings.data
    bucket_name, _, _folder = str(workdir).removeprefix("gs://").partition("/")
    bucket = f"gs://{bucket_name}"

    sources = {"data.train": data.train, "data.valid": data.valid, "data.held_out_of": data.held_out_of}
    for key, names in sources.items():
        if isinstance(job.task, Labelled):
            _check_labelled_files(key, names, settings, bucket)
        else:
            _check_corpora(key, names, settings, bucket)
    for options in during_training.parse(settings.eval.tasks).values():
        _check_labelled_files("eval.tasks", options.files, settings, bucket)
    if data.cache and _is_local(data.cache):
        raise UserError(f"data.cache={data.cache} is on this machine: unset it, or name a folder in {bucket}")
    _check_model("init", settings.init, bucket)
    _check_model("branch", settings.branch, bucket)
    _check_model("tokenizer.path", settings.tokenizer.path, bucket)


def check_downstream(arm: Arm) -> None:
    """Refuses an arm whose existing model, or whose downstream steps' data, is only on this machine."""
    step_files = [name for step in arm.then for name in steps.files(step)]
    for name in filter(None, [arm.model, *step_files]):
        require(not _is_local(name), f"{name} is only on this machine: copy it to the bucket, and name it there")

    advice = "pass --config.data.tfds_dir=gs://..., or name files in the bucket with --then.train and --then.valid"
    for step in arm.then:
        names = steps.files(step)
        if any(name.startswith("tfds:") for name in names):
            require(storage.is_remote(steps.tfds_dir(step) or ""), f"the hosts cannot reach {names[0]}: {advice}")


def _check_labelled_files(key: str, names: Sequence[str], settings: Settings, bucket: str) -> None:
    """Labelled files are read as they are, so they need only be copied."""
    tfds_dir = settings.data.tfds_dir or "~/tensorflow_datasets"
    for name in names:
        location = tfds_dir if name.startswith("tfds:") else name
        if location and _is_local(location):
            raise UserError(f"{key}: {location} is only on this machine; copy it to {bucket}, and name it there")


def _check_corpora(key: str, names: Sequence[str], settings: Settings, bucket: str) -> None:
    for prefix, kind in {"tfds:": "TFDS set", "hf:": "hub data set"}.items():
        if any(name.startswith(prefix) for name in names):
            advice = _how_to_prepare(settings, bucket)
            raise UserError(f"{key} names a {kind}, which is too slow to tokenize on a TPU: {advice}")
    if local := next(filter(_is_local, names), None):
        raise UserError(f"{key}={local} is only on this machine: {_how_to_prepare(settings, bucket)}")


def _check_model(key: str, name: str | None, bucket: str) -> None:
    if not name or not _is_local(name):
        return
    path = name
    if "@" in name and not Path(name).exists():  # RUN@STEP
        path, _, _step = name.rpartition("@")
    step_suffix = name.removeprefix(path)
    target = f"{bucket}/models/{Path(path).name}"
    copy_command = shlex.join(["gcloud", "storage", "cp", "--recursive", path, target])
    flag = shlex.quote(f"--config.{key}={target}{step_suffix}")
    raise UserError(f"{key}={name} is only on this machine: run `{copy_command}`, and launch with {flag}")


def _how_to_prepare(settings: Settings, bucket: str) -> str:
    """The commands that tokenize the config's text into the bucket, and the flags to launch with afterwards."""
    data = settings.data
    read_options = {"text": data.text, "encoding": data.encoding, "tfds-dir": data.tfds_dir}
    read_flags = [f"--{name}={value}" for name, value in read_options.items() if value]
    held_out_flag = f"--held-out={0 if data.valid else data.held_out}"
    limit_flags = [f"--max-tokens={data.max_tokens}"] if data.max_tokens else []
    digest = storage.fingerprint([data.train, read_flags + limit_flags, settings.init, vars(settings.tokenizer)])[:8]
    folder = f"{bucket}/corpora/{digest}"

    commands = []
    tokenizer = settings.init or settings.branch or settings.tokenizer.path
    if not tokenizer:
        tokenizer = f"{folder}/tokenizer"
        flags = [*read_flags, *limit_flags, *_tokenizer_flags(settings.tokenizer), held_out_flag, f"--out={tokenizer}"]
        commands.append(["bertgpt", "tokenizer", "train", *data.train, *flags])

    launch_flags = []
    for split, names in {"train": data.train, "valid": data.valid}.items():
        corpora = [f"{folder}/{split}-{number}" for number in range(len(names))]
        for name, corpus in zip(names, corpora, strict=True):
            flags = [*read_flags, f"--tokenizer={tokenizer}", held_out_flag, f"--out={corpus}"]
            if split == "train":
                flags += limit_flags
            commands.append(["bertgpt", "prepare", name, *flags])
        if corpora:
            launch_flags.append(f"--config.data.{split}={','.join(corpora)}")
    if settings.tokenizer.path:  # A prepared corpus carries its tokenizer.
        launch_flags.append("--config.tokenizer.path=none")
    return f"run `{' && '.join(map(shlex.join, commands))}`, and launch with {shlex.join(launch_flags)}"


def _tokenizer_flags(tokenizer: TokenizerSettings) -> list[str]:
    flags = [f"--kind={tokenizer.kind}", f"--vocab-size={tokenizer.vocab_size}"]
    if tokenizer.lowercase:
        flags.append("--lowercase")
    if tokenizer.normalize != "none":
        flags.append(f"--normalize={tokenizer.normalize}")
    flags += [f"--special={token}" for token in tokenizer.special]
    return flags
