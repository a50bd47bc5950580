"""A training step of the default model, with each way of watching it."""

import tempfile
from pathlib import Path

import hydra
import lightning.pytorch as pl
from lightning.pytorch.loggers import TensorBoardLogger

import gradlight as gl
from benchmarks.peers import GradNorm, Watch, offline_wandb, peer
from benchmarks.timing import DEVICE, interleaved, load_kernels, report
from benchmarks.turns import QUIET, take_turns
from gradlight.recipes.data import TextData
from gradlight.recipes.language_model import LanguageModel
from gradlight.train.program import CONF

WARM = 10


def compare(title, folder, variants, every, steps, block):
    def loop(name):
        def fit(turn):
            pl.seed_everything(0, verbose=False)
            logger = TensorBoardLogger(folder, name, "")
            options = {"max_steps": WARM + steps + 1, "log_every_n_steps": every, "limit_val_batches": 0, **QUIET}
            trainer = pl.Trainer(devices=1, callbacks=[turn, *variants[name]], logger=logger, **options)
            trainer.fit(LanguageModel(), TextData())

        return fit

    report(title, take_turns({name: loop(name) for name in variants}, WARM, block))


def torchlens(library):
    """It traces a model from outside, so it is compared on forward and backward alone."""
    model, data = LanguageModel().to(DEVICE), TextData()
    data.setup("fit")
    inputs, targets = model.split_batch(next(iter(data.train_dataloader())).to(DEVICE))
    traced = LanguageModel().to(DEVICE)

    def trace():
        log = library.trace(
            traced, inputs, capture=library.options.CaptureOptions(save_grads=True, backward_ready=True)
        )
        log.log_backward(traced.loss(log[log.output_layers[0]].out, targets))

    variants = {"nothing": lambda: model.loss(model(inputs), targets).backward(), "TorchLens": trace}
    report("Forward and backward", interleaved(variants, rounds=5))


def main(folder):
    variants = {"no callback": [], "gradlight": [gl.GradientMonitor(taps="blocks.*", histogram_every_n_steps=0)]}
    variants["grad_norm + log_dict"] = [GradNorm()]
    if run := offline_wandb(folder):
        variants["wandb.watch"] = [Watch(run)]
    compare("Scalars and block taps on every step", folder, variants, every=1, steps=100, block=5)
    if run:
        run.finish()

    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = hydra.compose("train", [f"paths.output_dir='{folder}'"])
    shipped = list(hydra.utils.instantiate(config.callbacks, _convert_="all").values())
    variants = {"no callbacks": [], "monitor and guard": shipped, "no callbacks, again": []}
    compare("The default config as shipped", folder, variants, config.trainer.log_every_n_steps, steps=250, block=50)
    size = sum(file.stat().st_size for file in Path(folder, "monitor and guard").glob("*.gradlight"))
    print(f"event bytes for each training step: {size / (WARM + 251):.0f}")
    if library := peer("torchlens"):
        torchlens(library)


if __name__ == "__main__":
    load_kernels()
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
