from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from gradlight.checks.base import Check
from gradlight.checks.finding import Finding
from gradlight.checks.probes.initial import VALUES, is_as_drawn
from gradlight.checks.run_data import RunData, during, steps_of
from gradlight.events.text import Place, listed
from gradlight.model.loading import first_values
from gradlight.model.ops import Op
from gradlight.model.source import built_at

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from gradlight.signals.recording import CheckStep, Merged


LEAST_ORPHANED = 3  # check-ups. A tensor outside the model may be a loss's own, which is not used in every step.
MOST_TENSORS = 16  # without an optimizer, whose values are followed
_LOOSE = {
    "container": (
        "a plain list or dict hides them from model.parameters()",
        "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList.",
    ),
    "tensor": (
        "they are plain tensors, and not parameters",
        "Wrap each in nn.Parameter, with no .to() or arithmetic after that.",
    ),
    "remade": ("they are made anew in every forward pass", "Make the layer once, in __init__."),
    "outside": ("they are outside the model, and still as they were initialised", "Give them to the optimizer too."),
}


class NotOptimized(Check):
    """A parameter gets gradients, but no optimizer holds it, and it never changes. That includes layers that the model
    keeps in a plain list or makes anew in `forward`, tensors that should have been parameters, and untrained layers
    outside the model. Or an optimizer holds tensors that are not in the model and get no gradient. The line is the
    optimizer's or, for what the model has not registered, the one that uses it.

    Broken:
        optimizer = torch.optim.Adam(model[3:].parameters(), 3e-3)
    Healthy:
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[3:].parameters(), 3e-3)
    """

    kind, order, certain, needs, single = "not_optimized", 10, True, ("optimizer",), True
    explains = ("slow_updates", "no_update")
    shows = (
        ("checkup:parameters", "grad_norm"),
        ("checkup:parameters", "update_ratio"),
        ("checkup:not_optimized", "without_optimizer"),
    )
    _last_marks: Mapping[str, float] = {}

    def begin_update(self, step: CheckStep) -> None:
        self._before = _versions_without_optimizer(step, list(step.model.parameters()))

    def before_backward(self, step: CheckStep, loss: Tensor) -> None:
        self._loose = _loose_tensors(step, step.flow.of(loss))

    def after_backward(self, step: CheckStep) -> None:
        for name, (how, tensor, place) in self._loose.items():
            step.summarize("values", [(name, _some(tensor))])
            _mark(step, name, tensor)
            if tensor.is_leaf and tensor.grad is not None:
                step.summarize("loose gradients", [(name, tensor.grad)])
            step.keep("loose", (name, how, tuple(tensor.shape), place))
        self._loose = {}

    def on_merged(self, merged: Merged) -> None:
        values = merged.table("values", 0).summaries()
        for name, how, shape, place in dict.fromkeys(merged.kept("loose")):
            # What is outside the model and has been trained is a teacher, or a perceptual loss's network.
            if name in values and (
                how != "outside" or is_as_drawn(values[name], shape) or (len(shape) < 2 and not values[name].std)
            ):
                merged.record("loose", how, layer=name, at=place)
        self._record_numbers(merged)

    def _record_numbers(self, merged: Merged) -> None:
        """As the probe of the parameters does for those that have an optimizer."""
        from gradlight.signals.base import norms

        loose = merged.table("loose gradients", 0).only(each.layer for each in merged.recorded("loose"))
        grads = norms(merged.sample.table("stray")) | norms(loose)
        before, self._last_marks = self._last_marks, {each.layer: each.value for each in merged.recorded("mark")}
        has_moved = any(before.get(name, mark) != mark for name, mark in self._last_marks.items())
        updates = {} if has_moved else dict.fromkeys(grads, 0)
        merged.record_layers(grad_norm=grads, update_norm=updates, update_ratio=updates)

    def on_step(self, step: CheckStep, optimizer: Optimizer) -> None:
        own = list(step.model.parameters())
        versions = _versions_without_optimizer(step, own).items()
        step.context.strays = [p for p, version in versions if version not in (None, self._before.get(p))]
        for parameter in step.context.strays:
            step.record("without_optimizer", 1, layer=step.name_of(parameter))
        for parameter in step.context.strays[:MOST_TENSORS]:
            _mark(step, step.name_of(parameter), parameter)
        outside = set(step.trainable(optimizer)).difference(own)
        orphans = [
            list(p.shape) for p in step.trainable(optimizer) if p in outside and p.grad is None and not p.is_meta
        ]
        if orphans:
            step.record("orphans", orphans, at=built_at(optimizer))

    def judge(self, run: RunData) -> Iterator[Finding]:
        strays, orphans = run.need(self.kind).by_step("without_optimizer"), run.all("orphans")
        moved = {name for name, marks in _marks(run).items() if not math.isclose(min(marks), max(marks), rel_tol=1e-9)}
        if moved & run.own.latest("without_optimizer").keys() or (len(strays) < 2 and not run.final):
            strays = {}  # they are updated by hand, or by an optimizer that gradlight was not given
        if not strays and (found := self._unregistered(run, moved)):
            yield found
            return
        lasting = len(orphans) >= LEAST_ORPHANED and len(orphans) > len(run.checkup_steps) // 2
        if not strays and not lasting:
            return
        names, steps = (
            list(run.own.latest("without_optimizer")) if strays else [],
            list(strays) or [each.step for each in orphans],
        )
        shapes, said = [tuple(shape) for shape in orphans[-1].value] if orphans else [], []
        if names:
            said.append(
                f"{listed(names)} get gradients in {during(steps)}, but no optimizer holds them, so they never change."
            )
            remedy = "Give them to the optimizer, or set requires_grad=False if they are meant to stay."
        if shapes:
            said.append(
                f"The optimizer holds {len(shapes)} tensors that the model no longer uses, of shapes {listed(shapes)}."
            )
            remedy = "Make the optimizer after replacing, copying or moving the model's layers."
        at = orphans[-1].place if orphans else run.optimizer_at()
        evidence = {"without_optimizer": len(names), "unused_tensors": len(shapes)}
        yield self.finding(" ".join(said), remedy, at, layers=names, steps=steps, **evidence)

    def _unregistered(self, run: RunData, moved: set[str]) -> Finding | None:
        for how, (cause, remedy) in _LOOSE.items():
            seen = [each for each in run.all("loose") if each.value == how]
            names = list(dict.fromkeys(each.layer for each in seen))
            waited = len(steps_of(seen)) >= 3 and (run.final or how != "outside" or run.span >= 20)
            if waited and seen[-1].step == run.checkup_steps[-1] and (how == "remade" or moved.isdisjoint(names)):
                what = (
                    f"{listed(names)} get gradients in {during(steps_of(seen))}, but no optimizer holds them: {cause}."
                )
                return self.finding(
                    what, remedy, seen[0].place, layers=names, steps=steps_of(seen), unregistered=len(names)
                )
        return None

    def is_disproved(self, finding: Finding, run: RunData) -> bool:
        """The tensors outside the model have come into use, or those without an optimizer move after all."""
        marks = _marks(run)
        return not finding.layers or any(len(set(marks.get(name, ()))) > 1 for name in finding.layers)


