import contextlib

import pytest
from hypothesis import example, given, strategies as st
from msgspec.msgpack import encode

from statemachine import App, Record, View
from statemachine.kernel import blobs, dedup, snapshots
from statemachine.kernel.errors import Halted
from statemachine.kernel.snapshots import Dump
from tests.errors import raises_code
from tests.fuzzing import DEEPLY_NESTED, bad_msgpack
from tests.statemachine.kernel import bank
from tests.statemachine.kernel.bank import Account, accounts, balances, close, deposit, in_credit
from tests.statemachine.kernel.bench import Bench


def with_accounts(count):
    bench = Bench(bank.app, dedup.app, blobs.app)
    for number in range(count):
        bench.state.write(accounts, f"{number:04}", Account(number % 7))
    bench.call(dedup.open_client, "nonce")
    bench.pass_time(3)
    return bench


SMALL = with_accounts(3)
PAGES = list(Dump(SMALL.state))


def test_a_dump_holds_the_state_of_its_start_though_writes_go_on():
    bench = with_accounts(1500)
    bench.state.quota = 2**30
    before = bench.state.digest, bench.state.size, balances(bench.view), list(bench.view.find(in_credit))
    pages = []

    with contextlib.closing(Dump(bench.state)) as dump:
        for turn, page in enumerate(dump):
            pages.append(page)
            for number in range(turn, 1500, 100):
                bench.call(close, f"{number:04}")
                bench.call(deposit, f"{number + 50:04}")
                bench.call(deposit, f"{number:04}-new")
            bench.call(dedup.open_client, "nonce")
            bench.pass_time(1)

    loaded = bench.load(pages)
    assert len(pages) > 3
    assert (loaded.digest, loaded.size, balances(View(loaded)), list(View(loaded).find(in_credit))) == before


def test_pages_stay_small_when_rows_are_large(bench):
    for number in range(8):
        bench.call(blobs.write, bytes([number]) * 200_000)

    assert max(map(len, Dump(bench.state))) < 500_000


def test_a_state_that_no_longer_matches_its_digest_is_not_dumped():
    bench = with_accounts(3)
    bench.state.records[accounts]["0001"] = Account(1_000_000)

    with raises_code("digest_mismatch"):
        list(Dump(bench.state))


@pytest.mark.parametrize("missing", range(len(PAGES)))
def test_a_missing_page_is_noticed(missing):
    with pytest.raises(ValueError, match=r"do not match its digest|does not decode"):
        SMALL.load(PAGES[:missing] + PAGES[missing + 1 :])


def test_a_newer_format_asks_for_an_upgrade_whatever_its_header_holds():
    with raises_code("format_too_new"):
        SMALL.load([encode({"format": snapshots.FORMAT + 1})])


def test_a_table_that_this_code_lacks_halts_the_replica():
    with raises_code("unknown_table", "bank.accounts"):
        Bench(dedup.app).load(PAGES)


def load_with_accounts_as(record):
    app = App("bank")
    app.table("accounts", record)
    return Bench(app, dedup.app).load(PAGES)


def test_code_with_a_new_field_loads_an_old_dump_to_the_same_digest():
    class Newer(Record):
        owner: str = "the bank"
        balance: int = 0

    assert load_with_accounts_as(Newer).digest == SMALL.state.digest


def test_code_that_lacks_a_stored_field_halts_instead_of_dropping_it():
    with pytest.raises(Halted, match="unknown field `balance`"):
        load_with_accounts_as(Record)


def test_code_with_another_default_does_not_call_a_sound_dump_damaged():
    class Changed(Record):
        balance: int = 1

    with raises_code("schema_mismatch", "bank.accounts"):
        load_with_accounts_as(Changed)


def test_a_record_that_raises_as_it_is_decoded_does_not_have_a_sound_dump_called_damaged():
    class Fussy(Account):
        def __post_init__(self):
            raise KeyError(self.balance)

    with raises_code("schema_mismatch"):
        load_with_accounts_as(Fussy)


def test_an_index_that_raises_does_not_have_a_sound_dump_called_damaged():
    app = App("bank")
    app.table("accounts", Account).index("broken", lambda _: int("no number"))

    with raises_code("schema_mismatch"):
        Bench(app, dedup.app).load(PAGES)


@given(st.one_of(st.tuples(st.just(position), bad_msgpack(page)) for position, page in enumerate(PAGES)))
@example((1, b"\x92\xa1x\x91" + DEEPLY_NESTED))
@example((1, b"\x92\xa1x\xdd\xff\xff\xff\xff"))
def test_a_damaged_page_never_loads_as_another_state(damage):
    position, page = damage
    try:
        loaded = SMALL.load([*PAGES[:position], page, *PAGES[position + 1 :]])
    except (ValueError, Halted):
        return
    assert (loaded.digest, balances(View(loaded))) == (SMALL.state.digest, balances(SMALL.view))
