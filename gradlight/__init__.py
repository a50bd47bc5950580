"""See, change and send gradients in PyTorch: under Lightning, or in any training loop.

The names in `__all__` are the public interface. They load on first use, so that reading a run never
imports torch.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from gradlight.model.loading import note_loads
from gradlight.model.source import note_where_things_are_built
from gradlight.moved import MovedModules

if TYPE_CHECKING:
    from gradlight import rules as rules
    from gradlight.autograd.check import check_gradients as check_gradients
    from gradlight.autograd.cpp import include_dir as include_dir
    from gradlight.autograd.graph import backward_graph as backward_graph
    from gradlight.autograd.rewrite import rewrite as rewrite
    from gradlight.autograd.rewrite import straight_through as straight_through
    from gradlight.autograd.state import State as State
    from gradlight.autograd.units import gradient_scale as gradient_scale
    from gradlight.checks.base import Check as Check
    from gradlight.checks.judging import findings as findings
    from gradlight.comm.errors import CommError as CommError
    from gradlight.comm.ops import exchange as exchange
    from gradlight.comm.ops import recv as recv
    from gradlight.comm.ops import ring_shift as ring_shift
    from gradlight.comm.ops import send as send
    from gradlight.comm.rank_local import rank_local as rank_local
    from gradlight.comm.scope import cross_rank as cross_rank
    from gradlight.events.frame import read_frame as read_frame
    from gradlight.events.reader import read as read
    from gradlight.integrations.huggingface.callback import TransformersCallback as TransformersCallback
    from gradlight.integrations.lightning.guard import GradientGuard as GradientGuard
    from gradlight.integrations.lightning.monitor import GradientMonitor as GradientMonitor
    from gradlight.integrations.lightning.rules import GradientRules as GradientRules
    from gradlight.integrations.plain.check_model import check_model as check_model
    from gradlight.integrations.plain.watch import watch as watch
    from gradlight.integrations.replay import replay as replay
    from gradlight.loss_terms.total import terms as terms
    from gradlight.pipeline.module import PipelineModule as PipelineModule
    from gradlight.pipeline.strategy import GridStrategy as GridStrategy
    from gradlight.reports.report import report as report
    from gradlight.signals.signal import Signal as Signal
    from gradlight.stats.summary import Summary as Summary
    from gradlight.stats.tally import summarize as summarize
    from gradlight.taps.record import record as record
    from gradlight.taps.tap import Tap as Tap
    from gradlight.taps.tap import tap as tap

__version__ = "0.2.0"

_HOMES = {
    "Check": "checks.base",
    "CommError": "comm.errors",
    "GradientGuard": "integrations.lightning.guard",
    "GradientMonitor": "integrations.lightning.monitor",
    "GradientRules": "integrations.lightning.rules",
    "GridStrategy": "pipeline.strategy",
    "PipelineModule": "pipeline.module",
    "Signal": "signals.signal",
    "State": "autograd.state",
    "Summary": "stats.summary",
    "Tap": "taps.tap",
    "TransformersCallback": "integrations.huggingface.callback",
    "backward_graph": "autograd.graph",
    "check_gradients": "autograd.check",
    "check_model": "integrations.plain.check_model",
    "cross_rank": "comm.scope",
    "exchange": "comm.ops",
    "findings": "checks.judging",
    "gradient_scale": "autograd.units",
    "include_dir": "autograd.cpp",
    "rank_local": "comm.rank_local",
    "read": "events.reader",
    "read_frame": "events.frame",
    "record": "taps.record",
    "recv": "comm.ops",
    "replay": "integrations.replay",
    "report": "reports.report",
    "rewrite": "autograd.rewrite",
    "ring_shift": "comm.ops",
    "send": "comm.ops",
    "straight_through": "autograd.rewrite",
    "summarize": "stats.tally",
    "tap": "taps.tap",
    "terms": "loss_terms.total",
    "watch": "integrations.plain.watch",
}

sys.meta_path.append(MovedModules())
# A loop loads its weights and makes its optimizer before it calls `watch`.
note_loads()
note_where_things_are_built()

if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name
    __all__ = [*_HOMES, "rules"]

    def __getattr__(name):
        if name == "rules":
            return importlib.import_module("gradlight.rules")
        if name not in _HOMES:
            raise AttributeError(f"module 'gradlight' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"gradlight.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return __all__
