import click
import pytest
from hypothesis import given, strategies as st

from raftctl.cli.support.values import ADDRESS, CORES, DURATION, PAIR, SIZE
from tests.fuzzing import damaged


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (DURATION, "90s", 90),
        (DURATION, "5m", 300),
        (DURATION, "1h30m", 5400),
        (DURATION, " 1H 30M ", 5400),
        (DURATION, "1m500ms", 60.5),
        (DURATION, "2d", 172800),
        (DURATION, ".5", 0.5),
        (SIZE, "512MiB", 512 * 2**20),
        (SIZE, "512 mi", 512 * 2**20),
        (SIZE, "2G", 2 * 10**9),
        (SIZE, "4.35kB", 4350),
        (SIZE, "100", 100),
        (CORES, "0.5", 0.5),
        (PAIR, "URL=a=b c", ("URL", "a=b c")),
        (PAIR, "EMPTY=", ("EMPTY", "")),
    ],
)
def test_a_value_is_read_as_people_type_it(kind, text, value):
    assert kind(text) == value


@pytest.mark.parametrize("kind", [DURATION, SIZE, CORES])
@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "1e3", "1_000", "1,5", "\u0661", "5x", "1h30", "9" * 5000])
def test_what_only_looks_like_a_number_is_refused_with_an_example(kind, text):
    with pytest.raises(click.BadParameter, match="such as"):
        kind(text)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [(DURATION, "4000d", "ten years"), (SIZE, "9999999TiB", "more than any"), (ADDRESS, ":1", "no particular host")],
)
def test_a_value_out_of_range_is_a_usage_error(kind, text, message):
    with pytest.raises(click.BadParameter, match=message):
        kind(text)


@pytest.mark.parametrize("text", ["hunter2", "=hunter2", "KEY=hunter2\udcff"])
def test_a_bad_pair_is_refused_without_repeating_what_may_be_a_secret(text):
    with pytest.raises(click.BadParameter) as caught:
        PAIR(text)

    assert "hunter2" not in caught.value.format_message()


@pytest.mark.parametrize("kind", [DURATION, SIZE, CORES])
@given(text=damaged("1h30m", "512MiB", "0.5") | st.text("0123456789. smhdkgib"))
def test_any_text_is_a_usage_error_or_a_sane_number(kind, text):
    try:
        number = kind(text)
    except click.BadParameter:
        return
    assert 0 <= number < 2**60
