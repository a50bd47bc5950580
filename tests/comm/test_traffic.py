"""What an operation puts on the wire, and that nothing remembered from earlier steps can go stale."""

import itertools
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gradlight as gl
from gradlight.comm import mailbox, terms
from gradlight.comm.channel import channel_of
from tests.ranks import on_ranks


class Counting:
    """Stands between a channel and its group. A receive that is posted and awaited in one call costs a round trip."""

    def __init__(self, group):
        self.group, self.counts, self.call = group, Counter(), 0

    def send(self, *arguments):
        self.counts["messages"] += 1
        return self.group.send(*arguments)

    def recv(self, *arguments):
        work, posted_in = self.group.recv(*arguments), self.call

        def wait(timeout):
            self.counts["round trips"] += posted_in == self.call
            return work.wait(timeout)

        return mock.Mock(wait=wait)


def _count(rank, sizes):
    """For each size, the counts of one forward and backward, after a step with another size."""
    host = channel_of(dist.group.WORLD, 60)._host = Counting(dist.group.WORLD)
    counts = []
    for size in [1, *sizes]:
        host.counts = Counter({"messages": 0, "round trips": 0})
        with gl.cross_rank(timeout=60) as scope:
            host.call += 1
            x = torch.ones(size // 4, requires_grad=True)
            loss = gl.send([x, x[:1]], 1) if rank == 0 else gl.recv(0)[0].sum()
            host.call += 1
            scope.join(loss).backward()
        counts.append((host.counts["messages"], host.counts["round trips"]))
    return counts[1:]


@pytest.mark.skipif(bool(mailbox.FIXED_BYTES), reason="gloo's transport here needs frames of a fixed length")
def test_a_call_is_one_message_each_way_and_no_round_trip_until_its_data_outgrows_a_frame():
    # Past a frame, each of the two tensors and each of their gradients is a message of its own.
    assert on_ranks(2, _count, [1 << 10, 1 << 16, 1 << 20]) == [[(2, 0), (2, 0), (4, 2)]] * 2


def _repeat(rank):
    misses = []
    for _ in range(12):
        with gl.cross_rank(timeout=60) as scope:
            scope.join(gl.ring_shift({"x": torch.ones(3, requires_grad=True)})["x"].sum()).backward()
        misses.append((terms.proposal_of.cache_info().misses, terms.terms_of.cache_info().misses))
    return misses


def test_a_step_that_repeats_writes_and_checks_no_new_header():
    assert on_ranks(2, _repeat) == [[(2, 2)] * 12] * 2


# Several of these have the same number of bytes, so only their headers tell them apart.
KINDS = [
    ((6,), torch.float32),
    ((2, 3), torch.float32),
    ((3,), torch.float64),
    ((12,), torch.bfloat16),
    ((600_000,), torch.float32),
    ((0,), torch.float32),
]


def _changing(rank):
    """Each rank changes what it sends after some steps, alone or together with its peer."""

    def value(kinds, sender, step):
        shape, dtype = kinds[sender]
        return (torch.arange(torch.Size(shape).numel()) % 7 + step % 5 + sender).view(shape).to(dtype)

    kept, history = [], [kinds for kinds in itertools.product(KINDS, KINDS[:3]) for _ in range(2)]
    for step, kinds in enumerate(history):
        x = value(kinds, rank, step).requires_grad_()
        with gl.cross_rank(timeout=60) as scope:
            received = gl.ring_shift(x)
            scope.join(received.square().sum()).backward()
        kept.append(((received.detach(), x.grad), (value(kinds, 1 - rank, step), 2 * x.detach())))
    for results, expected in kept:  # only now, so that a later frame would have overwritten them
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
    return len(kept)


def test_shapes_and_dtypes_may_change_in_mid_run():
    assert on_ranks(2, _changing) == [36, 36]


def _lookalikes(rank):
    x = torch.ones(1)
    with gl.cross_rank(timeout=60):
        return [type(next(iter(gl.ring_shift({key: x})))) for key in (1, True, "1", "%d")]


def test_structures_that_compare_equal_are_not_confused():
    assert on_ranks(2, _lookalikes) == [[int, bool, str, str]] * 2
