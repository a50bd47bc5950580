"""The header that two ranks swap: what each has to send, and expects to receive.

It is JSON. The serial numbers, which change from step to step, follow it, each on a line of its own: one for each
offer, and then one for each want.
"""

import functools
import itertools
import json
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlight.comm import tree
from gradlight.comm.errors import Call

MAX_HEADER_BYTES = 1 << 20
MAX_DIMS = 64
_DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

remembered = functools.lru_cache(maxsize=256)


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    device_type: str
    wants_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        return _spec_of(tensor.dtype, tensor.shape, tensor.device, tensor.requires_grad and torch.is_grad_enabled())

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=_DTYPES[self.dtype], device=device)


@remembered
def _spec_of(dtype: torch.dtype, shape: torch.Size, device: torch.device, wants_grad: bool) -> Spec:
    return Spec(str(dtype), tuple(shape), device.type, wants_grad)


class Offer(NamedTuple):
    """A message that a rank has to send."""

    tree: str
    specs: tuple[Spec, ...]
    answers: tuple[int, ...]  # for a gradient, the source and destination of the message that it belongs to
    via: int | None  # the rank that its gradient comes back through

    @property
    @remembered
    def nbytes(self) -> int:
        return sum(math.prod(spec.shape) * _DTYPES[spec.dtype].itemsize for spec in self.specs)

    @property
    @remembered
    def differentiable(self) -> tuple[int, ...]:
        """The places of the tensors whose gradients must go back."""
        return tuple(place for place, spec in enumerate(self.specs) if spec.wants_grad)


class Want(NamedTuple):
    """A message that a rank expects."""

    answers: tuple[int, ...]
    via: int | None
    grad_enabled: bool


class Header(NamedTuple):
    call: Call
    busy: bool  # whether the same call has other peers
    max_bytes: int
    offers: tuple[Offer, ...]
    wants: tuple[Want, ...]


def too_big(offer: Offer, max_bytes: int) -> str | None:
    if offer.nbytes <= max_bytes:
        return None
    return (
        f"the message has {offer.nbytes} bytes, and the limit is {max_bytes}. Split it, or raise "
        "cross_rank(max_bytes=) on both ranks"
    )


def encoded(header: Header) -> bytes:
    """Raises ValueError past a limit."""
    for offer in header.offers:
        if problem := too_big(offer, header.max_bytes):
            raise ValueError(problem)
    text = _encode(header).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"its description takes {len(text)} bytes, and the limit is {MAX_HEADER_BYTES}")
    return text


def decoded(text: bytes) -> Header:
    """Raises ValueError unless every field is what it should be."""
    try:
        (op, phase), busy, max_bytes, offers, wants = json.loads(text)
        return Header(
            Call(str(op), str(phase)),
            bool(busy),
            int(max_bytes),
            tuple(_offer(*offer) for offer in offers),
            tuple(Want(*_route(answers, via), bool(grad_enabled)) for answers, via, grad_enabled in wants),
        )
    except (TypeError, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from error


def _route(answers: list[Any], via: Any) -> tuple[tuple[int, ...], int | None]:
    return tuple(map(int, answers)), None if via is None else int(via)


def _offer(structure: str, specs: list[Any], answers: list[Any], via: Any) -> Offer:
    leaves = itertools.count()
    tree.unflatten(structure, leaves)
    if next(leaves) != len(specs):
        raise ValueError("its structure and its tensors differ in number")
    return Offer(structure, tuple(_spec(*spec) for spec in specs), *_route(answers, via))


def _spec(dtype: str, shape: list[int], device_type: str, wants_grad: bool) -> Spec:
    if dtype not in _DTYPES:
        raise ValueError(f"{dtype!r} is not a dtype")
    sizes = len(shape) <= MAX_DIMS and all(type(size) is int and size >= 0 for size in shape)
    if not sizes or math.prod(size or 1 for size in shape) >= 1 << 62:
        raise ValueError(f"{shape!r} is not a shape")
    if wants_grad and not (_DTYPES[dtype].is_floating_point or _DTYPES[dtype].is_complex):
        raise ValueError(f"{dtype} cannot have a gradient")
    return Spec(dtype, tuple(shape), str(device_type), bool(wants_grad))
