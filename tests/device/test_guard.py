"""On a device that runs behind the host, the guard does what it does on a CPU, where it judges each step at once."""

import functools
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gradlight as gl
from gradlight.guard.device_skip import DeviceSkip
from tests.device import second
from tests.device.jobs import CPU, FUSED, Net, batches, on_second_device, train
from tests.guard import loops
from tests.guard.loops import source
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

KINDS = ["nonfinite_loss", "nonfinite_gradient", "nonfinite_buffer"]
MOMENTUM = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.5, weight_decay=0.1, fused=True)


def assert_same(one, other, exactly=False):
    torch.testing.assert_close(one.state, other.state, rtol=0 if exactly else 1e-3, atol=0 if exactly else 1e-4)


def waiting(run):
    return [step for step, waits in enumerate(run.waits) if waits]


def _healthy(device, folder, loop):
    for number, (optimizer, scale) in enumerate([(FUSED, None), (MOMENTUM, None), (FUSED, 64.0)]):
        given = batches(5, {2: KINDS[1]} if scale else {})  # under a scaler that is a routine overflow
        bare = train(loop, device, None, given, optimizer, scale=scale)
        run = train(loop, device, folder / str(number), given, optimizer, scale=scale)
        assert_same(run, bare, exactly=True)
        assert waiting(run) == [0] and not run.found and not hasattr(run.optimizer, "found_inf"), run.waits
    assert run.scaler.get_scale() == 32
    assert not second.log.strangers


@pytest.mark.parametrize("loop", ["plain", pytest.param("lightning", marks=pytest.mark.exhaustive)])
def test_a_healthy_run_is_unchanged_and_waits_only_at_its_first_step(tmp_path, loop):
    on_second_device(_healthy, tmp_path, loop)


def _bad_steps(device, folder, loop):
    faults = {2: KINDS[0], 5: KINDS[1], 8: KINDS[2], 9: KINDS[0], 12: KINDS[1]}
    truth = train(loop, CPU, folder / "cpu", batches(13, faults))
    run = train(loop, device, folder / "second", batches(13, faults))
    assert run.found == truth.found == [(step, kind, "skip") for step, kind in faults.items()]
    assert [each.message for each in run.incidents] == [each.message for each in truth.incidents]
    assert_same(run, truth)
    assert waiting(run) == [0, 3, 6, 9, 10]  # the step after a bad one
    for ours, theirs in zip(run.incidents, truth.incidents, strict=True):
        saved, expected = (torch.load(each.path / "weights_0.pt", weights_only=True) for each in (ours, theirs))
        tensors = [[t for t in torch.utils._pytree.tree_leaves(w) if torch.is_tensor(t)] for w in (saved, expected)]
        assert tensors[0]
        torch.testing.assert_close(*tensors, rtol=1e-3, atol=1e-4)
    second.log.threads.clear()
    origin = gl.replay(run.incidents[1].path, run.model, step=run.step).origin
    assert "SqrtBackward0" in origin.op and ".sqrt()" in source(origin) and len(second.log.threads) == 1


@pytest.mark.parametrize("loop", ["lightning", pytest.param("plain", marks=pytest.mark.exhaustive)])
def test_the_device_skips_bad_steps_and_they_are_recorded_and_replayed(tmp_path, loop):
    on_second_device(_bad_steps, tmp_path, loop)


def _scaled(device, folder):
    for scale in (64.0, 0.5):  # at the first, an overflow is routine
        given = batches(8, {2: KINDS[0], 4: KINDS[1], 6: KINDS[2]})
        truth, run = (train("plain", on, folder / f"{on.type}{scale}", given, scale=scale) for on in (CPU, device))
        assert run.found == truth.found and len(run.found) == 2 + (scale < 1)
        assert_same(run, truth)


@pytest.mark.exhaustive
def test_the_loss_scale_moves_as_it_does_when_the_host_skips(tmp_path):
    on_second_device(_scaled, tmp_path)


def _editing(at, edit):
    steps = itertools.count()
    return lambda net: edit(net.body[3].weight) if next(steps) == at else None


