"""Finds the rows of a CSV file that seem to hold units or totals, and so may not be meant as slots.

A label alone is seldom enough, because `sum` may be the value of a parameter and `Total` the name of a company. So a
row is also compared with the others: by its place, by the cells that it leaves empty, and by whether it adds them up.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

Row = Sequence[str]

_SAMPLE_ROWS, _LAST_ROWS = 50, 6
_ROUNDING = 0.005
_TOTAL = (
    r"(?:grand |sub\W?)?totals?|totale?s?|totaal|totalt|total général|gesamt(?:summe|ergebnis)?|summe|somme|suma"
    r"|razem|итого|всего|合計|合计|总计|總計|総計|합계"
)
_LABEL = re.compile(
    rf"""\W*+(?:
      (?P<total> (?:{_TOTAL.replace(" ", "[ ]")}) (?:\W*\(.*\) | :.* | \s+[\d.,]+)? | \d+[ ]rows?(?:[ ]affected)?\) )
    | (?P<sum> sum )
    | (?P<mean> average | avg | mean )
    | (?P<statistic> median | count | min(?:imum)? | max(?:imum)? | std | stdev )
    | (?P<phrase> totals?[ ].{{1,60}} | .{{1,60}}[ ]totals? )
    )\W*""",
    re.VERBOSE | re.IGNORECASE,
)
_TOTAL_LABELS = "total", "phrase"
_NUMBER = re.compile(r"[-+]?[$€£]?\s?([-+]?[.,]?\d[\d.,\s']*+(?:[eE][-+]?\d+)?)\s?[%$€£]?")
_UNIT_NAME = (
    r"(?:[pnuµμmcdhkMGT]?(?:m|g|s|l|L|Hz|Pa|V|A|W|Wh|J|N|K|mol|M|bar|Ω)|[kKMGT]i?[Bb]|B|°[CF]?|deg ?[CF]?|%|‰|[$€£¥]"
    r"|(?i:secs?|seconds?|mins?|minutes?|h|hrs?|hours?|days?|weeks?|months?|years?|yr|bytes?|bits?|px|pixels?|rad|rpm"
    r"|ppm|db|psi|in|ft|mi|mph|lbs?|oz|met(?:er|re)s?|grams?|degrees?|percent|pcs|count|units?|usd|eur|gbp"
    r"|int(?:eger)?|float|double|number|numeric))(?:\^?-?[1-3]|[²³])?"
)
_UNIT = re.compile(rf"[(\[](?:1/)?[^\d()\[\]][^()\[\],]*[)\]]|(?:1/)?{_UNIT_NAME}(?:[/·* ]{_UNIT_NAME}){{0,3}}")
_PLACEHOLDER = re.compile(
    r"[-\u2013\u2014?]*|n/?a|nan|none|null|nil|auto|default|-?inf|all|off|true|false", re.IGNORECASE
)
"""Matches what people write in place of a number."""


def find(rows: Sequence[Row]) -> Iterator[tuple[int, str]]:
    """Yield the index of each row that seems to hold units or totals, in order, with which of the two it is."""
    if len(rows) < 2:
        return
    start = int(_holds_units(rows[0], rows[1 : 1 + _SAMPLE_ROWS]))
    if start:
        yield 0, "units"
    yield from ((start + at, "totals") for at in _totals(rows[start:]))


def _holds_units(row: Row, below: Sequence[Row]) -> bool:
    """Return whether a row has only dashes, or has only words above the columns of numbers that seem to be units."""
    numeric = [at for at in range(len(row)) if _is_numeric([each[at] for each in below])]
    if not "".join(row).strip(" -=") and (numeric or "---" in "".join(row)):  # No units, or a line under the header.
        return True
    words = [row[at].strip() for at in numeric if not _PLACEHOLDER.fullmatch(row[at].strip())]
    if not words or any(word[0].isdigit() and not word.startswith("1/") for word in words):
        return False
    if any(map(_NUMBER.fullmatch, words)):
        return False
    if any(map(_UNIT.fullmatch, words)):
        return True
    others = [at for at in range(len(row)) if at not in numeric]
    is_rest_empty = not any(row[at].strip(" -") for at in others)
    return is_rest_empty and (len(words) > 1 or _has_gaps([row[at] for at in others], _columns(below, others)))


def _totals(rows: Sequence[Row]) -> list[int]:
    """Return the indexes of the rows that seem to sum up others."""
    texts = [next(filter(None, map(str.strip, row)), "") for row in rows]
    labels = _labels(rows, texts)
    end = len(rows)  # The labelled rows at the end of the file begin here.
    while end - 1 in labels and end > max(1, len(rows) - _LAST_ROWS):
        end -= 1
    unlabelled = [row for at, row in enumerate(rows) if at not in labels]
    if not unlabelled or (0 in labels and 2 * len(labels) > len(rows)):  # The labels are the values of a parameter.
        return []
    sample, found, previous, previous_total = unlabelled[:_SAMPLE_ROWS], list[int](), -1, -1
    values = set[str]()  # The words, such as `mean`, that have begun a row that is no summary.
    of_one_row = []  # These may be the subtotals of a single row. They are if their label sums up rows elsewhere.

    def rows_of_values(start: int, stop: int) -> list[Row]:
        return [rows[at] for at in range(start, stop) if at not in labels or texts[at] in values]

    for at, label in labels.items():
        row, is_last, is_total = rows[at], at >= end, label in _TOTAL_LABELS
        groups = [rows[previous + 1 : at]] + [unlabelled] * (is_last or at == 0)
        if values and is_total:
            groups.append(rows_of_values(previous_total + 1, at))
        if values and is_last:
            groups.append(rows_of_values(0, at))
        is_sum = (is_total or label == "sum") and any(_adds_up(row, group) for group in groups)
        is_mean = label == "mean" and any(_adds_up(row, group, as_mean=True) for group in groups)
        is_set_apart = (is_last or label == "total") and _has_gaps(row, sample)
        is_footer = is_last and (found[-1:] == [at - 1] or (label == "total" and not _has_usual_text(row, sample)))
        is_summary = is_footer or ((is_sum or is_mean) and (is_last or is_total))
        if is_set_apart or (is_summary and (label == "total" or texts[at] not in values)):
            found.append(at)
        elif is_total and at - previous_total == 2 and _shares_number(row, rows[at - 1]):
            of_one_row.append(at)
        elif not (is_sum or is_mean or _has_gaps(row, sample)):
            values.add(texts[at])
        previous, previous_total = at, at if is_total else previous_total
    summaries = {texts[at] for at in found}
    found = sorted(found + [at for at in of_one_row if texts[at] in summaries])
    if end == len(rows) and not rows[-1][0].strip():  # A row of sums may have no label.
        groups = [unlabelled[:-1], rows_of_values(0, end - 1)]
        if _has_gaps(rows[-1], groups[0][:_SAMPLE_ROWS]) and any(_adds_up(rows[-1], group) for group in groups):
            found.append(end - 1)
    return found


def _labels(rows: Sequence[Row], texts: Sequence[str]) -> dict[int, str]:
    """Return the rows' labels by index, given each row's first text, without those that are a parameter's values.

    A word such as `mean` is a value in full rows if it begins two in a row. A file that begins with such a word, and
    repeats it, is a grid. There, every such word that repeats is a value, and so is a repeated `total` that is no sum.
    """
    labels = {at: label for at, text in enumerate(texts) if (label := _label(text))}
    counts = Counter(texts[at] for at in labels)
    values = {text for text, following in pairwise(texts) if text == following and _label(text) != "total"}
    words = {texts[at] for at, label in labels.items() if label not in _TOTAL_LABELS and counts[texts[at]] > 1}
    if texts[0] in words:
        labels = {at: label for at, label in labels.items() if texts[at] not in words}
        total = next((at for at in labels if texts[at].lower() == "total" and counts[texts[at]] > 1), None)
        if total and not _adds_up(rows[total], rows[:total]):
            values.add(texts[total])
    return {at: label for at, label in labels.items() if texts[at] not in values or _has_gaps(rows[at], rows[:1])}


def _label(text: str) -> str | None:
    """Return the group of `_LABEL` that a cell's text matches, if there is one."""
    found = _LABEL.fullmatch(text) if len(text) < 80 else None
    return found.lastgroup if found else None


