"""How a map divides its inputs."""

import random
from itertools import accumulate

import pytest

import statemachine as sm
from statemachine.client.mapping.payload import MAX_CHUNKS, plan_chunks


def sizes_of(input_bytes, chunksize=None, at_once=4):
    return [len(chunk) for chunk in plan_chunks([0, *accumulate(input_bytes)], chunksize, at_once)]


def test_few_inputs_get_a_task_each_and_many_share_few_tasks():
    assert sizes_of([10] * 30) == [1] * 30
    assert sizes_of([10] * 64_000) == [2000] * 32


def test_large_inputs_end_a_chunk_early():
    assert set(sizes_of([2**24] * 1000)) == {2}


def test_a_chunksize_is_obeyed_up_to_the_limit():
    assert sizes_of([2**30] * 7, chunksize=3) == [3, 3, 1]
    with pytest.raises(sm.TooLarge, match="`chunksize` of 2"):
        sizes_of([1] * (MAX_CHUNKS + 1), chunksize=1)


def test_every_input_is_in_one_chunk_and_the_limit_is_never_passed():
    chance = random.Random(1)
    for _ in range(20):
        input_bytes = [2 ** chance.randint(4, 32) for _ in range(chance.choice([1, 7, 12_000]))]

        chunks = plan_chunks([0, *accumulate(input_bytes)], None, chance.choice([1, 8, 10_000]))

        assert [number for chunk in chunks for number in chunk] == list(range(len(input_bytes)))
        assert all(chunks) and len(chunks) <= 5000
