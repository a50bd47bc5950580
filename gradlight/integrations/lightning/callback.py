"""What the monitor's and the guard's callbacks share: one engine for each fit, which the first of them drives."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from torch import Tensor
from torch.optim import Optimizer

from gradlight.engine.client import Client
from gradlight.engine.engine import Engine
from gradlight.integrations.lightning._compat import Callback, accumulating
from gradlight.integrations.lightning.forks import Returning
from gradlight.integrations.lightning.loop import LightningLoop
from gradlight.integrations.sharding.zero import ZeroPieces
from gradlight.model.patching import wrapped

log = logging.getLogger(__name__)


class EngineCallback(Returning, Callback):
    _engine: Engine | None = None
    _client: Client | None = None
    _logdir: str | None = None  # `gradlight run` sets it, to keep out of the script's own logs
    _drives = _warned_of_fabric = False

    def __init__(self) -> None:
        super().__init__()
        self._patches = contextlib.ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        running = ("_engine", "_client", "_drives", "_patches")
        return {name: value for name, value in super().__getstate__().items() if name not in running}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._patches = contextlib.ExitStack()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close(failed=True)
        ours = [each for each in trainer.callbacks if isinstance(each, EngineCallback)]  # type: ignore[attr-defined]
        shared = ours[0]._engine if ours and ours[0] is not self else None
        logdir = next((each._logdir for each in ours if each._logdir), None)
        self._engine = shared or Engine(LightningLoop(trainer, type(self).__name__, logdir))
        self._drives = shared is None
        self._return_results_from(trainer)

        def close_all(original: Callable[[BaseException], None], exception: BaseException) -> None:
            for each in ours:
                each._close(failed=True)
            original(exception)

        if self._drives:  # the Tuner takes the callbacks out of the Trainer, and leaves them out if its search fails
            self._patches.enter_context(wrapped(trainer.strategy, "on_exception", close_all))

    @property
    def _driven(self) -> Engine | None:
        return self._engine if self._drives else None

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if engine := self._driven:
            engine.begin_batch(batch, batch_idx)

    def on_validation_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if engine := self._driven:
            engine.begin_evaluation(pl_module, batch)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if (engine := self._driven) and engine.loop.reports_backward:
            engine.before_backward(loss)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if (engine := self._driven) and engine.loop.reports_backward:
            engine.after_backward()

    def on_before_zero_grad(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer) -> None:
        """It comes after `training_step`, which may have run a backward pass for an end of its own. A pipeline's
        micro-batches run there too, and are kept."""
        if (engine := self._driven) and engine.loop.reports_backward and not engine.loop.sets_true_units:
            engine.discard_passes()

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: Any, optimizer: Optimizer) -> None:
        if (engine := self._driven) and not isinstance(engine.loop.layout.pieces, ZeroPieces):
            engine.before_clipping(optimizer)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if (engine := self._driven) and engine.update:
            automatic = engine.loop.reports_backward
            engine.end_batch(ends_update=not accumulating(trainer) if automatic else bool(engine.update.stepped))

    def on_after_setup(self, **_: Any) -> None:
        """Only Fabric calls this. It tells its callbacks too little to follow the gradients."""
        if not self._warned_of_fabric:
            self._warned_of_fabric = True
            log.warning(
                "gradlight: %s does nothing in Fabric(callbacks=...). Put the loop under `with gl.watch(model, "
                "optimizer, logdir):`, with the model and the optimizer from fabric.setup. guard=True adds the guard.",
                type(self).__name__,
            )

    on_after_optimizer_step = on_after_setup  # for a model from `fabric.setup_module`

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._close(failed=False)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close(failed=True, error=exception)

    def _close(self, failed: bool, error: BaseException | None = None) -> None:
        try:
            if engine := self._driven:
                engine.close(failed, error)
            if self._engine:
                self._after_close(self._engine)
        finally:
            self._keep_results()
            self._patches.close()
            self._engine, self._client, self._drives = None, None, False

    def _after_close(self, engine: Engine) -> None:
        """The run's events are all written."""

    def _keep_results(self) -> None:
        """Copies from the client what users read after the fit."""
