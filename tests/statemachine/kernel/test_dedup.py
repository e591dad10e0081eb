import pytest

from statemachine.kernel import dedup
from statemachine.kernel.batch import Call, Proposal, unwrap
from statemachine.kernel.commands import MAX_RESULT
from statemachine.kernel.dedup import CLIENT_TTL
from statemachine.kernel.errors import ClientLapsed, CommandFailed, Rejected
from statemachine.kernel.snapshots import Dump
from tests.errors import raises_code
from tests.statemachine.kernel.bank import balances, deposit, merge, statement


class Client:
    def __init__(self, bench):
        self._bench = bench
        self.name = bench.call(dedup.open_client, "nonce")

    def send(self, sequence, command, *args, acknowledged=0):
        call = Call(command.name, command.pack(*args), sequence)
        [[outcome]] = self._bench.apply(Proposal([call], self.name, acknowledged))
        return command.unpack_result(unwrap(outcome))

    def stay_silent(self, seconds):
        self._bench.pass_time(seconds)
        self._bench.call(dedup.expire, (self.name,))

    def kept(self):
        return [sequence for sequence, _ in self._bench.view.get(dedup.clients, self.name).results]


@pytest.fixture
def client(bench):
    return Client(bench)


def test_a_retry_takes_effect_once_and_gets_the_first_result(bench, client):
    results = [client.send(sequence, deposit, "ada", 5) for sequence in (2, 1, 2, 1)]

    assert (results, balances(bench.view)) == ([5, 10, 5, 10], {"ada": 10})


def test_a_duplicate_in_the_same_entry_takes_effect_once(bench, client):
    proposal = Proposal([Call(deposit.name, deposit.pack("ada"), 1)] * 2, client.name)

    bench.apply(proposal, proposal)

    assert balances(bench.view) == {"ada": 1}


def test_clients_do_not_share_sequence_numbers(bench, client):
    assert [client.send(1, deposit, "ada"), Client(bench).send(1, deposit, "ada")] == [1, 2]


def test_a_rejected_request_stays_rejected_though_it_would_now_succeed(client):
    with pytest.raises(Rejected, match="insufficient funds"):
        client.send(1, deposit, "ada", -5)
    client.send(2, deposit, "ada", 100)

    with pytest.raises(Rejected, match="insufficient funds"):
        client.send(1, deposit, "ada", -5)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [((merge, "nobody", "ada", 0), CommandFailed, "NoneType"), ((deposit, "ada", -5), Rejected, "insufficient")],
)
def test_an_errors_words_reach_the_caller_but_not_the_state(bench, client, call, error, words):
    for _ in range(2):
        with pytest.raises(error, match=words):
            client.send(1, *call)

    assert client.kept() == [1]
    assert words.encode() not in b"".join(Dump(bench.state))
    bench.state = bench.load(Dump(bench.state))
    with pytest.raises(error, match="no longer known"):
        client.send(1, *call)


def test_only_so_many_errors_words_are_kept(bench, client, monkeypatch):
    monkeypatch.setattr(dedup, "_MAX_REASONS", 2)

    for sequence in range(1, 5):
        with pytest.raises(Rejected):
            client.send(sequence, deposit, "ada", -5)

    assert [sequence for _, sequence in bench.state.reasons] == [3, 4]


def test_an_acknowledged_result_is_dropped_and_a_late_duplicate_is_not_applied(bench, client):
    client.send(1, deposit, "ada")
    client.send(2, deposit, "bob", acknowledged=1)

    with pytest.raises(ClientLapsed):
        client.send(1, deposit, "ada")

    assert (client.kept(), balances(bench.view)) == ([2], {"ada": 1, "bob": 1})


def test_each_request_keeps_its_client_alive(client):
    for sequence in (1, 2, 3):
        client.stay_silent(CLIENT_TTL)
        assert client.send(sequence, deposit, "ada") == sequence


def test_a_lapsed_clients_retry_is_never_applied_even_if_its_opening_is_repeated(bench, client):
    client.send(1, deposit, "ada")
    client.stay_silent(CLIENT_TTL + 1)
    Client(bench)

    with pytest.raises(ClientLapsed):
        client.send(1, deposit, "ada")

    assert balances(bench.view) == {"ada": 1}


def test_a_client_that_hoards_results_waits_until_it_acknowledges_them(bench, client):
    for sequence in (1, 2):
        client.send(sequence, statement, MAX_RESULT - 5)

    with raises_code("too_many_results"):
        client.send(3, deposit, "ada")

    assert len(client.send(2, statement, 0)) == MAX_RESULT - 5
    assert client.send(3, deposit, "ada", acknowledged=2) == 1


def test_requests_are_remembered_past_the_quota(bench):
    bench.call(deposit, "ada", 5)
    bench.state.quota = 0
    client = Client(bench)

    assert [client.send(1, deposit, "ada", -1) for _ in range(2)] == [4, 4]
