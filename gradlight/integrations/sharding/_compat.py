"""Every private attribute of FSDP 1 and DeepSpeed that this layer uses."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradlight.engine.patching import replaced

# FSDP 1


def is_flattened(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False))


def uses_original_parameters(unit: Any) -> bool:
    return bool(unit._use_orig_params)


def original_shapes(unit: Any) -> dict[Tensor, torch.Size]:
    """Of the parameters that this wrapper has flattened into one."""
    flat = unit._handle and unit._handle.flat_param
    return {} if flat is None else dict(zip(flat._params, flat._shapes, strict=True))


def group_of_copies(unit: Any) -> Any:
    """Under hybrid sharding, the ranks that hold the same pieces. Otherwise None."""
    return getattr(unit, "_inter_node_pg", None)


# DeepSpeed


def is_under_zero(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def is_recent(zero: Any) -> bool:
    """Whether `as_an_overflow` fits this version's optimizer."""
    return hasattr(zero, "check_grad_overflow") or hasattr(zero, "_loss_scale_update_and_overflow_cleanup")


def gradient_fragment(parameter: Any) -> Tensor | None:
    """In stages 1 and 2, this rank's part of the averaged gradient."""
    mapping = parameter._hp_mapping
    if mapping is None or mapping.gradient_dict.get(mapping.param_group_index) is None:
        return None
    fragment: Tensor = mapping.get_lp_grad_fragment(parameter._index_in_param_group)
    return fragment


def master_fragment(parameter: Any) -> Tensor | None:
    """In stages 1 and 2, this rank's part of the weight that the optimizer updates."""
    return None if parameter._hp_mapping is None else parameter._hp_mapping.hp_fragment


@contextlib.contextmanager
def as_an_overflow(zero: Any) -> Iterator[None]:
    """Within this, `step` drops the gradients as it does after an overflow, but leaves the loss scale as it is."""

    def overflow(*_: Any, **__: Any) -> bool:
        zero.overflow = True
        return True

    shadows = {"check_grad_overflow": True, "check_overflow": overflow}
    if hasattr(zero, "_overflow_check_and_loss_scale_update"):  # stage 3
        shadows = {"_overflow_check_and_loss_scale_update": overflow}
    with contextlib.ExitStack() as stack:
        for name, value in {**shadows, "_update_scale": lambda *_: None}.items():
            stack.enter_context(replaced(zero, name, value))
        yield


class ZeroScaler(torch.amp.GradScaler):
    """Shows DeepSpeed's loss scale as torch's scaler does. The gradients keep it until the step has begun."""

    def __init__(self, zero: Any, device: torch.device) -> None:
        self._zero, self._place, self._enabled, self._per_optimizer_states = zero, device, True, {}

    @property
    def _scale(self) -> Tensor:  # type: ignore[override]
        return torch.full((), self._zero.loss_scale, dtype=torch.float32, device=self._place)
