"""A divergence is named soon, with its first cause. A loss that rises for a good reason is not."""

import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradlight as gl
from gradlight.course.comparison import Comparison, features_of
from gradlight.course.course import Course
from gradlight.course.vitals import Match, Vitals, merged
from gradlight.monitor.trouble import Trouble, _Inside
from gradlight.stats.transfer import HostCopy
from tests.course.runs import ONSET, STEPS, Run, batch, rate
from tests.ranks import on_ranks

LOOPS = ["plain", "lightning", pytest.param("huggingface", marks=pytest.mark.slow)]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("event", "cause"), [("inputs", "inputs"), ("labels", "targets"), ("leap", "rate")])
def test_the_first_finding_comes_at_once_with_the_step_and_the_cause(tmp_path, loop, event, cause):
    run = getattr(Run(event, tmp_path), loop)()
    told_at, first = run.told[0]
    assert (first.kind, first.evidence["cause"]) == ("divergence", cause) and ONSET < told_at <= ONSET + 10
    (finding,) = gl.findings(tmp_path)
    assert finding.steps[0] == ONSET + (loop == "huggingface") + (event == "leap") and len(run.told) == 1
    assert ("learning rate" in finding.remedy) == (cause == "rate")


def test_a_ramp_is_cited_at_the_step_and_the_rate_that_did_the_harm(tmp_path):
    Run("ramp", tmp_path).plain(range(160))
    (finding,) = gl.findings(tmp_path)
    (change,), step = finding.evidence["timeline"], finding.evidence["step"]
    assert finding.evidence["lr"] == pytest.approx(0.01 * 1.1 ** (step - 60)) and finding.evidence["lr"] > 0.05
    assert (change["cause"], change["before"]) == ("rate", 0.01) and 60 < change["step"] < 66 < step
    assert "torch.optim.Adam" in finding.code


def test_it_links_the_incidents_of_its_stretch_and_stays_when_the_loss_is_back(tmp_path):
    run = Run("inputs", tmp_path, {"on_spike": "skip", "max_skips": 50}).plain()
    (finding,) = gl.findings(tmp_path)
    assert finding.steps == [ONSET, ONSET + 30] and str(run.watcher.incidents[0].path) in finding.message
    assert [each["step"] for each in finding.evidence["incidents"]] == list(range(ONSET, ONSET + 10))


@pytest.mark.parametrize("event", ["labels in eights", "labels of two classes", "labels under a focal loss"])
def test_bad_labels_are_named_in_small_batches_and_under_other_losses(tmp_path, event):
    ((told_at, finding),) = Run(event, tmp_path).plain().told
    assert (finding.evidence["cause"], finding.evidence["step"]) == ("targets", ONSET) and told_at <= ONSET + 10


def test_a_cause_that_comes_back_later_is_news_again(tmp_path):
    run = Run("labels twice", tmp_path, {"on_divergence": "recover"}).plain(range(320))
    assert [finding.evidence["step"] for _, finding in run.told] == [ONSET, 300]


def test_the_rate_of_any_group_is_followed(tmp_path):
    run = Run("steady", tmp_path)
    run.optimizer = torch.optim.Adam([{"params": part.parameters()} for part in (run.model[0], run.model[1:])], 0.01)
    run.schedule = torch.optim.lr_scheduler.LambdaLR(run.optimizer, [lambda _: 1, lambda step: rate("ramp", step)])
    assert run.plain(range(160)).told[0][1].evidence["cause"] == "rate"


@pytest.mark.parametrize(
    "habit",
    [
        "steady",
        "curriculum",
        "new classes",
        "new labelling",
        "new centres",
        "new teacher",
        "warm restart",
        "curriculum in a warm-up",
        "new term in a warm-up",
    ],
)
@pytest.mark.slow
def test_a_healthy_run_has_no_finding_and_the_same_weights_under_recover(tmp_path, habit):
    run = Run(habit, tmp_path, {"on_divergence": "recover"}).plain()
    assert run.told == [] and gl.findings(tmp_path) == []
    torch.testing.assert_close(run.model.state_dict(), Run(habit).plain().model.state_dict(), rtol=0, atol=0)


def _on_a_rank(rank, folder, loop):
    run = getattr(Run("rank", folder), loop)()
    return [(step, finding.evidence["timeline"][0], finding.remedy) for step, finding in run.told]


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["plain", "lightning"])
def test_one_bad_rank_is_named_and_only_rank_0_is_told(tmp_path, loop):
    [(step, change, remedy)], others = on_ranks(2, _on_a_rank, tmp_path, loop)
    assert (change["cause"], change["where"], change["step"], others) == ("rank", "1", ONSET, [])
    assert step < ONSET + 30 and "rank 1" in remedy  # however busy the machine, before the next stretch of 50 losses


