"""The beginning, the middle and the end of an optimizer's step, whoever calls it and however it is wrapped."""

import contextlib
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlight.engine._compat import runs_step_hooks
from gradlight.model._compat import eager_only
from gradlight.model.patching import wrapped

log = logging.getLogger(__name__)

Call = tuple[tuple[Any, ...], dict[str, Any]]


class SkipStep(Exception):
    """Ends a step before it changes anything.

    Zeroing the gradients would still apply momentum and weight decay, and removing them upsets a scaler.
    """


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


class ForEach:
    """Looks up a name for each of some parameters. Step after step asks for the same ones, so the last answer is
    kept."""

    def __init__(self, name_of: Callable[[Tensor], str]) -> None:
        self._name_of = name_of
        self.forget()

    def forget(self) -> None:
        self._last: tuple[list[Tensor], list[str]] = [], []

    def __call__(self, parameters: Sequence[Tensor]) -> list[str]:
        asked, names = self._last
        if len(asked) != len(parameters) or not all(map(operator.is_, asked, parameters)):
            self._last = _, names = list(parameters), list(map(self._name_of, parameters))
        return names


def with_inner_optimizers(optimizer: Optimizer) -> Iterator[Optimizer]:
    """The optimizer and, if it is a wrapper such as SAM or Lookahead, the ones that it hands the update to."""
    yield optimizer
    yield from (inner for inner in vars(optimizer).values() if isinstance(inner, Optimizer) and inner is not optimizer)


def _closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args and callable(args[0]) else kwargs.get("closure")


class StepHooks(contextlib.ExitStack):
    """A scaler's `step`, an optimizer's and its inner optimizer's are one step, however they are nested.

    Args:
        enter: before the step does anything, with whether it has a closure.
        before_update: when the optimizer is about to use its gradients, which is after its closure and after the
            user's own hooks. Both may come several times in a step.
        leave: after the outermost call. `enter` and `before_update` may raise `SkipStep`, and this still follows.
    """

    def __init__(
        self,
        scaler: torch.amp.GradScaler | None,
        enter: Callable[[Optimizer, bool], None],
        before_update: Callable[[Optimizer], None],
        leave: Callable[[Optimizer], None],
    ) -> None:
        super().__init__()
        self._enter, self._before_update, self._leave = eager_only(enter), eager_only(before_update), eager_only(leave)
        self._optimizers: set[Optimizer] = set()
        self._stepping: set[Optimizer] = set()
        self._in_scaler = False
        self._closure_result: Any = None
        self._bypassed = False
        if scaler is not None:
            self.enter_context(wrapped(scaler, "step", self._scaler_step))

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        for stepper in with_inner_optimizers(optimizer):
            if runs_step_hooks(stepper):
                self.enter_context(stepper.register_step_pre_hook(functools.partial(self._pre_hook, optimizer)))
            self.enter_context(wrapped(stepper, "step", functools.partial(self._step, optimizer, stepper)))

    def _scaler_step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if optimizer not in self._optimizers:
            return step(optimizer, *args, **kwargs)
        self._enter(optimizer, False)
        self._in_scaler = True
        try:
            # accelerate swaps in a `step` that it saved before gradlight wrapped it, so wrap that one too.
            with wrapped(optimizer, "step", functools.partial(self._step, optimizer, optimizer)):
                result = step(optimizer, *args, **kwargs)
        finally:
            self._in_scaler = False
        self._leave(optimizer)
        return result

    def _step(
        self, optimizer: Optimizer, stepper: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        def call() -> Any:
            if runs_step_hooks(stepper):
                return step(*args, **kwargs)
            own_args, own_kwargs = self._announce(optimizer, stepper, args, kwargs)
            return step(*own_args, **own_kwargs)

        if optimizer in self._stepping:  # an inner optimizer, whose skip must end the wrapper's step too
            return call()
        self._stepping.add(optimizer)
        try:
            self._enter(optimizer, _closure_in(args, kwargs) is not None)
            result = call()
        except SkipStep:
            result = self._closure_result
        finally:
            self._stepping.remove(optimizer)
            self._closure_result = None
        if not self._in_scaler:
            self._leave(optimizer)
        return result

    @eager_only
    def _pre_hook(
        self, optimizer: Optimizer, stepper: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        if optimizer not in self._stepping:
            self._on_bypass()
            return None
        own_args, own_kwargs = self._announce(optimizer, stepper, args[1:], kwargs)  # the first is the optimizer
        return (args[0], *own_args), own_kwargs

    def _announce(
        self, optimizer: Optimizer, stepper: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call:
        """Calls `before_update` now or, by changing the step's arguments, after the closure."""
        closure = _closure_in(args, kwargs)
        if closure is None:
            self._before_update(optimizer)
            return args, kwargs

        def then_announce() -> Any:
            self._closure_result = loss = closure()
            try:
                self._before_update(optimizer)
            except SkipStep:
                # A wrapper such as SAM has yet to put the weights back. Its inner optimizer is skipped instead.
                if len(list(with_inner_optimizers(stepper))) == 1:
                    raise
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": then_announce}
        return (then_announce, *args[1:]), kwargs

    def _on_bypass(self) -> None:
        if not self._bypassed:
            self._bypassed = True
            log.error(
                "gradlight: an optimizer stepped through a reference to its `step` method that was taken before "
                "gradlight began. Such steps are neither measured nor guarded. Call `optimizer.step()` itself."
            )
