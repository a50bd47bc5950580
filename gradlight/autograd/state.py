"""`State`: values that a Function's forward, its backward and outside code all share."""

import contextlib
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradlight.model._compat import Movable
from gradlight.model.pytree import Items, fold, map_tensors, rebuilt, tensors_in

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_STORABLE = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def _kept(value: Any) -> Any:
    """The value with its tensors detached, in containers that detach whatever is put in them later."""

    def container(original: Any, old: Items, new: Items) -> Any:
        if type(original) is list:
            return _List(child for _, child in new)
        return _Dict(new) if type(original) is dict else rebuilt(original, old, new)

    # Even a tensor that needs no gradient yet: a Function's output joins the graph only after forward returns.
    def leaf(part: Any) -> Any:
        return part.detach() if isinstance(part, Tensor) else part

    return fold(value, leaf, container, lambda part: isinstance(part, (Tensor, _List, _Dict)))


class _List(list[Any]):
    def append(self, value: Any) -> None:
        super().append(_kept(value))

    def insert(self, index: Any, value: Any) -> None:
        super().insert(index, _kept(value))

    def extend(self, values: Iterable[Any]) -> None:
        super().extend(_kept(list(values)))

    def __iadd__(self, values: Iterable[Any]) -> "_List":  # type: ignore[misc]
        self.extend(values)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, _kept(value))


class _Dict(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, _kept(value))

    def update(self, *others: Any, **values: Any) -> None:
        super().update(_kept(dict(*others, **values)))

    def __ior__(self, other: Any) -> "_Dict":  # type: ignore[misc]
        self.update(other)
        return self

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(key, _kept(default))


def _copied(value: Any, tensor: Callable[[Tensor], Tensor], strict: bool = False) -> Any:
    """A copy in plain containers. With `strict`, raises TypeError for what `weights_only` would not load."""

    def leaf(part: Any) -> Any:
        if isinstance(part, Tensor):
            return tensor(part)
        if strict and type(part := part.item() if isinstance(part, np.generic) else part) not in _STORABLE:
            raise TypeError(type(part).__name__)
        return part

    def container(original: Any, old: Items, new: Items) -> Any:
        kind: Any = list if isinstance(original, _List) else dict if isinstance(original, _Dict) else type(original)
        if kind in (dict, OrderedDict):
            return kind((_copied(key, tensor, strict), child) for key, child in new)
        if kind in (list, tuple, set, torch.Size):
            return kind([child for _, child in new])
        if strict:
            raise TypeError(kind.__name__)
        return deque((child for _, child in new), original.maxlen) if kind is deque else rebuilt(original, old, new)

    return fold(value, leaf, container)


class State(Movable):
    """Attributes that hold Python values and tensors. Pass it to a Function as an argument, and keep it on `ctx`.

    It never keeps a graph alive: tensors are stored detached, sharing their memory, also inside lists and dicts,
    which are copied in for that. As a module's attribute it follows `.to()` and is saved in checkpoints. DDP
    leaves it alone, so each rank has its own.

    Change a stored list through the `State`, as it holds a copy. A checkpoint holds rank 0's, less any value that
    `weights_only=True` could not load. DataParallel's replicas share their attributes, so there keep a `State` for each
    device in a plain dict.
    """

    def __init__(self, **initial: Any) -> None:
        super().__init__()
        self._values: dict[str, Any] = _Dict()
        self._where = torch.empty(0)  # follows .to(), so that loaded tensors know where to go
        self._unsaved: set[str] = set()
        for name, value in initial.items():
            if name.startswith("_") or name in vars(self):
                raise AttributeError(f"a State cannot hold {name!r}, as torch modules use that name.")
            setattr(self, name, value)

    def _current(self) -> dict[str, Any]:
        values: dict[str, Any] = vars(self).get("_values", {})
        if _sandboxes and self not in _sandboxes[-1][0]:
            originals, convert = _sandboxes[-1]
            originals[self] = values
            values = self._values = _kept(_copied(values, convert))
        return values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        values = self._current()
        if name not in values:
            raise AttributeError(f"this State has no {name!r}. It holds {list(values)}.")
        if isinstance(values[name], Tensor) and values[name].requires_grad:  # changed in place, inside a graph
            values[name] = values[name].detach()
        return values[name]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_values": _kept(_copied(self._values, Tensor.detach))}

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in vars(self):
            super().__setattr__(name, value)
        elif hasattr(State, name):
            raise AttributeError(f"a State cannot hold {name!r}, as torch modules use that name.")
        else:
            self._current()[name] = value

    def __delattr__(self, name: str) -> None:
        if name in self._current():
            del self._current()[name]
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return [*object.__dir__(self), *self._values]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._values.items())

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._where = convert(self._where)
        self._values.update(map_tensors(convert, dict(self._values)))

    def get_extra_state(self) -> dict[str, Any]:
        values = {}
        for name, value in self._values.items():
            try:
                values[name] = _copied(value, Tensor.detach, strict=True)
            except TypeError as kind:
                if name not in self._unsaved:
                    self._unsaved.add(name)
                    log.warning("gradlight: State.%s is not saved, as a checkpoint cannot hold a %s.", name, kind)
        return {"version": FORMAT_VERSION, "values": values}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["version"] > FORMAT_VERSION:
            raise ValueError(f"this State was saved in format {state['version']}. Upgrade gradlight to load it.")
        for name, value in state["values"].items():
            device = next(tensors_in(self._values.get(name)), self._where).device
            self._values[name] = _copied(value, lambda tensor: tensor.to(device, copy=True))  # noqa: B023


_sandboxes: list[tuple[dict[State, dict[str, Any]], Callable[[Tensor], Tensor]]] = []


@contextlib.contextmanager
def sandbox(convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within this, any State that is used works on a copy, whose tensors `convert` makes."""
    _sandboxes.append(({}, convert))
    try:
        yield
    finally:
        for state, values in _sandboxes.pop()[0].items():
            state._values = values


def snapshot(state: State) -> Callable[[], None]:
    """Returns a function that puts the values back as they are now."""
    saved = _copied(state._values, Tensor.clone)

    def restore() -> None:
        state._values.clear()
        state._values.update(_copied(saved, Tensor.clone))

    return restore