def test_a_resume_that_lost_the_optimizers_state_is_judged_by_the_course_from_before(tmp_path):
    for name, keeps in (("kept", True), ("lost", False)):
        run = Run("steady", tmp_path / name)
        run.optimizer = torch.optim.RMSprop(run.model.parameters(), 0.02)
        run.schedule = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: min((step + 1) / 10, 1))
        run.plain(range(60))
        if not keeps:
            run.optimizer.state.clear()
        run.plain(range(60, 90))
    assert gl.findings(tmp_path / "kept") == []
    finding = gl.findings(tmp_path / "lost")[0]
    assert finding.evidence["timeline"][0]["step"] == 60 and "optimizer's state_dict" in finding.remedy


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.sharpness = nn.Linear(2, 24), nn.Linear(48, 6), 1.0

    def forward(self, x):
        q, k, v = self.embed(x.view(-1, 1, 6, 2)).chunk(3, -1)
        return self.head(functional.scaled_dot_product_attention(q * self.sharpness, k.flip(-1), v).flatten(1))


def _sharpened(rank, folder):
    run = Run("steady", folder)
    run.model = Attending()
    run.optimizer = torch.optim.SGD(run.model.parameters(), 0.1, momentum=0.9)
    run.schedule = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: 1)
    run.model.register_forward_pre_hook(lambda own, _: setattr(own, "sharpness", 1.3 ** max(run.step - 130, 0)))
    return [finding.evidence.get("cause") for _, finding in run.plain(range(180)).told]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_trouble_starts_check_ups_which_see_the_attentions_logits_grow(tmp_path, ranks):
    told = on_ranks(2, _sharpened, tmp_path)[0] if ranks > 1 else _sharpened(0, tmp_path)
    assert "attention" in told


def test_a_layer_whose_update_grows_is_named_although_a_check_up_has_seen_it_begin():
    def inside(step, a, b, c):
        return _Inside(step, {}, {"a": a, "b": b, "c": c})

    trouble = Trouble(None)
    trouble._before.extend([*(inside(step, 1e-3, 1e-3, 1e-3) for step in range(3)), inside(3, 1e-5, 0.2, 1e-3)])
    assert trouble._grown_update(inside(9, 0.06, 2.0, 0.002), None) == ("update", 9, 1e-3, 2.0, "b")


def followed(losses, **columns):
    """The confirmed departures of a loss that first learns for 200 updates."""
    noise, course, found = np.random.default_rng(0).uniform(0.9, 1.1, 200 + len(losses)), Course(), {}
    for step, loss in enumerate(noise * [*(0.1 + 2 * 0.95 ** np.arange(200)), *losses]):
        restored = Course()
        restored.load(course.state())  # at every step, so that all of its state must be there
        course, own = restored, {name: column(step - 200) for name, column in columns.items()}
        if (departure := course.add(Vitals(step, float(loss), **{"rate": 0.1} | own))) and departure.confirmed:
            found[departure.step - 200] = departure.cause and departure.cause.cause
    return found


def test_what_the_numbers_alone_decide():
    rising = [0.2 * 1.5**step for step in range(25)]
    assert followed([2] * 5 + [0.1] * 50, inputs=lambda step: 100 if 0 <= step < 5 else 1) == {}
    assert followed([2] * 6 + [0.1] * 50, inputs=lambda step: 100 if 0 <= step < 6 else 1) == {0: "inputs"}
    assert followed(rising[:14], scale=lambda step: 2.0 ** min(16, 8 - step)) == {1: "scale"}
    assert followed(rising) == {1: None}
    assert followed([math.nan] * 20, rate=lambda step: 1 + step / 300) == {}  # bad batches in a warm-up
    assert followed([0.1, math.nan], rate=lambda step: 9 if step >= 0 else 0.1) == {1: "rate"}
    assert followed([0.1 * 1.01**step for step in range(600)]) == {}  # as when Q-learning's targets grow


@pytest.mark.parametrize(("others_inputs", "cause"), [(1, "rank"), (100, "inputs")])
def test_a_rank_is_blamed_only_if_the_others_inputs_are_as_usual(others_inputs, cause):
    course = Course()
    for step in range(200):
        course.add(Vitals(step, 0.1 + 2 * 0.9**step, inputs=1))
    ranks = {0: Vitals(200, 0.0, inputs=others_inputs), 1: Vitals(200, 30.0, inputs=100)}
    assert course.bad_data(merged(ranks))[0].cause == cause


def test_the_inputs_with_which_a_run_began_are_never_odd():
    fading = followed([0.1] * 400 + [2] * 10, inputs=lambda step: 0.99**step if 0 <= step < 400 else 1)
    assert fading == {}


