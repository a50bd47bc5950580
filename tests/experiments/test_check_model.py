import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradlight as gl
from tests.experiments.models import FAULTS, MEANT, D, N, Net, classify, function, labels, mlp


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_a_fault_is_named_at_its_line_and_its_twin_is_cleared(name):
    kind = name.partition("/")[0]
    broken, fixed = (gl.check_model(*FAULTS[name](fixed)) for fixed in (False, True))
    assert [each.kind for each in broken.findings] == [kind] and not broken, broken
    assert broken.findings[0].code.endswith("# here"), broken
    assert fixed.ok and (kind in fixed.checked or "all zeros" in fixed.not_checked[kind]), fixed


@pytest.mark.parametrize("name", MEANT)
@pytest.mark.slow
def test_what_is_meant_is_no_finding(name):
    assert (result := gl.check_model(*MEANT[name]())), result


@pytest.mark.parametrize(
    ("name", "kind", "reason"),
    [
        ("reversal", "wrong_backward", "its forward is the identity"),
        ("dense_graph", "samples_mix", "samples by samples"),
        ("time_first_regression", "samples_mix", "batch_first"),
        ("variational", "random_in_eval", "randn_like"),
    ],
)
def test_it_says_where_it_abstains(name, kind, reason):
    result = gl.check_model(*MEANT[name]())
    assert reason in result.not_checked[kind] and f"Not checked: {kind}, because" in str(result)


def test_the_whole_step_is_checked_around_what_is_cut_on_purpose():
    assert "wrong_backward" in gl.check_model(*MEANT["a_right_function_among_cuts"]()).checked


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(30, D, max_norm=0.5), nn.BatchNorm1d(D)
        self.head, self.frozen = nn.Linear(D, 4), nn.Sequential(nn.Linear(D, D), nn.Dropout()).eval()
        self.register_buffer("large", torch.zeros(1 << 19))
        self.history, self.mean, self.flags = {"sizes": []}, np.zeros(2), torch.zeros(1 << 19, dtype=torch.int)
        self.calls, self.seen, self.total, self.state = 0, [], torch.zeros(()), gl.State(count=torch.zeros(()))
        self.generator, self.numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.scripted = torch.jit.script(nn.BatchNorm1d(D))
        self.bank = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.sine = function(torch.sin, lambda x, grad: (self.bank.add_(1), grad * x.cos())[1])
        self.add_one = torch.jit.CompilationUnit("def add_one(x):\n    return x.add_(1)\n").add_one

    def train(self, mode=True):
        self.frozen[0].weight.data.add_(1)  # as when adapters are merged
        return super().train(mode)

    def forward(self, ids):
        self.calls += 1
        self.history["sizes"].append(len(ids))
        self.mean += 1
        self.flags |= self.large > 1
        self.seen.append(len(ids))
        self.total += 1
        self.add_one(self.large)
        self.state.count += 1
        self.head.weight.data.clamp_(-0.1, 0.1)
        scale = random.random() + np.random.rand() + self.numpy.random() + torch.rand((), generator=self.generator)
        return self.head(self.sine.apply(self.scripted(self.frozen(self.norm(self.embed(ids))))) * scale)


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_it_leaves_no_trace(with_optimizer):
    def trained(checks):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, batch, fired = Restless(), (torch.arange(N), labels()), []
        optimizer = torch.optim.Adam(model.parameters())
        model.head.weight.register_hook(lambda grad: fired.append(grad.clone()))
        for _ in range(3):
            classify(model, batch).backward()  # the gradients pile up, and must survive
            pending = model.head.bias.square().sum()
            if checks:
                result = gl.check_model(model, batch, classify, optimizer if with_optimizer else None)
                assert not result.failure and "wrong_backward" in result.checked, result
            pending.backward()
            optimizer.step()
        modes = [module.training for module in model.modules()]
        return (
            model.state_dict(),
            fired,
            model.total,
            model.mean,
            model.flags,
            torch.tensor([model.calls, *model.seen, *model.history["sizes"], *modes]),
        )

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_what_the_step_holds_itself_is_left_alone_too(with_optimizer):
    (model, batch, _), critic = FAULTS["wrong_backward/saved_on_the_class"](True), nn.BatchNorm1d(4)
    temperature = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1) if with_optimizer else None
    gl.check_model(model, batch, lambda m, b: {"loss": F.cross_entropy(critic(m(b[0])) / temperature, b[1])}, optimizer)
    assert temperature.grad is None and critic.weight.grad is None and critic.num_batches_tracked == 0


@pytest.mark.parametrize("step", [lambda m, b: None, lambda m, b: classify(m, b).item(), lambda m, b: b[0].sum()])
def test_a_step_that_checks_nothing_is_not_ok(step):
    assert "the step" in gl.check_model(*mlp(lambda m, x: x)[:2], step).failure


def test_with_an_optimizer_the_certain_kinds_are_checked_too():
    model, batch, _ = mlp(lambda m, x: x.relu())
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(model.head.parameters())
    result = gl.check_model(model, batch, lambda m, b: F.cross_entropy(m(b[0]).softmax(1), b[1]), optimizer)
    assert [each.kind for each in result.findings] == ["not_optimized", "double_activation"]
    assert not optimizer.state
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert gl.check_model(model, batch, classify, torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize("how", ["compile", "bf16", "no_grad", "inference_mode"])
def test_however_the_model_is_run(how):
    model, batch, step = FAULTS["sees_future/not_causal"](False)
    model = torch.compile(model) if how == "compile" else model.bfloat16() if how == "bf16" else model
    with getattr(torch, how, torch.enable_grad)() if "_" in how else torch.enable_grad():
        (finding,) = gl.check_model(model, batch, step).findings
    assert finding.kind == "sees_future" and finding.code.endswith("# here")


def test_a_model_that_cannot_be_called_twice_is_not_cleared():
    calls = iter(range(1, 100))
    drifting = gl.check_model(*mlp(lambda m, x: x * next(calls)))
    assert not drifting.ok and not drifting.findings and "another result" in str(drifting)
    once = iter([1])
    assert "StopIteration" in gl.check_model(*mlp(lambda m, x: x * next(once))).failure


def test_an_index_past_the_few_samples_never_reaches_a_kernel():
    """On a GPU it would end the process."""
    sizes, order = [], torch.arange(N)

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.Tensor.index_select:
                sizes.append(len(args[0]))
            return super().__torch_function__(func, types, args, kwargs)

    assert gl.check_model(*mlp(lambda m, x: x.index_select(0, order.as_subclass(Spy)).as_subclass(torch.Tensor)))
    assert set(sizes) == {N}


def test_ignore_and_bad_arguments():
    model, batch, step = FAULTS["random_in_eval/functional_dropout"](False)
    assert gl.check_model(model, batch, step, ignore="random_in_eval")
    with pytest.raises(ValueError, match="kinds of finding"):
        gl.check_model(model, batch, step, ignore="random")
    with pytest.raises(TypeError, match="step must be a function"):
        gl.check_model(model, batch, step(model, batch))
    assert "lazy" in gl.check_model(Net(lambda m, x: m.head(x), head=nn.LazyLinear(4)), batch, step).failure
