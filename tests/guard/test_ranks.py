"""The guard and replay on two ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import gradlight as gl
from tests.guard import loops
from tests.guard.loops import Lit, data, finite, loader, mlp, root_loss, source
from tests.ranks import on_ranks
from tests.training.harness import trainer


def zero(parameters):
    return ZeroRedundancyOptimizer(list(parameters), torch.optim.Adam, lr=0.01)


def with_collective(net, batch):
    dist.all_reduce(count := torch.tensor(len(batch[0])))
    return root_loss(net, batch) / count


def _sharded_optimizer(rank, folder):
    batches, found = data(bad=[1] * rank, factor=0, seed=rank), {}
    for loop in loops.LOOPS:
        run = loops.train(loop, folder / loop, net := mlp(), batches, with_collective, zero)
        assert finite(net)
        (found[loop],) = run.incidents
    return found


@pytest.mark.slow
def test_a_module_that_needs_a_process_group_replays_without_one(tmp_path):
    found, _ = on_ranks(2, _sharded_optimizer, tmp_path)
    for report in (
        gl.replay(found["lightning"].path, Lit(mlp(), with_collective, zero)),
        gl.replay(found["plain"].path, {"net": mlp()}, step=lambda model, batch: with_collective(model["net"], batch)),
    ):
        assert (report.origin.rank, report.samples) == (1, [2]) and ".sqrt()" in source(report.origin)
        assert "in rank 1's batch" in str(report) and not dist.is_initialized()


def refusing(net, batch):
    return -torch.distributions.Normal(net(batch[0]), 1.0).log_prob(batch[1]).mean()


def _raises_on_one(rank, loop, folder):
    run = loops.train(loop, folder, mlp(), data(bad=[1] * rank), refusing, raises=(ValueError, RuntimeError))
    if rank == 1:
        os._exit(0)
    return run.incidents, type(run.error)


@pytest.mark.slow
def test_an_exception_is_recorded_by_its_rank_alone_and_not_by_those_that_lose_it(loop, tmp_path):
    assert on_ranks(2, _raises_on_one, loop, tmp_path, dying=[1])[0] == ([], RuntimeError)
    (path,) = (tmp_path / "incidents").iterdir()
    report = gl.replay(path, {"net": mlp()}, step=lambda model, batch: refusing(model["net"], batch))
    assert path.name == "step_000001_exception_rank_1" and "on rank 1" in str(report)
    assert (report.origin.rank, report.origin.phase, report.samples) == (1, "batch", [2])


def _launches(rank, strategy, folder):
    monitor, guard = gl.GradientMonitor(), gl.GradientGuard(max_skips=2)
    run = trainer(folder, monitor, guard, devices=2, strategy=strategy, use_distributed_sampler=False)
    run.fit(Lit(mlp()), loader(data(6, bad=[2, 3])))
    return guard.stop_reason, guard.incidents, monitor.latest.step


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_fork", pytest.param("ddp_spawn", marks=pytest.mark.exhaustive)])
def test_results_come_back_from_ranks_that_the_trainer_starts(strategy, tmp_path):
    ((reason, incidents, latest),) = on_ranks(1, _launches, strategy, tmp_path, backend=None, deadline=300)
    assert "skipping 2 steps" in reason and [incident.step for incident in incidents] == [2, 3] and latest == 3
    assert gl.replay(incidents[0].path, Lit(mlp())).samples == [2]
