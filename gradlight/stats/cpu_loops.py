# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, misc"
# Numba infers these functions' types, and compiles each once for every kind of array it is given.
"""The CPU kernel's loops: one read of each value, a cache-sized block at a time.

An ordinary block is summed in float32, which vectorizes well. A block for which that is not accurate (it holds
a NaN or an Inf, its squares leave float32's range, or its mean dwarfs its spread) is done again in float64
while it is still in the cache. Blocks are merged in float64.

A block is a run of values from each half of the piece, because one core reads two distant streams faster than one.
Most of a histogram's time goes to incrementing counters, so a long piece counts pairs of values in a square table.
"""

import math

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from gradlight.stats._compat import cache_if_possible
from gradlight.stats.columns import (
    ABS_MAX,
    ABS_MEAN,
    BIN_SHIFT,
    BINS,
    COLUMNS,
    COUNT,
    FLOAT32_MAX,
    MEAN,
    NONFINITE,
    STD,
    ZEROS,
)

RUN = 1024  # values from each half of the piece in a block
PAIRED_FROM = 1 << 18  # values in a piece; a shorter one would not repay clearing and adding up the table of pairs
WINDOW, HEADROOM = 128, 24  # bins of each sign in that table, and how many lie above the first block's largest value
PAIR_STRIDE = 2 * WINDOW + 16  # with a power of two, the busy counters would crowd into a few sets of the cache
_REORDER = {"reassoc", "contract", "nsz"}  # all of fastmath would assume NaN and Inf away
_SMALL, _LARGE = (int(np.float32(x).view(np.int32)) for x in (1e-15, 1e17))


def _compiled(**options):
    return lambda function: cache_if_possible(numba.njit(nogil=True, error_model="numpy", **options)(function))


@intrinsic
def _pointer(context, address):
    return types.voidptr(types.int64), lambda c, builder, sig, args: builder.inttoptr(
        args[0], c.get_value_type(types.voidptr)
    )


@intrinsic
def _bits_of(context, value):
    return types.int32(types.float32), lambda c, builder, sig, args: builder.bitcast(
        args[0], c.get_value_type(types.int32)
    )


@intrinsic
def _from_bits(context, bits):
    return types.float32(types.int32), lambda c, builder, sig, args: builder.bitcast(
        args[0], c.get_value_type(types.float32)
    )


@intrinsic
def _prefetch(context, address):
    def generate(c, builder, sig, args):
        pointer, int32 = c.get_value_type(types.voidptr), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], pointer), int32(0), int32(2), int32(1)])  # data, to read

    return types.void(types.int64), generate


def _value(raw):
    """The number that a stored element stands for: uint16 holds a bfloat16, and int16 a float16."""
    raise NotImplementedError("only compiled code can call this")


@overload(_value)
def _value_by_type(raw):
    def bfloat16(raw):
        return _from_bits(np.int32(np.int32(raw) << 16))

    def float16(raw):
        magnitude = np.int32(raw & 0x7FFF)
        bias = 224 << 23 if magnitude >= 0x7C00 else 112 << 23
        bits = np.int32((magnitude << 13) + bias)
        if magnitude < 0x400:
            bits = _bits_of(np.float32(magnitude) * np.float32(2.0**-24))
        return _from_bits(np.int32(bits | (np.int32(raw) & -0x80000000)))

    return {types.uint16: bfloat16, types.int16: float16}.get(raw, lambda raw: raw)


@_compiled(fastmath=_REORDER)
def _added(sums, raw):
    """The sums with one more value. `top` is the bits of the largest magnitude."""
    total, absolute, squares, top, zeros = sums
    value = np.float32(_value(raw))
    bits = np.int32(_bits_of(value) & 0x7FFFFFFF)
    return (
        total + value,
        absolute + _from_bits(bits),
        squares + value * value,
        max(top, bits),
        np.int32(zeros + (bits == 0)),
    )


@_compiled(fastmath=_REORDER)
def _quick(left, right):
    """(whether the sums can be trusted, finite, zeros, mean, std, abs_mean, abs_max) of a narrow block.

    `left` is as long as `right`, or one longer. Each has its own sums, so that their additions overlap.
    """
    a = b = (np.float32(0), np.float32(0), np.float32(0), np.int32(0), np.int32(0))
    for i in range(len(right)):
        a, b = _added(a, left[i]), _added(b, right[i])
    if len(left) > len(right):
        a = _added(a, left[-1])
    total, absolute, squares, top, zeros = a[0] + b[0], a[1] + b[1], a[2] + b[2], max(a[3], b[3]), a[4] + b[4]
    n = len(left) + len(right)
    mean, power = np.float64(total) / n, np.float64(squares) / n
    trusted = top == 0 or (_SMALL < top < _LARGE and 2 * mean * mean <= power)
    std = math.sqrt(abs(power - mean * mean))
    return trusted, n, np.int64(zeros), mean, std, np.float64(absolute) / n, np.float64(_from_bits(top))


