"""FSDP 1 and DeepSpeed against the one oracle, and their cells of the manual's table."""

import importlib.util
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffload

import gradlight as gl
from gradlight.guard.storage import Stored
from gradlight.guard.unpacking import unpack
from tests.integrations import checks
from tests.integrations import sharded_loops as sharded
from tests.integrations.loops import Job
from tests.ranks import as_under_torchrun, on_ranks
from tests.reference import statistics
from tests.training.harness import Setup

ACCUMULATING = Setup(optimizer="adam", replicas=2, accumulate=2, clip="norm", epochs=1)
SIMPLE = Setup(replicas=2, checkpoint="plain", epochs=1)
# For each loop its cases for the oracle. The first one's sharding is also used for findings, the guard and replay.
FSDP = {
    sharded.fsdp: [
        ("FULL_SHARD", ACCUMULATING),
        ("FULL_SHARD", Setup("16-mixed", replicas=2, clip="norm")),
        ("SHARD_GRAD_OP", ACCUMULATING),
        ("NO_SHARD", SIMPLE),
    ],
    sharded.lightning_fsdp: [("FULL_SHARD", ACCUMULATING)],
    sharded.transformers_fsdp: [("FULL_SHARD", ACCUMULATING)],
}
ZERO = {
    sharded.deepspeed: [(3, ACCUMULATING), (2, ACCUMULATING), (1, ACCUMULATING)],
    sharded.lightning_deepspeed: [(2, SIMPLE), (3, Setup(replicas=2, accumulate=5, clip="norm"))],
    sharded.transformers_deepspeed: [(1, ACCUMULATING), (3, ACCUMULATING)],
}
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")


def columns(loop, cases, folder):
    weights = [checks.train_twice(loop, setup, folder / str(at), shard) for at, (shard, setup) in enumerate(cases)]
    guarded = checks.train_past_a_bad_batch(loop, 2, folder / "bad", cases[0][0])
    return weights, guarded, checks.train_on_probabilities(loop, 2, folder / "softmax", cases[0][0])


def assert_columns(loop, cases, folder, ranks):
    weights, guarded, kinds = zip(*ranks, strict=True)
    unwritten = ("rank_norm",) + ("overview/grad_norm_clipped",) * (loop in ZERO)
    for at, ((_, setup), *own) in enumerate(zip(cases, *weights, strict=True)):
        checks.assert_as_the_oracle(loop, setup, folder / str(at), own, unwritten)
        diagnosis = checks.diagnosis(folder / str(at))
        assert ("DeepSpeed" if loop in ZERO else "FSDP 1") in diagnosis.not_checked["stale_gradient"]
        assert "stale_gradient" not in diagnosis.checked and "nonfinite" in diagnosis.checked
        assert {each.kind for each in diagnosis.findings} <= {"always_clipped"}
    checks.assert_skipped_and_replayed(loop, guarded)
    assert kinds == (["double_activation"],) * 2


def refusal(model, optimizer, folder):
    with pytest.raises(ValueError) as refused:  # noqa: PT011
        gl.watch(model, optimizer, folder)
    return str(refused.value)


def fsdp_refusals(folder):
    for options in ({"use_orig_params": False}, {"cpu_offload": CPUOffload(True)}):
        model = sharded.under_fsdp(nn.Linear(4, 4), **options)
        yield refusal(model, torch.optim.SGD(model.parameters()), folder)


def _fsdp(rank, folder):
    dist.init_process_group("gloo")
    return {loop: columns(loop, FSDP[loop], folder / loop.__name__) for loop in FSDP}, list(fsdp_refusals(folder))


@pytest.mark.exhaustive
def test_fsdp_in_a_plain_loop_and_under_both_trainers(tmp_path):
    ranks = as_under_torchrun(2, _fsdp, tmp_path)
    for loop, cases in FSDP.items():
        assert_columns(loop, cases, tmp_path / loop.__name__, [results[loop] for results, _ in ranks])
    assert "use_orig_params=True" in ranks[0][1][0] and "cpu_offload" in ranks[0][1][1]


