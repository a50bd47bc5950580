"""`replay`: runs an incident's step again under the kind of loop that recorded it."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from gradlight.guard.replay.api import ReplayReport, replay_on
from gradlight.guard.storage import Stored
from gradlight.integrations.plain.replay import PlainStandIn
from gradlight.model.names import unwrapped

if TYPE_CHECKING:
    from gradlight.integrations.lightning.rules import GradientRules


def replay(
    path: str | os.PathLike[str],
    module: nn.Module | Mapping[str, nn.Module],
    *,
    step: Callable[[Any, Any], Tensor] | None = None,
    rules: "GradientRules | None" = None,
) -> ReplayReport:
    """Runs the step of the incident at `path` again, with its weights, batches and random numbers.

    `module` is left as it is. One process plays every rank in turn, unless the replicas sent each other tensors:
    then call this on as many ranks as there were replicas.

    Print the result, or read `reproduced`, `samples` and `origin`, which has `rank`, `batch`, `microbatch`, `phase`,
    `module`, `op`, `file` and `line`. A NaN is blamed only if it reaches the loss, a gradient or the bad buffer, so a
    `-inf` mask is not. For a spike, it names the operation that amplified the gradient most.

    `samples` are the indices without which the step is healthy. It is empty if every part of the batch is bad, and None
    if the fault is in the weights, arose after backward, or the batch cannot be split. Samples lie along dimension 0,
    or 1 for a layer with `batch_first=False`. One among 1,024 takes about 20 runs to find, and the search ends at 300.

    It runs in eager mode on a copy, which must fit beside the model. Callbacks and the optimizer do not run, and a
    `training_step` that takes `dataloader_iter` cannot be replayed. Without the run's kind of device it runs on the
    CPU, casting as CUDA's autocast does, with other dropout masks and rounding. Offloaded weights and tensor subclasses
    with a layout of their own are not saved, so the module's are used.

    A batch's tensors, arrays and containers come back as they were. An object comes back in its class if you have
    imported that, or else as a dict. Loading imports nothing and runs no constructor.

    Args:
        step: `step(model, batch)` returns the loss. It is for models that are not LightningModules.
        rules: the run's `GradientRules`, if it had any.
    """
    if step is not None and isinstance(module, nn.Module | Mapping):
        stored = Stored(path)
        return replay_on(stored, functools.partial(PlainStandIn, stored, module, step))
    if not (isinstance(module, nn.Module) and hasattr(unwrapped(module), "training_step")):
        raise TypeError(
            f"replay takes a LightningModule, or a model and step=lambda model, batch: loss, but got "
            f"{type(module).__name__}{'' if step else ' and no step'}."
        )
    from gradlight.integrations.lightning.replay import TrainerStandIn

    stored = Stored(path)
    if "global_step" not in stored.summary:
        raise ValueError(f"{stored.folder} was not recorded under a Trainer. Pass step=lambda model, batch: loss.")
    return replay_on(stored, functools.partial(TrainerStandIn, stored, module, rules))
