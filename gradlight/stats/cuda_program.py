# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, misc"
# Triton compiles these functions from their source, and reads an annotation only as `tl.constexpr`.
"""The Triton program that summarizes one piece of one tensor.

Sums are in float64, where the squares of any narrower value fit, and of deviations from the piece's first value,
so that a large mean does not cancel the spread away. One read of each value is then enough.
"""

import triton
import triton.language as tl

from gradlight.stats import columns

BLOCK, WARPS = 2048, 8
COLUMNS, BINS, BIN_SHIFT = (tl.constexpr(n) for n in (columns.COLUMNS, columns.BINS, columns.BIN_SHIFT))
INF, FLOAT32_MAX = tl.constexpr(float("inf")), tl.constexpr(columns.FLOAT32_MAX)
WINDOW = tl.constexpr(64)  # bins of each sign, below a block's largest value, that are counted in registers


@triton.jit
def _load(address, offsets, length, KIND: tl.constexpr):
    """float32 or float64 values, with NaN past the end."""
    inside = offsets < length
    if KIND == "float64":
        values = tl.load(address.to(tl.pointer_type(tl.float64)) + offsets, inside)
    elif KIND == "float32":
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + offsets, inside)
    elif KIND == "float16":
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + offsets, inside).to(tl.float32)
    else:
        bits = tl.load(address.to(tl.pointer_type(tl.int16)) + offsets, inside)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return tl.where(inside, values, float("nan"))


@triton.jit
def _count(scaled, counted, bins):
    """An atomic for each value would queue up on the few busy bins, so those are counted locally first."""
    clamped = tl.minimum(tl.maximum(scaled, -FLOAT32_MAX), FLOAT32_MAX).to(tl.float32)
    place = (clamped.to(tl.int32, bitcast=True) >> BIN_SHIFT) & (BINS - 1)
    negative, size = place // (BINS // 2), place % (BINS // 2)
    top = tl.max(tl.where(counted, size, 0))
    near = counted & (top - size < WINDOW - 1)
    counts = tl.histogram(tl.where(near, top - size + negative * WINDOW, WINDOW - 1), 2 * WINDOW)
    slot = tl.arange(0, 2 * WINDOW)
    target = bins + top - slot % WINDOW + slot // WINDOW * (BINS // 2)
    tl.atomic_add(target, counts.to(tl.int64), (counts > 0) & (slot != WINDOW - 1), sem="relaxed")
    tl.atomic_add(bins + place, tl.full(place.shape, 1, tl.int64), counted & ~near, sem="relaxed")


@triton.jit
def _unit(address, length, BLOCK: tl.constexpr):
    """Only float64's own squares can overflow, so only it is read first for its largest value."""
    top = tl.zeros((BLOCK,), tl.float64)
    start = length * 0
    while start < length:
        size = tl.abs(_load(address, start + tl.arange(0, BLOCK), length, "float64"))
        top = tl.maximum(top, tl.where(size < INF, size, 0.0))
        start += BLOCK
    largest = tl.max(top)
    return tl.where(largest > 0, largest, 1.0)


@triton.jit
def scan(pieces, factor, rows, bins, KIND: tl.constexpr, HISTOGRAM: tl.constexpr, BLOCK: tl.constexpr):
    piece = tl.program_id(0)
    address, length, owner = (
        tl.load(pieces + 3 * piece),
        tl.load(pieces + 3 * piece + 1),
        tl.load(pieces + 3 * piece + 2),
    )
    scale, lanes = tl.load(factor), tl.arange(0, BLOCK)
    unit = _unit(address, length, BLOCK) if KIND == "float64" else 1.0
    first = _load(address, tl.arange(0, 1), length, KIND).to(tl.float64)
    shift = tl.sum(tl.where(tl.abs(first) < INF, first, 0.0)) / unit
    total, squares, absolute = (
        tl.zeros((BLOCK,), tl.float64),
        tl.zeros((BLOCK,), tl.float64),
        tl.zeros((BLOCK,), tl.float64),
    )
    top = tl.zeros((BLOCK,), tl.float64 if KIND == "float64" else tl.float32)
    finite_count, zero_count = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    start = length * 0
    while start < length:
        raw = _load(address, start + lanes, length, KIND)
        finite = tl.abs(raw) < INF
        finite_count += finite.to(tl.int32)
        zero_count += (raw == 0).to(tl.int32)
        raw = tl.where(finite, raw, 0.0)
        top = tl.maximum(top, tl.abs(raw))
        values = raw.to(tl.float64)
        if HISTOGRAM:
            _count(values * scale, raw != 0, bins + owner * BINS)
        if KIND == "float64":
            values = values / unit
        deviations = tl.where(finite, values - shift, 0.0)
        total += deviations
        squares += deviations * deviations
        absolute += tl.abs(values)
        start += BLOCK
    n = tl.sum(finite_count).to(tl.float64)
    offset = tl.sum(total) / tl.maximum(n, 1.0)
    variance = tl.maximum(tl.sum(squares) / tl.maximum(n, 1.0) - offset * offset, 0.0)
    row = rows + piece * COLUMNS  # in the order of columns.py
    tl.store(row, length.to(tl.float64))
    tl.store(row + 1, length.to(tl.float64) - n)
    tl.store(row + 2, tl.sum(zero_count).to(tl.float64))
    tl.store(row + 3, (shift + offset) * unit * scale)
    tl.store(row + 4, tl.sqrt(variance) * unit * scale)
    tl.store(row + 5, tl.sum(absolute) / tl.maximum(n, 1.0) * unit * scale)
    tl.store(row + 6, tl.max(top).to(tl.float64) * scale)
