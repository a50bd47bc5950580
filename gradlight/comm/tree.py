"""Nested tuples, lists and dicts of tensors, as a flat list and a shape that JSON can carry."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradlight.autograd.pytree import class_name, imported_class

MAX_DEPTH = 32


def flatten(value: Any, tensors: list[Tensor], depth: int = 0) -> Any:
    """Appends the value's tensors to `tensors`, and returns its shape."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the value is nested more than {MAX_DEPTH} deep")
    if value is None:
        return None
    if isinstance(value, Tensor):
        unusual = value.is_meta or value.is_nested or value.is_quantized or hasattr(value, "placements")
        if unusual or value.layout is not torch.strided:
            raise TypeError("sparse, nested, quantized, meta and distributed tensors cannot be sent")
        tensors.append(value)
        return "tensor"
    if isinstance(value, tuple | list):
        kind = class_name(value) if hasattr(value, "_fields") else "tuple" if isinstance(value, tuple) else "list"
        return [kind, [flatten(part, tensors, depth + 1) for part in value]]
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str | int)]:
            raise TypeError(f"a dict's keys must be strings or integers, but one is {odd[0]!r}")
        return ["dict", [[key, flatten(part, tensors, depth + 1)] for key, part in value.items()]]
    raise TypeError(f"only tensors, None, and tuples, lists and dicts of them can be sent, not {type(value).__name__}")


def unflatten(shape: Any, tensors: Iterator[Any], depth: int = 0) -> Any:
    """The inverse of `flatten`. The shape may come from another rank, so nothing about it is assumed."""
    match shape if depth <= MAX_DEPTH else "too deep":
        case None:
            return None
        case "tensor":
            return next(tensors, None)
        case ["dict", list(items)]:
            return {key: unflatten(part, tensors, depth + 1) for key, part in items}
        case [str(kind), list(parts)]:
            built = [unflatten(part, tensors, depth + 1) for part in parts]
            named: Any = imported_class(kind)  # a named tuple keeps its class, if this rank has it
            known = named is not None and issubclass(named, tuple) and len(getattr(named, "_fields", "")) == len(built)
            return built if kind == "list" else tuple.__new__(named if known else tuple, built)
    raise ValueError("its structure is not one of tuples, lists and dicts")
