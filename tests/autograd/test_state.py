import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import gradlight as gl


class Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.state, output = state, x * 2
        state.output = output
        state.nested = {"list": [output], "pair": (output, 1)}
        state.recent[:] = [output]
        state.by_name.setdefault("all", []).clear()
        state.by_name["all"].append(output)
        return output

    @staticmethod
    def backward(ctx, grad):
        ctx.state.backwards += 1
        return grad * ctx.state.gain, None


def fresh():
    return gl.State(gain=1.0, backwards=0, recent=[], by_name={})


def test_a_change_between_forward_and_backward_is_seen_everywhere():
    state, x = fresh(), torch.ones(2, requires_grad=True)
    y = Keep.apply(x, state)
    state.gain = 7.0
    y.sum().backward()
    assert (x.grad.tolist(), state.backwards, state.output.tolist()) == ([7, 7], 1, [2, 2])


def test_no_graph_is_kept_alive_over_ten_thousand_steps():
    state, x, nodes = fresh(), torch.ones(100, requires_grad=True), weakref.WeakSet()
    gc.disable()
    try:
        for _ in range(10_000):
            nodes.add(Keep.apply(x.exp(), state).grad_fn)
            assert not nodes
    finally:
        gc.enable()


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = gl.State(range=torch.ones(2), count=torch.tensor(3), history=[torch.zeros(1), {"a": 1.5}])


def test_it_follows_to_and_round_trips_with_weights_only(caplog):
    model = Holder().double()
    model.state.late, model.state.number, model.state.odd = torch.ones(1), np.float32(2), object()
    assert [t.dtype for t in (model.state.range, model.state.history[0], model.state.count)] == [
        torch.float64,
        torch.float64,
        torch.int64,
    ]
    file = io.BytesIO()
    torch.save([model.state_dict(), model.state_dict()], file)
    assert caplog.text.count("State.odd is not saved") == 1
    file.seek(0)
    loaded = Holder().to("meta")
    loaded.load_state_dict(torch.load(file, weights_only=True)[0])
    assert loaded.state.late.is_meta and loaded.state.number == 2 and loaded.state.history[1] == {"a": 1.5}


def test_copies_are_independent_and_still_detach():
    model = Holder()
    loaded = Holder()
    loaded.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        twin.state.range += 1
        twin.state.history.append(torch.ones(1, requires_grad=True))
        assert not twin.state.history[-1].requires_grad
    assert model.state.range.tolist() == [1, 1] and len(model.state.history) == 2


def test_bad_names_and_formats():
    with pytest.raises(AttributeError, match="cannot hold 'float'"):
        gl.State(float=1)
    with pytest.raises(AttributeError, match=r"no 'gian'.*\['gain'\]"):
        _ = gl.State(gain=1).gian
    with pytest.raises(ValueError, match="Upgrade"):
        gl.State().load_state_dict({"_extra_state": {"version": 99, "values": {}}})


def test_an_update_in_place_does_not_chain_graphs():
    state, weight = gl.State(mean=torch.zeros(2)), torch.ones(2, requires_grad=True)
    for _ in range(50):
        last = state.mean.lerp_(weight * weight, 0.5)
    assert len(gl.backward_graph(last).nodes) == 3 and copy.deepcopy(state).mean.tolist() == [1, 1]
