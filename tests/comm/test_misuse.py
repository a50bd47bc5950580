"""Every mistake ends in an error that names the rank, peer, operation and phase, and in no gradient."""

import json
import os
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import gradlight as gl
from gradlight.comm import mailbox, wire
from tests.ranks import on_ranks

CASES = {}


def case(*expected, timeout=30):
    """Each rank's error must match its pattern. None means no error."""

    def register(function):
        CASES[function.__name__] = function, expected, timeout
        return function

    return register


def pass_on(rank, x):
    return gl.send(x, 1) if rank == 0 else gl.recv(0).sum()


@case("rank 0: send to rank 1 failed in forward: .*no_grad", "rank 1: recv from rank 0 failed in forward: .*no_grad")
def receiver_under_no_grad(rank, scope, x):
    with torch.set_grad_enabled(rank == 0):
        pass_on(rank, x)


@case("rank 0: send to rank 1 failed in backward: .*skipped backward", "rank 1: recv .* in forward: .*skipped backward")
def receiver_skips_backward_and_goes_on(rank, scope, x):
    pass_on(rank, x)
    if rank == 0:
        scope.join().backward()
    pass_on(rank, x)


@case("rank 0: send to rank 1 timed out after 1 s in backward. Rank 1 may have skipped", None, timeout=1)
def receiver_skips_backward_and_idles(rank, scope, x):
    pass_on(rank, x)
    if rank == 0:
        scope.join().backward()


@case(*["in backward: rank 1 has the gradient of another message"] * 2)
def scopes_in_different_orders(rank, scope, x):
    losses = []
    for _ in range(2):
        with gl.cross_rank(scope.group) as inner:
            losses.append(inner.join(pass_on(rank, x)))
    for loss in losses[:: 1 - 2 * rank]:
        loss.backward()


@case("rank 0: send to rank 1 failed in forward: both ranks send first", "both ranks send first")
def both_send_first(rank, scope, x):
    gl.send(x, 1 - rank)


@case(*["both ranks receive first"] * 2)
def both_receive_first(rank, scope, x):
    gl.recv(1 - rank)


@case(*["ring_shift was refused in backward: it runs inside checkpoint"] * 2)
def inside_checkpoint(rank, scope, x):
    scope.join(checkpoint(lambda x: gl.ring_shift(x).square().sum(), x, use_reentrant=False)).backward()


@case(
    "rank 0: send to rank 1 was refused in forward: it runs inside checkpoint", "rank 1: recv from rank 0 was refused"
)
def inside_reentrant_checkpoint(rank, scope, x):
    checkpoint(pass_on, rank, x, use_reentrant=True)


@case("send to rank 1 timed out .* in backward", "rank 1: recv from rank 0 failed in backward: .*scope.grad", timeout=1)
def autograd_grad_prunes_the_receive(rank, scope, x):
    loss = pass_on(rank, x)
    torch.autograd.grad(scope.join(None if rank == 0 else loss * x.sum()), x)


@case(*["ring_shift with rank . failed in backward: later operations of its scope were left out"] * 2)
def backward_without_join(rank, scope, x):
    first = gl.ring_shift(x)
    gl.ring_shift(x)
    first.sum().backward()


@case(*["backward has run through it before"] * 2)
def backward_twice(rank, scope, x):
    loss = scope.join(gl.ring_shift(x).sum())
    loss.backward()
    x.grad = None
    loss.backward()


@case(None, "rank 1: recv from rank 0 timed out after 1 s in forward. Rank 0 is stalled", timeout=1)
def stalled_peer(rank, scope, x):
    if rank == 1:
        gl.recv(0)


@case(*["an earlier failure closed this group.*both ranks send first"] * 2)
def no_retry_after_a_failure(rank, scope, x):
    with pytest.raises(gl.CommError):
        gl.send(x, 1 - rank)
    gl.ring_shift(x)


@case(*["failed in forward: the message has 12000 bytes, and the limit is 8"] * 2)
def past_the_receivers_limit(rank, scope, x):
    with gl.cross_rank(scope.group, scope.timeout, max_bytes=8 if rank else 1 << 20):
        pass_on(rank, x.repeat(1000))


def pass_on_claiming(rank, x, shape):
    """The header gives another shape than the tensor's."""

    def send(self, header, tensors, real=mailbox.Mailbox.send):
        real(self, header.replace(f"[{len(x)}]".encode(), shape.encode()), tensors)

    with mock.patch.object(mailbox.Mailbox, "send", send):
        pass_on(rank, x)


@case("send to rank 1 timed out", "recv from rank 0 failed in forward: the message has 4398046511104 bytes", timeout=1)
def a_header_that_claims_terabytes(rank, scope, x):
    pass_on_claiming(rank, x.repeat(1 << 18), f"[{1 << 40}]")


@case(None, "recv from rank 0 failed in forward: the peer's header is malformed: .* is not a shape")
def a_malformed_header(rank, scope, x):
    pass_on_claiming(rank, x, "[-3]")


@case(None, "recv from rank 0 failed in forward: the peer's header is malformed: its data and its tensors differ")
def a_header_that_claims_more_than_came_with_it(rank, scope, x):
    pass_on_claiming(rank, x, "[9]")


@case(*["failed in forward: the peer's header is malformed: it is not from this version"] * 2)
def another_version(rank, scope, x):
    with mock.patch.object(mailbox, "_VERSION", rank):
        pass_on(rank, x)


@case(*["malformed: it claims 4294967... bytes"] * 2)
def a_frame_that_claims_gigabytes(rank, scope, x):
    real = mailbox._PREFIX
    prefix = mock.Mock(wraps=real, size=real.size, pack=lambda *fields: real.pack(*fields[:3], 2**32 - 1))
    with mock.patch.object(mailbox, "_PREFIX", prefix):
        pass_on(rank, x)


