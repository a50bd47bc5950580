# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, misc"
# Triton compiles these functions from their source, and reads an annotation only as `tl.constexpr`.
"""The Triton program that summarizes one piece of one tensor.

An ordinary piece is read once, 16 bytes to a load, and summed as it is in float32. Consumer GPUs are up to 64 times
slower in float64, so only float64 tensors are summed in that. Plain sums are not accurate if the piece holds a NaN or
an Inf, if its squares leave the type's range, or if its mean dwarfs its spread. Such a piece is read again with care:
non-finite values are left out, and the rest are scaled by a power of two and measured from their mean.
"""

import triton
import triton.language as tl

from gradlight.stats import columns

WARPS = 4
THREADS = tl.constexpr(32 * WARPS)
COLUMNS, BINS, BIN_SHIFT = (tl.constexpr(n) for n in (columns.COLUMNS, columns.BINS, columns.BIN_SHIFT))
INF, FLOAT32_MAX = tl.constexpr(float("inf")), tl.constexpr(columns.FLOAT32_MAX)
LAST_BIN = tl.constexpr(255 * columns.BINS_PER_OCTAVE - 1)  # of each sign; it ends where float32 does
WINDOW = tl.constexpr(64)  # bins of each sign, below a block's largest value, that are counted within the program
SPAN = tl.constexpr(32)  # blocks that a thread adds up in a row, which bounds its rounding error
SMALL = tl.constexpr(1e-12)  # if no value is larger, squares that underflow could matter
# At worst, one read finds the largest finite value, one the mean, one refines that, and one measures the spread.
CAREFUL_READS = tl.constexpr(4)


@triton.jit
def _load(address, offsets, inside, KIND: tl.constexpr, ALIGNED: tl.constexpr):
    """float32 or float64 values, and zeros where `inside` is false."""
    if KIND == "float64":
        pointer = address.to(tl.pointer_type(tl.float64))
    elif KIND == "float32":
        pointer = address.to(tl.pointer_type(tl.float32))
    elif KIND == "float16":
        pointer = address.to(tl.pointer_type(tl.float16))
    else:
        pointer = address.to(tl.pointer_type(tl.int16))  # older GPUs have no bfloat16
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    values = tl.load(pointer + offsets, inside, other=0)
    if KIND == "bfloat16":
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif KIND == "float16":
        values = values.to(tl.float32)
    return values


