"""Every private attribute of transformers that this adapter uses."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    TrainerCallback = object
else:
    try:
        from transformers import TrainerCallback
    except ImportError:  # `from gradlight import *` must work without it
        TrainerCallback = object


def outermost_step_method(trainer: Any) -> str:
    """The name of the method that covers most of training, among those first called after `on_train_begin`."""
    return "_run_epoch" if hasattr(trainer, "_run_epoch") else "training_step"
