"""`check_gradients`: is a hand-written backward right, and if not, why not?

It compares what backward gives for one random weighting of the outputs with central differences in float64, as
torch's gradcheck does, or with a reference. Having both sets of numbers is what lets it name a cause.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradlight.autograd.trial import Pure, Trial, derivative, isolated, pull_back

RELATIVE = 1e-4
FLOOR = 1e-7  # of the largest expected value, for elements whose truth is zero
MOST_ELEMENTS = 1000  # of each tensor, for finite differences
_STEPS = (1e-6, 1e-8, 1e-4)  # relative; an element is wrong only if it is wrong at all of them


@dataclass(frozen=True)
class Failure:
    input: str
    index: tuple[int, ...]  # of the worst element; a complex tensor's has 0 or 1 added, for the part
    got: float
    expected: float
    wrong: int
    checked: int
    cause: str

    def __str__(self) -> str:
        if not self.checked:
            return f"{self.input}: {self.cause}"
        return (
            f"{self.input}: {self.wrong} of {self.checked} elements are wrong. The worst is at {list(self.index)}: "
            f"backward gave {self.got:.6g}, expected {self.expected:.6g} "
            f"(off by {abs(self.got - self.expected):.3g}).\n  Likely cause: {self.cause}"
        )


@dataclass(frozen=True, repr=False)
class GradientReport:
    """True when `ok`, so that `assert report, report` works."""

    checked: list[str]
    failures: list[Failure]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"OK: the gradients are right for {', '.join(self.checked)}."
        return "\n".join(["FAILED", *map(str, self.failures)])

    __repr__ = __str__


def _close(got: Tensor, expected: Tensor, slack: Tensor | float = 0.0) -> Tensor:
    largest = expected.nan_to_num(0, 0, 0).abs().max() if expected.numel() else 0.0
    return (got - expected).abs() <= RELATIVE * expected.abs() + FLOOR * largest + slack


class _Check:
    def __init__(self, function: Pure, reference: Pure | None, values: Sequence[Tensor]) -> None:
        self._function, self._reference, self._values = function, reference, values
        self._random = torch.Generator().manual_seed(0)
        try:
            self._outputs = self._evaluate(function, values)
        except RuntimeError as error:
            if "double" not in str(error).lower():
                raise
            raise ValueError(
                f"the function fails in float64 ({error}). If it uses a module or a tensor from outside, pass that "
                "module as the function, or that tensor as an input, so that it is converted too."
            ) from error
        self.weights = [self._randn(output).masked_fill(output.isinf(), 0) for output in self._outputs]  # masks

    def _randn(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._random, dtype=torch.float64, device="cpu").to(like.device)

    def _evaluate(self, function: Pure, values: Sequence[Tensor]) -> list[Tensor]:
        with isolated(values):
            return [output.detach().double() for output in function(values)]

    def _backward(self, function: Pure, weights: Sequence[Tensor]) -> list[Tensor]:
        with isolated(self._values):
            return [grad.reshape(-1) for grad in pull_back(function, self._values, weights)]

    def _slopes(self, which: int, element: int, relative: float) -> tuple[float, float, float]:
        """The slope from the left, the slope from the right, and their rounding error."""
        value = self._values[which]
        step = relative * (max(abs(float(value.view(-1)[element])), float(value.abs().mean())) or 1.0)
        slopes, noise = [], 0.0
        for signed in (-step, step):
            moved = value.clone()
            moved.view(-1)[element] += signed
            outputs = self._evaluate(self._function, [moved if each is value else each for each in self._values])
            change = 0.0
            for after, before, weight in zip(outputs, self._outputs, self.weights, strict=True):
                changed = after != before
                change += float(((after - before) * weight)[changed].sum())
                noise += 1e-15 * float((before * weight)[changed].abs().sum()) / step
            slopes.append(change / signed)
        return slopes[0], slopes[1], noise

    def _differences(self, which: int, elements: Tensor, got: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each element: the expected value, whether backward agrees, and whether the slope jumps there."""

        def measure(chosen: Tensor, relative: float) -> Tensor:
            return got.new_tensor([self._slopes(which, element, relative) for element in chosen.tolist()]).view(-1, 3)

        slopes = measure(elements, _STEPS[0])
        expected, (left, right, noise) = slopes[:, :2].mean(1), slopes.T
        agrees = _close(got, expected, noise)
        for relative in _STEPS[1:]:
            again = measure(elements[~agrees.cpu()], relative)
            agrees[~agrees] = _close(got[~agrees], again[:, :2].mean(1), noise[~agrees])
        return expected, agrees, (left - right).abs() > 0.01 * (left.abs() + right.abs()) + noise

    def failures(self, names: Sequence[str]) -> list[Failure]:
        try:
            grads = self._backward(self._function, self.weights)
        except (RuntimeError, TypeError, AttributeError, ValueError) as error:
            return [Failure("backward", (), math.nan, math.nan, 0, 0, f"it raised {type(error).__name__}: {error}")]
        truths = None if self._reference is None else self._reference_gradients(self._reference)
        # Rounding leaves traces in a gradient that is truly zero, such as a bias's before a normalisation.
        traces = 1e-12 * max(float(grad.nan_to_num(0, 0, 0).abs().max()) for grad in truths or grads if grad.numel())
        failures = []
        for which, (name, value) in enumerate(zip(names, self._values, strict=True)):
            if truths is None:
                elements = torch.randperm(value.numel(), generator=self._random, device="cpu")[:MOST_ELEMENTS]
                got = grads[which][elements]
                expected, agrees, kinks = self._differences(which, elements, got)
            else:
                elements, got, expected = torch.arange(value.numel()), grads[which], truths[which]
                agrees = _close(got, expected)
                kinks = torch.zeros_like(agrees)
            agrees |= (got - expected).abs() <= traces
            if not agrees.all():
                worst = int((got - expected).abs().nan_to_num(math.inf).masked_fill(agrees, -1).argmax())
                index = tuple(map(int, torch.unravel_index(elements[worst], value.shape)))
                others = {n: g[elements] for n, g in zip(names, grads, strict=True) if g.shape == grads[which].shape}
                cause = self._cause(which, got, expected, bool(kinks[~agrees].all()), others)
                numbers = float(got[worst]), float(expected[worst]), int((~agrees).sum()), len(got)
                failures.append(Failure(name, index, *numbers, cause))
        return failures

    def _reference_gradients(self, reference: Pure) -> list[Tensor]:
        shapes = [
            [tuple(out.shape) for out in outs] for outs in (self._outputs, self._evaluate(reference, self._values))
        ]
        if shapes[0] != shapes[1]:
            raise ValueError(f"the function returns shapes {shapes[0]}, but the reference returns {shapes[1]}.")
        return self._backward(reference, self.weights)

    def _cause(self, which: int, got: Tensor, expected: Tensor, kinks: bool, others: dict[str, Tensor]) -> str:
        if not (got.isfinite().all() and expected.isfinite().all()):
            return "a NaN or Inf. The sample point may lie at or beyond the edge of the function's domain."
        if kinks:
            return "a kink at the sample point, where the slope differs on the two sides. Move the input off it."
        if not got.any():
            return "a missing gradient: backward gives None or zeros, or the input is detached in forward."
        if not expected.any():
            return "the forward is flat here. For a straight-through estimator, pass its surrogate as reference=."
        factor = float(got @ expected / (expected @ expected))
        if _close(got, factor * expected).all():
            return (
                "a wrong sign."
                if math.isclose(factor, -1, rel_tol=1e-3)
                else f"a constant factor: backward gives {factor:.4g} times the truth."
            )
        if swapped := [name for name, other in others.items() if _close(other, expected).all()]:
            return f"backward returns its gradients in the wrong order: the right one went to {swapped[0]}."
        twice = [self._backward(self._function, [w * n for w in self.weights])[which] for n in (1, 2)]
        if torch.equal(*twice):
            return "backward ignores its incoming gradient. Multiply by it, by the chain rule."
        if self._reference is not None:
            pairs = zip(self._outputs, self._evaluate(self._reference, self._values), strict=True)
            if not all(_close(ours, theirs).all() for ours, theirs in pairs):
                return "the forward already differs from the reference's."
        return "a wrong formula, or a saved value that was changed before backward used it."


