"""Ranks need not make the same calls. Whatever ends without gradlight ends with it, with the same weights."""

import contextlib
import logging
import logging.handlers
import math
import os
import random
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gradlight as gl
from gradlight.engine import engine, links, peers
from gradlight.monitor import publisher
from tests.integrations.checks import diagnosis
from tests.ranks import on_ranks
from tests.training.harness import trainer
from tests.training.helpers import Any


class Caught(Exception):
    pass


def schedule(seed, size):
    """For each epoch and rank: its steps, those after which it trains a probe, and the one after which it leaves."""
    draw = random.Random(seed)
    uneven, steps = draw.random() < 0.5, draw.randint(1, 6)
    epochs = [[steps + (draw.randint(0, 4) if uneven else 0) for _ in range(size)] for _ in range(draw.randint(1, 2))]
    return {
        "epochs": epochs,
        "join": uneven or draw.random() < 0.2,
        "probes": [
            {at: draw.randint(1, 3) for at in range(20) if draw.random() < 0.2 * (draw.random() < 0.5)}
            for _ in range(size)
        ],
        "holds_probe": [draw.random() < 0.5 for _ in range(size)],
        "leaves": [
            draw.choice([None, None, (draw.randint(0, 5), draw.choice(["error", "close"]))]) for _ in range(size)
        ],
        "reads": draw.random() < 0.3,
        "options": {
            "guard": draw.random() < 0.6,
            "every_n_steps": draw.choice([1, 2, 50]),
            "taps": draw.choice([None, "net.0"]),
        },
    }


def follow(plan, rank, folder, watched):
    torch.manual_seed(0)
    net, probe = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))), nn.Linear(4, 1)
    optimizers = [torch.optim.Adam(net.parameters()), torch.optim.SGD(probe.parameters(), 0.1)]
    torch.manual_seed(1 + rank)
    run, done = None, 0
    if watched:
        held = 1 + plan["holds_probe"][rank]
        run = gl.watch(dict([("net", net), ("probe", probe)][:held]), optimizers[:held], folder, **plan["options"])

    def update(model, optimizer):
        optimizer.zero_grad()
        (loss := model(torch.randn(3, 4)).square().mean()).backward()
        optimizer.step()
        return loss

    for steps in plan["epochs"]:
        with net.join() if plan["join"] else contextlib.nullcontext():
            for _ in range(steps[rank]):
                loss = update(net, optimizers[0])
                for _ in range(plan["probes"][rank].get(done, 0)):
                    update(probe, optimizers[1])
                if run:
                    run.log({"loss": loss})
                    plan["reads"] and not (any(plan["holds_probe"]) and not all(plan["holds_probe"])) and run.latest
                if run and (leaves := plan["leaves"][rank]) and leaves[0] == done:
                    with contextlib.suppress(Caught), run:
                        if leaves[1] == "error":
                            raise Caught
                    run = None
                done += 1
    run and run.close()
    return [parameter.detach() for parameter in (*net.parameters(), *probe.parameters())]


def _random_schedules(rank, root, seeds):
    logging.getLogger("gradlight").setLevel(logging.CRITICAL)
    engine.SECONDS_FOR_RANK_0 = publisher.SHORT_WAIT = 0.05  # to keep the test short
    del os.environ["GRADLIGHT_STRICT"]  # a rank that leaves switches the others' guard off
    slow = []
    for seed in seeds:
        plan = schedule(seed, dist.get_world_size())
        expected, start = follow(plan, rank, None, False), time.monotonic()
        assert all(map(torch.equal, follow(plan, rank, root / str(seed), True), expected)), seed
        slow += [seed] if time.monotonic() - start > peers.WAITS[0] else []
    return slow


