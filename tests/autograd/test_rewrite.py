import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradlight as gl
from gradlight.rules import Clip, Replace, Reverse, Scale, Stop

GRAD = torch.tensor([[3.0, 4.0], [0.3, 0.4], [0.0, 0.0]])
STATELESS = [
    (Scale(0.5), GRAD / 2),
    (Reverse(), -GRAD),
    (Reverse(2), -2 * GRAD),
    (Stop(), 0 * GRAD),
    (Clip(1.0), torch.tensor([[0.6, 0.8], [0.3, 0.4], [0.0, 0.0]])),
    (Clip(3.5, batch_dim=-1), GRAD * torch.tensor([1, 3.5 / math.hypot(4, 0.4)])),
    (lambda grad: grad.sign(), GRAD.sign()),
]


def gradient(function, scale=1.0, dtype=torch.float32):
    x = torch.ones(3, 2, dtype=dtype, requires_grad=True)
    with gl.gradient_scale(scale):
        loss = function(x)
    (loss * scale).backward()
    return x.grad.float() / scale


@pytest.mark.parametrize(("rule", "expected"), STATELESS)
@pytest.mark.slow
def test_rules_in_every_mode(rule, expected):
    def loss(x):
        return gl.rewrite(x, rule).mul_(GRAD).sum()

    torch.compiler.reset()
    ways = [loss, torch.compile(loss, backend="aot_eager", fullgraph=True)]
    ways += [lambda x, kind=kind: checkpoint(loss, x, use_reentrant=kind) for kind in (False, True)]
    for way in ways:
        for scale in (1.0, 768.0, torch.tensor(1024.0)):
            torch.testing.assert_close(gradient(way, scale), expected)
    per_sample = torch.func.vmap(torch.func.grad(lambda x: (gl.rewrite(x, rule) * GRAD).sum()))(torch.ones(4, 3, 2))
    torch.testing.assert_close(per_sample, expected.expand(4, 3, 2))


def test_rules_work_in_float32_on_a_copy():
    seen = []

    def rule(grad):
        seen.append((grad.dtype, float(grad.max())))
        return grad.mul_(2)

    def loss(x):
        return ((gl.rewrite(x, rule) + x).float() * 2.0**-26).sum()

    assert gradient(loss, 2.0**20, torch.float16).unique().tolist() == [3 * 2.0**-26]
    assert gradient(loss).unique().tolist() == [3 * 2.0**-26]
    assert seen == [(torch.float32, 2.0**-26)] * 2


def test_clip_at_the_extremes():
    clipped = Clip(2.0)(torch.tensor([[3e30, 4e30], [3e-30, 4e-30], [math.inf, 1.0]]))
    torch.testing.assert_close(clipped[:2], torch.tensor([[1.2, 1.6], [3e-30, 4e-30]]), atol=0, rtol=1e-6)
    assert not clipped[2].isfinite().all()
    assert Clip(2.0)(torch.tensor([-5.0, 1.0])).tolist() == [-2, 1]
    assert torch.autograd.gradcheck(Clip(1.0), GRAD[:2].double().requires_grad_())


def test_double_backward_differentiates_the_rule():
    x = torch.tensor(2.0, requires_grad=True)
    (first,) = torch.autograd.grad(gl.rewrite(x, Scale(10)) ** 3, x, create_graph=True)
    (second,) = torch.autograd.grad(first, x)
    assert (first, second) == (10 * 12, 10 * 10 * 12)  # the second pass crosses the rule again


def test_a_rule_reads_its_attributes_at_backward_time():
    rule, x = Scale(1), torch.ones(1, requires_grad=True)
    y = gl.rewrite(x, rule)
    rule.factor = 5
    y.backward()
    assert x.grad == 5 and rule.state_dict() == {"factor": 5} and Scale(0.3).state_dict() == {}


def test_replace_injects_even_into_a_zero_gradient_and_is_used_up():
    rule, x = Replace(), torch.ones(3, 2, requires_grad=True)
    with gl.gradient_scale(8):
        loss = (gl.rewrite(x, rule) * 0).sum()
    with pytest.raises(RuntimeError, match="never set"):
        loss.backward(retain_graph=True)
    rule.value = GRAD[0]
    with pytest.raises(ValueError, match=r"shape \(2,\), but the gradient has shape \(3, 2\)"):
        loss.backward(retain_graph=True)
    rule.value = GRAD.double()
    loss.backward()
    assert torch.equal(x.grad, 8 * GRAD) and rule.value is None
    rule.value = GRAD
    with pytest.raises(RuntimeError, match="several forwards"):
        (gl.rewrite(x, rule) + gl.rewrite(x, rule)).sum().backward()


def test_straight_through_is_exact_in_forward_and_the_identity_in_backward():
    def function(x):
        return gl.straight_through(torch.sign, x).mul_(2)

    x = torch.tensor([1e10, -0.3, math.inf], requires_grad=True)
    for way in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
        y = way(x)
        assert y.tolist() == [2, -2, 2] and torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2, 2]
    assert torch.equal(torch.func.jacrev(function)(x), 2 * torch.eye(3))
    assert gl.straight_through(torch.Tensor.zero_, x).tolist() == [0, 0, 0] and x.all()
    assert gl.straight_through(lambda x: x > 0, x).dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: gl.rewrite(x, Stop), "not the class"),
        (lambda x: gl.rewrite(x, 0.5), "must be a function"),
        (lambda x: gl.rewrite(x, lambda grad: None).sum().backward(), r"shape \(2,\), not None"),
        (lambda x: gl.rewrite(x, Clip(1, batch_dim=1)).sum().backward(), "no such dimension"),
        (lambda x: gl.straight_through(torch.sum, x), "keep the shape"),
        (lambda x: gl.gradient_scale(0), "positive number"),
        (lambda x: Scale("0.1"), "finite number"),
        (lambda x: Clip(-1), "positive max_norm"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(2, requires_grad=True))
