"""A tensor to the other rank and its gradient back, with hand-written Functions as the peers."""

import time

import numpy as np
import torch
import torch.distributed as dist

import gradlight as gl
from benchmarks.timing import interleaved, on_two_ranks, report


def raw(tensor, peer, like=None):
    """The receiver knows the shape."""
    if tensor is not None:
        return dist.send(tensor, peer)
    dist.recv(received := torch.empty_like(like), peer)
    return received


def three_messages(tensor, peer, like=None):
    """The number of dimensions, the shape, and the data."""
    if tensor is not None:
        for part in (tensor.new_tensor([tensor.ndim], dtype=int), tensor.new_tensor(tensor.shape, dtype=int), tensor):
            dist.send(part, peer)
        return None
    dist.recv(ndim := like.new_empty(1, dtype=int), peer)
    dist.recv(shape := like.new_empty(int(ndim), dtype=int), peer)
    dist.recv(received := like.new_empty(shape.tolist()), peer)
    return received


class Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, move):
        ctx.like, ctx.move = x.detach(), move
        move(x, 1)
        return x.new_zeros(())

    @staticmethod
    def backward(ctx, _):
        return ctx.move(None, 1, ctx.like), None


class Recv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, like, move):
        ctx.move = move
        return move(None, 0, like)

    @staticmethod
    def backward(ctx, grad):
        ctx.move(grad, 0)
        return None, None


class Loss(torch.autograd.Function):
    """Costs nothing, so that only communication is timed."""

    @staticmethod
    def forward(ctx, received, grad):
        ctx.grad = grad
        return received.new_zeros(())

    @staticmethod
    def backward(ctx, _):
        return ctx.grad, None


def compare(rank, x, rounds, clock):
    grad = torch.ones_like(x)

    def by_hand(move):
        x.grad = None
        (Send.apply(x, move) if rank == 0 else Loss.apply(Recv.apply(x, move), grad)).backward()

    def bare():
        raw(grad if rank == 0 else None, 1 - rank, grad)
        raw(grad if rank == 1 else None, 1 - rank, grad)

    def ours():
        x.grad = None
        with gl.cross_rank() as scope:
            scope.join(gl.send(x, 1) if rank == 0 else Loss.apply(gl.recv(0), grad)).backward()

    variants = {"three messages": lambda: by_hand(three_messages), "gradlight": ours}
    variants |= {"raw in a Function": lambda: by_hand(raw), "raw, no autograd": bare}
    # Each call is timed alone: with few cores, gloo now and then loses a whole time slice, which would swamp a mean.
    times = interleaved(variants, rounds, clock=clock)
    dist.all_gather_object(ranks := [None, None], times)
    return {name: np.mean([own[name] for own in ranks], 0) for name in times}


def main(rank, device):
    for label, size, rounds in (("1 KB", 1 << 8, 1200), ("1 MB", 1 << 18, 400), ("32 MB", 1 << 23, 30)):
        x = torch.ones(size, device=device, requires_grad=True)
        for what, clock in (("the calling threads' CPU time", time.thread_time), ("wall clock", time.perf_counter)):
            times = compare(rank, x, rounds, clock)
            if rank == 0:
                report(f"Forward and backward of {label} on {dist.get_backend()}: {what}", times)


if __name__ == "__main__":
    on_two_ranks(main)
