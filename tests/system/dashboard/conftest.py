"""One cluster and one browser for the module. A page that breaks the content security policy fails its test."""

import contextlib

import pytest

from tests.system.dashboard.browser import chromium, log_in, serving
from tests.system.harness import Cluster


@pytest.fixture(scope="module")
def managers(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dashboard")) as made:
        made.form(3, "--cpu", "2").nodes[-1].await_links()
        yield made


@pytest.fixture(scope="module")
def log_in_as(managers):
    """A function that returns a browser context of a new user, who has a `raftctl ui` of its own."""
    with chromium() as browser, contextlib.ExitStack() as servers:

        def context_of(role, *options):
            user = managers.nodes[0].as_user(role, options=options)
            return log_in(browser, servers.enter_context(serving(user)))

        yield context_of


@pytest.fixture(scope="module")
def admin_context(log_in_as):
    return log_in_as("admin")


@pytest.fixture(scope="module")
def reader_context(log_in_as):
    return log_in_as("reader")


@contextlib.contextmanager
def checked_page(context):
    """Give a page, and then require that it had no error in a script, broke no policy, and opened no alert."""
    faults = []
    with contextlib.closing(context.new_page()) as page:
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []


@pytest.fixture
def admin(admin_context):
    with checked_page(admin_context) as page:
        yield page


@pytest.fixture
def reader(reader_context):
    with checked_page(reader_context) as page:
        yield page


@pytest.fixture
def client(managers):
    with managers.leader().connect() as connected:
        yield connected
