"""A LightningModule that is one loss, with its optimizer from the config."""

from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from gradlight.recipes.optimizers import MakeOptimizer, MakeScheduler, configure


class OneLoss(pl.LightningModule):
    def __init__(self, optimizer: MakeOptimizer, scheduler: MakeScheduler | None) -> None:
        super().__init__()
        self.make_optimizer, self.make_scheduler = optimizer, scheduler

    def loss(self, batch: Tensor) -> Tensor:
        raise NotImplementedError

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("train/loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.log("val/loss", self.loss(batch), prog_bar=True, sync_dist=True, batch_size=len(batch))

    def configure_optimizers(self) -> Any:
        return configure(self.parameters(), self.make_optimizer, self.make_scheduler)
