"""Taps under torch.compile: right values, no graph of their own, and no Python inside a CUDA graph."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import gradlight as gl
from gradlight.taps.selection import Taps

pytestmark = pytest.mark.slow
BLOCKS = 10  # more than the graphs that torch allows one function


class Block(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.linear, self.tap = nn.Linear(4, 4), gl.Tap(name)

    def forward(self, x):
        return x + self.tap(self.linear(x)).tanh()


@pytest.fixture
def model():
    torch.compiler.reset()
    torch.manual_seed(0)
    return nn.Sequential(*(Block(f"inside {i}") for i in range(BLOCKS))).double()


def backward(model):
    model(torch.ones(3, 4, dtype=torch.float64, requires_grad=True)).square().sum().backward()


def norms(model, taps):
    with gl.record(model, taps) as seen:
        backward(model)
    return {name: summary.norm for name, summary in seen.items()}


@pytest.mark.parametrize("taps", [["?"], ["0", "7"], ["*.linear"], ["inside *"]], ids=str)
@pytest.mark.parametrize("in_place", [True, False], ids=["in place", "wrapped"])
def test_blocks_that_are_compiled_one_by_one_share_one_graph(model, taps, in_place):
    expected, counter = norms(copy.deepcopy(model), taps), CompileCounterWithBackend("aot_eager")
    for i, block in enumerate(model):
        if in_place:
            block.compile(backend=counter, fullgraph=True)
        else:
            model[i] = torch.compile(block, backend=counter, fullgraph=True)
    assert norms(model, taps) == pytest.approx(expected) and len(expected) >= 2
    assert counter.frame_count == (BLOCKS if taps == ["*.linear"] and torch.__version__ < "2.9" else 1)


def test_a_block_that_has_run_compiled_can_be_tapped_and_is_left_as_it_was(model):
    expected = norms(model, ["0"])
    model[0].compile(backend="aot_eager")
    backward(model)
    before = dict(vars(model[0]))
    with gl.record(model, ["0"]) as outer:
        assert norms(model, ["0"]) == pytest.approx(expected)
    assert outer["0"].norm == pytest.approx(expected["0"]) and vars(model[0]) == before
    assert not model[0]._forward_hooks


def test_a_block_that_is_compiled_inside_a_compiled_model(model):
    expected = norms(model[:2], ["0"])
    model[0].compile(backend="aot_eager")
    assert norms(torch.compile(model[:2], backend="aot_eager", fullgraph=True), ["0"]) == pytest.approx(expected)


def test_a_tap_keeps_its_name_through_a_pickle_and_a_renaming(model):
    block = model[0]
    block.tap._number += 1  # as another process may have numbered it
    block = pickle.loads(pickle.dumps(block))
    block.compile(backend="aot_eager", fullgraph=True)
    assert list(norms(block, None)) == ["inside 0"]
    block.tap.name = "renamed"
    assert list(norms(block, None)) == ["renamed"]


@pytest.mark.parametrize(
    "options", [{"backend": "cudagraphs"}, pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.exhaustive)]
)
def test_under_cuda_graphs_only_sampled_steps_call_python(model, options, tmp_path, caplog):
    model = model[:1]
    expected, optimizer = norms(model, ["0.linear", "inside 0"]), torch.optim.SGD(model.parameters(), 0.0)
    compiled, calls = torch.compile(model, fullgraph=True, **options), []
    with gl.watch(compiled, optimizer, tmp_path, taps=list(expected), every_n_steps=3, diagnose=False) as run:
        for _ in range(6):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                backward(compiled)
            optimizer.step()
            optimizer.zero_grad()
            calls.append(sum(event.name == "gradlight::report" for event in profile.events()))
    if torch.__version__ < "2.8":
        assert not any(calls) and caplog.text.count("need torch 2.8 or later") == 1
        return
    assert calls[2:] == [2, 0, 0, 2]  # the first two steps compile
    assert {name: summary.norm for name, summary in run.latest.taps.items()} == pytest.approx(expected)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_tap_has_no_hook_between_samples_and_is_there_for_a_later_compile(model, tmp_path, monkeypatch, compiles):
    monkeypatch.setattr(Taps, "any_compiled", False)
    optimizer, forward, hooks = torch.optim.SGD(model.parameters(), 0), model, []
    with gl.watch(model, optimizer, tmp_path, taps=["3"], every_n_steps=4, diagnose=False):
        for step in range(8):
            if step == 5 and compiles:
                torch.compiler.reset()
                forward = torch.compile(model, backend="aot_eager")
            optimizer.zero_grad()
            backward(forward)
            hooks.append(len(model[3]._forward_hooks))
            optimizer.step()
    assert hooks == [1, 0, 0, 1, 0, compiles, compiles, 1]
    steps, values = gl.read(tmp_path)["tap_norm/3"]
    assert steps.tolist() == [0, 3, 7] and values == pytest.approx([values[0]] * 3)


def test_one_watch_after_another_never_uses_up_the_compilations(model, tmp_path):
    counter, optimizer = CompileCounterWithBackend("eager"), torch.optim.SGD((model := model[:1]).parameters(), 0)
    forward = torch.compile(lambda x: model(x), backend=counter, fullgraph=True)
    for _ in range(BLOCKS):
        with gl.watch(model, optimizer, tmp_path, taps=["0"], diagnose=False):
            for _ in range(2):
                backward(forward)
                optimizer.step()
    assert counter.frame_count == 1 or torch.__version__ < "2.9"
