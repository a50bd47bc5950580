"""A chosen set of taps, on modules and explicit, and the one place where their tensors arrive."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from gradlight.model._compat import compilation_start, in_training_forward, inside_transform
from gradlight.model.names import Pattern, known_names, select_modules
from gradlight.model.patching import wrapped
from gradlight.taps.listeners import listeners
from gradlight.taps.module_tap import ModuleTap
from gradlight.taps.tap import Tap

log = logging.getLogger(__name__)

Sink = Callable[[str, Tensor], None]
_CHANGED_VIEW = (
    "could not fire: its module returns a view that was then changed in place. Tap the module that made the tensor, "
    "use gl.tap, or make the later operation out of place"
)
_TRANSFORMED = "is withheld: it also ran inside torch.func (vmap, grad or jacrev), where gradients cannot be read"


class Taps:
    """Reports each chosen tap's gradient while `armed`, and also its output if `wants_outputs`. Lasts until `close`.

    Args:
        chosen: `None` means every explicit tap and no module.
        run: calls `run(function, *arguments)` for all work that happens inside the model's forward or backward.
    """

    any_compiled = False  # in this process, as a later watch may reuse the graph

    def __init__(
        self,
        model: nn.Module | None,
        chosen: Sequence[Pattern] | None,
        exclude: Sequence[Pattern],
        on_gradient: Sink,
        on_output: Sink | None = None,
        run: Callable[..., Any] = lambda function, *arguments: function(*arguments),
    ) -> None:
        self.armed, self.wants_outputs = False, True
        self._model, self._chosen, self._exclude = model, chosen, exclude
        self.sink, self._on_output, self.run = on_gradient, on_output, run
        self._explicit: dict[str, str | None] = {}  # each explicit tap seen, and the name it is reported under
        self._trained: set[str] = set()  # those of them that ran while armed
        self._incomplete: dict[str, str] = {}  # in this step, with the reason
        self.unfinished: dict[str, ModuleTap] = {}  # those that have hooked a leaf or a view in this step
        self._warned: set[str] = set()
        self._optional: set[str] = set()
        modules = {}
        if model is not None:
            self._optional = set(select_modules(model, [p for p in chosen or () if p.optional]))
            excluded = {name for pattern in exclude for name in pattern.names(model)}
            modules = {n: m for n, m in select_modules(model, chosen or ()).items() if n not in excluded}
        self._tap_modules = {module.name for module in modules.values() if isinstance(module, Tap)}
        self._modules = {
            name: ModuleTap(name, module, self) for name, module in modules.items() if not isinstance(module, Tap)
        }
        for module in model.modules() if model is not None else ():
            if isinstance(module, Tap):  # in compiled code, it would not be heard of before its first gradient
                self._label(module.name, explicit=True)
        listeners.append(self)
        self._resting, self._patches = False, contextlib.ExitStack()
        if self._modules:
            self._patches.enter_context(wrapped(*compilation_start(), self._before_compiling))

    def set_resting(self, resting: bool) -> None:
        """Modules have no hooks while the taps rest. Compiled code keeps the hooks that it was traced with, so once
        anything is compiled, they stay."""
        if (resting := resting and not Taps.any_compiled) != self._resting:
            self._resting = resting
            for module_tap in self._modules.values():
                module_tap.set_resting(resting)

    def _before_compiling(self, start: Callable[..., None], *arguments: Any) -> None:
        Taps.any_compiled = True
        self.set_resting(False)
        start(*arguments)

    def close(self) -> None:
        self.armed = False
        self._patches.close()
        listeners.remove(self)
        for module_tap in self._modules.values():
            module_tap.remove()
        # A graph that is still alive holds the taps' hooks, and must not keep the whole run alive through them.
        self.sink = self._on_output = self.run = lambda *_: None

    def _label(self, name: str, explicit: bool) -> str | None:
        """The name that a tap is reported under, or None if it was not chosen."""
        if not explicit:  # in compiled code, another watch's taps are heard too
            return name if name in self._modules else None
        if self.armed:
            self._trained.add(name)
        if name not in self._explicit:
            wanted = self._chosen is None or name in self._tap_modules or any(p.matches(name) for p in self._chosen)
            label = name if wanted and not any(pattern.matches(name) for pattern in self._exclude) else None
            if label in self._modules:
                label = f"{name}:tap"
                self.warn_once(label, f"is the explicit tap {name!r}, renamed because a tapped module has its name")
            self._explicit[name] = label
        return self._explicit[name]

    def on_forward(self, name: str, explicit: bool, output: Tensor | None) -> None:
        label = self._label(name, explicit)
        if not self.armed or label is None or output is None or not in_training_forward():
            return
        if inside_transform(output):
            self._incomplete[label] = _TRANSFORMED
        elif self._on_output and self.wants_outputs and output.is_floating_point():
            self.run(self._on_output, label, output.detach())

    def on_gradient(self, name: str, explicit: bool, grad: Tensor) -> None:
        if self.armed and not inside_transform(grad) and (label := self._label(name, explicit)) is not None:
            self.run(self.sink, label, grad)

    def finish(self) -> list[str]:
        """Ends a step, and returns the taps whose gradients may have been reported only in part."""
        unfinished, self.unfinished = self.unfinished, {}
        changed = {name: _CHANGED_VIEW for name, module_tap in unfinished.items() if not module_tap.finish()}
        incomplete, self._incomplete = changed | self._incomplete, {}
        for name, reason in incomplete.items():
            self.warn_once(name, reason)
        return list(incomplete)

    def warn_once(self, name: str, what: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning("gradlight: tap %r %s.", name, what)

    @property
    def names(self) -> list[str]:
        """The tapped modules in the model's order, then the explicit taps that ran while armed."""
        explicit = [label for name, label in self._explicit.items() if label and name in self._trained]
        return [*self._modules, *explicit]

    @property
    def required(self) -> list[str]:
        """The names that no `optional:` pattern excuses from firing."""
        required = [name for name in self.names if name not in self._optional]
        for pattern in self._chosen or ():
            required = [name for name in required if not pattern.matches(name)] if pattern.optional else required
        return required

    @property
    def explicit_names(self) -> list[str]:
        return list(self._explicit)

    def unmatched(self) -> list[str]:
        """The required patterns that match no module, and no explicit tap seen so far."""
        return [
            pattern.text
            for pattern in self._chosen or ()
            if not pattern.optional
            and not any(map(pattern.matches, self.explicit_names))
            and not (self._model is not None and any(pattern.modules(self._model)))
        ]

    def known(self) -> list[str]:
        return self.explicit_names + ([] if self._model is None else known_names(self._model))
