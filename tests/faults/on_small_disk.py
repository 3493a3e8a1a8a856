"""In a mount namespace of its own: commands meet a disk that fills up or turns read-only, and then one that is mended.

Prints each command's status and what it said, and copies what it left to `kept/`.
"""

import contextlib
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

from bertgpt.checkpoints import checkpoint
from bertgpt.cli import main

DISK = Path("disk")
commands = json.loads(sys.argv[1])
said = {}


def fill(leaving):
    with contextlib.suppress(OSError):
        (DISK / "filler").write_bytes(bytes(shutil.disk_usage(DISK).free - leaving))
    return (DISK / "filler").unlink


def protect(folder):
    subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], check=True)
    return lambda: subprocess.run(["umount", folder], check=True)


def run(name, command):
    with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(errors):
        status = main([word.replace("OUT", f"disk/{name.removesuffix(' again')}") for word in commands[command]])
    said[name] = status, errors.getvalue()
    shutil.copytree(DISK, Path("kept", name), ignore=shutil.ignore_patterns("filler"))


def train(name, fault, save=checkpoint.Saver.save):
    def faulty(saver, step, *rest):
        if step == 10:
            saver._pending.result()
            mends.append(fault())
        save(saver, step, *rest)

    mends = []
    with mock.patch.object(checkpoint.Saver, "save", faulty):
        run(name, "train")
    mends[0]()
    run(f"{name} again", "train")


DISK.mkdir()
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", DISK], check=True)
train("full", lambda: fill(100_000))
train("read-only", lambda: protect(DISK / "read-only/checkpoints"))
for command in ("export", "prepare"):
    mend = fill(30_000)
    run(command, command)
    mend()
    run(f"{command} again", command)
print(json.dumps(said))