@pytest.mark.parametrize(
    ("size", "seeds"),
    [
        pytest.param(2, range(20), marks=pytest.mark.slow),
        pytest.param(2, range(20, 220), marks=pytest.mark.exhaustive),
        pytest.param(3, range(220, 320), marks=pytest.mark.exhaustive),
    ],
)
def test_random_schedules_end_with_the_same_weights(tmp_path, size, seeds):
    assert on_ranks(size, _random_schedules, tmp_path, seeds, deadline=380) == [[]] * size


def said():
    logging.getLogger("gradlight").handlers = [handler := logging.handlers.BufferingHandler(1000)]
    return lambda: " ".join(record.getMessage() for record in handler.buffer)


def _joined(rank, folder, shorter):
    log, net = said(), DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with gl.watch(net, optimizer, folder, guard=True, every_n_steps=1) as run:
        for epoch in range(2):
            with net.join():
                for step in range(3 if rank == shorter else 6):
                    optimizer.zero_grad()
                    net(torch.randn(2, 4) * (math.nan if (epoch, step) == (0, 4) else 1)).square().mean().backward()
                    optimizer.step()
    assert not [thread for thread in threading.enumerate() if "gradlight" in thread.name] or rank
    return bool(net.module.weight.isfinite().all()), [each.step for each in run.incidents], log()


@pytest.mark.slow
@pytest.mark.parametrize("shorter", [0, 1])
def test_under_join_the_guard_holds_and_incomplete_steps_are_withheld(tmp_path, shorter):
    ranks = on_ranks(2, _joined, tmp_path, shorter)
    assert [finite for finite, *_ in ranks] == [True, True] and ranks[1 - shorter][1] == [4]
    assert gl.read(tmp_path)["overview/grad_norm"][0].tolist() == [0, 1, 2, 6, 7, 8]
    assert f"rank {shorter} did not measure step 3" in ranks[0][2]
    assert "did not measure" in diagnosis(tmp_path).not_checked["the steps that some rank missed"]


def _one_rank_skips_a_step(rank, folder):
    peers.WAITS, log, net = (3.0, 0.5), said(), DistributedDataParallel(nn.Linear(4, 1))
    publisher.WAITS = peers.WAITS
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with gl.watch(net, optimizer, folder, guard=True):
        for step in range(8):
            optimizer.zero_grad()
            net(torch.randn(2, 4)).sum().backward()
            if (rank, step) != (1, 2):
                optimizer.step()
    return log()


@pytest.mark.slow
def test_a_rank_that_misses_a_step_is_waited_for_only_so_long(tmp_path):
    assert "the guard could not judge step" in on_ranks(2, _one_rank_skips_a_step, tmp_path)[0]


def _one_rank_is_slow(rank, folder):
    peers.WAITS, net = (1.0, 1.0), DistributedDataParallel(nn.Linear(4, 1))
    net.register_comm_hook(None, noop_hook)  # as under NCCL, backward does not wait for the other rank
    with gl.watch(net, optimizer := torch.optim.SGD(net.parameters()), folder, guard=True) as run:
        for step in range(40):
            optimizer.zero_grad()
            net(torch.randn(2, 4) * (math.nan if step == 30 else 1)).sum().backward()
            optimizer.step()
            time.sleep(2.5 * ((rank, step) == (0, 5)))
    return [each.step for each in run.incidents]


@pytest.mark.slow
def test_the_guard_is_back_once_a_slow_rank_has_caught_up(tmp_path):
    assert on_ranks(2, _one_rank_is_slow, tmp_path) == [[30], [30]]
    assert "the steps that the guard missed" in diagnosis(tmp_path).not_checked


