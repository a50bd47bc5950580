"""`PipelineModule`: a model written as a list of layers, so that it can be split."""

from collections.abc import Iterator, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from gradlight.integrations.lightning._compat import attached_trainer, note_trainer
from gradlight.model.batches import batch_size
from gradlight.pipeline.layers import Factories, Layers
from gradlight.pipeline.runner import Runner


class PipelineModule(pl.LightningModule):
    """Write `layers`, `loss` and `configure_optimizers`. It runs split under `GridStrategy`, else whole.

    It logs `train/loss`, `val/loss` and `test/loss`, each the mean over the global batch. Layers are built when
    a Trainer knows this rank's stage or, with no Trainer, when the module is first used.

    - Each rank builds only its own layers, and has the others on the meta device while `configure_optimizers` runs. So
      write that for the whole model. Every trainable parameter must belong to a layer.
    - The first stage's inputs and targets are used. Whatever is as long as the batch is cut into micro-batches, so give
      a shared mask a leading dimension of 1.
    - Optimization is automatic. LBFGS, `static_graph` and optimizers that need statistics of all parameters do not
      work. An overridden `training_step` must return `super()`'s result unchanged.
    - What `loss` logs in training stays on the last stage. `sync_dist=True`, torchmetrics and SyncBatchNorm reduce over
      one stage's replicas. In `predict`, every stage gets the output.
    - A checkpoint is as one process would write it, so it resumes on any layout. Rank 0 gathers it in host memory.

    Attributes:
        tied: groups of parameter names that are one parameter. The first name's initial value is used.
    """

    tied: Sequence[Sequence[str]] = ()

    def __init__(self) -> None:
        super().__init__()
        self._layer_seed = int(torch.randint(1 << 62, (), device="cpu"))
        self._layers: Layers | None = None
        self._runner: Runner | None = None  # set by GridStrategy
        self._accumulated: dict[tuple[int, int], Tensor] = {}  # this update's losses, by (step, batch)

    def layers(self) -> Factories:
        """`{name: factory}`, in order. A layer's output is the next one's input. Names may have dots."""
        raise NotImplementedError(f"{type(self).__name__} must define layers().")

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """`(inputs, targets)`, whose tensors have the samples along dimension 0."""
        if isinstance(batch, Tensor):
            return batch, None
        if not isinstance(batch, tuple | list) or len(batch) not in (1, 2):
            raise ValueError(f"the batch is not (inputs, targets), so {type(self).__name__} needs a split_batch.")
        return batch[0], batch[1] if len(batch) == 2 else None

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The mean loss over one micro-batch."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(outputs, targets).")

    def _build(self, stage: int = 0, stages: int = 1, balance: Sequence[int] | None = None) -> Layers:
        factories = self.layers()
        self._layers = self._layers or Layers(self, factories, self.tied, self._layer_seed)
        self._layers.build(self, factories, stage, stages, balance)
        return self._layers

    def configure_model(self) -> None:
        trainer = attached_trainer(self)
        self._runner, self._accumulated = None, {}
        if trainer is not None and hasattr(trainer.strategy, "_adopt"):
            trainer.strategy._adopt(self)
        else:
            self._build()

    def _build_for_use_alone(self) -> None:
        if vars(self).get("_layers", True) is None and attached_trainer(self) is None:
            self._build()

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning walks the children just before it notes the Trainer, which must not build them.
        if name == "trainer":
            note_trainer(self, value)
        super().__setattr__(name, value)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        self._build_for_use_alone()
        return super().named_children()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        self._build_for_use_alone()
        return super().named_modules(*args, **kwargs)  # type: ignore[no-any-return]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._build_for_use_alone()
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._layers = self._layers or self._build()  # also in a process whose Trainer forked the ranks
        return super().load_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_runner": None, "_accumulated": {}}

    def forward(self, inputs: Any) -> Any:
        """The model's output. When split, every stage calls it under no_grad, and every stage gets the result."""
        layers = self._layers or self._build()
        if layers.held == layers.names:
            return self._own_layers(inputs)
        if self._runner is None or torch.is_grad_enabled():
            raise RuntimeError(
                "this module holds one stage of a pipeline, so it can be called only under no_grad and on "
                "every rank. To use it alone, load its checkpoint."
            )
        return self._runner.predict(inputs)

    def _own_layers(self, value: Any) -> Any:
        assert self._layers is not None
        for name in self._layers.held:
            value = self.get_submodule(name)(value)
        return value

    def _mean_loss(self, batch: Any) -> tuple[Tensor, int]:
        inputs, targets = self.split_batch(batch)
        loss = self._runner.loss(inputs, targets) if self._runner else self.loss(self(inputs), targets)
        return loss, batch_size(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """An override may log, but must return this loss as it is: most of its backward has already run."""
        loss, size = self._mean_loss(batch)
        self._accumulated = {key: kept for key, kept in self._accumulated.items() if key[0] == self.global_step}
        self._accumulated.setdefault((self.global_step, batch_idx), loss.detach())  # LBFGS evaluates again
        mean = torch.stack(list(self._accumulated.values())).mean()
        self.log("train/loss", mean, prog_bar=True, sync_dist=True, batch_size=size)
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._evaluate("val/loss", batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._evaluate("test/loss", batch)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self(self.split_batch(batch)[0])

    def _evaluate(self, tag: str, batch: Any) -> Tensor:
        loss, size = self._mean_loss(batch)
        self.log(tag, loss, prog_bar=True, sync_dist=True, batch_size=size)
        return loss
