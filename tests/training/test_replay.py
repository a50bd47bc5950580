import functools
import linecache
import math

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradlight as gl
from tests.ranks import on_ranks
from tests.training.faults import BAD_SAMPLE, BAD_STEP, Faulty, batches
from tests.training.harness import trainer

# fault: (kind, phase, part of the op's name, part of the source line)
EXPECTED = {
    "sqrt": ("nonfinite_gradient", "backward", "SqrtBackward0", ".sqrt()"),
    "log": ("nonfinite_loss", "forward", "log", ".log()"),
    "exp": ("nonfinite_loss", "forward", "exp", ".exp()"),
    "softmax": ("nonfinite_loss", "forward", "softmax", "the fully masked row"),
    "nan sample": ("nonfinite_loss", "batch", "", ""),
    "inf backward": ("nonfinite_gradient", "backward", "WrongBackwardBackward", "the wrong backward"),
    "large backward": ("spike", "backward", "WrongBackwardBackward", "the wrong backward"),
    "scaled batch": ("spike", "batch", "", ""),
}
# layout: (stages, replicas, micro-batches), and then where the bad sample meets layer c: (rank, micro-batch)
LAYOUTS = {"one process": (1, 1, 1, 0, 0), "replicas": (1, 2, 1, 1, 0), "pipeline": (2, 2, 2, 3, 1)}


def _survive(rank, layout, folder):
    stages, replicas, microbatches = LAYOUTS[layout][:3]
    incidents = {}
    for fault in EXPECTED:
        torch.manual_seed(rank)
        model, guard = Faulty(fault), gl.GradientGuard(on_spike="skip", dirpath=folder / fault)
        strategy = gl.GridStrategy(stages, microbatches, timeout=60) if replicas > 1 else "auto"
        torch.manual_seed(rank)
        fit = trainer(folder / fault, guard, strategy=strategy, use_distributed_sampler=False).fit
        fit(model, batches(fault, rank % replicas, replicas))
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        incidents[fault] = guard.incidents
    return incidents


@pytest.fixture(scope="module", params=LAYOUTS)
def survived(request, tmp_path_factory):
    ranks = on_ranks(math.prod(LAYOUTS[request.param][:2]), _survive, request.param, tmp_path_factory.mktemp("faults"))
    assert all(own == ranks[0] for own in ranks)
    return request.param, ranks[0]


@pytest.mark.parametrize("fault", EXPECTED)
@pytest.mark.slow
def test_a_planted_fault_is_survived_and_named(survived, fault):
    layout, incidents = survived
    (incident,), (kind, phase, op, source) = incidents[fault], EXPECTED[fault]
    _, replicas, _, rank, microbatch = LAYOUTS[layout]
    assert (incident.step, incident.kind) == (BAD_STEP, kind)
    assert incident.ranks == ([rank] if kind == "nonfinite_loss" and replicas > 1 else [])
    report = gl.replay(incident.path, Faulty(fault))
    origin = report.origin
    assert report.reproduced, report
    assert (origin.rank, origin.microbatch) == (rank % replicas if phase == "batch" else rank, microbatch), report
    assert (origin.phase, origin.module) == (phase, "" if phase == "batch" else "c"), report
    assert op in origin.op and source in linecache.getline(origin.file, origin.line) and source in str(report), report
    assert report.samples == [BAD_SAMPLE // replicas], report
    if fault == "large backward":
        assert "usual up to d." in str(report) and "norm at c." in str(report)


@pytest.mark.slow
def test_replay_repeats_every_stages_dropout(survived):
    from gradlight.guard.replay.trace import Trace
    from gradlight.guard.storage import Stored
    from gradlight.integrations.lightning.replay import TrainerStandIn

    layout, incidents = survived
    stored = Stored(incidents["large backward"][0].path)
    stand_in = functools.partial(TrainerStandIn, stored, Faulty("large backward"), None)
    replicas = [Trace(stored, stand_in, replica).run().grads for replica in range(LAYOUTS[layout][1])]
    norm = math.hypot(*(float(sum(grads[name] for grads in replicas).norm()) for name in replicas[0]))
    assert norm == pytest.approx(stored.summary["norm"], rel=1e-5)


@pytest.fixture
def incident(tmp_path):
    guard = gl.GradientGuard()
    trainer(tmp_path, guard, accumulate_grad_batches=2).fit(Faulty("sqrt"), batches("sqrt"))
    return guard.incidents[0].path


def test_the_module_and_the_random_state_are_left_alone(incident):
    model = Faulty("sqrt").eval()
    before, random = {name: p.clone() for name, p in model.named_parameters()}, torch.get_rng_state()
    assert gl.replay(incident, model).origin.batch == 1
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)
    assert torch.equal(random, torch.get_rng_state()) and not model.training


def test_a_step_that_does_not_reproduce_says_so(incident):
    report = gl.replay(incident, Faulty("none"))
    assert not report.reproduced and "did not reproduce" in str(report)


def test_foreign_and_damaged_incidents(incident):
    with pytest.raises(ValueError, match="another model.*norm.weight"):
        gl.replay(incident, Faulty("sqrt", norm=True))
    with pytest.raises(ValueError, match="not an incident's folder.*such as step_000003"):
        gl.replay(incident.parent, Faulty("sqrt"))
    rank = incident / "rank_0.pt"
    rank.write_bytes(rank.read_bytes()[:-100])
    with pytest.raises(ValueError, match="rank_0.pt is missing, cut off"):
        gl.replay(incident, Faulty("sqrt"))
    summary = torch.load(incident / "incident.pt", weights_only=True)
    for content, message in [(summary | {"version": 99}, "Upgrade"), ([1], "not an incident that gradlight wrote")]:
        torch.save(content, incident / "incident.pt")
        with pytest.raises(ValueError, match=message):
            gl.replay(incident, Faulty("sqrt"))


class Ring(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def training_step(self, batch, batch_idx):
        sent = self.linear(batch) / (self.global_rank != 1 or self.global_step != 2)  # only the peer's loss suffers
        return gl.ring_shift(sent).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def _ring(rank, folder):
    guard = gl.GradientGuard()
    trainer(folder, guard, strategy=gl.GridStrategy()).fit(Ring(), DataLoader(torch.ones(8, 2)))
    torch.distributed.barrier()
    return guard.incidents[0], gl.replay(guard.incidents[0].path, Ring()).origin


def test_a_nan_from_another_rank_is_traced_back_to_it(tmp_path):
    (incident, origin), _ = on_ranks(2, _ring, tmp_path)
    assert incident.ranks == [0] and (origin.rank, origin.phase, origin.op) == (1, "forward", "div")
    with pytest.raises(ValueError, match="Call replay on 2 ranks"):
        gl.replay(incident.path, Ring())


class Habits(Faulty):
    def training_step(self, batch, batch_idx):
        self.logger.experiment.add_scalar("seen", 1, self.global_step)
        self.kept = super().training_step(batch, batch_idx)
        return self.kept * self.trainer.max_epochs / self.trainer.estimated_stepping_batches


def test_a_module_that_keeps_activations_logs_by_hand_and_anneals(tmp_path):
    model, guard = Habits("sqrt"), gl.GradientGuard()
    trainer(tmp_path, guard).fit(model, batches("sqrt"))
    assert "SqrtBackward0" in gl.replay(guard.incidents[0].path, model).origin.op
