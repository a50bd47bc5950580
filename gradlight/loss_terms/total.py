"""`terms`: a loss as the sum of its named parts, so that a monitor can measure each part's gradient."""

import numbers
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from gradlight.model._compat import run_while_tracing


class Listener(Protocol):
    def on_terms(self, named: Mapping[str, Tensor | float], total: Tensor) -> None:
        """A sum was made that backward may pass through."""

    def on_compiled_terms(self) -> None:
        """torch.compile is tracing a sum, and will make it from now on without calling anyone."""


listeners: list[Listener] = []


@run_while_tracing
def _note_compiled() -> bool:
    for listener in tuple(listeners):
        listener.on_compiled_terms()
    return True


def terms(**named: Tensor | float) -> Tensor:
    """Returns the sum of the terms, added in the order given. A monitor then measures each term's gradient.

    Pass each term with its weight, as in `terms(reconstruction=a, kl=beta * b)`. A term that is switched off may be
    a plain number. With no monitor, and in an update that is not measured, this is only the sum.

    Terms of one name in one update are added, and of nested calls the outer one counts. With several optimizers, a term
    counts only in the parameters that its gradient updates. Every rank must pass the same names.

    Each term costs a measured update one more backward pass, and all need 4 x (terms + 1) bytes for each trainable
    parameter. Check-ups leave the terms out, with a warning, if the device lacks the room, if ranks would exchange over
    1 GiB, if a large sparse gradient would be made dense, or under non-reentrant checkpointing. The signal `terms`
    measures them even so. Under checkpointing it runs your forward pass again, which changes the training if that pass
    changes a module's plain attributes.

    They are never measured where a second backward pass is unsafe: through a custom Function, a rule other than
    `Scale`, `Reverse` and `Stop`, your own gradient hooks, reentrant or selective checkpointing, compiled code,
    send/recv, sharding, the first update of DDP's `static_graph` or, in older torch such as 2.9, a view that was
    changed in place. A hook that C++ code has set cannot be detected.
    """
    total: Any = None
    for name, term in named.items():
        if not isinstance(term, (Tensor, numbers.Real)):
            raise TypeError(f"the loss term {name!r} must be a tensor or a number, but is {type(term).__name__}.")
        total = term if total is None else total + term
    if not isinstance(total, Tensor):
        raise TypeError("terms needs at least one tensor, as in terms(reconstruction=a, kl=beta * b).")
    if torch.compiler.is_compiling():
        _note_compiled()
    elif total.grad_fn is not None:
        for listener in tuple(listeners):
            listener.on_terms(named, total)
    return total
