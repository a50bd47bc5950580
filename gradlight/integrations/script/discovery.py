"""Finds the models and the loss scaler that go with a script's optimizers, among all the objects that are alive."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from gradlight.engine.optimizers import parameters_of, with_inner_optimizers
from gradlight.integrations.kinds import Unsupported, is_a
from gradlight.integrations.plain.prepared import unprepared
from gradlight.integrations.script._compat import holder_of, is_built
from gradlight.model.living import frames, living, variables_of
from gradlight.model.names import unwrapped

Value = TypeVar("Value")
_LARGEST_CONTAINER = 1000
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
        return f"{', '.join(models)} with {tools}"


def discover(made: Sequence[Optimizer]) -> Found:
    """`made` are the optimizers in the order of their construction, which is the same on every rank."""
    alive = living(nn.Module, Optimizer, torch.amp.GradScaler)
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
    held = [parameter for each in optimizers for parameter in parameters_of(each)]
    models = _named(_owners(modules, list(map(id, held)))) or {"loose tensors": holder_of(_named(held))}
    return Found(models, [prepared.get(each, each) for each in optimizers], next(iter(scalers), None))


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


def _variables(wanted: set[int]) -> dict[int, str]:
    """By id: an object's place in a list of the wanted ones, or else the innermost variable that refers to it."""
    variables: dict[int, str] = {}
    members: dict[int, str] = {}
    for frame in frames():
        if not frame.f_globals.get("__name__", "").startswith(("gradlight.", "torch.")):
            for name, value in (*variables_of(frame).items(), *frame.f_globals.items()):
                if name not in _NO_NAMES:
                    variables.setdefault(id(value), name)
                    members = _members(name, value, wanted) | members
    return variables | members


def _members(name: str, container: Any, wanted: set[int]) -> dict[int, str]:
    """Those of a list or a dict that holds several of the wanted objects. A loop's variable has each in turn."""
    if type(container) not in (list, tuple, dict) or len(container) > _LARGEST_CONTAINER:
        return {}
    items = list(container.items() if isinstance(container, dict) else enumerate(container))
    found = {id(each): f"{name}[{key}]".replace(".", "_") for key, each in items if id(each) in wanted}
    return found if len(found) > 1 else {}


def _named(values: list[Value]) -> dict[str, Value]:
    """Under the names of variables that refer to them, or else of their classes."""
    variables = _variables(set(map(id, values)))
    named: dict[str, Value] = {}
    for each in values:
        inner = unwrapped(each) if isinstance(each, nn.Module) else each
        name = variables.get(id(each)) or variables.get(id(inner)) or type(inner).__name__
        taken = name in named or hasattr(nn.ModuleDict(), name)
        named[f"{name}_{len(named)}" if taken else name] = each
    return named
