"""Summaries are told from the values of a parameter, such as `mean`, in grids of any order."""

import random
from itertools import product

import pytest

from statemachine.client.jobspec import suspect_rows

PARAMETERS = "a b", "cls mean", "mean cls", "mean max", "min max total", "none sum", "sum mean max", "cls mean max"


def grids():
    """Yield grids whose first column repeats its values, in blocks or in turn, with how often it does."""
    numbers = random.Random(1)
    for words, times in product(map(str.split, PARAMETERS), (2, 3, 4)):
        for column in words * times, [word for word in words for _ in range(times)]:
            yield [[word, str(numbers.randint(11, 999))] for word in column], times


def total(rows):
    return sum(int(number) for _, number in rows)


def found(rows):
    return [at for at, _ in suspect_rows.find(rows)]


def test_a_grid_has_no_summary():
    for rows, _ in grids():
        assert found(rows) == [], rows


@pytest.mark.parametrize("label", ["Total", "Sum", "Average", ""])
def test_only_the_summary_below_a_grid_is_found(label):
    for rows, _ in grids():
        number = round(total(rows) / len(rows), 2) if label == "Average" else total(rows)
        assert found([*rows, [label, str(number)]]) == [len(rows)], rows


@pytest.mark.parametrize("label", ["Subtotal", "Daily total"])
def test_every_subtotal_in_a_grid_is_found(label):
    for plain, size in grids():
        groups = [plain[at : at + size] for at in range(0, len(plain), size)]
        rows = [row for group in groups for row in (*group, [label, str(total(group))])]
        assert found(rows) == list(range(size, len(rows), size + 1)), rows