@triton.jit
def _bin(values, scale):
    """For each value: whether it is in a bin at all, whether it is negative, and its bin among those of its sign."""
    if values.dtype == tl.float64:
        scaled = tl.minimum(tl.abs(values) * scale, FLOAT32_MAX).to(tl.float32)
    else:
        # With the scale split into two float32 numbers, the product rounds as it would from float64.
        high = scale.to(tl.float32)
        scaled = tl.fma(values, high, values * (scale - high.to(tl.float64)).to(tl.float32))
    size = tl.minimum((scaled.to(tl.int32, bitcast=True) >> BIN_SHIFT) & (BINS // 2 - 1), LAST_BIN)
    return (values != 0) & (tl.abs(values) < INF), (values < 0).to(tl.int32), size


@triton.jit
def _count_each(counted, negative, size, bins):
    places = tl.reshape(tl.where(counted, size + negative * (BINS // 2), -1), (size.numel,), can_reorder=True)
    tl.atomic_add(bins + places, tl.full(places.shape, 1, tl.int64), places >= 0, sem="relaxed")


@triton.jit
def _count_block(block, scale, bins):
    """An atomic for each value would queue up on the few busy bins, so those are counted locally first."""
    counted, negative, size = _bin(block, scale)
    top, bottom = tl.max(tl.where(counted, size, 0)), tl.min(tl.where(counted, size, LAST_BIN))
    near = counted & (top - size < WINDOW - 1)
    slots = tl.where(near, top - size + negative * WINDOW, WINDOW - 1)  # that last slot takes all other values
    counts = tl.histogram(tl.reshape(slots, (slots.numel,), can_reorder=True), 2 * WINDOW)
    slot = tl.arange(0, 2 * WINDOW)
    target = bins + (top - slot % WINDOW + slot // WINDOW * (BINS // 2))
    tl.atomic_add(target, counts.to(tl.int64), (counts > 0) & (slot != WINDOW - 1), sem="relaxed")
    if top - bottom >= WINDOW - 1:
        _count_each(counted & ~near, negative, size, bins)


@triton.jit
def _row_sums(values, inside, factor, shift, CAREFUL: tl.constexpr):
    """(finite, nonzero, largest, absolute, total, squares) of each row. Only a careful read counts the finite."""
    if CAREFUL:
        finite = inside & (tl.abs(values) < INF)
        values = tl.where(finite, values, 0.0)
        scaled = values * factor
        deviations = tl.where(finite, scaled - shift, 0.0)
        count = tl.sum(finite.to(tl.int32), 1)
    else:
        scaled, deviations, count = values, values, tl.zeros((values.shape[0],), tl.int32)
    return (
        count,
        tl.sum((values != 0).to(tl.int32), 1),
        tl.max(tl.abs(values), 1),
        tl.sum(tl.abs(scaled), 1),
        tl.sum(deviations, 1),
        tl.sum(deviations * deviations, 1),
    )


@triton.jit
def _added(a, b):
    return a[0] + b[0], a[1] + b[1], tl.maximum(a[2], b[2]), a[3] + b[3], a[4] + b[4], a[5] + b[5]


@triton.jit
def _over_rows(sums):
    return tl.sum(sums[0]), tl.sum(sums[1]), tl.max(sums[2]), tl.sum(sums[3]), tl.sum(sums[4]), tl.sum(sums[5])


@triton.jit
def _read(address, length, factor, shift, scale, bins, KIND: tl.constexpr, CAREFUL: tl.constexpr, COUNT: tl.constexpr):
    """The piece's sums, as `_row_sums` lists them. With `COUNT` its values are also added to `bins`.

    A row of a block is one aligned vector of 16 bytes, which one thread loads and sums by itself.
    """
    VECTOR: tl.constexpr = 2 if KIND == "float64" else 4 if KIND == "float32" else 8
    # More loads in flight hide more of the memory's latency, and take more registers.
    ROWS: tl.constexpr = THREADS * (1 if CAREFUL else 4 if KIND == "float32" and not COUNT else 2)
    head = tl.minimum(((-address & 15) // (16 // VECTOR)).to(tl.int32), length)
    vectors = (length - head) // VECTOR

    # The few values before the first aligned vector, and after the last, are loaded one by one.
    place = tl.arange(0, 2 * VECTOR)[:, None]
    offsets = tl.where(place < head, place, place + vectors * VECTOR)
    ends = _load(address, offsets, offsets < length, KIND, False)
    if COUNT:
        counted, negative, size = _bin(ends, scale)
        _count_each(counted, negative, size, bins)
    sums = _over_rows(_row_sums(ends, offsets < length, factor, shift, CAREFUL))

    address += head * (16 // VECTOR)
    done = vectors * 0
    while done < vectors:
        stop = tl.minimum(done + SPAN * ROWS, vectors)
        integers, floats = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), ends.dtype)
        span = integers, integers, floats, floats, floats, floats
        while done < stop:
            row = done + tl.arange(0, ROWS)[:, None]
            block = _load(address, row * VECTOR + tl.arange(0, VECTOR)[None, :], row < vectors, KIND, True)
            if COUNT:
                _count_block(block, scale, bins)
            span = _added(span, _row_sums(block, row < vectors, factor, shift, CAREFUL))
            done += ROWS
        sums = _added(sums, _over_rows(span))
    return sums


@triton.jit
def _unit(largest):
    """A power of two near `largest`, and its inverse. Multiplying by them rounds nothing."""
    largest = tl.where(largest < INF, largest, 1.0)
    if largest.dtype == tl.float64:
        exponent = tl.minimum(tl.maximum(largest.to(tl.int64, bitcast=True) >> 52, 1), 2045)
        unit, inverse = exponent << 52, (2046 - exponent) << 52
    else:
        exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 1), 253)
        unit, inverse = exponent << 23, (254 - exponent) << 23
    return unit.to(largest.dtype, bitcast=True), inverse.to(largest.dtype, bitcast=True)


@triton.jit
def _moments(sums, finite):
    """The deviations' mean and variance, and whether taking one from the other has kept nearly all their digits."""
    divisor = tl.maximum(finite, 1).to(sums[4].dtype)
    offset, power = sums[4] / divisor, sums[5] / divisor
    return offset, power - offset * offset, (power < INF) & (offset * offset <= 0.75 * power)


@triton.jit
def scan(pieces, scales, rows, bins, KIND: tl.constexpr, HISTOGRAM: tl.constexpr):
    """Fills this program's row of `rows` from its row of `pieces`, which is (address, length, owner)."""
    piece = tl.program_id(0)
    address, length = tl.load(pieces + 3 * piece), tl.load(pieces + 3 * piece + 1).to(tl.int32)
    if HISTOGRAM:
        bins += tl.load(pieces + 3 * piece + 2) * BINS
    scale = tl.load(scales)

    sums = _read(address, length, 1.0, 0.0, scale, bins, KIND, False, HISTOGRAM)
    finite = length
    offset, variance, accurate = _moments(sums, finite)
    accurate &= (sums[2] > SMALL) | (sums[1] == 0)

    shift = tl.zeros_like(offset)
    unit, factor, reads = shift + 1, shift + 1, length * 0
    while (accurate == 0) & (reads < CAREFUL_READS):
        new_unit, factor = _unit(sums[2])
        mean = (shift + offset) * (unit * factor)
        unit, shift = new_unit, tl.where(tl.abs(mean) < INF, mean, 0.0)
        sums = _read(address, length, factor, shift, scale, bins, KIND, True, False)
        finite = sums[0]
        offset, variance, accurate = _moments(sums, finite)
        accurate &= _unit(sums[2])[0] == unit
        reads += 1

    std, abs_mean = tl.sqrt(tl.maximum(variance, 0.0)), sums[3] / tl.maximum(finite, 1).to(unit.dtype)
    row = rows + piece * COLUMNS  # in the order of columns.py
    tl.store(row, length.to(tl.float64))
    tl.store(row + 1, (length - finite).to(tl.float64))
    tl.store(row + 2, (finite - sums[1]).to(tl.float64))
    tl.store(row + 3, (shift.to(tl.float64) + offset.to(tl.float64)) * unit.to(tl.float64) * scale)
    tl.store(row + 4, std.to(tl.float64) * unit.to(tl.float64) * scale)
    tl.store(row + 5, abs_mean.to(tl.float64) * unit.to(tl.float64) * scale)
    tl.store(row + 6, sums[2].to(tl.float64) * scale)
