"""One of several identical processes that embed the bank. It deposits, and prints each balance, until stdin speaks."""

import select
import sys

import statemachine as sm
from tests.statemachine.kernel.bank import accounts, app, deposit
from tests.system.library.rigs import SECRET

data_dir, *peers = sys.argv[1:]

with sm.Replica.start(data_dir, app, peers=peers, secret=SECRET, timeout=60) as node:
    while not select.select([sys.stdin], [], [], 0)[0]:
        print(node.call(deposit, "ada", 1))
    input()
    input("done\n")
    with node.read() as view:
        input(f"{view.get(accounts, 'ada').balance}\n")
