import copy
import dataclasses
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlight as gl
from tests.reference import assert_summarizes


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_tap_reports_only_the_gradient_through_its_result():
    x = torch.randn(5, requires_grad=True)
    with gl.record() as seen:
        (3 * gl.tap(x, "x") + 10 * x).sum().backward()
    assert_summarizes(seen["x"], torch.full((5,), 3.0))
    assert x.grad.tolist() == [13] * 5


def test_a_taps_result_can_be_changed_in_place():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    hidden = x * 1
    with gl.record() as seen:
        (gl.tap(hidden, "x").relu_() + hidden**2).sum().backward()
    assert_summarizes(seen["x"], torch.tensor([0.0, 1.0]))
    assert x.grad.tolist() == [-2, 5]


def test_taps_are_transparent_to_higher_orders_and_transforms():
    def function(x):
        return gl.tap(x**2, "x").sin().sum()

    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    with gl.record():
        assert torch.autograd.gradgradcheck(function, x)
        torch.testing.assert_close(torch.func.hessian(function)(x), torch.func.hessian(lambda x: (x**2).sin().sum())(x))


def test_calls_are_laid_end_to_end_and_shown_as_they_pass(capsys):
    tap, x = gl.Tap("x\x1b[2J"), torch.ones(2, requires_grad=True)
    loss = tap(x).sum() + 5 * tap(x[:1]).sum()
    with gl.record(show=True, histogram=True) as seen:
        loss.backward()
    assert_summarizes(seen["x\x1b[2J"], torch.tensor([1.0, 1.0, 5.0]))
    assert seen["x\x1b[2J"].histogram.counts.sum() == 3
    assert [line.split(" mean")[0] for line in capsys.readouterr().out.splitlines()] == [
        r"x\x1b[2J: norm=5",
        r"x\x1b[2J: norm=1.414",
    ]


def test_none_means_explicit_taps_and_a_list_means_exactly_its_matches():
    model = nn.Sequential(nn.Linear(2, 2), gl.Tap("middle"), nn.Linear(2, 2), gl.Tap("end"))
    for taps, expected in [
        (None, ["end", "middle"]),
        ([], []),
        (["0", "end"], ["end", "0"]),
        ("type:Tap", ["end", "middle"]),
    ]:
        with gl.record(model, taps) as seen:
            model(torch.ones(2)).sum().backward()
        assert list(seen) == expected
    assert not any(module._forward_hooks for module in model.modules())


def test_a_pattern_that_matches_nothing_offers_the_nearest_names():
    model = nn.ModuleDict({"encoder": nn.Linear(2, 2)})
    with pytest.raises(ValueError, match="'encodr' matches nothing.*'encoder'"), gl.record(model, ["encodr"]):
        pass
    with gl.record(model, ["optional:encodr"]) as seen:
        pass
    with pytest.raises(KeyError, match="no gradient passed tap 'encoder'"):
        seen["encoder"]


def test_an_explicit_tap_with_a_tapped_modules_name_is_kept_apart(caplog):
    model = nn.ModuleDict({"head": nn.Linear(2, 2)})
    with gl.record(model, "*") as seen:
        gl.tap(3 * model["head"](torch.ones(2)), "head").sum().backward()
    assert (seen["head"].mean, seen["head:tap"].mean) == (3, 1)
    assert "renamed" in caplog.text


@pytest.mark.parametrize("shape", [(4, 3), (2, 4, 3)])
def test_an_in_place_op_after_a_tapped_module(shape):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 1)), torch.randn(shape)
    before = model[0](x)
    (expected,) = torch.autograd.grad(model[2](before.relu()).sum(), before)
    with gl.record(model, "0") as seen:
        model(x).sum().backward()
    assert_summarizes(seen["0"], expected)


@pytest.mark.parametrize("view", [torch.flatten, lambda x: (x * 2)[:, :1], lambda x: (x * 2)[:1].expand(4, 3)])
def test_a_view_as_output_has_its_own_gradient_and_not_its_bases(view):
    model, x = nn.Sequential(Apply(view)), torch.randn(4, 3, requires_grad=True) * 1
    with gl.record(model, "0") as seen:
        output = model(x)
        weights = torch.randn(output.shape)
        ((output * weights).sum() + x.sum()).backward()
    assert_summarizes(seen["0"], weights)


def test_a_borrowed_view_changed_in_place_says_once_that_it_could_not_fire(caplog):
    model, x = nn.Sequential(nn.Flatten(0)), torch.randn(2, 2, requires_grad=True)
    with gl.record(model, "0") as seen:
        for _ in range(2):
            output = model(x * 1)
            (output.sum() + output.relu_().sum()).backward()  # the hook would see the first term only
    assert not seen and caplog.text.count("could not fire") == 1


def test_a_view_that_was_changed_through_an_alias_inside_the_module():
    def function(x):
        base = x * 1
        view = base[:2]
        base.mul_(2)
        return view

    model = nn.Sequential(Apply(function))
    with gl.record(model, "0") as seen:
        model(torch.ones(3, requires_grad=True)).sum().backward()
    assert_summarizes(seen["0"], torch.ones(2))


def test_a_tap_keeps_no_activation_alive():
    model = nn.Sequential(Apply(lambda x: (x * 2)[:1]))
    with gl.record(model, "0"):
        output = model(torch.ones(3, requires_grad=True))
        memory, loss = weakref.ref(output.untyped_storage()), output.sum()
        del output
        assert memory() is None and loss.requires_grad


@dataclasses.dataclass
class Output:
    parts: dict
    label: str = "text"


def test_nested_outputs_are_laid_end_to_end_each_tensor_once():
    def function(x):
        twice = x * 2
        return Output({"a": (twice, None, twice), "b": [x[:1] * 3, x.detach(), x * 9]})

    model = nn.Sequential(Apply(function))
    with gl.record(model, "0") as seen:
        parts = model(torch.ones(2, requires_grad=True)).parts
        (parts["a"][0].sum() + 4 * parts["b"][0].sum()).backward()
    assert_summarizes(seen["0"], torch.tensor([1.0, 1.0, 4.0]))


def test_a_module_that_returns_a_leaf_counts_each_backward_once_and_leaves_no_hook():
    leaf = torch.ones(2, requires_grad=True)
    model = nn.Sequential(Apply(lambda _: leaf))
    with gl.record(model, "0") as seen:
        for _ in range(2):
            model(None).sum().backward()
    assert seen["0"].count == 4 and not leaf._backward_hooks


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_reports_each_gradient_once(reentrant):
    model = nn.Sequential(nn.Linear(3, 3), gl.Tap("t"), nn.Tanh(), nn.Linear(3, 3))
    x = torch.randn(2, 4, 3, requires_grad=True)
    with gl.record(model, "*") as plain:
        model(x).square().sum().backward()
    with gl.record(model, "*") as checkpointed:
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    assert len(plain) == 4 and dict(checkpointed) == dict(plain)


def test_copies_of_a_watched_model_report_nothing():
    model = nn.Sequential(nn.Linear(2, 2))
    with gl.record(model, "0") as seen:
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin(torch.ones(2)).sum().backward()
        assert not seen
        model(torch.ones(2)).sum().backward()
    assert seen["0"].count == 2


def test_taps_compile_into_one_graph():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), gl.Tap("t"), nn.Linear(3, 2))
    x = torch.randn(2, 4, 3)
    with gl.record(model, ["0", "t", "3"]) as eager:
        model(x).square().sum().backward()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with gl.record(compiled, ["0", "t", "3"]) as seen:
        compiled(x).square().sum().backward()
    assert dict(seen) == dict(eager)
