"""The worker thread on which the log is saved. A save is acknowledged as soon as `run_within` says that it ended."""

import contextlib
import threading
import time

import pytest

from statemachine.runtime.threads import Worker


@pytest.fixture
def worker():
    with contextlib.closing(Worker("test")) as worker:
        yield worker


def test_a_call_that_ends_in_time_has_ended_when_it_returns(worker):
    ended = []

    assert worker.run_within(60, lambda: ended.append(time.sleep(0.02))) is None
    assert ended
    with pytest.raises(ZeroDivisionError):
        worker.run_within(60, lambda: 1 / 0)


@pytest.mark.parametrize("divisor", [1, 0])
def test_a_slow_call_gives_a_future_of_its_end_or_its_error(worker, divisor):
    may_end = threading.Event()

    future = worker.run_within(0.001, lambda: may_end.wait(60) / divisor)
    was_done = future.done()
    may_end.set()

    assert not was_done
    assert isinstance(future.exception(60), type(None) if divisor else ZeroDivisionError)