def test_a_binary_classifier_that_explodes_has_lost_its_skill():
    right, half = (np.arange(64) % 2 * is_right for is_right in (1, 0))
    answers = (np.array([np.ones(64), each, right, np.ones(64)]) for each in (right, half))
    good, bad = (Match.of_classes(each, each[:2], each[:0]) for each in answers)
    assert followed([0.2 * 1.5**step for step in range(25)], match=lambda step: bad if step > 0 else good) == {1: None}


def test_ranks_are_merged_into_their_mean_their_worst_and_a_typical_other():
    ranks = {rank: Vitals(0, loss, 0.1 + rank, inputs=rank) for rank, loss in enumerate([-math.inf, 1.0, 9.0, 2.0])}
    assert merged(ranks)[:4] == (0, 4, 0.1, 2) and merged(ranks)[-5:-1] == (2, 9, 1, 1)


@pytest.mark.parametrize("shape", [(40,), (5, 8)])
def test_a_losss_outputs_and_targets_are_read_from_its_graph(shape):
    logits, targets = torch.randn(shape[0], 4, *shape[1:], requires_grad=True), torch.randint(4, shape)
    targets[0] = -100
    (comparison := Comparison.behind(functional.cross_entropy(logits, targets, label_smoothing=0.1) / 2)).table()
    match, counted = comparison.match(HostCopy([])), targets >= 0
    confidence, predicted = (each[counted].double() for each in logits.detach().softmax(1).max(1))
    own = logits.detach().double().movedim(1, -1)[counted]
    own = own - own.mean(1, keepdim=True) - own.mean(0) + own.mean()
    pairs = [(a, b) for a in range(len(own)) for b in range(a)]
    likeness = np.array([float(own[a] @ own[b] / own.square().sum(1).mean()) for a, b in pairs])
    same = np.array([targets[counted][a] == targets[counted][b] for a, b in pairs])
    accuracy = (predicted == targets[counted]).double().mean()
    luck = np.mean([a == b for a in predicted for b in targets[counted]])
    expected = counted.sum(), (accuracy - luck) / (1 - luck), confidence.mean()
    assert match[:3] == pytest.approx(tuple(map(float, expected)))
    assert match.regularity == pytest.approx(likeness[same].mean() - likeness.mean(), abs=1e-5)


def test_the_features_of_an_image_cover_it_in_any_layout():
    images = torch.arange(64.0).expand(2, 3, 64, 64)  # each value is its column
    features = features_of(images.contiguous(memory_format=torch.channels_last))
    assert features.shape == (2, 64) and len(features.unique()) > 32 and features.equal(features_of(images))


def test_harder_data_after_bad_labels_ends_the_stretch():
    course, usual = Course(), Match(64, 0.9, 0.9, 0.9, 0.9, 0, 0.9, 0.03)
    for step in range(200):
        course.add(Vitals(step, 0.1 + 2 * 0.9**step, match=usual))
    shuffled = usual._replace(skill=0, regularity=0)
    assert course.add(Vitals(200, 9, match=shuffled), trained=False).cause.cause == "targets"
    assert course.bad_data(Vitals(201, 1.2, match=shuffled))
    assert not course.bad_data(Vitals(201, 1.2, match=usual._replace(skill=0.4)))


def test_a_small_view_does_not_keep_its_base_alive():
    base = torch.randn(8, 1000, requires_grad=True) * 2
    comparison = Comparison.behind(functional.mse_loss(base[:, 0], torch.zeros(8)))
    storage = weakref.ref(base.untyped_storage())
    del base
    assert storage() is None and comparison.table().shape == (2, 8)


def test_a_regression_between_the_classifications_does_no_harm():
    course, classes, values = Course(), Match(64, 0.9, 0.9, 0.9, 0.9, 0), Match(64, 0.9, size=1)
    for step in range(200):
        course.add(Vitals(step, 0.1 + 2 * 0.9**step, match=values if step % 20 else classes))
    (change,) = course.bad_data(Vitals(200, 5, match=Match(64, 0.1, 0.9, 0.9, 0, 0)))
    assert change.cause == "targets"


def test_a_checkpointed_loss_is_not_run_again(tmp_path):
    calls, run = [], Run("steady", tmp_path)

    def loss(x, y):
        calls.append(1)
        return functional.cross_entropy(run.model(x), y)

    with gl.watch(run.model, run.optimizer, tmp_path, guard={"on_divergence": "recover"}):
        checkpoint(loss, *batch("steady", STEPS).values(), use_reentrant=False).backward()
        run.optimizer.step()
    assert len(calls) == 2
