"""Lets a run export its model with `torch.jit.script` while it is being watched."""

import contextlib
import functools
from typing import Any

from torch import nn

from gradlight.autograd.module_hook import tables_without_hooks
from gradlight.engine._compat import script_compiler
from gradlight.engine.patching import replaced


def hooks_hidden_from_torchscript() -> contextlib.AbstractContextManager[None]:
    """TorchScript would try to compile gradlight's hooks along with the module, and fail."""
    original = getattr(*script_compiler())

    @functools.wraps(original)
    def compile_module(nn_module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for module in nn_module.modules():
                for name, table in tables_without_hooks(module).items():
                    stack.enter_context(replaced(module, name, table))
            return original(nn_module, *args, **kwargs)

    return replaced(*script_compiler(), compile_module)
