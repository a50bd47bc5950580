"""FSDP2 and tensor parallelism give the dashboard of one process."""

import numpy as np
import pytest
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import gradlight as gl
from tests.guard.loops import Lit, data, loader, mlp, mse
from tests.ranks import on_ranks
from tests.training.harness import GLOBAL_BATCH, Net, Setup, dataset, trainer


class Sharded(Net):
    tied = ()

    def configure_model(self):
        super().configure_model()
        mesh = self.device_mesh
        for block in self.blocks.values():
            block.body[1].inplace = False  # the parallel styles' outputs are views that may not be changed
            if mesh and mesh["tensor_parallel"].size() > 1:
                parallelize_module(
                    block.body, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
                )
        if mesh and mesh["data_parallel"].size() > 1:
            for layer in (self.first, *self.blocks.values(), self.head):
                fully_shard(layer, mesh=mesh["data_parallel"])

    def configure_optimizers(self):
        made = super().configure_optimizers()
        for group in made["optimizer"].param_groups:
            group["foreach"] = False
        return made


def _fit(rank, folder, replicas=1, shards=1):
    monitor = gl.GradientMonitor(taps=["blocks.*", "*.body.0", "out"], signals=["updates"])
    strategy = ModelParallelStrategy(replicas, shards) if replicas * shards > 1 else "auto"
    sampler = DistributedSampler(dataset(), replicas, rank // shards, shuffle=False)
    run = trainer(folder, monitor, gl.GradientGuard(), strategy=strategy, accumulate_grad_batches=2)
    run.fit(Sharded(Setup()), DataLoader(dataset(), GLOBAL_BATCH // replicas, sampler=sampler))
    return {name: summary.count for name, summary in monitor.latest.items()}


@pytest.mark.parametrize(("replicas", "shards"), [(3, 1), (1, 2), (2, 2)])
@pytest.mark.slow
def test_shards_are_merged_and_copies_counted_once(tmp_path, replicas, shards):
    counts = _fit(0, tmp_path / "one")
    assert on_ranks(replicas * shards, _fit, tmp_path / "many", replicas, shards) == [counts] * (replicas * shards)
    one, many = gl.read(tmp_path / "one"), gl.read(tmp_path / "many")
    assert one.keys() == many.keys()
    for tag in one:
        np.testing.assert_allclose(many[tag], one[tag], rtol=1e-4, atol=1e-7, err_msg=tag)


class ShardedAtTheRoot(Lit):
    """After a forward pass with no backward, FSDP2 leaves a root's unsharded parameters in its place."""

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch):
        mse(self.net, batch)


def _after_the_sanity_check(rank, folder):
    guard, monitor = gl.GradientGuard(), gl.GradientMonitor(diagnose=False)
    run = trainer(folder, guard, monitor, strategy=ModelParallelStrategy(2, 1), use_distributed_sampler=False)
    run.fit(ShardedAtTheRoot(mlp()), loader(data(bad=[0])), loader(data(1)))
    return guard.incidents[0].layers, sorted(monitor.latest)


@pytest.mark.slow
def test_layers_keep_their_names_after_the_sanity_check(tmp_path):
    names = ["net.0.weight", "net.2.weight"]
    assert on_ranks(2, _after_the_sanity_check, tmp_path) == [(names[::-1], names)] * 2
