"""Sees what every module returns in one update, and the gradient of that."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradlight.autograd._compat import in_training_forward, inside_transform, sequence_number
from gradlight.autograd.module_hook import ModuleHook
from gradlight.autograd.names import named_modules, unwrapped
from gradlight.autograd.pytree import tensors_in
from gradlight.monitor.signals.fingerprints._compat import before_compiling

Sink = Callable[[str, Tensor], None]
MOST_CALLS = 20_000  # in an update, which bounds the cost of a loop that runs forward and never steps


class ModuleOutputs:
    """A module's output is the first floating-point tensor that it returns.

    torch.compile would trace these hooks, and compile again once they are gone. So they are removed as soon as it
    begins to trace, and stay away for the rest of the run.

    Attributes:
        consumers: for each module, those that were given its very output, innermost first.
    """

    def __init__(self, model: nn.Module, on_output: Sink, on_gradient: Sink, run: Callable[..., None]) -> None:
        self._model, self._on_output, self._on_gradient, self._run = model, on_output, on_gradient, run
        self.compiled = False
        self.consumers: dict[str, dict[str, None]] = {}
        self._makers: dict[tuple[int, int], list[str]] = {}
        self._hooks, self._calls = contextlib.ExitStack(), 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._hooks, before_compiling(self._give_way):
            for module, name in {} if self.compiled else _hookable(self._model).items():
                self._hooks.enter_context(ModuleHook(module, functools.partial(self._after_forward, name)))
            yield

    def begin_update(self) -> None:
        self.consumers, self._makers, self._calls = {}, {}, 0

    def _give_way(self) -> None:
        self.compiled = True
        self._hooks.close()

    def _after_forward(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not torch.compiler.is_compiling() and in_training_forward() and self._calls < MOST_CALLS:
            self._calls += 1
            self._run(self._report, name, (args, kwargs), output)

    def _report(self, name: str, inputs: Any, output: Any) -> None:
        tensor = next((each for each in tensors_in(output) if each.is_floating_point()), None)
        if tensor is None or not is_readable(tensor):
            return
        self._on_output(name, tensor)
        if place := _place(tensor):
            for given in filter(is_readable, tensors_in(inputs)):
                for maker in self._makers.get(_place(given) or (-1, -1), ()):
                    self.consumers.setdefault(maker, {})[name] = None
            self._makers.setdefault(place, []).append(name)
            tensor.register_hook(functools.partial(self._after_backward, name))

    def _after_backward(self, name: str, grad: Tensor | None) -> None:
        if grad is not None and is_readable(grad):
            self._run(self._on_gradient, name, grad)


def is_readable(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided or inside_transform(tensor):
        return False
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (capturing or tensor.is_nested or tensor.is_meta or tensor.is_quantized) and tensor.numel() > 0


def _place(tensor: Tensor) -> tuple[int, int] | None:
    """Tells a tensor from the others in the backward graph, without keeping either alive."""
    return None if tensor.grad_fn is None else (sequence_number(tensor.grad_fn), tensor.output_nr)


def _hookable(model: nn.Module) -> dict[nn.Module, str]:
    """A hook anywhere in a TransformerEncoderLayer turns off its fused path for eval mode, which rounds differently."""
    names: dict[nn.Module, str] = {}
    for name, module in named_modules(model):
        names.setdefault(unwrapped(module), name or "(model)")
    for layer in [each for each in names if isinstance(each, nn.TransformerEncoderLayer) and not each.training]:
        for part in layer.modules():
            names.pop(part, None)
    return names