def _columns(rows: Sequence[Row], wanted: Sequence[int]) -> list[Row]:
    return [[row[at] for at in wanted] for row in rows]


def _is_numeric(column: Sequence[str]) -> bool:
    filled = [cell.strip() for cell in column if not _PLACEHOLDER.fullmatch(cell.strip())]
    return bool(filled) and all(map(_NUMBER.fullmatch, filled))


def _has_gaps(row: Row, others: Sequence[Row]) -> bool:
    """Return whether a row leaves a cell empty that all the others fill."""
    return any(not cell.strip() and all(other[at].strip() for other in others) for at, cell in enumerate(row))


def _has_usual_text(row: Row, others: Sequence[Row]) -> bool:
    """Return whether a row has a word that another has in the same column, as a row of values would."""
    words = ((at, cell) for at, cell in enumerate(row) if any(map(str.isalpha, cell)) and not _label(cell.strip()))
    return any(other[at] == cell for at, cell in words for other in others)


def _shares_number(row: Row, other: Row) -> bool:
    return any(cell == above and _NUMBER.fullmatch(cell.strip()) for cell, above in zip(row, other, strict=True))


def _adds_up(row: Row, others: Sequence[Row], *, as_mean: bool = False) -> bool:
    """Return whether some cell is the sum of several numbers in its column or, with `as_mean`, their mean."""
    for (at, cell), point in product(enumerate(row), ".,"):
        if claimed := _number(cell, point):
            numbers = [number for other in others if (number := _number(other[at], point)) is not None]
            is_telling = len(set(numbers) if as_mean else numbers) > 1
            if is_telling and math.isclose(claimed * (len(numbers) if as_mean else 1), sum(numbers), rel_tol=_ROUNDING):
                return True
    return False


def _number(cell: str, point: str) -> float | None:
    """Read a number that has this decimal point, without its currency and its thousands separators."""
    if (found := _NUMBER.fullmatch(cell.strip())) is None:
        return None
    digits = re.sub(r"[\s',]" if point == "." else r"[\s'.]", "", found[1]).replace(",", ".")
    try:
        return -float(digits) if cell.strip().startswith("-") else float(digits)
    except ValueError:
        return None
