import asyncio
import contextlib

import msgspec
import pytest

from statemachine import App, CommandFailed, Conflict, Invalid, Rejected, TooLarge, Transaction
from statemachine.kernel import errors
from statemachine.kernel.batch import Call, Proposal, failure, unwrap
from statemachine.kernel.commands import MAX_COMMAND, MAX_RESULT
from statemachine.kernel.transaction import SECOND
from tests.errors import raises_code
from tests.statemachine.kernel import bank
from tests.statemachine.kernel.bank import Account, accounts, balances, close, deposit, in_credit, merge, statement
from tests.statemachine.kernel.bench import Bench


def call_one_that_raises(error):
    app = App("app")

    @app.command
    def fail(tx: Transaction) -> None:
        raise error

    Bench(app).call(fail)


def test_a_command_sees_earlier_writes_and_returns_a_typed_result(bench):
    assert [bench.call(deposit, "ada", 5), bench.call(deposit, amount=2, name="ada")] == [5, 7]
    assert bench.call(close, "ada") == Account(7)


@pytest.mark.parametrize(
    ("source", "error", "message"), [("ada", Rejected, "insufficient funds"), ("nobody", CommandFailed, "Attribute")]
)
def test_a_command_that_raises_leaves_no_trace(bench, source, error, message):
    bench.call(deposit, "ada", 5)
    bench.call(deposit, "bob", 1)
    before = bench.state.digest, bench.state.size, list(bench.view.find(in_credit))

    with pytest.raises(error, match=message):
        bench.call(merge, source, "bob", fee=100)

    assert (bench.state.digest, bench.state.size, list(bench.view.find(in_credit))) == before


def test_the_change_feed_has_a_batchs_writes_in_order_without_those_rolled_back(bench):
    calls = [(deposit, "ada", 5), (merge, "ada", "bob", 100), (deposit, "ada", 1), (close, "ada"), (close, "nobody")]

    bench.apply(Proposal([Call(command.name, command.pack(*args)) for command, *args in calls]))

    assert [(each.table, each.key, each.old, each.new) for each in bench.changes] == [
        (accounts, "ada", None, Account(5)),
        (accounts, "ada", Account(5), Account(6)),
        (accounts, "ada", Account(6), None),
    ]


def test_each_version_of_a_command_keeps_its_behaviour():
    app = App("app")

    @app.command(name="fee")
    def old(tx: Transaction) -> int:
        return 1

    @app.command(name="fee", version=2)
    def new(tx: Transaction) -> int:
        return 2

    assert (old.name, new.name) == ("app.fee@1", "app.fee@2")
    assert (Bench(app).call(old), Bench(app).call(new)) == (1, 2)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("ada", "5"), "Expected `int`, got `str` - at `amount`"),
        ((), "name"),
        (("ada", 1, 2), "Extra positional"),
        ((object(),), "object"),
        (("ada", 2**64), "serialize"),
        (("\ud800",), "surrogate"),
    ],
)
def test_bad_arguments_are_refused_before_they_are_proposed(args, cause):
    with pytest.raises(Invalid, match=f"bad arguments for bank.deposit@1: .*{cause}"):
        deposit.pack(*args)


def test_arguments_that_would_not_fit_a_frame_are_refused():
    with pytest.raises(TooLarge, match="8 MiB"):
        deposit.pack("x" * MAX_COMMAND)


def test_defaults_are_logged_so_that_changing_one_changes_no_old_entry():
    assert bytes(deposit.pack("ada")) == bytes(deposit.pack("ada", 1))


def test_logged_arguments_that_do_not_fit_this_code_halt_the_replica_instead_of_diverging(bench):
    with raises_code("command_mismatch", "bank.deposit@1", "amount"):
        bench.apply(Proposal([Call(deposit.name, msgspec.Raw(msgspec.msgpack.encode(["ada", "5"])))]))


def test_a_result_over_the_limit_is_refused_and_rolled_back(bench):
    with pytest.raises(TooLarge, match="2 MiB"):
        bench.call(statement, MAX_RESULT)

    assert balances(bench.view) == {}


@pytest.mark.parametrize(
    "error", [MemoryError(), RecursionError(), ModuleNotFoundError(), OSError(), PermissionError(13, "no")]
)
def test_an_error_that_depends_on_the_host_halts_the_replica(error):
    with pytest.raises(errors.Halted, match=f"app.fail@1 raised {type(error).__name__}"):
        call_one_that_raises(error)


