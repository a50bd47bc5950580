"""Frames of any length between two ranks, in order, over gloo. A frame is a header and the bytes of some tensors.

gloo sends nothing until it hears that the receive is posted, which costs a round trip. So each rank always keeps the
receive for its peer's next frame posted, and a frame leaves at once, even while the peer is computing.

A frame's data is copied in and out of a buffer. But once a large tensor's size has come twice in a row, that size gets
a lane: a receive of its own that stays posted. Such a tensor then goes from the sender's memory into the result.
"""

import ctypes
import functools
import mmap
import os
import struct
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from gradlight.comm.errors import PeerFailure
from gradlight.comm.wire import HOST, Spec

MAX_FRAME_BYTES = 4 << 20  # only the pages that frames have reached take memory
_PREFIX = struct.Struct("<4sIIII")  # magic, version, length of the header, length of the data, number of tensors
_MAGIC, _VERSION = b"grdl", 3

# gloo's tags keep these streams apart from each other, and from the user's own sends on the same group.
_FRAME, _REST, _DATA, _FIRST_LANE = range(0x677200, 0x677204)
LEAST_FOR_A_LANE = 1 << 18  # bytes. Copying less takes no longer than a second message.
_MOST_LANES = 4  # gloo cannot take a receive back, so a lane is for good

# gloo's TCP transport lets a message be shorter than the buffer that receives it. Its others, as on macOS and Windows,
# do not. There a frame is padded or cut to this fixed length, and the rest of it follows in a second message.
_TCP = sys.platform == "linux" and os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP").startswith("TCP")
FIXED_BYTES = 0 if _TCP else 4096


class _Buffer:
    """Room for one frame, to be written as bytes and posted as a tensor."""

    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size)
        tensor = torch.frombuffer(self.memory, dtype=torch.uint8)
        self.address = tensor.data_ptr()
        self.part = functools.lru_cache(maxsize=32)(lambda start, end: tensor[start:end])


class _Lanes(dict[int, int]):
    """The tag for each size that has a lane, in one direction. Both ends see the same frames, and so have the same."""

    _last = 0

    def take(self, nbytes: int, tensors: int) -> int | None:
        """For a frame with so much data: the tag of the lane that it takes, if any. It may open one for the next."""
        if tensors != 1 or nbytes < LEAST_FOR_A_LANE:
            return None
        if (tag := self.get(nbytes)) is None and nbytes == self._last and len(self) < _MOST_LANES:
            self[nbytes] = _FIRST_LANE + len(self)
        self._last = nbytes
        return tag


