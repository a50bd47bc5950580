"""Recognises the objects of other libraries, without importing those."""

import functools


class Unsupported(ValueError):
    """A way of training whose gradients gradlight cannot read."""


def is_a(value: object, *class_names: str) -> bool:
    """isinstance by name, which also holds for both of Lightning's packages."""
    kind: type = type(value)
    return not _names_of_bases(kind).isdisjoint(class_names)


@functools.lru_cache(maxsize=256)
def _names_of_bases(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)
