"""What twenty open dashboards cost an idle cluster.

Each dashboard is a real browser session of a different user, so that they share nothing, and each shows the overview,
which is the costliest page. The figure adds up all three managers and the processes that serve their HTTP.
"""

import time

import psutil

import statemachine as sm
from tests.benchmarks.sides import ours
from tests.benchmarks.table import Figure, at_most
from tests.system.dashboard.browser import chromium

DASHBOARDS = 20


def measure(run):
    seconds = run.size(45, quick=15)
    with ours.running(run.root, "--http", "http://127.0.0.1:0") as us, us.leader().connect() as client:
        for number in range(10):
            client.jobs.wait(client.jobs.submit(sm.Job(name=f"job{number}", command=["true"])).name)
        with chromium() as browser:
            pages = [_open(browser, client, us, number) for number in range(DASHBOARDS)]
            watched = _percent_of_a_core(us, seconds)
            assert {page.locator("#connection").inner_text() for page in pages} == {"Live"}
        alone = _percent_of_a_core(us, seconds / 3)
        yield Figure("% of a core, with no dashboard", [alone])
        yield Figure(f"% of a core that {DASHBOARDS} dashboards add", [watched - alone], goal=at_most(5))


def _open(browser, client, us, number):
    name = f"viewer{number}"
    client.users.add(name, role="reader", output=us.cluster.root / f"{name}.json")
    page = browser.new_page()
    page.goto(us.members[number % len(us.members)].check("http").detail)
    page.get_by_label("Token").fill(client.users.create_token(name).token)
    page.get_by_role("button", name="Log in").click()
    page.get_by_text("Nothing needs attention").wait_for()
    return page


def _percent_of_a_core(us, seconds):
    daemons = [psutil.Process(node.pid) for node in us.members]
    processes = [each for daemon in daemons for each in (daemon, *daemon.children())]

    def used():
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    time.sleep(2)
    before = used()
    time.sleep(seconds)
    return 100 * (used() - before) / seconds
