"""What models and data sets on the Hugging Face hub share: `hf:` names, their commits, and the client's errors."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from bertgpt.utils import console
from bertgpt.utils.errors import Failed, UserError, one_line

PREFIX = "hf:"
# Each variable holds the commit of some `hf:` names, in JSON. They are two because a model may have a data set's name.
MODEL_PINS = "BERTGPT_HUB_PINS"
DATA_SET_PINS = "BERTGPT_HUB_DATA_SET_PINS"
_RATE_LIMIT_WAITS = 5
_USUAL_WAIT_SECONDS = 60

T = TypeVar("T")


class Revision(NamedTuple):
    commit: str
    needs_token: bool


def split_name(name: str) -> tuple[str, str | None]:
    """What stands between `hf:` and `@`, and the revision if the name gives one."""
    location, _, revision = name.removeprefix(PREFIX).partition("@")
    return location, revision or None


def split_revision(name: str, pins_variable: str) -> tuple[str, str | None]:
    """`split_name`, with the commit that a launch or a sweep has pinned in place of the revision."""
    location, revision = split_name(name)
    return location, _pins(pins_variable).get(name) or revision


def _pins(variable: str) -> dict[str, str]:
    return json.loads(os.environ.get(variable, "{}"))


@contextlib.contextmanager
def pinning(commits: Mapping[str, str], pins_variable: str) -> Iterator[None]:
    """Inside the block, each of these names means its commit, here and in the processes that this one starts."""
    outer_pins = _pins(pins_variable)
    os.environ[pins_variable] = json.dumps({**outer_pins, **commits})
    try:
        yield
    finally:
        os.environ[pins_variable] = json.dumps(outer_pins)


def ask(request: Callable[[], T]) -> T:
    """Calls the hub's libraries, and turns their errors into one line.

    It waits out a rate limit, which they do themselves only for some of their requests.
    """
    with _reaching():
        for _ in range(_RATE_LIMIT_WAITS):
            try:
                return request()
            except Exception as error:
                response = _response(error)
                if response is None or response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                    raise
            _wait_for_rate_limit(response)
        return request()


def _wait_for_rate_limit(response: Any) -> None:
    from huggingface_hub.utils import parse_ratelimit_headers

    limit = parse_ratelimit_headers(response.headers)
    seconds = limit.reset_in_seconds + 1 if limit else _USUAL_WAIT_SECONDS
    console.say(f"Waiting {seconds} s for the hub's rate limit, which is higher after `hf auth login`.")
    time.sleep(seconds)


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    from huggingface_hub import is_offline_mode

    try:
        with _quiet():
            yield
    except (UserError, Failed):
        raise
    except Exception as error:  # The hub's own errors, and those of whichever HTTP library it uses.
        reason = one_line(error, limit=120)
        response = _response(error)
        if response is not None and response.headers.get("X-Error-Code") == "GatedRepo":
            advice = "accept its terms on its page on the hub, and run `hf auth login` or set HF_TOKEN"
            raise UserError(f"it is gated: {advice}") from None
        if _is_refusal(error):
            raise UserError(f"cannot download it: check the name, and `hf auth login` ({reason})") from None
        if is_offline_mode():
            raise Failed("it is not in the hub's cache, and HF_HUB_OFFLINE forbids a download") from None
        advice = "check your network and disk, and try again"
        raise Failed(f"cannot download it just now: {advice} ({reason})") from None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides the warning that the hub's library gives at each retry, and its progress bars except on a terminal."""
    from huggingface_hub.utils import disable_progress_bars, logging

    with contextlib.ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if not console.is_live():
            undo.enter_context(disable_progress_bars())
        yield


def _response(error: BaseException | None) -> Any:
    """The hub's answer that led to an error, if there was one. The libraries wrap it in errors of their own."""
    from huggingface_hub.errors import HfHubHTTPError

    while error:
        if isinstance(error, HfHubHTTPError):
            return error.response
        error = error.__cause__
    return None


def _is_refusal(error: Exception) -> bool:
    """Whether a download failed for a wrong name or missing credentials, so that trying again would not help."""
    from huggingface_hub.errors import HFValidationError

    response = _response(error)
    if response is None:
        return isinstance(error, HFValidationError)
    return 400 <= response.status_code < 500 and response.status_code != HTTPStatus.TOO_MANY_REQUESTS
