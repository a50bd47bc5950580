"""A mistake in the input gets one short message. A bug, ours or the user's, gets its stack trace."""

import os
import sys
import traceback
from pathlib import Path

STOPPED = 3  # the exit status of a run that `stop_on` has ended
OLDEST_TORCH = 2, 6
_PACKAGE = Path(__file__).parent
_FOREIGN_REFUSALS = {"MisconfigurationException", "OmegaConfBaseException", "CommError"}


class UsageError(Exception):
    """Something that the user can put right on the command line."""


class ConfigError(UsageError):
    """A mistake in the value of a dotted key."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class FindingStop(RuntimeError, SystemExit):
    """`stop_on` has ended a plain loop. Unless it is caught, Python exits with `STOPPED`, and prints no stack trace."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.code = STOPPED


def check_torch() -> None:
    """gradlight's requirements give torch no lower bound, or pip would replace a build that was chosen for a GPU."""
    torch = sys.modules.get("torch")
    if torch and tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        raise UsageError(
            f"gradlight needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or later, and this is {torch.__version__}. "
            "https://pytorch.org/get-started/ has the command for your version of CUDA."
        )


class RanksFailed(Exception):
    """What the ranks said of their failure, ready to print."""


def _is_refusal(error: BaseException) -> bool:
    if isinstance(error, UsageError) or _FOREIGN_REFUSALS & {kind.__name__ for kind in type(error).__mro__}:
        return True
    frames = traceback.extract_tb(error.__traceback__)
    ours = bool(frames) and Path(frames[-1].filename).is_relative_to(_PACKAGE)
    return (ours and isinstance(error, ValueError)) or (isinstance(error, OSError) and _through_us_only(frames))


def _through_us_only(frames: traceback.StackSummary) -> bool:
    """Whether the last frame outside the standard library is ours."""
    standard = Path(os.__file__).parent
    for frame in reversed(frames):
        path = Path(frame.filename)
        if path.is_relative_to(_PACKAGE):
            return True
        if "site-packages" in path.parts or not (path.is_relative_to(standard) or frame.filename[0] == "<"):
            break
    return False


def explain(error: BaseException) -> str:
    if isinstance(error, RanksFailed):
        return str(error)
    if _is_refusal(error) and os.environ.get("HYDRA_FULL_ERROR") != "1":
        return f"error: {error}"
    return "".join(traceback.format_exception(error)).rstrip()
