"""Cutting a batch into micro-batches."""

from typing import Any

from gradlight.autograd.outputs import map_tensors, tensors_in


def batch_size(value: Any) -> int:
    for tensor in tensors_in(value):
        if tensor.ndim:
            return len(tensor)
    raise ValueError("the batch's inputs hold no tensor with samples along dimension 0.")


def spans(size: int, parts: int) -> list[range]:
    """At most `parts` runs of samples, none empty, whose lengths differ by one at most."""
    parts = max(min(parts, size), 1)
    return [range(size * part // parts, size * (part + 1) // parts) for part in range(parts)]


def cut(value: Any, span: range, size: int) -> Any:
    """Those samples of each tensor. A tensor with another length, such as a shared mask, stays whole."""
    return map_tensors(lambda t: t[span.start : span.stop] if t.ndim and len(t) == size else t, value)
