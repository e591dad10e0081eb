from hashlib import sha256

import pytest

from statemachine import NotFound, TooLarge, Transaction
from statemachine.kernel import blobs
from statemachine.kernel.transaction import SECOND
from tests.statemachine.kernel.bench import NOW

GRACE = blobs.GRACE / SECOND


def survives(bench, address, seconds):
    bench.pass_time(seconds)
    bench.call(blobs.collect, (address,))
    return bench.view.get(blobs.chunks, address) is not None


def test_a_chunk_is_stored_once_under_its_hash(bench):
    address = bench.call(blobs.write, b"data")
    size = bench.state.size

    assert bench.call(blobs.write, b"data") == address == sha256(b"data").hexdigest()
    assert (blobs.read(bench.view, address), bench.state.size) == (b"data", size)


def test_a_chunk_over_the_limit_is_refused(bench):
    with pytest.raises(TooLarge):
        bench.call(blobs.write, bytes(blobs.MAX_CHUNK + 1))


def test_a_chunk_that_nothing_refers_to_is_collected_a_while_after_its_last_upload(bench):
    address = bench.call(blobs.write, b"data")
    assert survives(bench, address, GRACE - 1)
    bench.call(blobs.write, b"data")

    assert survives(bench, address, GRACE - 1)
    assert not survives(bench, address, 1)
    assert bench.state.size == 0


def test_a_chunk_stays_until_its_last_reference_is_released(bench):
    address, tx = bench.call(blobs.write, b"data"), Transaction(bench.state, NOW)
    blobs.retain(tx, [address, address])
    bench.call(blobs.write, b"data")

    blobs.release(tx, [address])
    assert survives(bench, address, 2 * GRACE)
    blobs.release(tx, [address])
    assert not survives(bench, address, GRACE)


def test_a_missing_chunk_can_be_neither_read_nor_referred_to(bench):
    with pytest.raises(NotFound):
        blobs.read(bench.view, "absent")
    with pytest.raises(NotFound):
        blobs.retain(Transaction(bench.state, NOW), ["absent"])
