"""The OpenAPI document. Litestar derives it from the handlers' types, and this adds what they share or cannot show."""

import json
from http import HTTPStatus
from typing import Any

import msgspec
from litestar import Litestar, Router
from litestar.openapi import OpenAPIConfig
from litestar.routes import HTTPRoute

from raftctl.api.http import access, errors, idempotency, streams
from statemachine.client.jobspec import file as job_file
from statemachine.version import VERSION

_CONFIG = OpenAPIConfig(
    "raftctl",
    VERSION,
    description="The HTTP API of a raftctl cluster.",
    use_handler_docstrings=True,
    operation_id_creator=lambda handler, _method, _path: handler.handler_name,
)
_SCHEMAS = "#/components/schemas/"
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_ERRORS = {
    HTTPStatus.BAD_REQUEST: "The request is malformed.",
    HTTPStatus.UNAUTHORIZED: "The token is missing, revoked or expired.",
    HTTPStatus.FORBIDDEN: "The caller's role or prefixes do not allow this.",
    HTTPStatus.NOT_FOUND: "The request names something that does not exist.",
    HTTPStatus.METHOD_NOT_ALLOWED: "The path does not take this method.",
    HTTPStatus.REQUEST_TIMEOUT: "The body did not arrive in time.",
    HTTPStatus.CONFLICT: "The state is not what the request needs, or a wait has timed out.",
    HTTPStatus.GONE: "The revision or the output is no longer kept.",
    HTTPStatus.PRECONDITION_FAILED: "A key is not as a condition requires.",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "The request is past a limit.",
    HTTPStatus.UNPROCESSABLE_ENTITY: "The idempotency key has been used for another request.",
    HTTPStatus.TOO_MANY_REQUESTS: "There are too many requests. Nothing has changed.",
    HTTPStatus.SERVICE_UNAVAILABLE: "The cluster or a task's node cannot be reached. Nothing has changed.",
    HTTPStatus.GATEWAY_TIMEOUT: "The write may or may not have taken effect. Repeat it with the same idempotency key.",
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Any unique text. For an hour, a repeat of the request with this key has no further effect.",
    "schema": {"type": "string", "pattern": idempotency.KEY_PATTERN},
}
_LINK = {"description": 'The URL of the next page, as `<URL>; rel="next"`.', "schema": {"type": "string"}}


def document(api: Router) -> bytes:
    """Return the document in JSON. Its app is never served, as Litestar's pages would load outside scripts."""
    app = Litestar([api], openapi_config=_CONFIG, dependencies=access.DEPENDENCIES, logging_config=None)
    found: dict[str, Any] = app.openapi_schema.to_schema()
    job_schema = json.loads(json.dumps(job_file.schema()).replace("#/$defs/", f"{_SCHEMAS}JobFile."))
    components = found["components"]
    components["schemas"] |= {f"JobFile.{name}": schema for name, schema in job_schema["$defs"].items()} | {
        "JobFile": {"anyOf": job_schema["anyOf"]},
        "Error": msgspec.json.schema(errors.ErrorDocument)["$defs"]["ErrorDocument"],
    }
    as_error = {"application/json": {"schema": {"$ref": f"{_SCHEMAS}Error"}}}
    components["responses"] = {
        str(int(code)): {"description": text, "content": as_error} for code, text in _ERRORS.items()
    }
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    found["security"] = [{"token": []}]
    for route in app.routes:
        for method, operation in found["paths"].get(route.path_format, {}).items():
            assert isinstance(route, HTTPRoute)
            _complete(operation, method, route.route_handler_map[method.upper()][0].opt)
    return msgspec.json.encode(found)


def _complete(operation: dict[str, Any], method: str, options: dict[str, Any]) -> None:
    parameters, success = operation.setdefault("parameters", []), operation["responses"]["200"]
    names = {each["name"] for each in parameters}
    for each in parameters:  # A parameter that is left out is not sent as null.
        if choices := [choice for choice in each["schema"].get("oneOf", ()) if choice.get("type") != "null"]:
            each["schema"] = {name: value for name, value in each["schema"].items() if name != "oneOf"} | choices[0]
    operation["responses"] |= {str(int(code)): {"$ref": f"#/components/responses/{int(code)}"} for code in _ERRORS}
    if method != "get" and idempotency.UNKEYED not in options:
        parameters.append(_IDEMPOTENCY_KEY)
    if "media_types" in options:
        success["content"] = {kind: {} if "json" in kind else _BINARY for kind in options["media_types"]}
    if "follow" in names:
        success["content"][streams.EVENT_STREAM] = {}
    if "after" in names:
        success["headers"] = {"Link": _LINK}
    if body := options.get("body"):
        jobs = {kind: {"schema": {"$ref": f"{_SCHEMAS}JobFile"}} for kind in ("application/json", "application/yaml")}
        is_value = body == "value"
        operation["requestBody"] = {"required": not is_value, "content": {streams.BYTES: _BINARY} if is_value else jobs}
