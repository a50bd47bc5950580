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


def checkpoint_folder(trainer: Any) -> str:
    """`output_dir` or, in a hyperparameter search, this trial's own folder below it."""
    return str(trainer._get_output_dir(getattr(trainer, "_trial", None)))  # a subclass's `train` may set none
