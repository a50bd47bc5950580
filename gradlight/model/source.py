"""Which line of the user's own code is running. It imports no torch, as `import gradlight` imports it."""

import contextlib
import functools
import inspect
import linecache
import os
import sys
import sysconfig
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from gradlight.events.text import Place
from gradlight.model.imports import wrap_when_imported

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RECIPES = f"{_PACKAGE}recipes{os.sep}"  # they stand for a user's models
_PYTHONS = [os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("scripts") + os.sep]  # and installed commands
_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
# The loops of Lightning's and Hugging Face's Trainers, and the repetition of a step for an experiment. The line that
# started one is to blame for nothing inside it.
_TRAINING_LOOPS = ("_fit_impl", "_inner_training_loop", "replay_step")

_CONSTRUCTORS = (
    ("torch.optim.optimizer", "Optimizer"),
    ("torch.optim.lr_scheduler", "LRScheduler"),
    ("torch.optim.lr_scheduler", "ReduceLROnPlateau"),
    ("torch.utils.data.dataloader", "DataLoader"),
    ("torch.nn.parallel.distributed", "DistributedDataParallel"),
    ("transformers.trainer", "Trainer"),
)

_built: "weakref.WeakKeyDictionary[Any, Place | None]" = weakref.WeakKeyDictionary()


@functools.cache
def is_users(file: str, installed: bool = False) -> bool:
    """With `installed`, the code of installed packages counts too, but for torch's and Lightning's."""
    if file.startswith(_PACKAGE):
        return file.startswith(_RECIPES)
    parts = file.split(os.sep)
    if folders := [at for at, part in enumerate(parts[:-1]) if part in ("site-packages", "dist-packages")]:
        return installed and parts[folders[-1] + 1] not in _FRAMEWORKS
    checkouts = (getattr(sys.modules.get(name), "__path__", ()) for name in _FRAMEWORKS)  # an editable install's
    libraries = (*_PYTHONS, "<frozen", "<eval_with_key", *(folder + os.sep for own in checkouts for folder in own))
    return not file.startswith(libraries)


def user_place(
    frame: FrameType | None = None, stop: Callable[[CodeType], bool] | None = None, installed: bool = False
) -> Place | None:
    """The innermost line of the user's, from this frame or the caller's up to a function that is a `stop`, or
    else to a Trainer's loop."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if is_users(code.co_filename, installed):
            return _place(code, code.co_filename, frame.f_lineno)
        frame = None if (stop(code) if stop else code.co_name in _TRAINING_LOOPS) else frame.f_back
    return None


def place_of(code: CodeType) -> Place:
    """A function's first line."""
    return _place(code, code.co_filename, code.co_firstlineno)


def definition_of(function: Callable[..., Any]) -> Place | None:
    """The line with its `def`, if it is the user's. A function's first line is that of its decorator."""
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    code = getattr(inner, "__code__", None) or getattr(getattr(type(inner), "__call__", None), "__code__", None)  # noqa: B004
    if code is None or not is_users(code.co_filename):
        return None
    lines = (_place(code, code.co_filename, code.co_firstlineno + down) for down in range(8))
    first = place_of(code)
    return next((each for each in lines if each.code.startswith("def ")), first) if first.code[:1] == "@" else first


@functools.lru_cache(maxsize=4096)
def _place(code: CodeType, file: str, line: int) -> Place:
    """The text is read once for each code object, as the file may be edited while the run goes on."""
    return Place(_cell(file) or file, line, linecache.getline(file, line).strip()[:200])


def ipython_shell() -> Any:
    """The one that runs this code, or None. IPython is never imported for it."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _cell(file: str) -> str | None:
    """IPython's name for the cell that it compiled as this file, such as `Cell In[3]`."""
    shell = ipython_shell()
    name_of = shell and getattr(shell.compile, "format_code_name", None)  # IPython 7 has the number in the file's name
    return " ".join(name_of(file) or ()) if name_of else None


def note_where_things_are_built() -> None:
    """Optimizers, schedulers, data loaders, DDP's wrappers and Hugging Face's Trainers."""

    def construct(original: Callable[..., None], made: Any, /, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        with contextlib.suppress(Exception):  # it may have a hash of its own, or none
            _built.setdefault(made, user_place())

    for module, kind in _CONSTRUCTORS:
        wrap_when_imported(module, f"{kind}.__init__", construct)


def built_at(made: Any) -> Place | None:
    """None if it was built before gradlight was imported."""
    return _built.get(made)


def built(kind: type) -> list[Any]:
    """Those that are still alive, the oldest first."""
    return [each for reference in _built.keyrefs() if isinstance(each := reference(), kind)]
