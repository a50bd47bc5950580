"""The share of a 10,000-step run that check-ups and the diagnosis during training take, with default options.

Two whole runs differ by more than that from noise alone. So each step is timed, and only those that a check-up
touches are compared, in units of the same run's other steps.
"""

import itertools
import tempfile
import time

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

import gradlight as gl
from benchmarks.timing import DEVICE, load_kernels, now
from gradlight.events.text import table

STEPS = 10_000
MODELS = {
    "MLP, 3 layers of 128": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    ),
    "transformer, 2 layers of 32": lambda: nn.Sequential(
        *(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(2)), nn.Flatten(), nn.Linear(512, 10)
    ),
}


class Classifier(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.marks = net, []

    def on_train_batch_end(self, *_):
        self.marks.append(now(time.process_time))

    def training_step(self, batch):
        x = torch.randn(16, 16, 32, device=self.device)
        return nn.functional.cross_entropy(self.net(x), x[:, 0, :10].argmax(1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def run(make, diagnose, steps=STEPS):
    """Each step's CPU time, over all threads, and the steps of the check-ups."""
    with tempfile.TemporaryDirectory() as folder:
        model, quiet = (
            Classifier(make()),
            {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False},
        )
        callbacks = [gl.GradientMonitor(diagnose=diagnose)]
        trainer = pl.Trainer(
            accelerator=DEVICE.type,
            devices=1,
            max_steps=steps,
            logger=TensorBoardLogger(folder),
            callbacks=callbacks,
            **quiet,
        )
        start = now(time.process_time)
        trainer.fit(model, itertools.repeat(0))
        return np.diff([start, *model.marks]), gl.read(folder).get("overview/update_norm", [()])[0]


def main():
    torch.set_num_threads(1)
    rows = []
    for name, make in MODELS.items():
        run(make, True, steps=5)  # loads the kernels
        (on, checkups), (off, _) = run(make, True), run(make, False)
        touched = np.zeros(STEPS, bool)
        for step in checkups:
            touched[step] = True
        extra = on[touched].sum() / on[~touched].sum() - off[touched].sum() / off[~touched].sum()
        each = (on[checkups] - off[checkups])[1:].mean()
        rows.append(
            [
                name,
                f"{np.median(off) * 1e3:.2f} ms",
                str(len(checkups)),
                f"{each * 1e3:.1f} ms",
                f"{extra * (~touched).mean():.2%}",
            ]
        )
    print(
        f"\nCheck-ups in {STEPS} "
        f"steps\n{table(['model', 'a step', 'check-ups', 'each adds', 'share of the run'], rows)}"
    )


if __name__ == "__main__":
    load_kernels()
    main()