def _misuse(rank, healthy_steps):
    outcomes = {}
    for name, (function, _, timeout) in CASES.items():
        group, x = dist.new_group(), torch.ones(3, requires_grad=True)
        for _ in range(healthy_steps):
            with gl.cross_rank(group, 60) as scope:
                scope.join(pass_on(rank, torch.ones(3, requires_grad=True))).backward()
        dist.barrier()
        try:
            with gl.cross_rank(group, timeout) as scope:
                scope.group, scope.timeout = group, timeout
                function(rank, scope, x)
            outcomes[name] = None
        except RuntimeError as error:
            outcomes[name] = type(error), str(error), x.grad
        dist.barrier()
    return outcomes


@pytest.fixture(scope="module", params=[3, pytest.param(0, marks=pytest.mark.exhaustive)], ids=["mid-run", "first"])
def outcomes(request):
    return on_ranks(2, _misuse, request.param)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_misuse(outcomes, name):
    for rank, pattern in enumerate(CASES[name][1]):
        if pattern is None:
            assert outcomes[rank][name] is None
            continue
        kind, message, grad = outcomes[rank][name]
        assert re.search(pattern, message) and message.startswith(f"rank {rank}: ")
        assert (kind is gl.CommError) == ("was refused" not in message) and grad is None


def _local_mistakes(rank):
    x, peer = torch.ones(3), 1 - rank
    with pytest.raises(RuntimeError, match=f"rank {rank}: send to rank {peer} .* forward: it is outside a scope"):
        gl.send(x, peer)
    with pytest.raises(RuntimeError, match="outside a scope"):
        gl.ring_shift(x)
    with gl.cross_rank(max_bytes=100):
        for call, kind, pattern in [
            (lambda: gl.send(x, rank), ValueError, f"rank {rank}: send .* dst={rank} is this rank itself"),
            (lambda: gl.recv(2), ValueError, "recv .* src=2 is not in the group"),
            (lambda: gl.recv(-1), ValueError, "src=-1 is not in the group"),
            (lambda: gl.recv("0"), TypeError, "src='0' is not an integer"),
            (lambda: gl.recv(peer, grad_to=7), ValueError, "grad_to=7 is not in the group"),
            (lambda: gl.send([x, "text"], peer), TypeError, f"send to rank {peer} .* not str"),
            (lambda: gl.send({(1, 2): x}, peer), TypeError, "keys must be strings or integers"),
            (lambda: gl.send(x.to_sparse(), peer), TypeError, "sparse"),
            (lambda: gl.send(torch.ones(26), peer), ValueError, "104 bytes, and the limit is 100"),
            (lambda: gl.exchange(send=[x]), TypeError, "list of pairs"),
        ]:
            with pytest.raises(kind, match=pattern):
                call()
        return gl.ring_shift(x * rank).tolist()


def test_a_mistake_that_one_rank_can_see_is_refused_before_anything_is_sent():
    assert on_ranks(2, _local_mistakes) == [[1, 1, 1], [0, 0, 0]]


def _dead_peer(rank, phase):
    group = dist.new_group([1, 2])
    dist.barrier()
    if rank == 0:
        return None
    with pytest.raises(gl.CommError) as error, gl.cross_rank(group, timeout=100) as scope:  # noqa: PT012
        x = torch.ones(3, requires_grad=True)
        if phase == "backward":
            gl.ring_shift(x)
        if rank == 1:
            time.sleep(0.3)
            os._exit(1)
        scope.join().backward() if phase == "backward" else gl.recv(0)
    return str(error.value)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.slow
def test_a_dead_peer_is_noticed_long_before_the_timeout(phase):
    message = on_ranks(3, _dead_peer, phase, dying=[1], deadline=50)[2]
    assert re.match(
        rf"rank 1 \(global rank 2\): \w+ \w+ rank 0 \(global rank 1\) failed in {phase}: .* has exited", message
    )


def _leaves(rank):
    """Rank 1 closes the group but lives on, and still holds its scope."""
    group = dist.new_group()
    with gl.cross_rank(group, timeout=100) as scope:
        gl.ring_shift(torch.ones(1))
        if rank == 0:
            with pytest.raises(gl.CommError, match="has exited or given up"):
                gl.recv(1)
    dist.destroy_process_group(group)
    del group
    dist.barrier()
    return scope.rank


def test_destroying_a_group_closes_its_connections():
    assert on_ranks(2, _leaves, deadline=50) == [0, 1]


def _routes_disagree(rank):
    x = torch.ones(1, requires_grad=True)
    with gl.cross_rank(timeout=30), pytest.raises(gl.CommError, match="grad_from=2 but rank 1 has grad_to=None"):
        gl.send(x, 1, grad_from=2) if rank == 0 else gl.recv(0)


def _routes(rank):
    return rank == 2 or _routes_disagree(rank) is None


def test_both_ends_must_name_the_same_relay():
    assert all(on_ranks(3, _routes))


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["tensor", "list", "dict", "torch.int8", "cpu"]),
    lambda inner: st.lists(inner, max_size=4),
)


@given(JSON, JSON, JSON, JSON, JSON)
def test_any_header_is_either_valid_or_a_value_error(tree, dtype, shape, answers, via):
    offer = [json.dumps(tree), [[dtype, shape, "cpu", False]], answers, via]
    try:
        header = wire.decoded(json.dumps([["send", "forward"], False, 8, [offer], []]).encode())
    except ValueError:
        return
    assert header.offers[0].nbytes == torch.empty(shape, dtype=torch.int8, device="meta").numel()