def _other_ways_to_share(rank, folder):
    log, net, head = said(), DistributedDataParallel(nn.Linear(4, 1)), nn.Linear(1, 1)
    nn.init.ones_(head.weight), nn.init.zeros_(head.bias)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (net, head)]
    with gl.watch({"net": net, "head": head}, optimizers, folder / "by hand", guard=True):
        for step in range(3):
            net.zero_grad(), head.zero_grad()
            (head(net(torch.randn(2, 4))).sum() + (math.inf if (rank, step) == (1, 1) else 0)).backward()
            [dist.all_reduce(parameter.grad) for parameter in head.parameters()]
            [optimizer.step() for optimizer in optimizers]

    def epoch(optimizer, steps, first_loss):
        for step in range(steps):
            optimizer.zero_grad()
            (net(torch.randn(2, 4)).sum() * 0 + first_loss + step).backward()
            optimizer.step()

    zero = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD)
    with gl.watch(net, zero, folder / "zero", guard=True, every_n_steps=1), Join([net, zero]):
        epoch(zero, 2 + 2 * rank, 0)
    for steps, first_loss in ((4 - 2 * rank, 0), (2, 100)):
        with net.join(), gl.watch(net, optimizers[0], folder / "twice", every_n_steps=1):
            epoch(optimizers[0], steps, first_loss)
    return head.bias.item(), "could not judge" in log()


@pytest.mark.slow
def test_a_head_averaged_by_hand_an_optimizer_that_joins_and_a_watch_inside_a_join(tmp_path):
    first, second = on_ranks(2, _other_ways_to_share, tmp_path)
    assert first == second and not first[1]
    assert gl.read(tmp_path / "zero")["overview/grad_norm"][0].tolist() == [0, 1, 2, 3]
    assert [each.tolist() for each in gl.read(tmp_path / "twice")["overview/loss"]] == [[0, 1, 4, 5], [0, 1, 100, 101]]


def _rank_0_alone(rank, folder):
    peers.WAITS, log, probe = (1.0, 0.5), said(), nn.Linear(4, 1)
    if rank == 0:
        with gl.watch(probe, optimizer := torch.optim.SGD(probe.parameters()), folder) as run:
            probe(torch.ones(4)).sum().backward()
            optimizer.step()
        assert run.latest.grad_norm == pytest.approx(5**0.5)
    dist.barrier()
    return log()


@pytest.mark.slow
def test_a_model_that_only_one_rank_has_is_watched_there(tmp_path):
    assert "watched by itself" in on_ranks(2, _rank_0_alone, tmp_path)[0]


def _own_experts(rank, folder):
    torch.manual_seed(rank)
    shared, expert = net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).double()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["1.weight", "1.bias"])
    model, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 1e-3)
    with gl.watch(model, optimizer, folder, guard=True) as run:
        model(torch.randn(4, 8).double() * (1 + 9 * rank)).square().mean().backward()
        dist.all_reduce(squares := sum(p.grad.square().sum() for p in expert.parameters()))
        true = float(squares + sum(p.grad.square().sum() for p in shared.parameters())) ** 0.5
        optimizer.step()
        assert run.latest.grad_norm == pytest.approx(true, rel=1e-9)
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8).double()).square().mean()
        (loss + (expert.bias * 0).sqrt().sum() if rank else loss).backward()
        optimizer.step()
    return bool(expert.bias.isfinite().all()), [each.kind for each in run.incidents]


@pytest.mark.slow
def test_parameters_that_ddp_ignores_count_on_every_rank(tmp_path):
    assert on_ranks(2, _own_experts, tmp_path) == [(True, ["nonfinite_gradient"])] * 2


def _own_experts_under_lightning(rank):
    norms = []
    for strategy in (DDPStrategy(), gl.GridStrategy()):
        module = Any(
            lambda m, x: (m.shared(x) + (1 + rank) * m.own(x)).sum(), shared=nn.Linear(2, 1), own=nn.Linear(2, 1)
        )
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["own.weight", "own.bias"])
        trainer(None, monitor := gl.GradientMonitor(), strategy=strategy, fast_dev_run=True).fit(
            module, DataLoader(torch.ones(2, 2))
        )
        norms.append(monitor.latest.grad_norm)
    return norms


@pytest.mark.slow
def test_they_do_so_under_lightning_too():
    assert on_ranks(2, _own_experts_under_lightning) == [pytest.approx([(3 + 3 + 3 * 4) ** 0.5] * 2)] * 2


