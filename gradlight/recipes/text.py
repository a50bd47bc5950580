"""Text files as people save them, decoded a piece at a time."""

import codecs
import io
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import charset_normalizer

PIECE = 1 << 20
_SAMPLE = 4096
_CONTROL = bytes(set(range(32)) - set(b"\t\n\r\f\v\b\a\x1a\x1b"))


class BinaryFile(ValueError):
    pass


def _looks_binary(data: bytes) -> bool:
    return b"\0" in data or len(data) - len(data.translate(None, _CONTROL)) > len(data) // 20


def _wide_encoding(sample: bytes) -> str | None:
    """The UTF-16 or UTF-32 that the sample is in. Code pages are never guessed, as a wrong guess would be silent."""
    candidates = ["utf_16", "utf_32", *(["utf_16_le", "utf_16_be"] if b"\0" in sample else [])]
    # A sample that ends inside a character does not decode, and a corpus may look as untidy as it likes.
    matches = [
        match
        for part in dict.fromkeys([sample, sample[: _SAMPLE - 2]])
        for match in charset_normalizer.from_bytes(part, cp_isolation=candidates, threshold=math.inf)
    ]

    def evidence(match: charset_normalizer.CharsetMatch) -> float:
        # Nearly any bytes decode as UTF-16, to Chinese. Text in any language has spaces, digits and line ends.
        if match.bom:
            return math.inf
        text = str(match)
        return 0 if _looks_binary(text.encode()) else len(text.encode("latin-1", "ignore")) / max(len(text), 1)

    best = max(matches, key=evidence, default=None)
    return codecs.lookup(best.encoding).name if best is not None and evidence(best) > 1 / 16 else None


def _narrow_encoding(path: Path, named: str) -> str:
    """UTF-8 if all of the file is, and else the encoding that the user named."""
    decoder, only_ascii = codecs.getincrementaldecoder("utf-8")(), True
    with path.open("rb") as raw:
        try:
            for piece in iter(partial(raw.read, PIECE), b""):
                only_ascii &= decoder.decode(piece).isascii()
            decoder.decode(b"", final=True)
        except UnicodeError:
            return named
    # An encoding that extends ASCII may do so with ASCII bytes alone, as ISO-2022 does.
    return named if only_ascii and "a".encode(named) == b"a" else "utf-8"


def read_text(path: Path, encoding: str | None = None) -> Iterator[bytes]:
    """The file as UTF-8 with Unix line ends and no byte-order mark. `encoding` is for a file that is not Unicode."""
    with path.open("rb") as raw:
        sample = raw.read(_SAMPLE)
        raw.seek(0)
        chosen = _wide_encoding(sample)
        if chosen is None and encoding:
            chosen = encoding if _looks_binary(sample) else _narrow_encoding(path, encoding)
        chosen = chosen or "utf-8"
        if _looks_binary(sample.decode(chosen, "replace").encode()):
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
