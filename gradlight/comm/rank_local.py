"""`rank_local`: parameters of which each rank has its own, as with experts or the slices of a table.

DDP learns what to leave alone from its root module, which `rank_local` is not given. So a mark stays on the module,
and DDP's constructor is wrapped to look for marks.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed.utils
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from gradlight.comm._compat import BROADCAST_IGNORES, BROADCAST_STATES, hide_from_ddp, trainer_of
from gradlight.model.patching import wrapped

Module = TypeVar("Module", bound=nn.Module)
_MARK = "_gradlight_rank_local"
_RANK = re.compile(r"(.*)/rank(\d+)", re.DOTALL)
_for_good = contextlib.ExitStack()


class _Mark:
    """It survives copying and pickling, and prepares DDP in any process that it reaches."""

    def __init__(self) -> None:
        self.hooks: list[RemovableHandle] = []  # that scale the module's gradients
        _wrap_ddp()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Mark, ()


def rank_local(module: Module) -> Module:
    """Marks the module's parameters and buffers as this rank's own, and returns the module. Call it before DDP wraps
    the model.

    DDP then neither broadcasts nor averages them. Their gradients are divided by the number of ranks, so that they are
    gradients of the ranks' mean loss, as all others are. `GridStrategy` also clips, saves and resumes them.

    They may differ between ranks in number, name and shape. A curve is named as in `grad_norm/expert.weight/rank1`. A
    checkpoint's key that several ranks have is stored as `KEY/rank1`, and needs as many ranks to load. Pipeline stages,
    Lightning's `DDPStrategy`, LBFGS and `ZeroRedundancyOptimizer` are refused, and FSDP and DeepSpeed do not know the
    mark. `gl.terms` and the noise scale are withheld. For `gradlight check`, a lone rank must build all experts.

    In a plain loop, save each rank's `state_dict`, and use `ShardedGradScaler` for float16. To clip, all-reduce the
    squared norm of the marked parameters, add that of the others, and pass the root to `clip_grads_with_norm_`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"rank_local takes a module, but got {type(module).__name__}. Put it in a module of its own.")
    vars(module).setdefault(_MARK, _Mark())
    return module


def local_modules(root: nn.Module) -> dict[str, nn.Module]:
    """The outermost marked modules, by the prefix of their keys in the root's state_dict."""
    found: dict[str, nn.Module] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        if _MARK in vars(module) and not path.startswith(tuple(found)):
            found[path and f"{path}."] = module
    return found


def local_parameters(root: nn.Module) -> frozenset[Tensor]:
    return frozenset(parameter for module in local_modules(root).values() for parameter in module.parameters())


def with_rank(name: str, rank: int) -> str:
    """What tells one rank's parameter from another's of the same name: in tags, checkpoints and incidents."""
    return f"{name}/rank{rank}"


def of_rank(entries: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """Those that belong to no rank or to this one, under their plain names."""
    parts = ((_RANK.fullmatch(key), key, value) for key, value in entries.items())
    return {match[1] if match else key: value for match, key, value in parts if not match or int(match[2]) == rank}


def _local_names(root: nn.Module) -> list[str]:
    """Of the marked parameters and buffers, with every other name that one is tied to."""
    own = {tensor for module in local_modules(root).values() for tensor in (*module.parameters(), *module.buffers())}
    named = *root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)
    return [name for name, tensor in named if tensor in own] if own else []


def local_prefixes(root: nn.Module) -> tuple[str, ...]:
    """How the rank's own keys in the root's state_dict begin."""
    prefixes = tuple(local_modules(root))
    return (*prefixes, *(name for name in _local_names(root) if not name.startswith(prefixes)))


def hide(root: nn.Module) -> None:
    """From DDP's broadcast and all-reduce."""
    hide_from_ddp(root, _local_names(root))


def scale_gradients(root: nn.Module, replicas: int) -> Callable[[], None]:
    """Until the result is called, or this is called again. A gradient arrives as the sum over all ranks' losses."""
    hooks: list[RemovableHandle] = []
    for module in local_modules(root).values():
        _remove(vars(module)[_MARK].hooks)
        vars(module)[_MARK].hooks = hooks
    for parameter in local_parameters(root) if replicas > 1 else ():
        if parameter.is_floating_point() or parameter.is_complex():
            trains = parameter.requires_grad  # one that is frozen takes no hook, and may be thawed later
            hooks.append(parameter.requires_grad_().register_hook(functools.partial(_divided, replicas)))
            parameter.requires_grad_(trains)
    return functools.partial(_remove, hooks)


def _divided(replicas: int, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad / replicas


def _remove(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


@functools.cache
def _wrap_ddp() -> None:
    _for_good.enter_context(wrapped(DistributedDataParallel, "__init__", _construct_ddp))
    _for_good.enter_context(wrapped(torch.distributed.utils, BROADCAST_STATES, _broadcast_states))


def _broadcast_states(original: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Lightning calls this in place of making a DDP wrapper, when it only validates, tests or predicts."""
    if BROADCAST_IGNORES in kwargs:
        kwargs[BROADCAST_IGNORES] = {*kwargs[BROADCAST_IGNORES], *_local_names(module)}
    original(module, *args, **kwargs)


def _construct_ddp(original: Callable[..., None], self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    if not local_modules(module):
        return original(self, module, *args, **kwargs)
    if (trainer := trainer_of(module)) and not getattr(trainer.strategy, "keeps_rank_local", False):
        raise ValueError(
            f"{type(trainer.strategy).__name__} would save only rank 0's part of a module that gl.rank_local marks, "
            "and clip each rank by another norm. Use gl.GridStrategy."
        )
    hide(module)
    original(self, module, *args, **kwargs)
    weakref.finalize(self, scale_gradients(module, self.process_group.size()))
    return None
