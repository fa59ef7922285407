"""Why a request gets no result, as an HTTP status and a message."""

from __future__ import annotations

import logging
from http import HTTPStatus

from tempra.errors import InputError, ShapeError

log = logging.getLogger("tempra")

CLIENT_LEFT = 499  # As nginx logs it. It is counted, and never sent.


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = int(status), message


def busy(reason: str) -> RefusalError:
    return RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, f"{reason}; try again")


def refusal_for(error: BaseException) -> RefusalError:
    """A new exception, since the old one's traceback would keep the request's tensors alive."""
    match error:
        case RefusalError():
            return RefusalError(error.status, error.message)
        case InputError() | ShapeError():
            message = "; ".join(filter(None, [error.message, error.hint]))
            return RefusalError(HTTPStatus.BAD_REQUEST, message)
    log.error("a request failed", exc_info=error)
    return RefusalError(HTTPStatus.INTERNAL_SERVER_ERROR, f"the server failed: {error}")
