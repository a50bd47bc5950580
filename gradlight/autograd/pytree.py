"""Finding and replacing the tensors in whatever a module returns."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    else:
        for _, part in _parts(value):
            yield from tensors_in(part)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A value of the same types with `function` applied to each tensor. The original stays as it is."""
    return map_where(lambda part: isinstance(part, Tensor), function, value)


def map_where(chosen: Callable[[Any], bool], function: Callable[[Any], Any], value: Any) -> Any:
    if chosen(value):
        return function(value)
    parts = _parts(value)
    mapped = [map_where(chosen, function, part) for _, part in parts]
    if all(new is old for new, (_, old) in zip(mapped, parts, strict=True)):
        return value
    if isinstance(value, tuple):
        make = getattr(value, "_make", type(value))  # a named tuple's constructor may take anything
        return make(mapped)
    result = copy.copy(value)
    for (key, _), new in zip(parts, mapped, strict=True):
        if isinstance(value, Mapping | list):
            result[key] = new
        else:
            object.__setattr__(result, key, new)  # also for a frozen dataclass
    return result


def class_name(value: object) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def imported_class(name: str) -> type | None:
    """The class of a `class_name`, if this program has it already. The name is not trusted, so nothing is run."""
    module, _, path = name.partition(":")
    found = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