class Mailbox:
    """This rank's end. Every tensor given to it must be contiguous and on the host."""

    def __init__(self, host: Any, peer: int) -> None:
        self._host, self._peer = host, peer
        self._inbox, self._outbox = _Buffer(MAX_FRAME_BYTES), _Buffer(MAX_FRAME_BYTES)
        self._signal = _Buffer(FIXED_BYTES or 1).part(0, None)
        self._lanes_out, self._lanes_in = _Lanes(), _Lanes()
        self._standing: dict[int, tuple[Tensor, Any]] = {}  # for each lane's size, the posted tensor and its receive
        self._unread: int | Tensor = 0  # the address of the data that `read` takes next, or what came by a lane
        # gloo may still use their buffers after a failure, so they are dropped only after a success.
        self._in_flight: list[Any] = []
        self._arrival: Any = None
        self.reopen()

    def send(self, header: bytes, tensors: Sequence[Tensor], nbytes: int) -> None:
        """Starts to send a frame, with tensors of so many bytes. Call `finish` before the next, or changing them."""
        outbox, lane = self._outbox, self._lanes_out.take(nbytes, len(tensors))
        start = end = _PREFIX.size + len(header)
        for tensor in () if lane else tensors:
            assert end + tensor.nbytes <= MAX_FRAME_BYTES
            ctypes.memmove(outbox.address + end, tensor.data_ptr(), tensor.nbytes)
            end += tensor.nbytes
        outbox.memory[:start] = _PREFIX.pack(_MAGIC, _VERSION, len(header), nbytes, len(tensors)) + header
        if lane:  # first, so that the header wakes the peer only when all is there
            self._in_flight.append(self._post(True, tensors[0].detach(), lane))
        self._in_flight.append(self._post(True, outbox.part(0, FIXED_BYTES or end), _FRAME))
        if 0 < FIXED_BYTES < end:
            self._in_flight.append(self._post(True, outbox.part(FIXED_BYTES, end), _REST))

    def receive(self, deadline: float) -> tuple[bytes, int]:
        """The next frame's header and the size of its data. Follow it with `read`, if there is any, and `reopen`."""
        inbox = self._inbox
        self._await_arrival(deadline)
        magic, version, length, nbytes, tensors = _PREFIX.unpack_from(inbox.memory)
        start = _PREFIX.size + length
        if magic != _MAGIC or version != _VERSION:
            raise ValueError("it is not from this version of gradlight")
        if start + nbytes > MAX_FRAME_BYTES:
            raise ValueError(f"it claims {start + nbytes} bytes, and the limit is {MAX_FRAME_BYTES}")
        self._unread, end = inbox.address + start, start + nbytes
        if self._lanes_in.take(nbytes, tensors):
            self._wait(self._standing[nbytes][1], deadline)
            self._unread, end = self._standing.pop(nbytes)[0], start
        if 0 < FIXED_BYTES < end:
            self._arrival = self._post(False, inbox.part(FIXED_BYTES, end), _REST)
            self._await_arrival(deadline)
        return inbox.memory[_PREFIX.size : start], nbytes

    def read(self, specs: Sequence[Spec]) -> list[Tensor]:
        """The frame's next tensors, which the caller knows to be there."""
        tensors = []
        for spec in specs:
            if isinstance(self._unread, Tensor):
                tensors.append(spec.over(self._unread.untyped_storage()))
            else:
                tensors.append(tensor := spec.allocate(HOST))
                ctypes.memmove(tensor.data_ptr(), self._unread, tensor.nbytes)
                self._unread += tensor.nbytes
        return tensors

    def reopen(self) -> None:
        """Lets the next frame overwrite this one."""
        self._unread = 0
        try:
            for nbytes, tag in self._lanes_in.items():
                if nbytes not in self._standing:
                    tensor = torch.empty(nbytes, dtype=torch.uint8, device=HOST)
                    self._standing[nbytes] = tensor, self._post(False, tensor, tag)
            self._arrival = self._post(False, self._inbox.part(0, FIXED_BYTES or None), _FRAME)
        except PeerFailure:  # The peer may simply have finished. If more is awaited from it, that will raise.
            self._arrival = None

    def signal(self) -> None:
        """Sends a frame that says nothing. The peer takes it with `await_signal`."""
        self._in_flight.append(self._post(True, self._signal, _FRAME))

    def await_signal(self, deadline: float) -> None:
        self._await_arrival(deadline)
        self.reopen()

    def move(self, sending: bool, tensor: Tensor) -> None:
        """Starts to send or fill a tensor outside any frame, with no copy. Both ranks must know its size."""
        self._in_flight.append(self._post(sending, tensor, _DATA))

    def finish(self, deadline: float) -> None:
        """Waits for all that `send`, `signal` and `move` have started."""
        for work in self._in_flight:
            self._wait(work, deadline)
        self._in_flight.clear()

    def _await_arrival(self, deadline: float) -> None:
        self._arrival = self._arrival or self._post(False, self._inbox.part(0, FIXED_BYTES or None), _FRAME)
        self._wait(self._arrival, deadline)

    def _post(self, sending: bool, tensor: Tensor, tag: int) -> Any:
        try:
            return (self._host.send if sending else self._host.recv)([tensor], self._peer, tag)
        except (RuntimeError, ReferenceError) as error:
            raise PeerFailure(self._peer, error) from error

    def _wait(self, work: Any, deadline: float) -> None:
        try:
            work.wait(timedelta(0, max(deadline - time.monotonic(), 0) + 0.002))
        except RuntimeError as error:
            raise PeerFailure(self._peer, error) from error
