"""A released command never changes. If one of these fails, undo the change, and make it in a new version."""

import msgspec

from statemachine.kernel.signatures import Signature
from statemachine.version import VERSION
from tests.formats import logs
from tests.formats.logs import APP
from tests.formats.releases import LOGS, RELEASES, facts


def test_a_releases_logs_replay_to_the_same_outcomes_and_digests(release):
    assert list(filter(None, map(logs.first_difference, logs.read(release / LOGS)))) == []


def test_every_command_is_in_a_recorded_log():
    recorded = {name for release in RELEASES for log in logs.read(release / LOGS) for name in log.commands()}

    assert recorded <= APP.commands.keys()
    assert recorded == APP.commands.keys() or ".dev" in VERSION, "a release records its new commands: `make formats`"


def test_managers_of_a_release_and_of_this_code_take_each_others_commands(release):
    for name, form in msgspec.convert(facts(release)["forms"], dict[str, Signature]).items():
        assert form.required == APP.commands[name].signature.required, name
        assert set(form.optional) <= set(APP.commands[name].signature.optional), name