@_compiled()
def _unit(abs_max):
    """A power of two to multiply by, exactly, so that the largest value comes near 1."""
    return math.ldexp(1.0, min(max(-math.frexp(abs_max)[1], -1000), 1000))


@_compiled(fastmath=_REORDER)
def _careful(values):
    """(finite, zeros, mean, std, abs_mean, abs_max) of any float64 values."""
    n = zeros = 0
    abs_max = 0.0
    for i in range(len(values)):
        size = abs(values[i])
        n += size < np.inf
        zeros += size == 0
        abs_max = max(abs_max, size if size < np.inf else 0.0)
    unit = _unit(abs_max)
    total = absolute = squares = 0.0
    for i in range(len(values)):
        value = values[i] * unit if abs(values[i]) < np.inf else 0.0
        total += value
        absolute += abs(value)
    mean = total / max(n, 1)
    for i in range(len(values)):
        deviation = values[i] * unit - mean if abs(values[i]) < np.inf else 0.0
        squares += deviation * deviation
    return n, zeros, mean / unit, math.sqrt(squares / max(n, 1)) / unit, absolute / max(n, 1) / unit, abs_max


@_compiled()
def _prefetch_next_run(run, line):
    """Memory would sit idle while a loop counts, so for every 16 values it asks for 16 of the next run."""
    _prefetch(np.int64(run.ctypes.data) + (RUN + 16 * line) * run.itemsize)


@_compiled()
def _increment_16(counters, places, line):
    for i in range(4):
        at = np.uint64(16 * line + 4 * i)
        a, b, c, d = places[at], places[at + np.uint64(1)], places[at + np.uint64(2)], places[at + np.uint64(3)]
        counters[a] += 1
        counters[b] += 1
        counters[c] += 1
        counters[d] += 1


