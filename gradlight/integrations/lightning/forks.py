"""Under `ddp_fork` and `ddp_spawn`, brings a callback's results back to the process that called `fit`.

Lightning pickles rank 0's "extra results" for that process, and calls no callback there. So the results travel
inside an object that hands them over as it is unpickled.
"""

import weakref
from typing import Any, ClassVar

import lightning.pytorch as pl

_by_id: "weakref.WeakValueDictionary[int, Returning]" = weakref.WeakValueDictionary()


class Returning:
    """A callback whose attributes named in `_results` come back."""

    _results: ClassVar[tuple[str, ...]]
    _pickled_from: int | None = None

    def __init__(self) -> None:
        _by_id[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pickled_from": id(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _by_id[id(self)] = self

    def _return_results_from(self, trainer: pl.Trainer) -> None:
        launcher: Any = trainer.strategy.launcher
        if collect := getattr(launcher, "get_extra_results", None):
            # A forked object keeps its id, and a spawned one is a copy.
            original = id(self) if launcher.is_interactive_compatible else self._pickled_from

            def with_ours(trainer: pl.Trainer) -> dict[str, Any]:
                parcel = _Parcel(original, {name: getattr(self, name) for name in self._results})
                return {**collect(trainer), f"gradlight {original}": parcel}

            launcher.get_extra_results = with_ours  # this process ends with the fit


class _Parcel:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._arguments


def _deliver(callback: int, results: dict[str, Any]) -> None:
    if callback in _by_id:
        vars(_by_id[callback]).update(results)
