"""A `Record` in the handlers of a real FastAPI application."""

import asyncio
import datetime
import json
from typing import Annotated

import pytest
from fastapi import Body, FastAPI
from pydantic import BaseModel

from statemachine import Record


class Holder(Record):
    name: str
    since: datetime.date = datetime.date(2026, 1, 1)


class Seat(Record):
    """A seat in the hall."""

    holder: Holder | None
    keys: tuple[str, ...] = ()
    beside: "Seat | None" = None


class Summary(BaseModel):
    keys: list[str]


SEAT = Seat(Holder("ann"), beside=Seat(None))
SHOWN = {
    "holder": {"name": "ann", "since": "2026-01-01"},
    "keys": [],
    "beside": {"holder": None, "keys": [], "beside": None},
}


@pytest.fixture(scope="module")
def api():
    api = FastAPI()

    @api.get("/annotated")
    def annotated() -> Seat:
        return SEAT

    @api.get("/union")
    def union() -> list[Holder | Seat | None]:
        return [SEAT, None]

    @api.post("/body")
    def body(seat: Annotated[Seat, Body()]) -> bool:
        return seat == SEAT

    api.get("/bare")(lambda: SEAT)
    api.get("/nested")(lambda: {"seats": [SEAT]})
    api.get("/declared", response_model=Seat)(lambda: SEAT)
    api.get("/filtered", response_model=Summary)(lambda: SEAT)
    return api


def request(api, path, body=None):
    """Send one request through ASGI, and return the status and the document of the response."""
    sent = []

    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode()}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "query_string": b""}
    asyncio.run(api(scope | {"headers": [(b"content-type", b"application/json")]}, receive, send))
    return sent[0]["status"], json.loads(sent[1]["body"])


@pytest.mark.filterwarnings("error::UserWarning:pydantic")
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/annotated", SHOWN),
        ("/bare", SHOWN),
        ("/declared", SHOWN),
        ("/nested", {"seats": [SHOWN]}),
        ("/union", [SHOWN, None]),
        ("/filtered", {"keys": []}),
    ],
)
def test_a_handler_returns_a_record_with_its_defaults_shown(api, path, expected):
    assert request(api, path) == (200, expected)


def test_a_record_is_a_request_body(api):
    assert request(api, "/body", SHOWN) == (200, True)
    assert request(api, "/body", {"holder": {"name": 1}})[0] == 422


def test_a_record_is_in_the_openapi_schema(api):
    _, document = request(api, "/openapi.json")

    response = document["paths"]["/annotated"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    seat = document["components"]["schemas"][response["$ref"].rpartition("/")[2]]
    assert (seat["title"], seat["description"]) == ("Seat", Seat.__doc__)
    assert (list(seat["properties"]), seat["required"]) == (["holder", "keys", "beside"], ["holder"])
