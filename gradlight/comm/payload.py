"""The three ways that tensors travel: in the header's frame, after it over gloo, or from device to device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradlight.comm.channel import HOST, Channel
from gradlight.comm.messages import Incoming, Outgoing
from gradlight.comm.wire import Offer, Spec

# Data in a frame is copied at both ends. Past this size, that costs more than the round trip that it saves.
MAX_INLINE_BYTES = 1 << 20


def inline_bytes(offers: tuple[Offer, ...], direct_type: str | None) -> int:
    """How much data goes in the frame of a header with these offers: all of theirs, or none."""
    nbytes = sum(offer.nbytes for offer in offers)
    direct = any(spec.device_type == direct_type for offer in offers for spec in offer.specs)
    return 0 if direct or nbytes > MAX_INLINE_BYTES else nbytes


def _carrier(channel: Channel, spec: Spec) -> torch.device:
    return channel.device_for(spec.device_type) if spec.device_type == channel.direct_type else HOST


def plain_tensors(channel: Channel, sends: Sequence[Outgoing]) -> list[Tensor]:
    """The messages' tensors where they travel from, with memory that holds just their values, in order."""
    plains = []
    for message in sends:
        for tensor, spec in zip(message.tensors, message.offer.specs, strict=True):
            carrier = _carrier(channel, spec)
            lazy = tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr()  # autograd's zeros have no memory
            usable = not lazy and tensor.is_contiguous() and tensor.device == carrier
            plains.append(tensor if usable else spec.allocate(carrier).copy_(tensor.detach()))
    return plains


def allocate(channel: Channel, offer: Offer) -> list[Tensor]:
    return [spec.allocate(_carrier(channel, spec)) for spec in offer.specs]


def post(channel: Channel, messages: Sequence[Outgoing | Incoming]) -> None:
    """Starts to move data that was in no frame, straight from the sender's tensors into the receiver's."""
    direct = []
    for message in messages:
        sending = isinstance(message, Outgoing)
        tensors = plain_tensors(channel, [message]) if isinstance(message, Outgoing) else message.tensors
        for tensor, spec in zip(tensors, message.offer.specs, strict=True):
            if not tensor.numel():
                continue
            if spec.device_type == channel.direct_type:  # as bytes, because NCCL lacks some dtypes
                raw = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
                direct.append((sending, raw, message.peer))
            else:
                channel.mailboxes[message.peer].move(sending, tensor.detach() if sending else tensor)
    if direct:
        channel.move_direct(direct)


def land(channel: Channel, message: Incoming) -> None:
    """Once the data is here: puts on this rank's device what came from a device by way of the host."""
    for place, spec in enumerate(message.offer.specs):
        if spec.device_type not in ("cpu", channel.direct_type):
            channel.detoured = True
            message.tensors[place] = message.tensors[place].to(channel.device_for(spec.device_type))
