"""Every private attribute of another library that this adapter uses."""

from typing import Any


def fabric_precision(optimizer: Any) -> Any:
    """The precision plugin behind an optimizer from `fabric.setup`."""
    return optimizer._strategy.precision
