import pytest

from statemachine import TooLarge
from statemachine.kernel import dedup
from statemachine.model import idempotency
from statemachine.model.idempotency import Response


def test_an_unfinished_requests_client_is_kept_as_long_as_its_key(world):
    request = world.call(idempotency.claim, "key", "request", "a")
    dedup.apply_once(world.transaction(), request.client, dedup.Proposal([]), None)

    assert world.call(idempotency.claim, "key", "request", "b") == request
    assert world.view.get(dedup.clients, request.client).deadline == request.deadline


def test_the_first_response_stands_and_expired_keys_make_room(world, monkeypatch):
    monkeypatch.setattr(idempotency, "MAX_BYTES", 500)
    world.call(idempotency.claim, "key", "request", "a")
    world.call(idempotency.finish, "key", Response(200, b"first"))

    assert world.call(idempotency.finish, "key", Response(200, b"second")).body == b"first"
    with pytest.raises(TooLarge):
        world.call(idempotency.claim, "other", "request", "a")
    world.pass_time(idempotency.KEY_TTL)
    world.call(idempotency.expire, tuple(row for row, _ in world.view.items(idempotency.requests)))
    assert world.view.get(idempotency.usage, "").size == 0
