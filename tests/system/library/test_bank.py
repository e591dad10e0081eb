"""Identical processes that embed one app."""

import itertools

from tests.system.harness import eventually
from tests.system.library.rigs import Program, new_peers, status_of


def test_each_acknowledged_deposit_counts_once_when_the_leader_of_three_identical_processes_is_killed(cluster):
    peers = new_peers()
    depositors = {cluster.root / name: Program(cluster, "depositor", cluster.root / name, *peers) for name in "abc"}
    balances = [int(depositor.hear()) for depositor in depositors.values() for _ in range(20)]

    def leads(data_dir):
        status = status_of(data_dir)
        return status.leader == status.node.name

    leader = depositors.pop(eventually(lambda: next(filter(leads, depositors), None)))
    leader.kill()
    balances += [int(line) for line in leader.stdout if line.endswith("\n")]
    well_past_the_kill = max(balances) + 100
    for depositor in depositors.values():
        while (balance := int(depositor.hear())) < well_past_the_kill:
            balances.append(balance)
        balances.append(balance)
    for depositor in depositors.values():
        depositor.tell()
        balances += map(int, itertools.takewhile(lambda line: line != "done\n", depositor.stdout))
    (total,) = {int(depositor.ask()) for depositor in depositors.values()}

    assert len(set(balances)) == len(balances)
    assert max(balances) <= total
    assert total - len(balances) in (0, 1), "only the leader's last deposit may have counted unacknowledged"
