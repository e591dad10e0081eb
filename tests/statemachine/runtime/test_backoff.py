from itertools import islice

from statemachine.runtime.backoff import Backoff


def test_delays_double_up_to_the_longest_and_start_again_after_a_reset():
    backoff = Backoff(0.25, 1.5)
    assert list(islice(backoff, 5)) == [0.25, 0.5, 1.0, 1.5, 1.5]

    backoff.reset()

    assert next(backoff) == 0.25


def test_a_long_outage_does_not_overflow_the_delay():
    assert Backoff(0.25, 1.5).delay_after(10**6) == 1.5
