"""A copy of a module as it was at an incident, attached to a Trainer that answers as the real one did."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from gradlight.autograd.names import named_modules, unwrapped
from gradlight.autograd.pytree import tensors_in
from gradlight.events.text import listed
from gradlight.guard.packing import unpack
from gradlight.guard.recorder import plain_keys
from gradlight.guard.storage import Stored
from gradlight.integrations.lightning._compat import attached_trainer, replaced


def _trainer(facts: dict[str, Any], rank: int) -> pl.Trainer:
    layout = facts["layout"]
    answers = {
        "global_step": facts["global_step"],
        "current_epoch": facts["epoch"],
        "global_rank": rank,
        **facts["length"],
        "world_size": layout["stages"] * layout["replicas"] * layout["shards"],
    }
    cuda = facts["device"] == "cuda" and torch.cuda.is_available()
    plugins: list[Any] = [LightningEnvironment()]
    if mixed := facts["precision"].endswith("-mixed"):
        scaler = torch.amp.GradScaler(enabled=False) if facts["precision"] == "16-mixed" else None
        plugins.append(MixedPrecision(facts["precision"], "cuda" if cuda else "cpu", scaler))
    with replaced(logging.getLogger("lightning.pytorch.utilities.rank_zero"), "disabled", True):
        trainer = pl.Trainer(
            accelerator="cuda" if cuda else "cpu",
            devices=[torch.cuda.current_device()] if cuda else 1,
            precision=None if mixed else facts["precision"],
            plugins=plugins,
            logger=DummyLogger(),
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
    trainer.__class__ = type("Trainer", (pl.Trainer,), answers)
    trainer.fit_loop.setup_data = lambda: None  # type: ignore[method-assign]
    trainer.accumulate_grad_batches = facts["accumulate"]
    trainer.state.fn, trainer.state.stage = TrainerFn.FITTING, RunningStage.TRAINING
    return trainer


def stand_in(
    stored: Stored, module: pl.LightningModule, rank: int, states: Sequence[dict[str, Any]]
) -> pl.LightningModule:
    facts, trainer = stored.summary, _trainer(stored.summary, rank)
    # An attribute that is part of a graph, such as a kept activation, cannot be deep-copied as it is.
    kept = (tensor for part in module.modules() for tensor in tensors_in(vars(part)) if tensor.grad_fn)
    model: Any = copy.deepcopy(unwrapped(module), {id(tensor): tensor.detach().clone() for tensor in kept})
    trainer.datamodule = getattr(attached_trainer(module), "datamodule", None)  # type: ignore[attr-defined]
    model.trainer = trainer
    model.log = model.log_dict = lambda *_, **__: None
    trainer.strategy.connect(model)
    model.configure_model()
    trainer.precision_plugin.convert_module(model)
    if facts["weights"]:
        _load(model, {k: v for s in range(facts["layout"]["stages"]) for k, v in _weights(stored, s).items()})
    modules = dict(named_modules(model))
    for name, state in (item for own in states for item in own.items() if item[0] in modules):
        modules[name].set_extra_state(unpack(state))
    model.to(trainer.strategy.root_device).zero_grad()
    for name, part in modules.items():
        part.training = name not in facts["in_eval"]
    trainer.strategy.setup_optimizers(trainer)
    return model  # type: ignore[no-any-return]


def _weights(stored: Stored, stage: int) -> dict[str, Any]:
    return unpack(stored.load(f"weights_{stage}.pt"))  # type: ignore[no-any-return]


def _load(model: pl.LightningModule, weights: dict[str, Any]) -> None:
    keys = plain_keys(model)
    own = {key: weights[plain] for key, plain in keys.items() if plain in weights}
    missing = [plain for plain in keys.values() if plain not in weights and not plain.endswith("_extra_state")]
    if odd := [*missing, *(weights.keys() - keys.values())]:
        raise ValueError(
            f"this incident is from another model than {type(model).__name__}: they differ in {listed(odd)}."
        )
    try:
        model.load_state_dict(own, strict=False)
    except RuntimeError as error:
        raise ValueError(f"this incident is from another model: {str(error).splitlines()[1].strip()}") from None
