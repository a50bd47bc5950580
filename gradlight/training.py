"""The places where the first release kept its classes, for pickles that name them.

Importing this makes `gradlight.training.*` resolve. pickle imports a class's package before its module.
"""

import importlib
import sys
import types

_MOVED = {
    "monitor": "integrations.lightning.monitor",
    "session": "monitor.options",
    "step_record": "monitor.step_record",
    "gradient_rules": "integrations.lightning.rules",
    "strategy": "integrations.lightning.strategy",
    "pipeline.layers": "integrations.lightning.pipeline.layers",
    "pipeline.module": "integrations.lightning.pipeline.module",
    "guard.callback": "integrations.lightning.guard",
    "guard.patrol": "guard.options",
    "guard.recorder": "guard.incident",
}

__path__: list[str] = []
for package in ("pipeline", "guard"):
    sys.modules[f"{__name__}.{package}"] = types.ModuleType(f"{__name__}.{package}")
for old, new in _MOVED.items():
    sys.modules[f"{__name__}.{old}"] = importlib.import_module(f"gradlight.{new}")
