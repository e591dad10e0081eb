"""An old log must replay to the same state under any Python, so no command may lean on what differs between them."""

import ipaddress
import re
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, strategies as st

from statemachine import Conflict, Invalid, model
from statemachine.kernel.steps import finish
from statemachine.model.cluster import join
from statemachine.model.containers import image_names
from statemachine.model.containers.subnets import IpRange, is_ip
from statemachine.model.jobs.dependencies import find_cycle
from statemachine.model.kv import store as kv
from statemachine.model.texts import quoted
from tests.statemachine.model.world import join_request
from transports.address import Address

UNSTABLE = re.compile(
    r"(?<!\{app)(?<!\{self\.username)!r\}|\brepr\(|\bhash\(|\\[wdsbWDSB]|re\.I\b|IGNORECASE"
    r"|\.(lower|upper|casefold|title|capitalize|splitlines|[lr]?strip|r?split)\(\)"
    r"|\.is(alnum|alpha|decimal|digit|identifier|lower|numeric|printable|space|upper)\("
    r"|(import|from) (ipaddress|graphlib|unicodedata|signal|zoneinfo|math|fnmatch)\b|\bas_ip\b"
)


def test_the_model_uses_nothing_that_varies_with_the_python():
    sources = Path(model.__file__).parent.rglob("*.py")

    assert [(path.name, found[0]) for path in sources for found in UNSTABLE.finditer(path.read_text())] == []


def test_a_rejection_shows_a_character_alike_whether_or_not_this_python_knows_it(world):
    key = "é\U0001fae8\U000e0fff"  # From Unicode 1, from Unicode 15, and from none yet.

    with pytest.raises(Conflict, match=f"^'{key}' is absent"):
        world.call(kv.put, key, b"", if_revision=1)


def test_quoted_text_shows_what_a_terminal_would_hide_or_obey():
    assert quoted("a\n\x1b[0m\\\u202e\xa0\udc80") == r"'a\n\x1b[0m\\\u202e\xa0\udc80'"
    assert quoted("abc", 2) == "'ab'"


def test_letters_are_ascii(world):
    with pytest.raises(Invalid, match="letters and digits"):
        world.call(join.enrol, world.invite(), msgspec.structs.replace(join_request("b"), id="é"))
    with pytest.raises(Invalid, match="not a registry"):
        image_names.registry_host("\N{KELVIN SIGN}.test")


@pytest.mark.parametrize(
    ("graph", "named"),
    [
        ({"a": ["b", "c"], "b": ["c"], "c": ["elsewhere"]}, None),
        ({"a": ["a"]}, "a"),
        ({"a": ["z", "b"], "b": ["b"], "z": ["y"], "y": ["z"]}, "y"),
    ],
)
def test_the_cycle_that_is_named_is_the_first_that_the_jobs_lead_to(graph, named):
    assert finish(find_cycle(graph)) == named


@given(st.ip_addresses(), st.integers(0, 40), st.sampled_from(["", ":", "::", ".", "0", "f", "%e", " "]))
def test_whatever_passes_for_an_ip_address_is_one(ip, place, extra):
    text = str(ip)
    assert is_ip(text) or "." in text
    if is_ip(changed := text[:place] + extra + text[place:]):
        ipaddress.ip_address(changed)


@given(st.ip_addresses(v=4), st.integers(0, 33), st.integers(0, 32))
def test_a_range_is_read_and_split_as_the_nodes_will(ip, prefix, zeroes):
    cidr, expected = f"{ipaddress.ip_address(int(ip) >> zeroes << zeroes)}/{prefix}", None
    with suppress(ValueError):
        expected = list(map(str, ipaddress.ip_network(cidr).subnets(new_prefix=min(32, prefix + 2))))

    whole = IpRange.parse(cidr)

    assert (whole and list(map(str, whole.split(min(32, prefix + 2))))) == expected


@pytest.mark.parametrize(
    "host", ["192.0.2.1", "::1", "2001:DB8::1", "::ffff:192.0.2.1", "fe80::1%eth0", "1:2:3:4:5:6:7::", "a_b.test."]
)
def test_an_address_that_a_log_may_hold_still_decodes(host):
    assert msgspec.convert({"host": host, "port": 1}, Address).host == host
