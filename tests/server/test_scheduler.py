"""Who shares a batch, with a model that only adds up each row."""

import asyncio

import numpy as np
import pytest

from onnxseq.server.limits import Refusal, Room
from onnxseq.server.scheduler import Scheduler


def scheduled(*requests, budget=8):
    """What each request gets when they all come at once, and the batches that ran."""
    batches = []

    def run(ids, types, unpooled):
        batches.append([row.tolist() for row in ids])
        if (ids.values < 0).any():
            raise ValueError("negative")
        return [int(row.sum()) for row in ids]

    async def submit():
        scheduler = Scheduler(run, budget, lambda tokens: None)
        rows = [[(np.array(ids), np.array(ids)) for ids in request] for request in requests]
        answers = [scheduler.submit(own, 0) for own in rows]
        return await asyncio.gather(*answers, return_exceptions=True)

    return asyncio.run(submit()), batches


def test_the_first_goes_at_once_and_those_who_wait_go_together():
    results, batches = scheduled([[1]], [[2, 2, 2]], [[3], [4, 4]], [[5] * 20])
    assert results == [[1], [6], [3, 8], [100]]
    assert batches == [[[1]], [[2, 2, 2], [3]], [[5] * 20], [[4, 4]]]


def test_a_huge_request_does_not_starve_a_small_one():
    results, batches = scheduled([[1, i] for i in range(1000)], [[7]])
    assert results == [[1 + i for i in range(1000)], [7]]
    assert [7] in batches[1]
    assert max(sum(map(len, batch)) for batch in batches) == 8


def test_a_request_that_fails_in_the_model_fails_alone():
    results, _ = scheduled([[1]], [[2]], [[-1], [3]], [[4]])
    assert results[:2] + results[3:] == [[1], [2], [4]] and isinstance(results[2], ValueError)


def test_large_requests_leave_room_for_small_ones():
    room = Room(100, "texts")
    with room.taken(50), room.taken(25):
        with pytest.raises(Refusal, match="the queue is full"), room.taken(25):
            pass
        with room.taken(1):
            assert room.used == 76
    assert room.used == 0
