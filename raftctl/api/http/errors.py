"""Turns errors into HTTP responses, whose body is the document that the command line prints for an error."""

import logging
from http import HTTPStatus
from typing import Any

import msgspec
from litestar import Request, Response
from litestar.exceptions import HTTPException

import statemachine as sm

_STATUS_BY_CODE = {
    "login_required": HTTPStatus.UNAUTHORIZED,
    "token_invalid": HTTPStatus.UNAUTHORIZED,
    "revision_mismatch": HTTPStatus.PRECONDITION_FAILED,
    "value_mismatch": HTTPStatus.PRECONDITION_FAILED,
    "body_timeout": HTTPStatus.REQUEST_TIMEOUT,
    "idempotency_key_reused": HTTPStatus.UNPROCESSABLE_ENTITY,
    "too_many_requests": HTTPStatus.TOO_MANY_REQUESTS,
}
_STATUS_BY_CLASS = (
    (sm.Invalid, HTTPStatus.BAD_REQUEST),
    (sm.Denied, HTTPStatus.FORBIDDEN),
    (sm.NotFound, HTTPStatus.NOT_FOUND),
    (sm.Conflict, HTTPStatus.CONFLICT),
    (sm.TooLarge, HTTPStatus.REQUEST_ENTITY_TOO_LARGE),
    (sm.FellBehind | sm.OutputMissing, HTTPStatus.GONE),
    (sm.Timeout, HTTPStatus.CONFLICT),
    (sm.CommandFailed, HTTPStatus.INTERNAL_SERVER_ERROR),
    (sm.Rejected, HTTPStatus.CONFLICT),
    (sm.OutcomeUnknown, HTTPStatus.GATEWAY_TIMEOUT),
)
_CODE_BY_STATUS = {404: "not_found", 405: "method_not_allowed", 413: "too_large"}


class ErrorDocument(msgspec.Struct):
    """An error: a message for people, which may change, and a stable code for programs."""

    error: str
    code: str


def status_of(error: sm.Error) -> HTTPStatus:
    """Return the HTTP status that stands for an error."""
    if isinstance(error, sm.OutputMissing) and error.with_node:
        return HTTPStatus.SERVICE_UNAVAILABLE
    by_class = (status for kind, status in _STATUS_BY_CLASS if isinstance(error, kind))
    return _STATUS_BY_CODE.get(error.code) or next(by_class, HTTPStatus.SERVICE_UNAVAILABLE)


def describe(error: sm.Error) -> ErrorDocument:
    return ErrorDocument(str(error).encode(errors="replace").decode(), error.code)


def headers_for(status: int) -> dict[str, str]:
    """Return the headers that HTTP asks for with an error's status."""
    if status == HTTPStatus.UNAUTHORIZED:
        return {"WWW-Authenticate": "Bearer"}
    return {"Retry-After": "1"} if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE) else {}


def respond(request: Request[Any, Any, Any], error: Exception) -> Response[ErrorDocument]:
    """Return the response for any exception of a handler. One that is a fault in this program is also logged."""
    status: int
    headers: dict[str, str] = {}
    if isinstance(error, sm.Error):
        status, described = status_of(error), error
    elif isinstance(error, HTTPException) and error.status_code < HTTPStatus.INTERNAL_SERVER_ERROR:
        status, headers = error.status_code, dict(error.headers or {})
        problems = [f"{each.get('key')}: {each['message']}" for each in error.extra or () if isinstance(each, dict)]
        described = sm.Error("; ".join(problems) or error.detail, code=_CODE_BY_STATUS.get(status, "invalid"))
    else:
        logging.getLogger(__name__).error(
            "%s %s failed", request.method, request.scope.get("path_template"), exc_info=error
        )
        status = HTTPStatus.INTERNAL_SERVER_ERROR
        described = sm.Error("the server failed to answer this request. Its log says why", code="internal_error")
    return Response(
        describe(described), status_code=status, headers=headers | headers_for(status), media_type="application/json"
    )
