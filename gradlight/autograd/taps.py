"""A chosen set of taps, on modules and explicit, and the one place where their gradients arrive."""

import functools
import logging
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from gradlight.autograd import tap
from gradlight.autograd._compat import inside_transform
from gradlight.autograd.module_tap import ModuleTap
from gradlight.autograd.names import Pattern, known_names, select_modules

log = logging.getLogger(__name__)


class Taps:
    """Calls `sink(name, grad)` for each chosen tap while `armed`, from construction until `close`.

    `chosen=None` means every explicit tap and no module.
    """

    def __init__(
        self,
        model: nn.Module | None,
        chosen: Sequence[Pattern] | None,
        exclude: Sequence[Pattern],
        sink: Callable[[str, Tensor], None],
    ) -> None:
        self.armed = False
        self._model, self._chosen, self._exclude, self._sink = model, chosen, exclude, sink
        self._explicit: dict[str, str | None] = {}  # each tap met, and the name it is reported under
        self._trained: set[str] = set()
        self._said: set[str] = set()
        self._excused: set[str] = set()
        modules = {}
        if model is not None:
            self._excused = set(select_modules(model, [p for p in chosen or () if p.optional]))
            excluded = {name for pattern in exclude for name in pattern.names(model)}
            modules = {n: m for n, m in select_modules(model, chosen or ()).items() if n not in excluded}
        self._tap_modules = {module.name for module in modules.values() if isinstance(module, tap.Tap)}
        self._modules = {
            name: ModuleTap(name, module, lambda: self.armed, functools.partial(self.hear, name, False))
            for name, module in modules.items()
            if not isinstance(module, tap.Tap)
        }
        tap.listeners.append(self)

    def close(self) -> None:
        self.armed = False
        tap.listeners.remove(self)
        for module_tap in self._modules.values():
            module_tap.remove()

    def meet(self, name: str) -> None:
        if self.armed:
            self._trained.add(name)
        if name in self._explicit:
            return
        wanted = self._chosen is None or name in self._tap_modules or any(p.matches(name) for p in self._chosen)
        label = name if wanted and not any(pattern.matches(name) for pattern in self._exclude) else None
        if label in self._modules:
            label = f"{name}:tap"
            self.say_once(label, f"is the explicit tap {name!r}, renamed because a tapped module has its name")
        self._explicit[name] = label

    def hear(self, name: str, explicit: bool, grad: Tensor) -> None:
        if not self.armed or inside_transform(grad):
            return
        if explicit:
            self.meet(name)
        label = self._explicit[name] if explicit else name if name in self._modules else None
        if label is not None:
            self._sink(label, grad)

    def finish(self) -> list[str]:
        """Ends a step, and returns the taps whose gradients may have been reported only in part."""
        broken = [name for name, module_tap in self._modules.items() if not module_tap.finish()]
        for name in broken:
            self.say_once(
                name,
                "could not fire: its module returns a view that was then changed in place. Tap the module "
                "that made the tensor, use gl.tap, or make the later operation out of place",
            )
        return broken

    def say_once(self, name: str, what: str) -> None:
        if name not in self._said:
            self._said.add(name)
            log.warning("gradlight: tap %r %s.", name, what)

    @property
    def names(self) -> list[str]:
        """The tapped modules in the model's order, then the explicit taps that ran while armed."""
        explicit = [label for name, label in self._explicit.items() if label and name in self._trained]
        return [*self._modules, *explicit]

    @property
    def required(self) -> list[str]:
        """The names that no `optional:` pattern excuses from firing."""
        optional = [pattern for pattern in self._chosen or () if pattern.optional]
        return [name for name in self.names if name not in self._excused and not any(p.matches(name) for p in optional)]

    @property
    def explicit_names(self) -> list[str]:
        return list({**self._explicit, **tap.compiled_names})

    def unmatched(self) -> list[str]:
        """The required patterns that match no module, and no explicit tap met so far."""
        return [
            pattern.text
            for pattern in self._chosen or ()
            if not pattern.optional
            and not any(map(pattern.matches, self.explicit_names))
            and not (self._model is not None and any(pattern.modules(self._model)))
        ]

    def known(self) -> list[str]:
        return self.explicit_names + ([] if self._model is None else known_names(self._model))
