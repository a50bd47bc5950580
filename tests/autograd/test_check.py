import pytest
import torch
from torch import nn

import gradlight as gl


def product(backward):
    """a * a * b, with the given backward."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * a * b

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Product


def right(grad, a, b):
    return 2 * grad * a * b, grad * a * a


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1e-4, 1.0, 1e3])
def test_a_right_backward_passes_at_any_dtype_and_size(dtype, size):
    a, b = (torch.randn(2, 3, 4) * size).to(dtype)
    report = gl.check_gradients(product(right), a, b, second_order=True)
    assert report.ok and str(report) == "OK: the gradients are right for input 0, input 1."


@pytest.mark.parametrize("reference", [None, lambda a, b: a * a * b])
@pytest.mark.parametrize(
    ("backward", "name", "cause"),
    [
        (lambda g, a, b: (2 * g * a * b, -g * a * a), "input 1", "wrong sign"),
        (lambda g, a, b: (g * a * b, g * a * a), "input 0", "constant factor: backward gives 0.5 times"),
        (lambda g, a, b: (2 * g * a * b, None), "input 1", "missing gradient"),
        (lambda g, a, b: right(g, a, b)[::-1], "input 0", "wrong order"),
        (lambda g, a, b: (2 * a * b, g * a * a), "input 0", "ignores its incoming gradient"),
        (lambda g, a, b: (2 * g * b * b, g * a * a), "input 0", "wrong formula"),
        (lambda g, a, b: (g / 0, g * a * a), "input 0", "NaN or Inf"),
        (lambda g, a, b: g, "backward", "incorrect number of gradients"),
    ],
)
def test_a_wrong_backward_gets_its_cause(backward, name, cause, reference):
    a, b = torch.randn(2, 3, 4) * 1e-3  # small enough that an absolute tolerance would pass anything
    report = gl.check_gradients(product(backward), a, b, reference=reference)
    assert not report and report.failures[0].input == name and cause in report.failures[0].cause


def test_the_report_says_where_and_by_how_much():
    spoil = torch.zeros(3, 4).index_put((torch.tensor(2), torch.tensor(1)), torch.tensor(0.25))
    report = gl.check_gradients(product(lambda g, a, b: (2 * g * a * b + spoil, g * a * a)), *torch.randn(2, 3, 4))
    assert "input 0: 1 of 12 elements are wrong. The worst is at [2, 1]" in str(report) and "off by 0.25" in str(report)


def test_kinks_and_flat_functions():
    assert "kink" in str(gl.check_gradients(torch.relu, torch.tensor([1.0, 0.0, -1.0])))
    x = torch.tensor([0.2, 1.7])
    assert "flat" in str(gl.check_gradients(lambda x: gl.straight_through(torch.round, x), x))
    assert gl.check_gradients(lambda x: gl.straight_through(torch.round, x), x, reference=lambda x: x)


def test_second_order_finds_a_backward_that_cannot_be_differentiated():
    function, inputs = product(lambda g, a, b: right(g, a.detach(), b.detach())), torch.randn(2, 3)
    assert gl.check_gradients(function, *inputs)
    assert "second order, input 0" in str(gl.check_gradients(function, *inputs, second_order=True))


def test_modules_are_checked_with_their_parameters_and_left_untouched():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ELU(inplace=True)).half()
    x = torch.randn(5, 3).half().requires_grad_()
    before, random = ({name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state())
    report = gl.check_gradients(model, x)
    assert report.ok and "parameter 1.bias" in report.checked, report
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert x.grad is None and model[0].weight.grad is None and torch.equal(random, torch.get_rng_state())


class Drifting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.state = state
        state.gain += 1
        state.calls.append("forward")
        return x.mul_(state.gain) * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.state.gain, None


def test_state_is_untouched_and_the_same_for_every_evaluation():
    state, x = gl.State(gain=torch.tensor(2.0), calls=[]), torch.ones(3)
    assert gl.check_gradients(Drifting, x, state) and gl.check_gradients(lambda x: Drifting.apply(x, state), x)
    assert (state.gain, state.gain.dtype, state.calls, x.tolist()) == (2, torch.float32, [], [1, 1, 1])


def test_nested_complex_and_integer_inputs():
    def function(parts, index):
        return {"a": parts[0][index] * parts[1].abs().sum(), "b": parts[1].exp(), "c": index}

    assert gl.check_gradients(function, [torch.randn(4), torch.randn(2, dtype=torch.complex64)], torch.tensor([0, 0]))
    with pytest.raises(ValueError, match="needs a floating-point input"):
        gl.check_gradients(torch.neg, torch.arange(3))


def test_narrowing_casts_masks_and_closures():
    def rms_norm(x):
        wide = x.float()
        return (wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype).softmax(-1, dtype=torch.float32)

    x, linear = torch.randn(2, 4), nn.Linear(4, 1)
    assert gl.check_gradients(rms_norm, x)
    assert gl.check_gradients(lambda x: x.masked_fill(torch.arange(4) == 0, -torch.inf).log_softmax(-1), x)
    with pytest.raises(ValueError, match="pass that module as the function"):
        gl.check_gradients(lambda x: linear(x), x)
