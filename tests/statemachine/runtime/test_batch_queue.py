from statemachine.runtime.batch_queue import BatchQueue


def queue_of(*sizes):
    queue = BatchQueue(batch_bytes=10, batch_cost=3)
    for size in sizes:
        queue.put(size, size)
    return queue


def test_a_batch_ends_at_either_limit_and_an_oversized_item_goes_alone():
    queue = queue_of(6, 4, 1, 1, 1, 1, 50, 2)

    assert list(iter(queue.take, [])) == [[6, 4], [1, 1, 1], [1], [50], [2]]


def test_unwanted_items_are_dropped_and_take_no_room_in_the_batch():
    queue = queue_of(9, 4, 6, 5)

    assert queue.take(lambda size: size != 9) == [4, 6]
    assert (len(queue), queue.queued_bytes) == (1, 5)
