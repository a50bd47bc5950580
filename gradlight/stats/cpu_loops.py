# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, misc"
# Numba infers these functions' types, and compiles each once for every kind of array it is given.
"""The CPU kernel's loops: one read of each value, a cache-sized block at a time.

An ordinary block is summed in float32, which vectorizes well. A block for which that is not accurate (it holds
a NaN or an Inf, its squares leave float32's range, or its mean dwarfs its spread) is done again in float64
while it is still in the cache. Blocks are merged in float64.
"""

import math

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from gradlight.stats.columns import ABS_MAX, ABS_MEAN, BIN_SHIFT, BINS, COUNT, FLOAT32_MAX, MEAN, NONFINITE, STD, ZEROS

BLOCK = 2048
_REORDER = {"reassoc", "contract", "nsz"}  # all of fastmath would assume NaN and Inf away
_SMALL, _LARGE = (int(np.float32(x).view(np.int32)) for x in (1e-15, 1e17))


def _compiled(**options):
    def decorate(function):
        settings = {"nogil": True, "error_model": "numpy", **options}
        try:
            return numba.njit(cache=True, **settings)(function)
        except RuntimeError:  # neither the package's folder nor the user's cache is writable
            return numba.njit(**settings)(function)

    return decorate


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
def _quick(block):
    """(whether the sums can be trusted, finite, zeros, mean, std, abs_mean, abs_max) of a narrow block."""
    total = absolute = squares = np.float32(0)
    top = zeros = np.int32(0)
    for i in range(len(block)):
        value = np.float32(_value(block[i]))
        bits = np.int32(_bits_of(value) & 0x7FFFFFFF)
        total += value
        absolute += _from_bits(bits)
        squares += value * value
        top = max(top, bits)
        zeros = np.int32(zeros + (bits == 0))
    n = len(block)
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
def _count(block, scale, quick, bins, places):
    # Finding the bins vectorizes and counting cannot, so they are separate loops. The last bin is a dump.
    if quick:
        for i in range(len(block)):
            narrow = np.float32(_value(block[i]))
            place = np.uint32(_bits_of(narrow * np.float32(scale))) >> np.uint32(BIN_SHIFT)
            places[i] = np.uint16(place) if narrow != 0 else np.uint16(BINS - 1)
    else:
        for i in range(len(block)):
            value = np.float64(_value(block[i]))
            scaled = np.float32(min(max(value * scale, -FLOAT32_MAX), FLOAT32_MAX))
            places[i] = (_bits_of(scaled) >> BIN_SHIFT) & (BINS - 1) if 0 < abs(value) < np.inf else BINS - 1
    places[len(block) :] = BINS - 1
    following = np.int64(block.ctypes.data) + block.nbytes
    for line in range((len(block) + 15) // 16):
        _prefetch(following + 16 * line * block.itemsize)  # memory would sit idle while this loop counts
        for i in range(4):
            at = np.uint64(16 * line + 4 * i)
            a, b, c, d = places[at], places[at + np.uint64(1)], places[at + np.uint64(2)], places[at + np.uint64(3)]
            bins[a] += 1
            bins[b] += 1
            bins[c] += 1
            bins[d] += 1
    bins[BINS - 1] = 0


@_compiled()
def _scan(values, narrow, scale, row, bins, wide, places):
    n = zeros = 0
    mean = squares = abs_mean = abs_max = 0.0  # `squares` is the sum of squared deviations, times unit**2
    unit = _unit(5e-324)
    for start in range(0, len(values), BLOCK):
        block = values[start : start + BLOCK]
        trusted = False
        if narrow:
            trusted, b_n, b_zeros, b_mean, b_std, b_abs_mean, b_abs_max = _quick(block)
        if not trusted:
            for i in range(len(block)):
                wide[i] = _value(block[i])
            b_n, b_zeros, b_mean, b_std, b_abs_mean, b_abs_max = _careful(wide[: len(block)])
        if len(bins):
            _count(block, scale, trusted and np.float32(scale) == scale and scale < 1e20, bins, places)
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
    row[COUNT], row[NONFINITE], row[ZEROS] = len(values), len(values) - n, zeros
    row[MEAN], row[ABS_MEAN], row[ABS_MAX] = mean * scale, abs_mean * scale, abs_max * scale
    row[STD] = math.sqrt(squares / max(n, 1)) / unit * scale


def _scanner(dtype, narrow=True):
    @_compiled()
    def scan(pieces, scale, rows, bins):
        wide, places = np.empty(BLOCK), np.empty(BLOCK, np.uint16)
        for i in range(len(pieces)):
            values = numba.carray(_pointer(pieces[i, 0]), pieces[i, 1], dtype)
            _scan(values, narrow, scale, rows[i], bins[pieces[i, 2]], wide, places)

    return scan


# Each takes `pieces`, rows of (address, length, owner); fills `rows`; and adds to `bins[owner]` unless `bins`
# has no columns. There is one for each dtype so that a run compiles only what it uses.
SCANNERS = {
    "float32": _scanner(np.float32),
    "bfloat16": _scanner(np.uint16),
    "float16": _scanner(np.int16),
    "float64": _scanner(np.float64, narrow=False),
}
