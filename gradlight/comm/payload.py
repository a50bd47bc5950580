"""Tensors as bytes on their way: inside the header, over gloo, or straight from device to device."""

import ctypes
import io
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from gradlight.comm.channel import DATA, Channel, Posted
from gradlight.comm.messages import Batch, Outgoing
from gradlight.comm.wire import FRAME_BYTES, Spec


def _carrier(channel: Channel, spec: Spec) -> torch.device:
    return channel.device(spec.device_type if spec.device_type == channel.direct_type else "cpu")


def _plain(channel: Channel, tensor: Tensor, spec: Spec) -> Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg().to(_carrier(channel, spec)).contiguous()
    return plain if plain.data_ptr() else torch.zeros_like(plain)  # autograd's lazy zeros have no memory


def small(channel: Channel, sends: Sequence[Outgoing]) -> bytes:
    """The messages' data, if it is little enough to ride along with the header, which saves a round trip."""
    pairs = [pair for message in sends for pair in zip(message.tensors, message.offer.specs, strict=True)]
    direct = any(spec.device_type == channel.direct_type for _, spec in pairs)
    if direct or sum(tensor.nbytes for tensor, _ in pairs) > FRAME_BYTES:
        return b""
    plains = (_plain(channel, *pair) for pair in pairs)
    return b"".join([ctypes.string_at(plain.data_ptr(), plain.nbytes) for plain in plains])


def post(channel: Channel, batch: Batch, delivered: Collection[int], arrived: Mapping[int, io.BytesIO]) -> list[Posted]:
    """Starts to move the batch, except what rode along to the peers in `delivered` or from those in `arrived`."""
    parts: list[tuple[bool, Tensor, Spec, int]] = []
    for incoming in batch.received:
        incoming.tensors = [spec.allocate(_carrier(channel, spec)) for spec in incoming.offer.specs]
        for tensor, spec in zip(incoming.tensors, incoming.offer.specs, strict=True):
            if incoming.peer in arrived and tensor.is_cpu:
                data = arrived[incoming.peer].read(tensor.nbytes)
                ctypes.memmove(tensor.data_ptr(), data, len(data))
            else:
                parts.append((False, tensor, spec, incoming.peer))
    for outgoing in batch.sent:
        if outgoing.peer not in delivered:
            pairs = zip(outgoing.tensors, outgoing.offer.specs, strict=True)
            parts += [(True, _plain(channel, tensor, spec), spec, outgoing.peer) for tensor, spec in pairs]
    direct, posted = [], []
    for sending, tensor, spec, peer in parts:
        if tensor.numel():
            raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)  # NCCL lacks several dtypes
            if spec.device_type == channel.direct_type:
                direct.append((sending, raw, peer))
            else:
                posted.append(channel.post(sending, raw, peer, DATA))
    if direct:
        channel.move_direct(direct)
    return posted


def land(channel: Channel, batch: Batch) -> None:
    """Once the data is here: puts on this rank's device what came from a device by way of the host."""
    for incoming in batch.received:
        pairs = zip(incoming.tensors, incoming.offer.specs, strict=True)
        incoming.tensors = [tensor.to(channel.device(spec.device_type)) for tensor, spec in pairs]