@_compiled()
def _count(run, scale, quick, bins, places):
    # Finding the bins vectorizes and counting cannot, so they are separate loops. The last bin is a dump.
    if quick:
        for i in range(len(run)):
            narrow = np.float32(_value(run[i]))
            place = np.uint32(_bits_of(narrow * np.float32(scale))) >> np.uint32(BIN_SHIFT)
            places[i] = np.uint32(place) if narrow != 0 else np.uint32(BINS - 1)
    else:
        for i in range(len(run)):
            value = np.float64(_value(run[i]))
            scaled = np.float32(min(max(value * scale, -FLOAT32_MAX), FLOAT32_MAX))
            places[i] = (_bits_of(scaled) >> BIN_SHIFT) & (BINS - 1) if 0 < abs(value) < np.inf else BINS - 1
    places[len(run) : len(run) + 16] = BINS - 1
    for line in range((len(run) + 15) // 16):
        _prefetch_next_run(run, line)
        _increment_16(bins, places, line)
    bins[BINS - 1] = 0


@_compiled()
def _bin_of(magnitude):
    return _bits_of(np.float32(magnitude)) >> BIN_SHIFT


@_compiled()
def _slot(raw, scale, floor):
    """A value's row or column in the table of pairs, and a key that orders magnitudes with zero last.

    The slot is twice the bin modulo the window, plus the sign bit. A zero goes to the bin that begins at `floor`.
    """
    bits = np.uint32(_bits_of(np.float32(_value(raw))))
    magnitude = np.int32(bits & 0x7FFFFFFF)
    scaled = max(_bits_of(_from_bits(magnitude) * scale), floor)
    doubled = (scaled >> (BIN_SHIFT - 1)) & (2 * WINDOW - 2)
    return np.uint32(doubled | (bits >> 31)), np.uint32(magnitude - 1)


@_compiled()
def _count_pairs(left, right, scale, abs_max, lowest, pairs, places):
    """Counts two values with each increment. It returns False, having counted none, if one is outside the window.

    The window is the bins from `lowest` on. That first one takes the zeros, and is thrown away.
    """
    floor, least = np.int32(lowest << BIN_SHIFT), np.uint32(0xFFFFFFFF)
    for i in range(RUN):
        (a, key_a), (b, key_b) = _slot(left[i], scale, floor), _slot(right[i], scale, floor)
        places[i] = a * PAIR_STRIDE + b
        least = min(least, key_a, key_b)
    smallest = _from_bits(np.int32(least + 1))
    if _bin_of(smallest * scale) <= lowest or _bin_of(abs_max * scale) >= lowest + WINDOW:
        return False
    for line in range(RUN // 16):
        _prefetch_next_run(left, line)
        _prefetch_next_run(right, line)
        _increment_16(pairs, places, line)
    return True


@_compiled()
def _add_pairs(pairs, lowest, bins):
    """Adds the counts of pairs to the bins of both their values."""
    counts = np.empty(2 * WINDOW, np.uint32)
    counts[:] = 0
    for a in range(2 * WINDOW):
        row, total = pairs[a * PAIR_STRIDE :], np.uint32(0)
        for b in range(2 * WINDOW):
            total = np.uint32(total + row[b])
            counts[b] += row[b]
        counts[a] += total
    for place in range(lowest + 1, min(lowest + WINDOW, BINS // 2)):
        bins[place] += counts[place % WINDOW * 2]
        bins[BINS // 2 + place] += counts[place % WINDOW * 2 + 1]


@_compiled()
def _scan(values, narrow, scale, row, bins, wide, places, pairs):
    n = zeros = 0
    lowest = np.int64(-1)  # the first bin of the pairs' window, once that is chosen
    mean = squares = abs_mean = abs_max = 0.0  # `squares` is the sum of squared deviations, times unit**2
    unit = _unit(5e-324)
    middle = (len(values) + 1) // 2
    for start in range(0, middle, RUN):
        left, right = values[start : min(start + RUN, middle)], values[middle + start : middle + start + RUN]
        trusted = False
        if narrow:
            trusted, b_n, b_zeros, b_mean, b_std, b_abs_mean, b_abs_max = _quick(left, right)
        if not trusted:
            for i in range(len(left)):
                wide[i] = _value(left[i])
            for i in range(len(right)):
                wide[len(left) + i] = _value(right[i])
            b_n, b_zeros, b_mean, b_std, b_abs_mean, b_abs_max = _careful(wide[: len(left) + len(right)])
        if len(bins):
            quick = trusted and np.float32(scale) == scale and scale < 1e20
            paired = quick and len(values) >= PAIRED_FROM and len(right) == RUN and b_abs_max > 0
            if paired and lowest < 0:
                pairs[:] = 0
                lowest = max(_bin_of(b_abs_max * scale) + HEADROOM - WINDOW, np.int64(0))
            if not (paired and _count_pairs(left, right, np.float32(scale), b_abs_max, lowest, pairs, places)):
                for run in (left, right):
                    _count(run, scale, quick, bins, places)
        if b_n == 0:
            continue
        if b_abs_max > abs_max:
            abs_max, before, unit = b_abs_max, unit, _unit(b_abs_max)
            squares *= (unit / before) ** 2
        share = b_n / (n + b_n)
        squares += b_n * (b_std * unit) ** 2 + n * share * (b_mean * unit - mean * unit) ** 2
        mean = mean * (1 - share) + b_mean * share
        abs_mean += (b_abs_mean - abs_mean) * share
        n += b_n
        zeros += b_zeros
    if lowest >= 0:
        _add_pairs(pairs, lowest, bins)
    row[COUNT], row[NONFINITE], row[ZEROS] = len(values), len(values) - n, zeros
    row[MEAN], row[ABS_MEAN], row[ABS_MAX] = mean * scale, abs_mean * scale, abs_max * scale
    row[STD] = math.sqrt(squares / max(n, 1)) / unit * scale


def _scanner(dtype, narrow=True):
    @_compiled()
    def scan(pieces, scale, rows, bins):
        wide, places = np.empty(2 * RUN), np.empty(RUN, np.uint32)
        pairs = np.empty(2 * WINDOW * PAIR_STRIDE, np.uint32)  # its memory is touched only if it is used
        for i in range(len(pieces)):
            values = numba.carray(_pointer(pieces[i, 0]), pieces[i, 1], dtype)
            _scan(values, narrow, scale, rows[i], bins[pieces[i, 2]], wide, places, pairs)

    return scan


# Each takes `pieces`, rows of (address, length, owner); fills `rows`; and adds to `bins[owner]` unless `bins`
# has no columns. There is one for each dtype so that a run compiles only what it uses.
SCANNERS = {
    "float32": _scanner(np.float32),
    "bfloat16": _scanner(np.uint16),
    "float16": _scanner(np.int16),
    "float64": _scanner(np.float64, narrow=False),
}


def compile_for(dtype: str) -> None:
    """Or reads the code from numba's cache."""
    SCANNERS[dtype](np.zeros((0, 3), np.int64), 1.0, np.zeros((0, COLUMNS)), np.zeros((0, 0), np.int64))
