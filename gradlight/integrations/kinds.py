"""Recognises the objects of other libraries, without importing those."""


class Unsupported(ValueError):
    """A way of training whose gradients gradlight cannot read."""


def is_a(value: object, *class_names: str) -> bool:
    """isinstance by name, which also holds for both of Lightning's packages."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)
