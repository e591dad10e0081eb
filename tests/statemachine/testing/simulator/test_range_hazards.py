"""The linearizability check catches bugs in transactions, ranges, reads of the past and expiry."""

import pytest

from statemachine.kernel import SECOND, journal
from statemachine.model.kv import closing, leases, transactions
from statemachine.testing import Violated
from statemachine.testing.simulator.simulation import simulate


def a_comparison_that_always_holds(patch):
    patch.setattr(transactions._Runner, "_holds", lambda *_: True)


def a_read_of_the_past_that_splits_a_transaction(patch):
    patch.setattr(journal, "_transaction", journal._revision)


def an_expiry_that_is_not_atomic(patch):
    patch.setattr(closing, "islice", lambda found, _: list(found)[:1])
    patch.setattr(
        closing, "replace", lambda lease, **fields: type(lease)(lease.ttl, lease.deadline + SECOND, fields["keys"])
    )


def a_lease_that_expires_early(patch):
    create = leases._create
    patch.setattr(
        leases, "_create", lambda tx, lease, number: create(tx, leases.KeyLease(1, tx.clock + SECOND // 3), number)
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("hazard", "first"),
    [
        (a_comparison_that_always_holds, 13),
        (a_read_of_the_past_that_splits_a_transaction, 2),
        (an_expiry_that_is_not_atomic, 1),
        (a_lease_that_expires_early, 1),
    ],
)
def test_a_hazard_to_ranges_is_caught(monkeypatch, hazard, first):
    """The search starts at `first`, a seed that has caught this bug before."""
    hazard(monkeypatch)

    with pytest.raises(Violated, match=r"not linearizable.*group/"):
        for seed in range(first, first + 100):
            simulate(seed)
