"""Failures are answered in OpenAI's shape, with a one-line message."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ragcache.errors import BackendError, InputError, RagCacheError, StorageError
from ragcache.remote.connection import NotFoundError

log = logging.getLogger(__name__)

HANDLED = (RagCacheError, RequestValidationError, HTTPException, RecursionError)
_STATUSES = {NotFoundError: 404, InputError: 400, BackendError: 502, StorageError: 507, RagCacheError: 500}


@dataclass(frozen=True)
class Problem:
    message: str
    type: str
    code: str
    """The Python exception's name, or the status's."""


@dataclass(frozen=True)
class Failure:
    error: Problem


def describe(error: Exception) -> tuple[int, Failure]:
    match error:
        case RequestValidationError():
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"][1:] if first["type"] != "json_invalid" else ())) or "JSON body"
            return describe(InputError(f"Bad {place:.100}: {first['msg']:.200}."))
        case RecursionError():
            return describe(InputError("The body is nested too deeply."))
        case RagCacheError():
            status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
            return status, _failure(status, str(error), type(error).__name__)
        case HTTPException():
            return error.status_code, _failure(error.status_code, error.detail)
    log.error("A request failed", exc_info=error)
    return 500, _failure(500, "The server failed: its log says why.")


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return _response(status, _failure(status, message), headers)


async def handle(request: Request, error: Exception) -> Response:
    return _response(*describe(error), getattr(error, "headers", None))


def _failure(status: int, message: str, code: str | None = None) -> Failure:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return Failure(Problem(" ".join(message.split()), kind, code or HTTPStatus(status).name.lower()))


def _response(status: int, failure: Failure, headers: Mapping[str, str] | None) -> Response:
    return Response(json.dumps(asdict(failure)), status, headers, "application/json")
