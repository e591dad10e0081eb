"""An app's own subclasses of `Rejected`, on their way to a caller."""

import dataclasses
import datetime
import sys
import threading

import pytest
from pydantic import BaseModel

import statemachine as sm
from statemachine.kernel import dedup
from statemachine.kernel.batch import Call, Proposal, failure, unwrap
from statemachine.kernel.errors import from_wire, to_wire
from tests.statemachine.kernel.bench import Bench


class Wanted(BaseModel):
    seat: str


class Taken(sm.Conflict):
    code = "taken"
    until: datetime.date

    def __init__(self, wanted: Wanted, *, others):
        super().__init__(f"{wanted.seat} is taken")
        self.wanted, self.others, self.until = wanted, others, datetime.date(2026, 1, 1)


class TakenByYou(Taken):
    pass


@dataclasses.dataclass
class Short(sm.Rejected):
    missing: int

    def __str__(self):
        return f"{self.missing} short"


class Plain(sm.Rejected, LookupError):
    pass


app = sm.App("app")


@app.command
def reserve(tx: sm.Transaction, seat: str) -> None:
    raise Taken(Wanted(seat=seat), others=("b", "c"))


@app.query
def look(view: sm.View) -> None:
    raise Short(3)


def sent(error, old="", new=""):
    number, text = to_wire(error)
    return from_wire(number, text.replace(old, new) if old else text)


@pytest.mark.parametrize(
    "error",
    [Taken(Wanted(seat="a"), others={"b"}), Short(3), Plain("no", code="why"), Plain("a", 2), Plain()],
    ids=repr,
)
def test_an_error_keeps_its_class_message_code_and_attributes(error):
    rebuilt = sent(error)

    assert (type(rebuilt), str(rebuilt), rebuilt.code) == (type(error), str(error), error.code)
    assert (vars(rebuilt), rebuilt.args) == (vars(error), error.args)


def test_a_caller_that_lacks_the_class_gets_the_nearest_that_it_has_and_imports_nothing():
    error = TakenByYou(Wanted(seat="a"), others=())

    assert type(sent(error, "TakenByYou", "Unknown")) is Taken
    rebuilt = sent(error, __name__, "this")
    assert (type(rebuilt), str(rebuilt), rebuilt.code) == (sm.Conflict, "a is taken", "taken")
    assert "this" not in sys.modules


def test_a_class_is_found_although_the_service_runs_its_module_as_a_script():
    assert type(sent(Short(1), __name__, "__main__")) is Short


@pytest.mark.parametrize("value", [threading.Lock(), "x" * 5000, "rct1_0123abcd"], ids=["a lock", "large", "a token"])
def test_an_attribute_that_cannot_be_sent_is_left_out(value):
    rebuilt = sent(Taken(Wanted(seat="a"), others=value))

    assert type(rebuilt) is Taken
    assert set(vars(rebuilt)) == {"wanted", "until"}


def test_a_message_that_looks_like_a_description_stays_text():
    text = to_wire(Plain("no"))[1]

    rebuilt = sent(sm.Rejected(text))

    assert (type(rebuilt), str(rebuilt)) == (sm.Rejected, text)


def test_the_state_is_the_same_as_for_the_built_in_class_and_a_retry_gets_the_apps_class():
    digests = set()
    for error in (sm.Conflict("no"), Taken(Wanted(seat="a"), others=())):
        state = Bench(dedup.app).state
        tx = sm.Transaction(state, 0)
        first, busy = dedup.open_client(tx, "first"), dedup.open_client(tx, "busy")

        def send(client, sequence, tx=tx, error=error):
            proposal = Proposal([Call("", b"", sequence)], client, sequence - 1)
            return dedup.apply_once(tx, client, proposal, lambda _: failure(error))[0]

        send(first, 1)
        for sequence in range(1, 1100):
            send(busy, sequence)

        with pytest.raises(type(error), match=str(error)):
            unwrap(send(first, 1, error=sm.Rejected("it ran again")))
        digests.add(state.digest)

    assert len(digests) == 1


@pytest.mark.thorough
def test_local_and_remote_callers_get_the_apps_class(tmp_path):
    with sm.Replica.bootstrap(tmp_path / "node", app, listen="127.0.0.1:0") as replica:
        replica.users.add("ann", role="writer", output=tmp_path / "ann.json")
        with sm.connect(credentials=tmp_path / "ann.json") as remote, sm.connect(tmp_path / "node") as local:
            for caller in (replica, local, remote):
                with pytest.raises(Taken) as taken:
                    caller.call(reserve, "a")
                assert (taken.value.wanted, taken.value.others) == (Wanted(seat="a"), ("b", "c"))
                with pytest.raises(Short, match="3 short"):
                    caller.query(look)
