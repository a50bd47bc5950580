"""Watching ends nothing: a part that fails is switched off, and training goes on."""

import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gradlight.engine.peers import PeerFailed
from gradlight.events.text import describe
from gradlight.model._compat import dispatch_modes, function_modes
from gradlight.model.modes import outside_modes

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def strict() -> bool:
    return os.environ.get("GRADLIGHT_STRICT", "0") not in ("", "0")


def _is_capturing() -> bool:
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # this torch has no CUDA, or the device has failed
        return False


class SafetyNet:
    """All of the monitor's and the guard's work runs through `call`, under the name of its part. There it is
    out of sight of torch's modes.

    A part that works on one rank alone is switched off there. A part with collectives tells the other ranks
    through `Peers`, and so fails on all. With `GRADLIGHT_STRICT=1` a failure is raised instead.

    Attributes:
        off: why each part was switched off.
    """

    def __init__(self, on_switch_off: Callable[[str, str], None], may_capture: bool) -> None:
        self.off: dict[str, str] = {}
        self._on_switch_off, self._may_capture = on_switch_off, may_capture
        self._strict, self._process = strict(), os.getpid()

    @property
    def forked(self) -> bool:
        """Whether this is a child of the process that began to watch. It has none of that one's threads."""
        return os.getpid() != self._process

    @property
    def suspended(self) -> bool:
        """Nothing is done in a forked process, or while this thread's operations are captured into a CUDA graph."""
        return self.forked or (self._may_capture and _is_capturing())

    def call(
        self, part: str, function: Callable[..., Result], *arguments: Any, on_failure: Callable[[], None] | None = None
    ) -> Result | None:
        """The function's result, or None if the part is off or all work is suspended."""
        # Every hook comes through here, so `suspended` and the test for modes are written out.
        if part in self.off or os.getpid() != self._process or (self._may_capture and _is_capturing()):
            return None
        try:
            return outside_modes(function, *arguments) if function_modes() or dispatch_modes() else function(*arguments)
        except Exception as error:
            self.fail(part, error)
            if on_failure:
                self.call(f"stopping {part}", on_failure)
            return None

    def call_nested(self, part: str, function: Callable[..., object], *arguments: Any) -> None:
        """For a part within another part's `call`, which has set the modes aside and is not suspended."""
        if part not in self.off:
            try:
                function(*arguments)
            except Exception as error:
                self.fail(part, error)

    def fail(self, part: str, error: Exception) -> None:
        if self._strict:
            raise error
        reason = str(error) if isinstance(error, PeerFailed) else describe(error)
        if not isinstance(error, PeerFailed):  # the rank that failed has said so
            advice = "Training goes on. GRADLIGHT_STRICT=1 raises the error instead."
            log.warning("gradlight: %s failed and is switched off (%s). %s", part, reason, advice)
        self.switch_off(part, reason)

    def switch_off(self, part: str, reason: str) -> None:
        if part not in self.off:
            self.off[part] = reason
            self._on_switch_off(part, reason)
