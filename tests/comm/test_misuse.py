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
from gradlight.comm import wire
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


@case(
    "send to rank 1 timed out",
    "recv from rank 0 failed in forward: the message has 12000 bytes, and the limit is 8",
    timeout=1,
)
def past_the_receivers_limit(rank, scope, x):
    with gl.cross_rank(scope.group, 1, max_bytes=8 if rank else 1 << 20):
        pass_on(rank, x.repeat(1000))


@case("send to rank 1 timed out", "recv from rank 0 failed in forward: the message has 4398046511104 bytes", timeout=1)
def a_header_that_claims_terabytes(rank, scope, x):
    with mock.patch.object(wire, "_encode", lambda header: json.dumps(header).replace("[3000]", f"[{1 << 40}]")):
        pass_on(rank, x.repeat(1000))


@case("send to rank 1 timed out", "recv from rank 0 failed in forward: the peer's header is malformed", timeout=1)
def a_malformed_header(rank, scope, x):
    with mock.patch.object(wire, "_encode", lambda header: json.dumps(header).replace("[3000]", "[-3]")):
        pass_on(rank, x.repeat(1000))


@case(None, "recv from rank 0 failed in forward: the peer's header is malformed: its data and its tensors differ")
def a_header_that_claims_more_than_rode_along(rank, scope, x):
    with mock.patch.object(wire, "_encode", lambda header: json.dumps(header).replace("[3]", "[9]")):
        pass_on(rank, x)


def static_step(rank, scope, x, static=True, backward=True):
    with gl.cross_rank(scope.group, scope.timeout, static=static) as inner:
        loss = inner.join(pass_on(rank, x.detach().requires_grad_()))
    return loss.backward() if backward else loss


@case(*["in forward: the ranks differ in their static scopes"] * 2)
def static_on_one_rank(rank, scope, x):
    static_step(rank, scope, x, static=rank == 0)


@case(
    r"this is send to rank 1 in forward of torch.float32\[2\], where the first static scope had .*float32\[3\]",
    "recv from rank 0 timed out",
    timeout=1,
)
def static_with_another_shape(rank, scope, x):
    static_step(rank, scope, x)
    static_step(rank, scope, x[:2])


@case("send to rank 1 timed out .* in backward", "before this one left out recv from rank 0 in backward", timeout=1)
def static_skips_backward(rank, scope, x):
    for step in range(3):
        static_step(rank, scope, x, backward=(rank, step) != (1, 1))


@case(*["in backward: a newer static scope has opened"] * 2)
def static_scopes_overlap(rank, scope, x):
    losses = [static_step(rank, scope, x, backward=False) for _ in range(2)]
    losses[0].backward()


@case(*["in forward: the ranks differ in their static scopes"] * 2)
def static_repeat_on_one_rank_that_does_not_block(rank, scope, x):
    for _ in range(1 + rank):  # on NCCL no repeat blocks the host; here an empty one does not
        static_step(rank, scope, x[:0])
    pass_on(rank, x)


def _misuse(rank):
    outcomes = {}
    for name, (function, _, timeout) in CASES.items():
        group, x = dist.new_group(), torch.ones(3, requires_grad=True)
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


@pytest.fixture(scope="module")
def outcomes():
    return on_ranks(2, _misuse)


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


@given(JSON, JSON, JSON, JSON)
def test_any_header_is_either_valid_or_a_value_error(tree, dtype, shape, answers):
    text = [["send", "forward"], False, [[tree, [[dtype, shape, "cpu", False]], answers, None]], [], False, 0]
    try:
        (offer,) = wire.unpack(*wire.pack(text)).offers
    except ValueError:
        return
    assert offer.nbytes == torch.empty(shape, dtype=torch.int8, device="meta").numel()


def test_a_frame_from_something_else_is_refused():
    with pytest.raises(ValueError, match="not from this version"):
        wire.overflow(bytearray(wire.FRAME_BYTES))
    frame, _ = wire.pack([])
    frame[8:12] = b"\xff" * 4
    with pytest.raises(ValueError, match="claims 4294967295 bytes"):
        wire.overflow(frame)