def _hybrid(rank, folder):
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5).eval(), nn.Linear(5, 1)), torch.randn(4, 2, 3)
    model(data.flatten(0, 1)).mean().backward()
    true = {name: p.grad for name, p in model.named_parameters()}
    before = {name: value.clone() for name, value in model.state_dict().items()}
    model.zero_grad()
    wrapped = sharded.under_fsdp(model, "HYBRID_SHARD", ignored_states=[model[2].bias.requires_grad_(False)])
    optimizer = torch.optim.SGD(wrapped.parameters(), 0)
    with gl.watch(model, optimizer, folder, guard=True) as run:  # the module inside the wrapper
        for batch in (data[rank], data[rank] * math.nan):
            wrapped(batch).mean().backward()
            optimizer.step()
    del true["2.bias"]
    assert list(run.latest) == list(true)
    for name, grad in true.items():
        assert (run.latest[name].count, run.latest[name].norm) == (grad.numel(), pytest.approx(float(grad.norm())))
    return before, run.incidents[0].path


@pytest.mark.exhaustive
def test_hybrid_sharding_counts_each_piece_once_and_an_incident_has_the_whole_weights(tmp_path):
    before, path = on_ranks(4, _hybrid, tmp_path)[0]
    torch.testing.assert_close(unpack(Stored(path).weights()), before, rtol=0, atol=0)


def half_precision(stage, half, folder):
    """Sizes that the ranks do not divide, a frozen layer, and in float16 a scale that overflows at first."""
    from deepspeed.utils import safe_get_full_grad

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 7), nn.LayerNorm(7), nn.Linear(7, 1))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    section = {"enabled": True} | ({"initial_scale_power": 18, "hysteresis": 1} if half == "fp16" else {})
    config = sharded.zero_config(Job(Setup(replicas=2), None, shard=stage)) | {half: section}
    engine, optimizer = sharded.under_zero(model, torch.optim.Adam(trained.values(), 1e-4), config)
    random, overflows = torch.Generator().manual_seed(dist.get_rank()), 0
    with gl.watch(model, optimizer, folder, guard=True, every_n_steps=1, signals=["updates"]) as run:
        for _ in range(12):
            engine.backward(engine(torch.randn(5, 3, generator=random).to(model[0].weight.dtype)).float().mean())
            true = {name: safe_get_full_grad(p) / optimizer.loss_scale for name, p in trained.items()}
            engine.step()
            overflows += optimizer.overflow
            assert math.isnan(run.latest.grad_norm) == optimizer.overflow
            for name, grad in () if optimizer.overflow else true.items():
                assert run.latest[name].count == grad.numel()
                assert run.latest[name].norm == pytest.approx(statistics(grad)["norm"], rel=1e-5)
    assert (0 < overflows < 12) == (half == "fp16") and run.incidents == run.findings == []
    # In bfloat16 such an update would be lost, but the master weights take it.
    assert run.latest.scalars["update_ratio/2.weight"] == pytest.approx(1e-4, rel=0.1)


def zero_refusals(folder):
    for stage, zero in ((0, {}), (2, {"offload_optimizer": {"device": "cpu"}})):
        job = Job(Setup(replicas=2), None, shard=stage)
        config = sharded.zero_config(job, **zero) | {"zero_force_ds_cpu_optimizer": False}
        yield refusal(*sharded.under_zero(job.model, job.optimizers()[0], config), folder)


def _zero(rank, folder):
    dist.init_process_group("gloo")
    sharded.prepare_deepspeed()
    for stage, half in itertools.product((2, 3), ("bf16", "fp16")):
        half_precision(stage, half, folder / f"{stage} {half}")
    return {loop: columns(loop, ZERO[loop], folder / loop.__name__) for loop in ZERO}, list(zero_refusals(folder))


@needs_deepspeed
@pytest.mark.exhaustive
def test_deepspeed_in_a_plain_loop_and_under_both_trainers(tmp_path):
    ranks = as_under_torchrun(2, _zero, tmp_path)
    for loop, cases in ZERO.items():
        assert_columns(loop, cases, tmp_path / loop.__name__, [results[loop] for results, _ in ranks])
    assert "without ZeRO" in ranks[0][1][0] and "offloaded" in ranks[0][1][1]
