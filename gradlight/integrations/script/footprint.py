"""Keeps gradlight out of what the script makes: its logs, its saved models and its TorchScript.

Such a script has no `with` block to end the watch before it exports its model.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from gradlight.engine.patching import replaced
from gradlight.integrations.script._compat import SCRIPT_COMPILER, hook_tables_without_ours
from gradlight.integrations.script.imports import wrap_when_imported


def hide_footprint() -> None:
    """For as long as the process lasts."""
    log = logging.getLogger("gradlight")
    log.propagate = False  # With no handler of its own, it then writes to stderr. The script's may write to stdout.
    log.setLevel(logging.WARNING)
    for library in ("numba", "fsspec.local"):  # on gradlight's behalf, they would flood a log that is set to DEBUG
        logging.getLogger(library).setLevel(logging.INFO)
    wrap_when_imported("torch.nn.modules.module", "Module.__getstate__", _state_without_hooks)
    wrap_when_imported("torch.nn.modules.rnn", "RNNBase.__getstate__", _state_without_hooks)
    wrap_when_imported(*SCRIPT_COMPILER, _compiled_without_hooks)


def _state_without_hooks(get_state: Callable[[Any], dict[str, Any]], module: Any) -> dict[str, Any]:
    """Otherwise a pickled model would load only where gradlight is installed."""
    return get_state(module) | hook_tables_without_ours(module)


def _compiled_without_hooks(compile_module: Callable[..., Any], nn_module: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript would try to compile the hooks too, and fail."""
    with contextlib.ExitStack() as stack:
        for module in nn_module.modules():
            for name, table in hook_tables_without_ours(module).items():
                stack.enter_context(replaced(module, name, table))
        return compile_module(nn_module, *args, **kwargs)
