"""Where the C++ header is."""

from pathlib import Path


def include_dir() -> str:
    """The folder to pass to a compiler's `-I`, for `#include <gradlight/tap.h>`."""
    return str(Path(__file__).parent / "include")
