"""Clusters of real daemons. A test that fails shows the ends of their logs."""

import signal

import pytest

from tests.system.harness import Cluster
from tests.system.payloads import Gate


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_reaches_commands():
    """A shell starts a background job with SIGINT ignored, and every command that a test runs would inherit that."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)


@pytest.fixture
def cluster(tmp_path):
    """This test's own cluster, with no nodes yet."""
    with Cluster(tmp_path / "cluster") as made:
        yield made


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Three managers of two cores each, for tests that do them no harm."""
    with Cluster(tmp_path_factory.mktemp("shared")) as made:
        made.form(3, "--cpu", "2").nodes[-1].await_links()
        yield made


@pytest.fixture
def node(shared):
    """A manager of the shared cluster that is not its leader."""
    return shared.followers()[0]


@pytest.fixture
def gate(tmp_path):
    made = Gate(tmp_path)
    yield made
    made.open()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for made in {value for value in getattr(item, "funcargs", {}).values() if isinstance(value, Cluster)}:
            report.sections += [(f"log of {name}", tail) for name, tail in made.logs().items()]
    return report
