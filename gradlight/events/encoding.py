"""The bytes of an event file: TensorBoard's records, and the summaries inside them.

Protobuf messages merge when their bytes are joined, so an event is built by joining encoded summaries.
"""

import functools
import json
import re
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import ArrayLike, NDArray
from tensorboard.compat.proto import summary_pb2, types_pb2
from tensorboard.compat.proto.event_pb2 import Event

from gradlight.events import tags

_SUMMARY_FIELD = b"\x2a"  # Event.summary: field 5, length-delimited
_HISTOGRAM_FIELDS = (0x09, 0x11, 0x19, 0x21, 0x29)  # the keys of min, max, num, sum and sum_squares
_DOUBLE_FIELD = np.dtype([("key", "u1"), ("value", "<f8")])
_SMALLEST, _LARGEST = float(np.finfo(np.float32).smallest_subnormal), float(np.finfo(np.float32).max)
_HEAD = re.compile(rb"(?=((?!\0{4}).{4}\0{4}.{4}))", re.DOTALL)  # a length from 1 to 2**32 - 1, and its checksum


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def record(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return b"".join([length, _checksum(length), event, _checksum(event)])


def _is_head(head: bytes) -> bool:
    return _checksum(head[:8]) == head[8:]


def _skip_damage(file: IO[bytes], start: int) -> int:
    """Moves to the first record after `start`, or to where one may yet be written. Returns the distance."""
    at = start + 1
    while True:
        file.seek(at)
        window = file.read(1 << 20)
        found = next((match.start() for match in _HEAD.finditer(window) if _is_head(match[1])), None)
        if found is not None or len(window) < 12:
            file.seek(at := at + (found or 0))
            return at - start
        at += len(window) - 11


def records(file: IO[bytes]) -> Iterator[tuple[bytes | None, int]]:
    """Each record's event, or None for a damaged stretch, and its size. Stops at a last record that is cut off."""
    while len(head := file.read(12)) == 12:
        start = file.tell() - 12
        if _is_head(head):
            (length,) = struct.unpack("<Q", head[:8])
            event, checksum = file.read(length), file.read(4)
            if len(checksum) < 4:
                return
            if _checksum(event) == checksum:
                yield event, length + 16
                continue
        yield None, _skip_damage(file, start)


def event(step: int = 0, summary: bytes = b"", **fields: Any) -> bytes:
    head: bytes = Event(wall_time=time.time(), step=step, **fields).SerializeToString()
    return b"".join([head, _SUMMARY_FIELD, _varint(len(summary)), summary]) if summary else head


def _varint(number: int) -> bytes:
    data = bytearray()
    while number >= 0x80:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def split_event(data: bytes) -> tuple[int, memoryview] | None:
    """The step and encoded summary of an event that holds a time, a step, a summary and nothing else."""

    def varint(at: int) -> tuple[int, int]:
        value = shift = 0
        while data[at] & 0x80:
            value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
        return value | data[at] << shift, at + 1

    if data[:1] != b"\x09":
        return None
    step, at = varint(10) if data[9:10] == b"\x10" else (0, 9)
    if data[at : at + 1] != _SUMMARY_FIELD or step >= 1 << 63:
        return None
    size, at = varint(at + 1)
    return (step, memoryview(data)[at:]) if at + size == len(data) else None


def _value(tag: str, **fields: Any) -> bytes:
    summary = summary_pb2.Summary()
    summary.value.add(tag=tag.encode(errors="backslashreplace").decode(), **fields)
    return bytes(summary.SerializeToString())


class Scalars:
    """Encodes and decodes one fixed list of scalars. Only their four bytes each differ from step to step."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.tags = names
        parts = [_value(tag, simple_value=0.0) for tag in names]
        self._template = b"".join(parts)
        self._places = np.cumsum([len(part) for part in parts], dtype=np.int64) - 4
        self.size = len(self._template)

    def _floats(self, data: bytearray) -> NDArray[np.float32]:
        """A view of the float that begins at each byte."""
        return np.ndarray(max(self.size - 3, 0), "<f4", data, strides=1)

    def encode(self, values: ArrayLike) -> bytes:
        data = bytearray(self._template)
        with np.errstate(over="ignore"):
            self._floats(data)[self._places] = np.asarray(values).astype("<f4")
        return bytes(data)

    def decode(self, summary: memoryview) -> NDArray[np.float32] | None:
        """The values, if the summary begins with these scalars."""
        if len(summary) < self.size:
            return None
        floats = self._floats(data := bytearray(summary[: self.size]))
        values = floats[self._places]
        floats[self._places] = 0
        return values if data == self._template else None

    def exact(self, values: NDArray[np.float64]) -> bytes:
        """A scalar is a float32. One that would become 0 or infinite is clamped, and a note gives its true value."""
        sizes = np.abs(values)
        (wide,) = (((sizes > _LARGEST) & (sizes < np.inf)) | ((sizes > 0) & (sizes < _SMALLEST))).nonzero()
        if not len(wide):
            return self.encode(values)
        clamped = values.copy()
        clamped[wide] = np.copysign(sizes[wide].clip(_SMALLEST, _LARGEST), values[wide])
        return self.encode(clamped) + note(tags.WIDE, {"values": {self.tags[at]: values[at] for at in wide}})


scalars = functools.lru_cache(maxsize=16)(Scalars)


def exact_scalars(values: Mapping[str, float]) -> bytes:
    return scalars(tuple(values)).exact(np.array(list(values.values()), np.float64))


class Buckets(NamedTuple):
    """The buckets of several histograms, laid end to end. `sizes` says how many each has, which is at least one."""

    sizes: NDArray[np.int64]
    left: NDArray[np.float64]
    right: NDArray[np.float64]
    counts: NDArray[np.float64]


def histograms(names: Sequence[str], buckets: Buckets) -> bytes:
    """Many histograms at once. Building a protobuf message for each would take twenty times as long."""
    sizes, left, right, counts = buckets
    ends, middles = np.cumsum(sizes), (left + right) / 2
    moments = [np.add.reduceat(counts * middles**power, ends - sizes) for power in range(3)]
    fields = np.empty((len(sizes), len(_HISTOGRAM_FIELDS)), _DOUBLE_FIELD)
    fields["key"], fields["value"] = _HISTOGRAM_FIELDS, np.column_stack([left[ends - sizes], right[ends - 1], *moments])
    limits, heights = (values.astype("<f8").tobytes() for values in (right, counts))
    parts, start = list[bytes](), 0
    for tag, numbers, end in zip(
        names, fields.view(f"V{fields[0].nbytes}").ravel().tolist(), (8 * ends).tolist(), strict=True
    ):
        name = tag.encode(errors="backslashreplace")
        to_tag, to_numbers, to_limits, to_heights = _histogram_keys(len(name), end - start)
        parts += to_tag, name, to_numbers, numbers, to_limits, limits[start:end], to_heights, heights[start:end]
        start = end
    return b"".join(parts)


@functools.lru_cache(maxsize=4096)
def _histogram_keys(name_bytes: int, bucket_bytes: int) -> tuple[bytes, bytes, bytes, bytes]:
    """The field keys and lengths that stand before a histogram's tag, its five numbers, its limits and its counts."""
    to_limits, to_heights = (key + _varint(bucket_bytes) for key in (b"\x32", b"\x3a"))  # HistogramProto's 6 and 7
    size = len(_HISTOGRAM_FIELDS) * _DOUBLE_FIELD.itemsize + 2 * (len(to_limits) + bucket_bytes)
    to_tag, to_numbers = b"\x0a" + _varint(name_bytes), b"\x2a" + _varint(size)  # Summary.Value's fields 1 and 5
    to_value = b"\x0a" + _varint(len(to_tag) + name_bytes + len(to_numbers) + size)  # Summary's field 1
    return to_value + to_tag, to_numbers, to_limits, to_heights


def text(tag: str, content: str | bytes, plugin: str, plugin_content: bytes = b"") -> bytes:
    metadata = {
        "plugin_data": {"plugin_name": plugin, "content": plugin_content},
        "data_class": summary_pb2.DATA_CLASS_TENSOR,
    }
    data = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    return _value(tag, metadata=metadata, tensor={"dtype": types_pb2.DT_STRING, "string_val": [data]})


def note(tag: str, content: Mapping[str, Any]) -> bytes:
    """JSON for gradlight's own readers, with the format's version."""
    return text(tag, json.dumps({"version": tags.FORMAT_VERSION, **content}), tags.PLUGIN)