def _drops_a_batch_under_fsdp(rank, folder):
    net, batches = fully_shard(nn.Linear(4, 2)), torch.randn(4, 2, 8, 4)
    batches[1, 1, 0, 0] = math.nan
    with gl.watch(net, optimizer := torch.optim.SGD(net.parameters()), folder, guard=True) as run:
        for halves in batches:
            optimizer.zero_grad()
            for index, half in enumerate(halves):
                net.set_requires_gradient_sync(index == 1)
                (loss := net(half).square().mean()).backward()
            loss.isfinite() and optimizer.step()
    with gl.watch(net, optimizer, folder / "spoiled") as last:
        net(batches[0]).sum().backward()
        optimizer.step()
        rank and net.weight.detach().to_local().fill_(math.nan)
    return run.incidents, rank or [(each.kind, each.layers) for each in last.findings if each.kind == "nonfinite"]


@pytest.mark.slow
def test_under_fsdp2_a_dropped_batch_costs_no_step_and_every_shard_is_looked_at_in_the_end(tmp_path):
    assert on_ranks(2, _drops_a_batch_under_fsdp, tmp_path) == [([], [("nonfinite", ["weight"])]), ([], 1)]


def _group_destroyed(rank, folder):
    from gradlight.stats import transfer

    transfer.ASYNCHRONOUS.add("cpu")  # as on a GPU, the training thread does not wait for a sample
    take = transfer.HostCopy.__getitem__
    transfer.HostCopy.__getitem__ = lambda self, tensor: (time.sleep(0.002 * rank), take(self, tensor))[1]
    net = DistributedDataParallel(nn.Linear(4, 1))
    with gl.watch(net, optimizer := torch.optim.SGD(net.parameters()), folder, every_n_steps=1) as run:
        for _ in range(30):
            optimizer.zero_grad()
            net(torch.randn(2, 4) + rank).sum().backward()
            optimizer.step()
            run.log({"rank": rank})
            assert len(run._monitor.publisher._sending) <= 4
        dist.destroy_process_group()
    return run.latest.step


@pytest.mark.slow
def test_destroying_the_process_group_loses_no_sample(tmp_path):
    assert on_ranks(2, _group_destroyed, tmp_path) == [29, 29]
    assert gl.read(tmp_path)["rank"][1].tolist() == [0.5] * 30


@pytest.mark.slow
def test_a_forked_process_trains_unwatched_and_a_kill_loses_one_step_of_logs_at_most(tmp_path):
    code = """
import multiprocessing, os, signal, sys, time, torch, gradlight as gl
model = torch.nn.Linear(4, 1).share_memory()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def work(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        run.log({"own": 1})
    run.latest
with gl.watch(model, optimizer, sys.argv[1], guard=True) as run:
    work(2)
    before = model.weight.detach().clone()
    (child := multiprocessing.get_context("fork").Process(target=work, args=(9,))).start()
    child.join(60)
    assert child.exitcode == 0 and not torch.equal(before, model.weight)
    work(68)
    while gl.read(sys.argv[1])["own"][0][-1] < 68:
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, timeout=120)
    assert done.returncode == -9 and "forked process are neither measured nor guarded" in done.stderr, done.stderr
    assert gl.read(tmp_path)["own"][0].tolist() == list(range(69))


def _leaving_before_it_has_connected(rank):
    connect = links.Links._connect
    links.Links._connect = lambda self: (time.sleep(0.5), connect(self))
    own = peers.Peers("brief", rank, 2)
    if rank == 0:
        with pytest.raises(peers.PeerFailed, match="rank 1 is no longer watched"):
            own.gather("guard", 0, None)
    own.close()
    dist.barrier()
    return True


def test_a_rank_that_leaves_at_once_still_says_so():
    assert all(on_ranks(2, _leaving_before_it_has_connected, deadline=30))
