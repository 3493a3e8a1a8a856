"""Runs gcloud and kubectl, and says what their errors mean."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from bertgpt.utils.errors import UserError, one_line, require

Command = list[str]

_MAX_ERROR_LENGTH = 600
# The Cloud TPU API's words, Compute Engine's, and kubectl's.
_NOT_FOUND = re.compile(r"NOT_FOUND|was not found|\(NotFound\)")
_FORBIDDEN = re.compile(r"PERMISSION_DENIED|Required '[\w.]+' permission|not have permission|\(Forbidden\)")
_DISABLED = re.compile(r"SERVICE_DISABLED|has not been used in project|not enabled on project")
_INVALID = re.compile(r"INVALID_ARGUMENT|Invalid (value|choice)|LOCATION_POLICY_VIOLATED|UNSUPPORTED|not supported")
_QUOTA = re.compile("quota", re.IGNORECASE)  # Its status code is also that of a zone with no free TPU.
_RATE_LIMIT = re.compile(r"per ?minute|RATE_LIMIT", re.IGNORECASE)


class CommandFailed(UserError):
    """gcloud or kubectl exited with an error."""

    @property
    def is_not_found(self) -> bool:
        return bool(_NOT_FOUND.search(str(self)))

    @property
    def is_forbidden(self) -> bool:
        return bool(_FORBIDDEN.search(str(self)))

    @property
    def is_disabled(self) -> bool:
        return bool(_DISABLED.search(str(self)))


def is_lasting(message: str) -> bool:
    """Whether the same request would be refused again, unlike one that met an outage or a zone with no free TPU."""
    if _RATE_LIMIT.search(message):
        return False
    return any(pattern.search(message) for pattern in (_NOT_FOUND, _FORBIDDEN, _INVALID, _QUOTA))


def call(command: Command, files: dict[str, str] | None = None) -> str:
    """Runs a command, without a shell, in a temporary folder that holds `files`. Returns its standard output."""
    program = command[0]
    require(shutil.which(program), f"{program} is not installed, or not on the PATH: see docs/tpu.md")
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (files or {}).items():
            Path(folder, name).write_text(content, encoding="utf-8")
        process = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if process.returncode:
        message = one_line(process.stderr)
        start_of_error = max(0, message.find("ERROR:"))  # Progress messages come before it.
        raise CommandFailed(f"{program} failed: {message[start_of_error:][:_MAX_ERROR_LENGTH]}")
    return process.stdout
