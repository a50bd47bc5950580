"""Every private torch attribute that this layer uses."""

from typing import Any

from torch import Tensor

from gradlight.model._compat import saved_without_hook


def saved_pair(node: Any) -> tuple[Tensor, Tensor] | None:
    """The outputs and targets that a loss's node has saved. Not if reading them would run a hook, as
    checkpointing's."""
    outputs = saved_without_hook(node, "self")
    targets = saved_without_hook(node, "index" if hasattr(node, "_raw_saved_index") else "target")
    return None if outputs is None or targets is None else (outputs.detach(), targets.detach())
