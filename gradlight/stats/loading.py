"""Loads numba's kernel beside a running loop, without holding that up.

Another process compiles the kernel into numba's cache. A thread then reads it from there, a little at a time. Were it
to run flat out, each of torch's operations would wait 5 ms for the GIL.
"""

import atexit
import contextlib
import functools
import os
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_WORK, _REST = 0.0003, 0.001  # seconds
_COMPILE = """
import sys
_, dtype, *sys.path = sys.argv
from gradlight.stats import cpu_loops
cpu_loops.compile_for(dtype)
"""
_loading = threading.RLock()  # held while numba is half imported, or holds locks of its own
_hurry = threading.Event()


def in_background(dtype: str, load: Callable[[], object]) -> None:
    _guard_forks_and_exit()

    def work() -> None:
        if _compile_elsewhere(dtype):
            with _loading, _warnings_left_alone():
                sys.setprofile(_Pacer())
                load()

    threading.Thread(target=work, name="gradlight-kernel", daemon=True).start()


def _compile_elsewhere(dtype: str) -> bool:
    """False if that was cut short, as at exit. After any other failure, `load` meets it too and says so."""
    if not sys.executable or getattr(sys, "frozen", False):  # a frozen program's executable is that program
        return True
    command, quiet = [sys.executable, "-c", _COMPILE, dtype, *map(str, sys.path)], subprocess.DEVNULL
    try:  # in a session of its own, where Ctrl-C does not reach it
        process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
    except OSError:
        return False
    atexit.register(process.kill)
    return process.wait() >= 0


@contextlib.contextmanager
def _warnings_left_alone() -> Iterator[None]:
    """By this thread. All threads share the filters, so two that save and restore them may lose the user's for good."""
    thread = threading.get_ident()

    def skipped_here(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            return [] if thread == threading.get_ident() else original(*args, **kwargs)  # no warning was recorded

        return function

    owners: dict[str, Any] = {"__enter__": warnings.catch_warnings, "__exit__": warnings.catch_warnings}
    owners |= dict.fromkeys(("simplefilter", "filterwarnings"), warnings)
    originals = {name: getattr(owner, name) for name, owner in owners.items()}
    for name, owner in owners.items():
        setattr(owner, name, skipped_here(originals[name]))
    try:
        yield
    finally:
        thread = 0  # for the modules that have imported one by name
        for name, owner in owners.items():
            setattr(owner, name, originals[name])


class _Pacer:
    """A profile function that makes its thread rest most of the time, unless another waits for it."""

    _rest_at = 0.0

    def __call__(self, *_: Any) -> None:
        if time.perf_counter() > self._rest_at:
            if _hurry.is_set():
                sys.setprofile(None)
            time.sleep(_REST)
            self._rest_at = time.perf_counter() + _WORK


def _wait_for_loading() -> None:
    _hurry.set()
    _loading.acquire()
    _hurry.clear()


@functools.cache
def _guard_forks_and_exit() -> None:
    """A forked child, such as a DataLoader's worker, would hang on the held locks if it used numba itself."""
    atexit.register(_wait_for_loading)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_for_loading, after_in_parent=_loading.release, after_in_child=_loading.release)
