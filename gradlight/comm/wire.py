"""The header that two ranks swap before any data moves: what each has to send, and expects to receive.

It is JSON in a frame of fixed size, so that a rank can always receive it whatever its peer is doing. Text
that does not fit follows in a second message, whose length the frame gives. Data that fits rides along.
"""

import itertools
import json
import math
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlight.comm import tree
from gradlight.comm.errors import Call

FRAME_BYTES = 4096
MAX_HEADER_BYTES = 1 << 20
MAX_DIMS = 64
_HEAD = struct.Struct("<4sIII")  # magic, version, length of the text, length of the data that rides along
_MAGIC, _VERSION = b"grdl", 1
_ROOM = FRAME_BYTES - _HEAD.size
_DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# (source, destination, serial number on that link). A gradient names the message that it answers.
MessageId = tuple[int, ...]


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    device_type: str
    wants_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        wants_grad = tensor.requires_grad and torch.is_grad_enabled()
        return Spec(str(tensor.dtype), tuple(tensor.shape), tensor.device.type, wants_grad)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=_DTYPES[self.dtype], device=device)


class Offer(NamedTuple):
    """A message that a rank has to send."""

    tree: Any
    specs: list[Spec]
    answers: MessageId  # empty unless it carries a gradient
    via: int | None  # the rank that its gradient comes back through

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs)


class Want(NamedTuple):
    """A message that a rank expects. A relay knows only the first two parts of `answers`."""

    answers: MessageId
    via: int | None
    grad_enabled: bool


class Header(NamedTuple):
    call: Call
    busy: bool  # whether the same call has other peers
    offers: list[Offer]
    wants: list[Want]
    static: bool  # whether the scope is
    moved: int  # messages so far between the two ranks, with or without a header


def pack(header: Header, data: bytes = b"") -> tuple[bytearray, bytearray]:
    """The frame, and the text that does not fit in it. The offers' `data` is left out if it does not fit."""
    text = _encode(header).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"its description takes {len(text)} bytes, and the limit is {MAX_HEADER_BYTES}")
    data = data if len(text) + len(data) <= _ROOM else b""
    frame = _HEAD.pack(_MAGIC, _VERSION, len(text), len(data)) + text[:_ROOM] + data
    return bytearray(frame.ljust(FRAME_BYTES)), bytearray(text[_ROOM:])


def overflow(frame: bytearray) -> int:
    """How many bytes of text follow the frame."""
    magic, version, length, _ = _HEAD.unpack_from(frame)
    if (magic, version) != (_MAGIC, _VERSION):
        raise ValueError("it is not from this version of gradlight")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"it claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    return max(int(length) - _ROOM, 0)


def carried(frame: bytearray) -> bytearray:
    """The data that rode along: all of the offers', or none."""
    _, _, length, size = _HEAD.unpack_from(frame)
    start = _HEAD.size + length
    return frame[start : start + size]


def unpack(frame: bytearray, rest: bytearray) -> Header:
    """Raises ValueError unless every field is what it should be."""
    try:
        text = (frame[_HEAD.size :] + rest)[: _HEAD.unpack_from(frame)[2]]
        (op, phase), busy, offers, wants, static, moved = json.loads(text.decode())
        header = Header(
            Call(str(op), str(phase)),
            bool(busy),
            [_offer(*offer) for offer in offers],
            [Want(tuple(answers), via, bool(grad_enabled)) for answers, via, grad_enabled in wants],
            bool(static),
            moved,
        )
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from error
    if (size := len(carried(frame))) and size != sum(offer.nbytes for offer in header.offers):
        raise ValueError("its data and its tensors differ in size")
    return header


def _offer(shape: Any, specs: list[Any], answers: list[int], via: int | None) -> Offer:
    leaves = itertools.count()
    tree.unflatten(shape, leaves)
    if next(leaves) != len(specs):
        raise ValueError("its structure and its tensors differ in number")
    return Offer(shape, [_spec(*spec) for spec in specs], tuple(answers), via)


def _spec(dtype: str, shape: list[int], device_type: str, wants_grad: bool) -> Spec:
    if dtype not in _DTYPES:
        raise ValueError(f"{dtype!r} is not a dtype")
    sizes = len(shape) <= MAX_DIMS and all(type(size) is int and size >= 0 for size in shape)
    if not sizes or math.prod(size or 1 for size in shape) >= 1 << 62:
        raise ValueError(f"{shape!r} is not a shape")
    if wants_grad and not (_DTYPES[dtype].is_floating_point or _DTYPES[dtype].is_complex):
        raise ValueError(f"{dtype} cannot have a gradient")
    return Spec(dtype, tuple(shape), str(device_type), bool(wants_grad))
