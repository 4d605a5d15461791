"""When a remote read that failed is tried again."""

import logging
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import tenacity

from tuning_data.errors import TuningDataError

logger = logging.getLogger(__name__)

RETRY_SECONDS = (0.5, 1, 2, 4)
_LONGEST_WAIT_SECONDS = 600
_PASSING_CLIENT_ERRORS = 408, 425, 429

Result = TypeVar("Result")


def retried(request: Callable[[], Result], name: str) -> Result:
    """A request asks for the next bytes only, so a download that makes progress never runs out of tries."""

    def warn(state: Any) -> None:
        cause = describe(state.outcome.exception())
        logger.warning("Reading %s failed (%s); trying again in %g s.", name, cause, state.upcoming_sleep)

    return tenacity.Retrying(
        stop=tenacity.stop_after_attempt(1 + len(RETRY_SECONDS)),
        wait=_seconds_to_wait,
        retry=tenacity.retry_if_exception(_may_pass),
        before_sleep=warn,
        reraise=True,
    )(request)


def describe(error: BaseException) -> str:
    """An HTTP error goes by its status, since its text repeats the URL with any password or signature."""
    if response := _response(error):
        asked = _asked_wait(error)
        return f"the server answered {response[0]}" + (f", and asked to wait {asked:.0f} s" if asked else "")
    return f"{type(error).__name__}: {error}".rstrip(".: ")


def _may_pass(error: BaseException) -> bool:
    if response := _response(error):
        is_passing = response[0] >= 500 or response[0] in _PASSING_CLIENT_ERRORS
        return is_passing and _asked_wait(error) <= _LONGEST_WAIT_SECONDS
    is_final = TuningDataError | FileNotFoundError | PermissionError
    return isinstance(error, Exception) and not isinstance(error, is_final)


def _seconds_to_wait(state: Any) -> float:
    usual = RETRY_SECONDS[min(state.attempt_number, len(RETRY_SECONDS)) - 1]
    return max(usual, _asked_wait(state.outcome.exception()))


def _asked_wait(error: BaseException) -> float:
    """`Retry-After` holds seconds or a date."""
    value = (_response(error) or (0, {}))[1].get("Retry-After", "0")
    try:
        return float(value) if value[:1].isdigit() else max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    except ValueError:
        return 0


def _response(error: BaseException | None) -> tuple[int, Any] | None:
    """The status and headers behind an error: `aiohttp` has them on the error, and the Hub's client on its response."""
    if error is None:
        return None
    holder = getattr(error, "response", error)
    status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
    return (status, getattr(holder, "headers", None) or {}) if isinstance(status, int) else _response(error.__cause__)
