"""A callback that a launch ships to its hosts, where it brings about the fault that the test has set."""

import os
import sys
import time
from pathlib import Path

from bertgpt.utils import locks, storage

CRAWLS_FROM = 24


def _fault():
    return Path(os.environ["STAND_IN"], "fault").read_text() if "STAND_IN_HOST" in os.environ else ""


def crawl(progress):
    """Keeps the run going for as long as the test needs it to."""
    if progress.step >= CRAWLS_FROM and _fault() == "crawls":
        print(f"Crawling, with {os.environ.get('GREETING')} and {os.environ.get('MY_TOKEN')}.")
        time.sleep(2)


if _fault() in ("wrong input", "a crash loop"):
    print("error: it broke")
    workdir = next(word for word in sys.argv if word.startswith("--workdir=")).removeprefix("--workdir=")
    (storage.to_path(workdir) / locks.LEASE).unlink()  # Saves the next try its wait for the lease.
    os._exit(2 if _fault() == "wrong input" else 3)
if _fault() == "a hang":
    time.sleep(10**6)
