"""Batches and random states as plain data, which `torch.load(weights_only=True)` accepts."""

import dataclasses
import random
from collections import deque
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gradlight.autograd.pytree import AttributeDict, Items, class_name, fold, imported_class

_KIND = "gradlight.kind"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def pack(value: Any) -> Any:
    """Raises TypeError for what cannot be stored."""
    return fold(value, _packed_leaf, _packed_container)


def _packed_leaf(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.is_nested or type(value) not in (Tensor, torch.nn.Parameter):
            value = _plain(value)
        return value.detach().to("cpu", copy=True)  # a view would bring its whole storage
    if isinstance(value, np.ndarray):
        return {_KIND: "array", "parts": torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))}
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) not in _PLAIN:
        raise TypeError(f"it holds a {type(value).__name__}")
    return value


def _plain(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        raise TypeError("it holds a nested tensor")
    return tensor.as_subclass(Tensor)


def _packed_container(value: Any, _: Items, items: Items) -> Any:
    parts: Any
    if isinstance(value, Mapping) or dataclasses.is_dataclass(type(value)):
        parts = {pack(key): part for key, part in items}
    elif isinstance(value, tuple | list | set | deque):
        parts = (type(value) if type(value) is set else tuple if isinstance(value, tuple) else list)(
            p for _, p in items
        )
    else:
        raise TypeError(f"it holds a {type(value).__name__}")
    return parts if type(value) is type(parts) else {_KIND: class_name(value), "parts": parts}


def unpack(value: Any) -> Any:
    """A container gets its class back if the program has already imported it. Nothing is imported or called."""
    if isinstance(value, tuple | list):
        return type(value)(map(unpack, value))
    if not isinstance(value, dict):
        return value
    if _KIND not in value:
        return {key: unpack(part) for key, part in value.items()}
    parts = unpack(value["parts"])
    if value[_KIND] == "array":
        return parts.numpy()
    kind: Any = imported_class(value[_KIND])
    if kind is None:
        return parts
    if dataclasses.is_dataclass(kind):
        made: Any = object.__new__(cast(type, kind))
        for field, part in parts.items():
            object.__setattr__(made, field, part)
        return made
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    return AttributeDict(parts) if issubclass(kind, Mapping) else parts


def random_state(device: torch.device) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
