"""Text files as people save them, decoded a piece at a time."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

PIECE = 1 << 20
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = bytes(set(range(32)) - set(b"\t\n\r\f\v\b\a\x1a\x1b"))


class BinaryFile(ValueError):
    pass


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark: the spaces, digits and line ends of any language put zeros in every other byte.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 32, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _looks_binary(data: bytes) -> bool:
    return b"\0" in data or len(data) - len(data.translate(None, _CONTROL)) > len(data) // 20


def read_text(path: Path, encoding: str | None = None) -> Iterator[bytes]:
    """The file as UTF-8 with Unix line ends and no byte-order mark."""
    with path.open("rb") as raw:
        head = raw.read(4096)
        raw.seek(0)
        guessed = _encoding(head)
        chosen = encoding if encoding and guessed == "utf-8" else guessed
        if _looks_binary(head.decode(chosen, "replace").encode()):
            raise BinaryFile(f"{path} is not a text file.")
        text = io.TextIOWrapper(raw, chosen)
        try:
            while piece := text.read(PIECE):
                if "\0" in piece:  # too late to leave the file out
                    raise ValueError(f"{path} is not a text file: it begins as one, but holds zero bytes further on.")
                yield piece.replace("\ufeff", "").encode()  # files that were joined have marks inside too
        except UnicodeError as error:
            raise ValueError(
                f"{path} is not {chosen} text ({getattr(error, 'reason', error)}). Convert it, or name its "
                "encoding, such as data.encoding=cp1252."
            ) from None
