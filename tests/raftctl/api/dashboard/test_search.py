"""The search of a task's output finds the same lines however the output is cut into pieces."""

import asyncio
import random
from itertools import pairwise

from raftctl.api.dashboard.tasks import find_lines


def search(pieces, text):
    async def each_piece():
        for piece in pieces:
            yield piece

    async def collect():
        return [match async for match in find_lines(each_piece(), text)]

    return asyncio.run(collect())


def test_the_matching_lines_are_found_with_their_numbers():
    rng = random.Random(0)
    for _ in range(200):
        output = "".join(rng.choices("aAb.\n", k=60))
        cuts = [0, *sorted(rng.sample(range(60), 6)), 60]

        found = search([output[start:end].encode() for start, end in pairwise(cuts)], "a.")

        expected = [(number, line) for number, line in enumerate(output.split("\n"), 1) if "a." in line.lower()]
        assert [(match.line, match.before + match.text + match.after) for match in found] == expected


def test_a_very_long_line_is_searched_across_pieces_and_reported_once():
    filler = b"x" * 100_000

    found = search([b"one\n" + filler + b"nee", b"dle" + filler, b"needle\nneedle"], "needle")

    assert [match.line for match in found] == [2, 3]
    assert len(found[0].before + found[0].after) <= 400
