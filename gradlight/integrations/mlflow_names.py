"""Our tags, as MLflow can store them.

Lightning drops the characters that MLflow forbids, which would give two layers one name. And MLflow's file store makes
a path of each name, so no name may be another's folder.
"""

import re
import zlib
from collections.abc import Container

_FORBIDDEN = re.compile(r"[^a-zA-Z0-9_. -]")
_LONGEST = 250


class MlflowNames:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()

    def of(self, tag: str, users: Container[str]) -> str:
        """`users` has the names that the user logs. A tag keeps the name that it first got."""
        if tag not in self._names:
            family, _, name = tag.partition("/")
            folder = f"{family}_" if family in users else family
            legal = "/".join(_FORBIDDEN.sub("_", part) for part in (folder, name.replace("/", ".")))
            is_ambiguous = _FORBIDDEN.search(tag.replace("/", "")) or legal in self._taken
            if is_ambiguous or len(legal) > _LONGEST or not name.strip("."):
                legal = f"{legal[: _LONGEST - 9]}_{zlib.crc32(tag.encode('utf-8', 'replace')):08x}"
            self._names[tag] = legal
            self._taken.add(legal)
        return self._names[tag]
