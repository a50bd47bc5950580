"""Which GPU a rank uses, and when it makes a communicator. torch's answers about its GPUs are made up here."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gradlight as gl
from gradlight.comm import channel, grid, wire
from tests.ranks import on_ranks
from tests.training.harness import trainer, weights
from tests.training.helpers import Any, ones


@pytest.mark.parametrize(
    ("bound", "current", "count", "in_use", "local_rank", "expected"),
    [
        pytest.param(3, 0, 4, [0], "1", 3, id="device_id was given"),
        pytest.param(None, 2, 4, [0, 1], "1", 2, id="set_device was called"),
        pytest.param(None, 0, 4, [3], "1", 3, id="only the model was moved"),
        pytest.param(None, 0, 4, [0, 1], "1", 1, id="a checkpoint was loaded onto GPU 0"),
        pytest.param(None, 0, 4, [0], "1", 0, id="the ranks share GPU 0"),
        pytest.param(None, 0, 4, [], "1", 1, id="nothing is on a GPU yet"),
        pytest.param(None, 0, 4, [], None, 2, id="no launcher"),
        pytest.param(None, 0, 1, [], "1", 0, id="each rank sees one GPU"),
    ],
)
def test_a_ranks_device_does_not_depend_on_set_device(monkeypatch, bound, current, count, in_use, local_rank, expected):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "memory_reserved", in_use.count)
    monkeypatch.setattr(dist, "get_rank", lambda: 6)
    monkeypatch.setenv("LOCAL_RANK", local_rank) if local_rank else monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert channel.own_device(bound and torch.device("cuda", bound)) == torch.device("cuda", expected)


@contextlib.contextmanager
def as_on_nccl():
    """The grid takes the default group for NCCL's, and every tensor says that it comes from a GPU."""

    def spec_of(*arguments, real=wire._spec_of):
        return real(*arguments)._replace(device_type="cuda")

    with (
        mock.patch.object(wire, "_spec_of", spec_of),
        mock.patch.object(channel, "own_device", return_value=channel.HOST),
        mock.patch.object(grid, "uses_nccl", return_value=True),
        mock.patch.object(grid, "ASK_EVERY", 4),
    ):
        yield


def _steps(rank, stages, first_send):
    """The steps after which the group changed, and what was received. Only ranks 0 and 1 ever send."""
    with as_on_nccl():
        layout, changes, received = grid.Grid(stages, 60), [], []
        for step in range(12):  # the first two are validation's
            group = layout.ops_group
            with gl.cross_rank(group, 60):
                if step >= first_send and rank < 2:
                    received += gl.exchange([(torch.tensor(step), 1 - rank)], [1 - rank])
            layout.after_step(training=step >= 2)
            if layout.ops_group is not group:
                changes.append(step)
    return changes, [int(value) for value in received]


def _cases(rank):
    return [_steps(rank, *case) for case in [(1, 99), (2, 99), (1, 0), (1, 1), (2, 3)]]


@pytest.mark.slow
def test_a_grid_makes_a_communicator_for_a_modules_sends_only_once_there_are_some():
    for rank, outcomes in enumerate(on_ranks(4, _cases)):
        assert [changes for changes, _ in outcomes] == [[], [], [0], [2], [6]]
        assert outcomes[-1][1] == (list(range(3, 12)) if rank < 2 else [])


def _fit(rank):
    results = []
    for setting in (contextlib.nullcontext, as_on_nccl):
        torch.manual_seed(0)
        model = Any(lambda m, x: (gl.ring_shift(m.a(x + rank)) * m.a(x)).sum(), a=torch.nn.Linear(2, 2))
        strategy = gl.GridStrategy(timeout=60)
        with setting():
            trainer(None, strategy=strategy).fit(model, ones(6))
        results.append(weights(model))
    return *results, strategy._grid._may_need_nccl


@pytest.mark.slow
def test_training_is_the_same_when_the_group_changes_between_a_forward_and_its_backward():
    for plain, changed, still_on_gloo in on_ranks(2, _fit):
        torch.testing.assert_close(changed, plain, rtol=0, atol=0)
        assert not still_on_gloo
