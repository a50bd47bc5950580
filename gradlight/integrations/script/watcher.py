"""Notices how a script trains: in a loop of its own, under a Trainer, or with gradlight already."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from gradlight.integrations.script._compat import LAUNCHER_FUNCTIONS, LAUNCHER_MODULES
from gradlight.integrations.script.footprint import hide_footprint
from gradlight.integrations.script.request import Request, say
from gradlight.integrations.script.trainers import HAS_ITS_OWN, under_lightning, under_transformers
from gradlight.model.imports import wrap_when_imported

if TYPE_CHECKING:
    from gradlight.integrations.script.own_loop import OwnLoop

Adapter = Callable[[Any, Request], contextlib.AbstractContextManager[None]]


class ScriptWatcher:
    """It imports no library that the script does not. Its wrappers last as long as the process.

    Args:
        launcher: what goes between `python` and the script, to start another rank under `gradlight run`.

    Attributes:
        written: the folders that this process has written events to, at the script's wish or its own.
        has_stopped: whether `stop_on` has ended a run.
    """

    def __init__(self, request: Request, launcher: list[str]) -> None:
        self._request, self._launcher = request, launcher
        self._loop: OwnLoop | None = None
        self._in_trainer = self._saw_trainer = self._script_watches = self._spawned = False
        self.written: list[str] = []
        self.has_stopped = False
        hide_footprint()
        wrap_when_imported("torch.optim.optimizer", "Optimizer.__init__", self._on_optimizer)
        wrap_when_imported("torch.amp.grad_scaler", "GradScaler.__init__", self._on_scaler)
        wrap_when_imported("gradlight.engine.engine", "Engine.__init__", self._on_engine)
        wrap_when_imported("gradlight.events.writer", "EventWriter.__init__", self._on_writer)
        wrap_when_imported("gradlight.monitor.reactions", "Reactions._stop_for", self._on_stop)
        wrap_when_imported("transformers.trainer", "Trainer.train", functools.partial(self._train, under_transformers))
        wrap_when_imported("multiprocessing.process", "BaseProcess.start", self._on_process)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            fit = functools.partial(self._train, under_lightning)
            wrap_when_imported(f"{package}.trainer.trainer", "Trainer.fit", fit)
        for module in LAUNCHER_MODULES:
            for function in LAUNCHER_FUNCTIONS:
                wrap_when_imported(module, function, self._rank_command)

    def close(self, error: BaseException | None) -> None:
        if loop := self._loop:
            with self._or_unwatched():
                loop.close(error)
        if not error and (reason := self.why_nothing_was_watched()):  # or the script's own error is why
            say(reason)

    def why_nothing_was_watched(self) -> str | None:
        if self._saw_trainer or self._script_watches or self._request.given_up or (self._loop and self._loop.updates):
            return None
        if self._spawned:
            return "the script starts its own processes, which are not watched. Use torchrun, or gl.watch in each."
        if self._loop:
            return "no optimizer ever stepped in this process while it was watched."
        return (
            "nothing was watched, as the script made no torch.optim optimizer. gradlight finds a model and its "
            "updates through one. A hand-written update can be moved into the `step` of an Optimizer subclass."
        )

    @property
    def _is_looking(self) -> bool:
        """For a loop of the script's own."""
        return not (self._in_trainer or self._script_watches or self._request.given_up)

    @contextlib.contextmanager
    def _or_unwatched(self) -> Iterator[None]:
        """Even the rest of gradlight may fail to import, as when a file beside the script has a library's name."""
        try:
            yield
        except Exception as error:
            self._request.give_up(error)

    def _on_optimizer(self, construct: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        construct(optimizer, *args, **kwargs)
        if self._is_looking:
            with self._or_unwatched():
                from gradlight.integrations.script.own_loop import OwnLoop

                self._loop = self._loop or OwnLoop(self._request)
                self._loop.note(optimizer)

    def _on_process(self, start: Callable[..., None], process: Any) -> None:
        self._spawned |= not process.daemon  # a data loader's workers are daemons
        start(process)

    def _on_scaler(self, construct: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
        construct(scaler, *args, **kwargs)
        if self._loop and scaler.is_enabled() and self._is_looking:
            with self._or_unwatched():
                self._loop.note(scaler)

    def _on_engine(self, construct: Callable[..., None], engine: Any, *args: Any) -> None:
        starting = self._loop is not None and self._loop.starting
        if not (self._in_trainer or self._script_watches or starting):
            self._script_watches = True
            self._stand_down()
            say(HAS_ITS_OWN)
        construct(engine, *args)
        if starting or (self._in_trainer and self._request.serves_trainer):
            engine.on_error = self._request.give_up

    def _on_stop(self, stop: Callable[..., None], *args: Any) -> None:
        self.has_stopped = True
        stop(*args)

    def _on_writer(self, construct: Callable[..., None], writer: Any, folder: Any, *args: Any, **kwargs: Any) -> None:
        construct(writer, folder, *args, **kwargs)
        self.written.append(os.fspath(folder) if "://" in str(folder) else os.path.abspath(folder))

    def _train(self, adapter: Adapter, train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_trainer or self._script_watches:
            return train(trainer, *args, **kwargs)
        self._stand_down()
        self._in_trainer = self._saw_trainer = True
        try:
            with contextlib.ExitStack() as stack:
                with self._or_unwatched():
                    stack.enter_context(adapter(trainer, self._request))
                return train(trainer, *args, **kwargs)
        finally:
            self._in_trainer = self._request.serves_trainer = False

    def _stand_down(self) -> None:
        if self._loop:
            with self._or_unwatched():
                self._loop.close()

    def _rank_command(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A rank that is not watched would leave the others waiting."""
        built = build(*args, **kwargs)
        command = built[0] if isinstance(built, tuple) else built  # under Hydra, it comes with a working folder
        command[1:1] = self._launcher
        return built