@pytest.mark.parametrize(("base", "error"), [(Conflict, Conflict), (Exception, CommandFailed)])
def test_an_error_that_cannot_be_put_in_words_only_fails_its_command(base, error):
    class Speechless(base):
        __str__ = __repr__ = lambda self: 1 / 0

    with pytest.raises(error, match="Speechless"):
        call_one_that_raises(Speechless())


@pytest.mark.parametrize("member", [frozenset("a"), (1, frozenset("a")), float("nan")])
def test_a_result_whose_encoding_would_differ_between_replicas_fails_its_command(member):
    app = App("app")

    @app.command
    def give(tx: Transaction) -> object:
        return [frozenset([member])]

    with pytest.raises(Invalid, match="no order"):
        Bench(app).call(give)


@pytest.mark.parametrize("kind", [SystemExit, asyncio.CancelledError, GeneratorExit, BaseException])
def test_a_command_that_raises_what_is_no_exception_only_fails(kind):
    with pytest.raises(CommandFailed, match=kind.__name__):
        call_one_that_raises(kind())


@pytest.mark.parametrize(("raised", "escapes"), [(SystemExit, SystemExit), (TimeoutError, errors.Halted)])
def test_what_a_signal_handler_raises_in_a_command_stops_the_replica_instead_of_diverging(raised, escapes):
    app, signals = App("app"), [raised()]

    @app.command
    def interrupted(tx: Transaction) -> None:
        if signals:
            raise signals.pop()

    with pytest.raises(escapes):
        Bench(app).call(interrupted)


def test_a_ctrl_c_is_not_taken_for_a_failure_that_every_replica_shares():
    with pytest.raises(KeyboardInterrupt):
        call_one_that_raises(KeyboardInterrupt())


def test_a_command_that_raises_inside_another_is_rolled_back_though_that_one_goes_on():
    app = App("app")

    @app.command
    def try_to_merge(tx: Transaction) -> int:
        deposit(tx, "ada", 5)
        with contextlib.suppress(Rejected):
            merge(tx, "ada", "bob", 6)
        return tx.next_token()

    bench = Bench(app, bank.app)

    assert bench.call(try_to_merge) == 1
    assert (balances(bench.view), [change.key for change in bench.changes]) == ({"ada": 5}, ["ada"])


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_transaction_that_is_kept_cannot_write_behind_the_logs_back(is_refused):
    app, kept = App("app"), []

    @app.command
    def keep(tx: Transaction) -> None:
        kept.append(tx)
        if is_refused:
            raise Rejected("no")

    with contextlib.suppress(Rejected):
        Bench(app, bank.app).call(keep)

    with pytest.raises(Invalid, match="after its command"):
        kept[0].put(accounts, "ada", Account(1))


def test_an_unknown_command_halts_the_replica(bench):
    with raises_code("unknown_command", "bank.deposit@2"):
        bench.apply(Proposal([Call("bank.deposit@2", deposit.pack("ada"))]))


def test_a_users_own_rejection_arrives_as_its_nearest_base_with_a_bounded_text():
    class Overdrawn(Conflict):
        pass

    with pytest.raises(Conflict) as caught:
        call_one_that_raises(Overdrawn("x" * 10_000))

    assert str(caught.value) == "x" * 4096


def test_error_codes_are_stored_so_they_never_change():
    def name(code):
        with pytest.raises(errors.Error) as caught:
            unwrap((code, b""))
        assert failure(caught.type("")) == (code, b"")
        return caught.type.__name__

    assert " ".join(map(name, range(1, 13))) == (
        "Error Rejected Conflict NotFound TooLarge Denied Invalid CommandFailed Unavailable OutcomeUnknown "
        "ClientLapsed Removed"
    )


@pytest.mark.parametrize(("elapsed", "gained"), [(SECOND, SECOND), (3600 * SECOND, 2 * SECOND), (-SECOND, 0)])
def test_an_entry_adds_at_most_two_seconds_to_the_cluster_clock_whatever_the_wall_time(bench, elapsed, gained):
    bench.apply(elapsed=elapsed, now=4e9)
    bench.apply(elapsed=elapsed, now=0.0)

    assert bench.view.clock == 2 * gained


@pytest.mark.parametrize("error", [PermissionError("not your account"), TimeoutError(), errors.Timeout("late")])
def test_an_os_error_of_the_commands_own_making_only_fails_the_call(error):
    app = App("strict")

    @app.command
    def refuse(tx: Transaction) -> None:
        raise error

    with pytest.raises(errors.CommandFailed, match=type(error).__name__):
        Bench(app).call(refuse)
