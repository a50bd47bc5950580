"""Nested tuples, lists and dicts of tensors, as a flat list and a structure in JSON."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradlight.model.pytree import Items, class_name, fold, imported_class

MAX_DEPTH = 32
_TENSOR = '"tensor"'


def flatten(value: Any) -> tuple[str, list[Tensor]]:
    """The value's structure and its tensors."""
    if isinstance(value, Tensor):
        return _TENSOR, [_sendable(value)]
    tensors = []

    def leaf(part: Any) -> str | None:
        if part is None:
            return None
        tensors.append(_sendable(part))
        return "tensor"

    shape = fold(value, leaf, _container_shape, lambda part: not isinstance(part, tuple | list | Mapping), MAX_DEPTH)
    return json.dumps(shape, separators=(",", ":")), tensors


@functools.cache
def flat(count: int) -> str:
    """The structure of a list of so many tensors."""
    return f'["list",[{",".join([_TENSOR] * count)}]]'


def _sendable(part: Any) -> Tensor:
    if not isinstance(part, Tensor):
        kind = type(part).__name__
        raise TypeError(f"only tensors, None, and tuples, lists and dicts of them can be sent, not {kind}")
    unusual = part.is_meta or part.is_nested or part.is_quantized or hasattr(part, "placements")
    if unusual or part.layout is not torch.strided:
        raise TypeError("sparse, nested, quantized, meta and distributed tensors cannot be sent")
    return part


def _container_shape(container: Any, _: Items, shapes: Items) -> list[Any]:
    if isinstance(container, Mapping):
        if odd := [key for key in container if not isinstance(key, str | int)]:
            raise TypeError(f"a dict's keys must be strings or integers, but one is {odd[0]!r}")
        return ["dict", list(map(list, shapes))]
    plain = "tuple" if isinstance(container, tuple) else "list"
    return [class_name(type(container)) if hasattr(container, "_fields") else plain, [shape for _, shape in shapes]]


def unflatten(structure: str, tensors: Iterator[Any]) -> Any:
    """The inverse of `flatten`. The structure may come from another rank, so nothing about it is assumed."""
    return next(tensors) if structure == _TENSOR else _build(json.loads(structure), tensors, 0)


def _build(shape: Any, tensors: Iterator[Any], depth: int) -> Any:
    match shape if depth <= MAX_DEPTH else "too deep":
        case None:
            return None
        case "tensor":
            return next(tensors, None)
        case ["dict", list(items)]:
            return {key: _build(part, tensors, depth + 1) for key, part in items}
        case [str(kind), list(parts)]:
            built = [_build(part, tensors, depth + 1) for part in parts]
            named: Any = imported_class(kind)  # a named tuple keeps its class, if this rank has it
            known = named is not None and issubclass(named, tuple) and len(getattr(named, "_fields", "")) == len(built)
            return built if kind == "list" else tuple.__new__(named if known else tuple, built)
    raise ValueError("its structure is not one of tuples, lists and dicts")
