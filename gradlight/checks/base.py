"""`Check`: one kind of finding, from what it observes to its entry in the manual."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradlight.checks.finding import Finding, Reach
from gradlight.events.records import Record
from gradlight.events.text import Place

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from gradlight.checks.run_data import RunData
    from gradlight.model.operations import Call
    from gradlight.signals.recording import CheckStep, Merged

# For `Check.shows`. A check-up's records have the view `checkup:SOURCE`.
GRADIENT_NORMS = (("params", "norm"), ("taps", "norm"), ("checkup:parameters", "grad_norm"))
NEEDS = ("forward", "batch", "gradients", "optimizer", "clipping")
LAST_RESORT = 1000  # the `order` of a kind that is reported only if no other is
NEEDS_OF_HOOKS = {"on_call": "forward", "on_batch": "batch"}


def part_name(kind: str) -> str:
    """A check's or a probe's name in the safety net."""
    return f"the check {kind}"


class Probe:
    """Observes check-ups, and records what it sees. The hooks stand in the order of their moments.

    They run on every rank, under `no_grad` and with autocast off. They must not change the tensors that they are
    shown, or keep them. If one raises, this probe alone is switched off.

    Attributes:
        kind: one word, under which its records are kept.
        calls: the names or kinds of the calls that `on_call` is for, if not for all.
        signals: the built-in signals whose records it needs. They then run at every check-up.
    """

    kind: str
    calls: Sequence[str] = ()
    signals: Sequence[str] = ()

    def begin_update(self, step: CheckStep) -> None:
        pass

    def on_batch(self, step: CheckStep, batch: Any) -> None:
        """A loop that does not call its model as `model(batch)` may have no such moment."""

    def on_call(self, step: CheckStep, call: Call) -> None:
        """After each torch call of the forward pass and the loss, and of what follows them up to the update."""

    def before_backward(self, step: CheckStep, loss: Tensor) -> None:
        """With the loss, just before its backward pass."""

    def after_backward(self, step: CheckStep) -> None:
        """Only for a pass that reached the optimizers' parameters."""

    def on_step(self, step: CheckStep, optimizer: Optimizer) -> None:
        """This optimizer's gradients are complete, and it has yet to use them."""

    def end_update(self, step: CheckStep) -> None:
        pass

    def on_evaluation(self, step: CheckStep, module: nn.Module, batch: Any, place: Place | None) -> None:
        """On rank 0, before the first two passes after a check-up that run in eval mode or without gradients."""

    def on_evaluation_input(self, step: CheckStep, layer: str, tensor: Tensor) -> None:
        """With what the first layer got in the first of them."""

    def on_end(self, step: CheckStep) -> None:
        """On rank 0, if training has ended without an error. `summarize` and `keep` come too late here."""

    def on_merged(self, merged: Merged) -> None:
        """On rank 0 alone, on another thread, with all ranks' measurements."""


class Check(Probe):
    """A kind of finding. Subclass it, and pass an instance in the monitor's `checks`.

    Its hooks run on every rank under `no_grad`, and must not change or keep a tensor. Set `calls = ["mse_loss"]` to
    hear only those calls. `judge` runs on rank 0, and needs no torch. If either raises, this check alone is switched
    off. A finding that is neither certain nor episodic is withdrawn once `judge` has not given it for three check-ups,
    or at the end.

    Attributes:
        certain: whether a finding is a fact about the program, as opposed to a judgement of its curves.
        episodic: whether it is about single steps, as opposed to a condition that lasts.
        single: whether a finding in other layers is still the same one, as when trouble spreads. It is then no news.
        order: the lower ones come first in a report. Causes should stand before their symptoms.
        needs: what must have been visible for the kind to count as checked: `forward`, which is all of the trained
            pass, `batch`, `gradients`, `optimizer` or `clipping`. `on_call` and `on_batch` bring the first two.
        explains: the kinds that it brings about. They are left out in the layers that it reaches.
        reach: those layers. They are the finding's `own`, all that lie `upstream` of them too, or the whole `model`.
        shows: the tab's views and statistics that prove it, the most telling first. By default, its own records.
    """

    certain = False
    episodic = False
    single = False
    order = 65
    needs: Sequence[str] = ()
    explains: Sequence[str] = ()
    reach: Reach = "own"
    shows: Sequence[tuple[str, str]] = ()

    def __init_subclass__(cls) -> None:
        if "needs" not in vars(cls):
            cls.needs = (*cls.needs, *(NEEDS_OF_HOOKS[hook] for hook in NEEDS_OF_HOOKS if hook in vars(cls)))

    def judge(self, run: RunData) -> Iterable[Finding]:
        """Yields a `finding` for each cause that the run shows so far. It is called again as the run goes on."""
        raise NotImplementedError(f"{type(self).__name__} has no judge method.")

    def is_disproved(self, finding: Finding, run: RunData) -> bool:
        """Asked of a logged finding that `judge` no longer gives. A fact stays, though its records may be gone."""
        return not (self.certain or self.episodic)

    def is_same(self, old: Finding, new: Finding) -> bool:
        """Whether a new finding only revises a logged one, and so is no news."""
        if self.single:
            return True
        return not set(old.layers).isdisjoint(new.layers) if old.layers or new.layers else old.place == new.place

    def focus(self, finding: Finding) -> tuple[list[str], list[int]]:
        """The rows and the steps at which the tab shows it."""
        return finding.layers, finding.steps[:1] if self.episodic else finding.steps

    def finding(
        self,
        what: str,
        remedy: str,
        at: Record | Place | None = None,
        *,
        layers: Sequence[str] | None = None,
        steps: Iterable[int] | None = None,
        **evidence: Any,
    ) -> Finding:
        """A record gives the finding its line, and also its layer, step and evidence unless those are passed."""
        if isinstance(at, Record):
            layers = [at.layer] if layers is None and at.layer else layers
            steps, evidence, at = [at.step] if steps is None else steps, evidence or {at.name: at.value}, at.place
        when = sorted(set(map(int, () if steps is None else steps)))
        when = when if self.episodic else sorted({*when[:1], *when[-1:]})
        message, numbers = f"{what} {remedy}".strip(), json.loads(json.dumps(_plain(evidence)))
        names = [layers] if isinstance(layers, str) else list(map(str, layers or ()))
        return Finding(self.kind, names, when, message, numbers, remedy, self.certain, *at or ())


def _plain(value: Any) -> Any:
    """Data that JSON can hold."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