def _late_news(device, folder):
    spoil = _editing(2, lambda weight: weight.grad.data.fill_(math.nan))
    run = train("plain", device, folder / "hook", batches(4), edit=spoil)
    assert run.found == [(2, "nonfinite_gradient", "skip")] and run.incidents[0].layers == ["net.body.3.weight"]
    assert run.state[1][0]["step"] == 3

    run = train("plain", device, folder / "weights", batches(8), edit=_editing(2, lambda w: w.data.fill_(math.nan)))
    assert run.found == [(3, "nonfinite_weights", "stop")] and "update at step 2" in run.stop_reason
    assert run.state[1][0]["step"] == 3

    given = batches(8, dict.fromkeys(range(2, 8), KINDS[0]))
    run = train("plain", device, folder / "many", given, guard={"max_skips": 2})
    assert [action for _, _, action in run.found] == ["skip", "stop"] and "up to step 3" in run.stop_reason

    with pytest.raises(ZeroDivisionError):
        train("plain", device, folder / "raised", batches(4, {2: KINDS[0]}), edit=_editing(3, lambda _: 1 / 0))
    assert (folder / "raised/incidents/step_000002_nonfinite_loss/weights_0.pt").exists()

    for wait in (False, True):
        run = train("plain", device, folder / f"spike{wait}", batches(9, {7: "spike"}), guard={"wait": wait})
        with mock.patch.object(torch.second, "is_available", return_value=False):  # on a machine with only a CPU
            report = gl.replay(run.incidents[0].path, run.model, step=run.step)
        assert run.found == [(7, "spike", "report")] and report.reproduced and ("just after" in report.text) != wait


@pytest.mark.exhaustive
def test_what_the_host_learns_a_step_late_is_still_acted_on(tmp_path):
    on_second_device(_late_news, tmp_path)


def _must_wait(device, folder):
    stateful = Net()
    stateful.state = gl.State(count=0)
    cases = [
        {"optimizer": functools.partial(FUSED, fused=False)},
        {"guard": {"wait": True}},
        {"guard": {"on_spike": "skip"}},
        {"net": stateful},
    ]
    for number, case in enumerate(cases):
        run = train("plain", device, folder / str(number), batches(4, {2: KINDS[1]}), **case)
        assert waiting(run) == [0, 1, 2] and len(run.waits[1]) == 1, run.waits
        assert run.found == [(2, KINDS[1], "skip")] and run.state[1][0]["step"] == 3

    run = train("plain", device, folder / "report", batches(4, {3: KINDS[1]}), guard={"on_nonfinite": "report"})
    assert not waiting(run) and run.found == [(3, KINDS[1], "report")], run.waits

    def thawing(parameters):
        first, *others = parameters
        first.requires_grad_(False)
        return MOMENTUM([{"params": [first]}, {"params": others}])

    def thawed_before_a_bad_step(on):
        net, given = Net(), batches(5, {2: KINDS[1]})
        thaw = _editing(1, lambda _: net.requires_grad_())
        return train("plain", on, folder / on.type, given, thawing, net=net, edit=thaw)

    assert_same(run := thawed_before_a_bad_step(device), thawed_before_a_bad_step(CPU))
    assert 2 in waiting(run)


@pytest.mark.exhaustive
def test_where_the_device_cannot_skip_the_host_waits_once_a_step(tmp_path):
    on_second_device(_must_wait, tmp_path)


def _on_two_ranks(device, folder):
    rank = dist.get_rank()
    given = batches(9, [{5: KINDS[2]}, {2: KINDS[2], 7: KINDS[0]}][rank], seed=rank)
    truth, run = (train("plain", on, folder / on.type, given) for on in (CPU, device))
    assert_same(run, truth)
    assert waiting(run) == [0, 3, 6], run.waits
    return [(each.step, each.kind, each.ranks) for each in run.incidents]


@pytest.mark.exhaustive
def test_one_ranks_fault_makes_every_device_skip(tmp_path):
    expected = [(2, KINDS[2], [1]), (5, KINDS[2], [0]), (7, KINDS[0], [1])]
    assert on_second_device(_on_two_ranks, tmp_path, ranks=2) == [expected] * 2


def _under_ddp(rank, folder):
    """The CPU has fused optimizers too, and real DDP runs there."""
    given, runs = loops.data(12, bad=[[], [4]][rank], seed=rank), []
    for kinds in (set(), {"cpu"}):
        spy = mock.patch.object(DeviceSkip, "_skip_if", autospec=True, side_effect=DeviceSkip._skip_if)
        with mock.patch("gradlight.guard.guard.ASYNCHRONOUS", kinds), spy as skip:
            net = loops.mlp(torch.nn.BatchNorm1d(8))
            run = loops.train(
                "lightning", folder / str(len(kinds)), net, given, optimizer=FUSED, accumulate=2, clip=0.1
            )
        runs.append((run.found, net.state_dict(), skip.call_count))
    (found, weights, _), (found_late, same_weights, left_to_the_device) = runs
    torch.testing.assert_close(same_weights, weights, rtol=0, atol=0)
    return found, found_late, left_to_the_device


def test_under_ddp_with_accumulation_and_clipping_either_way_of_skipping_gives_the_same_weights(tmp_path):
    assert on_ranks(2, _under_ddp, tmp_path) == [([(2, KINDS[0])], [(2, KINDS[0])], 4)] * 2
