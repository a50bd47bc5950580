"""Finds the models and the loss scaler that go with a script's optimizers, among all the objects that are alive."""

import gc
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from gradlight.autograd.names import unwrapped
from gradlight.engine.optimizers import parameters_of, with_inner_optimizers
from gradlight.integrations.kinds import Unsupported, is_a
from gradlight.integrations.plain.prepared import unprepared
from gradlight.integrations.script._compat import is_built

_NO_NAMES = ("self", "module", "_")


class Found(NamedTuple):
    models: dict[str, nn.Module]  # by the names of the script's variables
    optimizers: list[Any]
    scaler: torch.amp.GradScaler | None

    @property
    def model(self) -> nn.Module | dict[str, nn.Module]:
        return next(iter(self.models.values())) if len(self.models) == 1 else self.models

    def __str__(self) -> str:
        models = [f"{name} ({type(unwrapped(model)).__name__})" for name, model in self.models.items()]
        optimizers = [type(unprepared(each).optimizer).__name__ for each in self.optimizers]
        tools = ", ".join(optimizers + ["a loss scaler"] * (self.scaler is not None))
        return f"{', '.join(models) or 'tensors that are in no module, and so have only a global norm,'} with {tools}"


def discover(made: Sequence[Optimizer]) -> Found:
    """`made` are the optimizers in the order of their construction, which is the same on every rank."""
    kinds = (nn.Module, Optimizer, torch.amp.GradScaler)
    alive = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    modules = [each for each in alive if isinstance(each, nn.Module) and is_built(each)]
    if engines := [each for each in modules if is_a(each, "DeepSpeedEngine") and each.basic_optimizer in made]:
        return Found(_named(engines), [each.optimizer for each in engines], None)
    scalers = [each for each in alive if isinstance(each, torch.amp.GradScaler) and each.is_enabled()]
    if len(scalers) > 1:
        raise Unsupported(f"it has {len(scalers)} loss scalers, and gradlight can undo only one's scale.")
    inner = {each for optimizer in made for each in list(with_inner_optimizers(optimizer))[1:]}
    optimizers = [each for each in made if each not in inner]
    prepared = {
        unprepared(each).optimizer: each for each in alive if is_a(each, "AcceleratedOptimizer", "_FabricOptimizer")
    }
    models = _owners(modules, [id(p) for each in optimizers for p in parameters_of(each)])
    return Found(_named(models), [prepared.get(each, each) for each in optimizers], next(iter(scalers), None))


def _owners(modules: list[nn.Module], held: list[int]) -> list[nn.Module]:
    """Few outermost modules that have all these parameters between them, in the parameters' order."""
    children = {id(child) for module in modules for child in module.children()}
    tops = [(top, {id(p) for p in top.parameters()}) for top in modules if id(top) not in children]
    chosen, left = [], set(held)
    for parameter in held:
        if parameter in left and (able := [(top, own) for top, own in tops if parameter in own]):
            # Of two with as many, one may hold the model beside its moving average, and never run.
            top, own = max(able, key=lambda pair: (len(pair[1] & left), -len(pair[1]), len(list(pair[0].modules()))))
            chosen.append(top)
            left -= own
    return chosen


def _named(models: list[nn.Module]) -> dict[str, nn.Module]:
    variables, frame = dict[int, str](), inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith(("gradlight.", "torch.")):
            for name, value in (*frame.f_locals.items(), *frame.f_globals.items()):
                if name not in _NO_NAMES:
                    variables.setdefault(id(value), name)
    named: dict[str, nn.Module] = {}
    for model in models:
        name = variables.get(id(model)) or variables.get(id(unwrapped(model))) or type(unwrapped(model)).__name__
        taken = name in named or hasattr(nn.ModuleDict(), name)
        named[f"{name}_{len(named)}" if taken else name] = model
    return named