def _mark(step: CheckStep, name: str, tensor: Tensor) -> None:
    """Not from a summary, whose last digits change when another kernel takes over."""
    if step.layout.rank == 0 and (values := _some(tensor)).numel():
        step.record("mark", values.abs().float().sum() / values.numel(), layer=name)


def _marks(run: RunData) -> dict[str, list[float]]:
    """For each tensor without an optimizer, its size at each check-up up to the last at which it had none."""
    marks = defaultdict(list)
    for each in run.all("mark"):
        marks[each.layer].append(each.value)
    return marks


def _some(tensor: Tensor) -> Tensor:
    from gradlight.engine.layout import local

    own = local(tensor).detach()
    return first_values(own, VALUES) if own.ndim and own.numel() and not own.is_sparse else own


def _loose_tensors(step: CheckStep, loss: Op) -> dict[str, tuple[str, Tensor, Place | None]]:
    """What the loss's gradient reaches, and neither an optimizer nor `model.parameters()` has."""
    from gradlight.model.operations import is_readable

    known, ops = {*step.trainable(), *step.model.parameters()}, list(loss.trained())
    loose = [op for op in ops if op.name == "unseen" or (op.is_leaf and op.parameter not in known)]
    if not loose or step.layout.sharded:
        return {}
    users = {each: op for op in ops for each in op.inputs}
    targets = {op for each in step.flow.comparisons for op in each.targets.trained()}
    # An input has a gradient for the sake of its own derivatives, as in a physics-informed network.
    differentiates = any(op.name == "grad" for op in step.flow.ops)
    kept = {
        step.flow.of(tensor): (name, how, tensor) for name, how, tensor in _kept_by(step.model) if tensor not in known
    }
    found = {}
    for op in reversed([op for op in loose if op in users]):
        name, how, tensor = kept.get(op) or (f"a tensor of shape {op.shape}", "outside", op.parameter)
        if op.name == "Parameter" and not op.cuts and users[op].kind == "layer" and len(op.shape) > 1:
            step.record("loose", "remade", layer=name, at=op.place)
        is_weight = op.name == "parameter" or (op in kept and not differentiates and not _is_input(op, users[op]))
        if is_weight and tensor is not None and is_readable(tensor) and (how != "outside" or op not in targets):
            found[name] = how, tensor, users[op].place
    return dict(list(found.items())[:MOST_TENSORS])


def _is_input(op: Op, user: Op) -> bool:
    return bool(user.weights) and user.inputs[0] is op


def _kept_by(model: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """The tensors with a gradient among the modules' plain attributes."""
    from torch import Tensor, nn

    from gradlight.model.names import named_modules, unwrapped

    for prefix, module in named_modules(model):
        for key, value in vars(unwrapped(module)).items():
            name = f"{prefix}.{key}".lstrip(".")
            if isinstance(value, Tensor) and value.requires_grad:
                # `nn.Parameter(...).to(device)` is no parameter, but the one step that follows from one.
                before = [node for node, _ in value.grad_fn.next_functions if node] if value.grad_fn else []
                leaves = [getattr(node, "variable", None) for node in before]
                if all(leaf is not None and leaf not in set(model.parameters()) for leaf in leaves):
                    yield name, "tensor", value
            elif isinstance(value, list | tuple | dict) and not key.startswith("_"):
                for at, part in itertools.islice(value.items() if isinstance(value, dict) else enumerate(value), 100):
                    own = (
                        part.named_parameters(f"{name}.{at}")
                        if isinstance(part, nn.Module)
                        else [(f"{name}.{at}", part)]
                    )
                    yield from (
                        (n, "container", p) for n, p in own if isinstance(p, Tensor) and p.is_leaf and p.requires_grad
                    )


def _versions_without_optimizer(step: CheckStep, parameters: list[Any]) -> dict[Tensor, int | None]:
    from gradlight.engine.reading import gradient_version
    from gradlight.signals.base import trainable

    held = set(step.trainable())
    return {parameter: gradient_version(parameter) for parameter in trainable(parameters) if parameter not in held}
