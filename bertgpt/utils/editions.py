"""The edition of the rules by which files become examples, and examples become rows.

A run records the edition that it began with, and keeps it, so that it resumes on its original batches.
"""

from bertgpt.utils import console

FIRST = 1  # A run that records none has this one.
CURRENT = 2


def keeps_fault(edition: int, fault: str) -> bool:
    """Whether to repeat a fault of the first edition. It warns, so call it only where the fault makes a difference."""
    if edition > FIRST:
        return False
    console.say_once(f"warning: this run began with a bertgpt that {fault}. It still does, and a new run would not")
    return True
