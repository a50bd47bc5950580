"""Frames of any length between two ranks, in order, over gloo. A frame is a header and the bytes of some tensors.

gloo sends nothing until it hears that the receive is posted, which costs a round trip. So each rank always keeps the
receive for its peer's next frame posted, and a frame leaves at once, even while the peer is computing.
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

MAX_FRAME_BYTES = 3 << 20  # only the pages that frames have reached take memory
_PREFIX = struct.Struct("<4sIII")  # magic, version, length of the header, length of the data
_MAGIC, _VERSION = b"grdl", 3

# gloo's tags keep these streams apart from each other, and from the user's own sends on the same group.
_FRAME, _REST, _DATA = range(0x677200, 0x677203)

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


class Mailbox:
    """This rank's end. Every tensor given to it must be contiguous and on the host."""

    def __init__(self, host: Any, peer: int) -> None:
        self._host, self._peer = host, peer
        self._inbox, self._outbox = _Buffer(MAX_FRAME_BYTES), _Buffer(MAX_FRAME_BYTES)
        self._signal = _Buffer(FIXED_BYTES or 1).part(0, None)
        self._unread = 0  # the address of the data that `read` takes next
        # gloo may still use their buffers after a failure, so they are dropped only after a success.
        self._in_flight: list[Any] = []
        self._arrival: Any = None
        self.reopen()

    def send(self, header: bytes, tensors: Sequence[Tensor]) -> None:
        """Starts to send a frame, with a copy of the tensors. Call `finish` before the next."""
        outbox, start = self._outbox, _PREFIX.size + len(header)
        end = start
        for tensor in tensors:
            assert end + tensor.nbytes <= MAX_FRAME_BYTES
            ctypes.memmove(outbox.address + end, tensor.data_ptr(), tensor.nbytes)
            end += tensor.nbytes
        outbox.memory[:start] = _PREFIX.pack(_MAGIC, _VERSION, len(header), end - start) + header
        self._in_flight.append(self._post(True, outbox.part(0, FIXED_BYTES or end), _FRAME))
        if 0 < FIXED_BYTES < end:
            self._in_flight.append(self._post(True, outbox.part(FIXED_BYTES, end), _REST))

    def receive(self, deadline: float) -> tuple[bytes, int]:
        """The next frame's header and the size of its data. Follow it with `read`, if there is any, and `reopen`."""
        inbox = self._inbox
        self._await_arrival(deadline)
        magic, version, length, nbytes = _PREFIX.unpack_from(inbox.memory)
        start = _PREFIX.size + length
        end = start + nbytes
        if magic != _MAGIC or version != _VERSION:
            raise ValueError("it is not from this version of gradlight")
        if end > MAX_FRAME_BYTES:
            raise ValueError(f"it claims {end} bytes, and the limit is {MAX_FRAME_BYTES}")
        if 0 < FIXED_BYTES < end:
            self._arrival = self._post(False, inbox.part(FIXED_BYTES, end), _REST)
            self._await_arrival(deadline)
        self._unread = inbox.address + start
        return inbox.memory[_PREFIX.size : start], nbytes

    def read(self, tensors: Sequence[Tensor]) -> None:
        """Fills the tensors with the next of the frame's data, which the caller knows to be there."""
        for tensor in tensors:
            ctypes.memmove(tensor.data_ptr(), self._unread, tensor.nbytes)
            self._unread += tensor.nbytes

    def reopen(self) -> None:
        """Lets the next frame overwrite this one."""
        try:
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
