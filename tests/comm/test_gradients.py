import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import gradlight as gl
from gradlight.comm import mailbox, payload
from gradlight.comm.channel import channel_of
from tests.comm import nccl_model, programs
from tests.ranks import on_ranks

SEEDS = range(60)
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def _run(rank, seeds, device="cpu"):
    return [programs.on_rank(seed, device=device) for seed in seeds]


def _run_recorded(rank, seeds):
    with nccl_model.recording() as log:
        return _run(rank, seeds), log


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.slow
def test_random_programs_give_one_processs_gradients(size):
    programs.assert_match(SEEDS, on_ranks(size, _run, SEEDS))


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.exhaustive
def test_random_programs_cannot_deadlock_nccl(size):
    results, logs = zip(*on_ranks(size, _run_recorded, range(100, 140)), strict=True)
    programs.assert_match(range(100, 140), results)
    assert min(map(len, logs)) > 100 and nccl_model.problem(logs) is None


def _run_otherwise(rank, seeds, inline_bytes, fixed_bytes):
    payload.MAX_INLINE_BYTES, mailbox.FIXED_BYTES = inline_bytes, fixed_bytes
    return _echo(rank) and _run(rank, seeds)


@pytest.mark.parametrize(("inline_bytes", "fixed_bytes"), [(1000, 0), (1 << 20, 512)], ids=["separate", "fixed frames"])
@pytest.mark.slow
def test_data_outside_a_frame_and_frames_of_a_fixed_length_give_the_same(inline_bytes, fixed_bytes):
    programs.assert_match(range(12), on_ranks(3, _run_otherwise, range(12), inline_bytes, fixed_bytes))


def _planted(rank, fault):
    groups = [dist.new_group() for _ in range(2)]
    with nccl_model.recording() as log:
        send = dist.P2POp(dist.isend, torch.ones(2), 1 - rank, groups[rank if fault == "sync" else 0])
        recv = dist.P2POp(dist.irecv, torch.ones(2), 1 - rank, groups[1 - rank if fault == "sync" else 0])
        batches = [[send, recv]] if fault == "none" else [[send], [recv]]
        for work in [work for batch in batches for work in dist.batch_isend_irecv(batch)]:
            work.wait()  # gloo lets all of these through
    return log


def test_the_nccl_model_finds_planted_deadlocks():
    assert nccl_model.problem(on_ranks(2, _planted, "none")) is None
    assert nccl_model.replay(on_ranks(2, _planted, "queue"), lambda *_: False).startswith("deadlock")
    on_two_communicators = on_ranks(2, _planted, "sync")
    assert nccl_model.replay(on_two_communicators, lambda *_: False) is None
    assert nccl_model.problem(on_two_communicators).startswith("deadlock")


def _subgroup(rank, twin):
    group = dist.new_group([1, 2, 3])
    if rank == 0:
        with pytest.raises(ValueError, match="that this rank belongs to"), gl.cross_rank(group):
            pass
        return None
    if twin:  # as for an NCCL group, which has no gloo connections of its own
        channel = channel_of(group, 60)
        channel._host = channel._host_twin(group, 60)
    return [programs.on_rank(seed, group) for seed in range(8)]


@pytest.mark.parametrize("twin", [False, True])
def test_peers_are_ranks_within_the_group(twin):
    programs.assert_match(range(8), on_ranks(4, _subgroup, twin)[1:])


def _values():
    x = torch.arange(24).view(2, 3, 4)
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float16, torch.complex64]
    z = torch.complex(x.float(), x.float())
    return [
        *(x.to(dtype) for dtype in dtypes),
        *(
            x.transpose(0, 2),
            x[0, 0, 1],
            x[:0],
            x[:, ::2, 1:],
            x[0, :1, :1].expand(5, 3),
            x[:1, :1, 2],
            z.conj(),
            z.conj().imag,
        ),
        None,
        torch.nn.utils.rnn.pack_sequence([x[0].float()]),
        [z.conj().repeat(40, 1, 1), x.bool().repeat(300, 1, 1)[..., 1:]],
        ([], {}, {"a": [x, None], 3: (x.double(),)}),
        [x[0, 0] + index for index in range(300)],
        [torch.arange(600_000).view(2, -1).T, x[:0], z.conj()],  # too large for a frame
    ]


