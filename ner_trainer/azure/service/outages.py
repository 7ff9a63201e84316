"""Waiting out an outage. The SDK's own retries end after five seconds, and a long job needs thousands of requests."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from azure.core.exceptions import (
    ClientAuthenticationError,
    IncompleteReadError,
    ServiceRequestError,
    ServiceResponseError,
)

from ner_trainer.console import log
from ner_trainer.errors import first_line

T = TypeVar("T")

MAX_OUTAGE_SECONDS = 15 * 60
RETRY_SECONDS = 10
TIMED_OUT, THROTTLED = 408, 429


def is_transient(error: BaseException) -> bool:
    """Tell whether the same request may work later. A login that has worked fails when its token cannot be renewed."""
    kinds = (ServiceRequestError, ServiceResponseError, IncompleteReadError, ClientAuthenticationError)
    for cause in _causes(error):
        if status := _status(cause):  # Azure has answered
            return status in (TIMED_OUT, THROTTLED) or status >= 500 or isinstance(cause, IncompleteReadError)
        if isinstance(cause, kinds):
            return True
    return False


def is_throttling(error: BaseException) -> bool:
    return any(_status(cause) == THROTTLED for cause in _causes(error))


def retrying(request: Callable[[], T], retries: Callable[[BaseException], bool] = is_transient) -> T:
    """Repeat a request until Azure answers it, with one warning, for up to MAX_OUTAGE_SECONDS."""
    deadline = None
    while True:
        try:
            answer = request()
        except Exception as error:  # the SDK wraps some errors in a bare Exception
            if not retries(error) or (deadline is not None and time.monotonic() > deadline):
                raise
            if deadline is None:
                deadline = time.monotonic() + MAX_OUTAGE_SECONDS
                cause = first_line(error).partition("?")[0].rstrip(".")  # less the signature of an address
                log.warning(f"Azure does not answer ({cause}). Trying again for {MAX_OUTAGE_SECONDS // 60} minutes.")
            time.sleep(RETRY_SECONDS)
        else:
            if deadline is not None:
                log.info("Azure answers again.")
            return answer


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int | None:
    return getattr(error, "status_code", None)