def check_gradients(fn: Any, *inputs: Any, reference: Any = None, second_order: bool = False) -> GradientReport:
    """Checks the backward of a function, an `autograd.Function` or a module, on float64 copies of `inputs`.

    The caller's tensors, modules, `State`s and random state are left as they were.

    It compares with central differences on up to 1,000 elements of each tensor, to a relative 1e-4. Print the result,
    or use `ok` and `failures`, each with `input`, `index`, `got`, `expected` and `cause`.

    Args:
        reference: the same computation for autograd to differentiate, in place of finite differences. A module's
            parameters are checked only if the reference is a module with the same names.
        second_order: also check the backward of the backward.
    """
    names = [set(dict(m.named_parameters())) if isinstance(m, nn.Module) else set() for m in (fn, reference)]
    trial = Trial(fn, inputs, parameters=reference is None or names[0] == names[1])
    functions = trial.pure(fn), None if reference is None else trial.pure(reference)
    first = _Check(*functions, trial.values)
    failures = first.failures(trial.names)
    if second_order and not failures:
        count = len(trial.values)
        again = derivative(functions[0], count), functions[1] and derivative(functions[1], count)
        incoming = [f"the gradient of output {place}" for place in range(len(first.weights))]
        second = _Check(*again, [*trial.values, *first.weights])
        failures = second.failures([f"second order, {name}" for name in (*trial.names, *incoming)])
    return GradientReport(trial.names, failures)