def _echo(rank, device="cpu"):
    with gl.cross_rank(timeout=60):
        for value in _values():
            moved = value.to(device) if isinstance(value, torch.Tensor) else value
            received = gl.ring_shift(moved)
            assert type(received) is type(value)
            torch.testing.assert_close(received, moved, rtol=0, atol=0)
    return True


def test_any_dtype_shape_and_nesting_arrives_as_it_was():
    assert on_ranks(2, _echo) == [True, True]


def _wrapped(rank):
    x = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    assert type(x) is not torch.Tensor and not x.data_ptr()
    with gl.cross_rank(timeout=60):
        return gl.ring_shift(x).tolist()


def test_a_subclass_that_wraps_its_memory_sends_its_values():
    assert on_ranks(2, _wrapped) == [[2, 2]] * 2


def _modes(rank):
    results = {}
    weight = torch.full((2, 2), rank + 1.0, requires_grad=True)
    with gl.cross_rank(timeout=60) as scope:
        for mode in (torch.inference_mode, torch.no_grad):
            with mode():
                assert not gl.ring_shift(weight).requires_grad
        with torch.autocast("cpu", torch.bfloat16):
            received = gl.ring_shift(weight @ weight)
        loss = scope.join(received.float().sum() * (rank + 1))
        loss.backward(retain_graph=True)
        loss.backward()
        results["autocast, twice"], weight.grad = (received.dtype, weight.grad), None
        for _ in range(2):  # a scope can serve several steps
            sent = weight * 1
            received = gl.ring_shift(sent)
            sent.detach().zero_()
            scope.join((received * weight).sum()).backward()
        results["steps"] = weight.grad
    gc.disable()
    with gl.cross_rank(timeout=60) as scope:
        activation = (weight * 2).exp()
        gl.ring_shift(activation)
        memory = weakref.ref(activation.untyped_storage())
    del activation, scope
    return results | {"freed without backward": memory() is None}


def test_grad_modes_autocast_and_reuse():
    for rank, results in enumerate(on_ranks(2, _modes)):
        own, other = rank + 1, 2 - rank
        assert results["autocast, twice"][0] == torch.bfloat16
        assert results["autocast, twice"][1].unique().tolist() == [2 * 4 * own * other]
        assert results["steps"].unique().tolist() == [2 * 2 * other]
        assert results["freed without backward"]


def test_a_lone_rank():
    x = torch.ones(2, requires_grad=True)
    assert gl.ring_shift(x) is x
    with gl.cross_rank() as scope:
        assert gl.ring_shift(x) is x and gl.exchange() == ()
        scope.join().backward()
        assert scope.grad((2 * x).sum(), x)[0].tolist() == [2, 2]
        with pytest.raises(ValueError, match="dst=1 is not in the group"):
            gl.send(x, 1)


@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs three GPUs")
def test_random_programs_on_nccl():
    programs.assert_match(SEEDS, on_ranks(3, _run, SEEDS, "cuda", backend="nccl"))


def _on_nccl(rank):
    _echo(rank, "cuda")
    x = torch.full((3,), rank + 1.0, device="cuda", requires_grad=True)
    with gl.cross_rank(timeout=60) as scope:
        received, host = gl.ring_shift((x, x.cpu()))
        assert received.device == x.device and host.is_cpu
        scope.join((received * x).sum() + host.sum().cuda()).backward()
    with pytest.raises(gl.CommError, match="both ranks send first"), gl.cross_rank(timeout=60):
        gl.send(x, 1 - rank)
    return x.grad.tolist()


@two_gpus
def test_values_gradients_and_clean_errors_on_nccl():
    assert on_ranks(2, _on_nccl, backend="nccl") == [[5, 5, 5], [3, 3, 3]]
