"""`check_model`: the experiments on one model and batch, for a unit test or a notebook."""

import copy
import dataclasses
import functools
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlight.checks.experiment import Experiment
from gradlight.checks.experimenting import ModelReport, placed, run_experiments
from gradlight.checks.judging import diagnose
from gradlight.checks.registry import built_in_checks, known_kinds
from gradlight.engine.layout import is_distributed
from gradlight.events.gradients import Gradients
from gradlight.events.reader import Run
from gradlight.experiments.batch_objects import closed, opened
from gradlight.experiments.errors import CannotRepeat
from gradlight.experiments.passes import Subject
from gradlight.experiments.ranks import Gate, WouldCommunicate
from gradlight.experiments.sandbox import Sandbox
from gradlight.integrations.plain.loop import PlainLoop
from gradlight.integrations.plain.watch import Watch
from gradlight.model.patching import replaced
from gradlight.model.pytree import map_tensors
from gradlight.model.source import user_place
from gradlight.monitor.options import monitor_options

UPDATES = 4


def check_model(
    model: nn.Module,
    batch: Any,
    step: Callable[[Any, Any], Any],
    optimizer: Optimizer | None = None,
    *,
    ignore: str | Sequence[str] = (),
) -> ModelReport:
    """Calls the model again and again on a few samples, with one thing changed each time, to find the faults that leave
    a loss curve looking fine. The weights, buffers, gradients, modes and random states are left as they were.

    If the step communicates, call it on every rank.

    Print the result, or use `ok`, `findings`, `checked` and `not_checked`. If no experiment could run, `failure` says
    why.

    - The calls of the model's modules are run again, and what the step computes between them is recorded and repeated.
      What it does before the first is taken for data. A compiled loss hides `sees_future` and `padding_leaks`, and so
      does a decoder that embeds one step at a time.
    - Forward hooks fire, and hooks on tensors do not. State outside the modules cannot be restored, nor can what a
      custom kernel writes into a weight. If the model then gives another result, nothing is checked.
    - Dropout is off, BatchNorm keeps its first statistics, and weights of all zeros get noise, as they would hide a
      leak.
    - An effect is confirmed in float64, or else must be above 5%. Finite differences need four float64 copies of the
      weights.
    - FSDP2 gathers the whole model on each rank. FSDP 1, DeepSpeed and tensor parallelism are not checked. A model
      whose forward communicates gets only `wrong_backward`.

    Args:
        batch: tensors in any containers. Real data serves best, with its padding and a few samples that differ.
        step: `step(model, batch)` returns the loss, and does not call backward.
        optimizer: with one, a copy of the model also trains for a few updates under the certain kinds' checks.
        ignore: kinds of finding to leave out.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"check_model takes an nn.Module, but got {type(model).__name__}.")
    if not callable(step):
        raise TypeError(f"step must be a function such as lambda model, batch: loss, but got {step!r:.80}.")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim optimizer, but got {type(optimizer).__name__}.")
    subject = Subject(model, opened(batch), functools.partial(_loss_of, step), place=user_place())
    ignored = known_kinds(ignore)
    with torch.inference_mode(False):
        report = run_experiments(subject, with_ranks=True, ignore=ignored)
    return report if optimizer is None or report.failure else _with_observations(report, subject, optimizer, ignored)


def _loss_of(step: Callable[[Any, Any], Any], model: nn.Module, batch: Any) -> Tensor:
    loss = step(model, closed(batch))
    loss = loss.get("loss") if isinstance(loss, Mapping) else loss
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        raise CannotRepeat(f"the step must return its loss as a tensor, but gave {type(loss).__name__}")
    return loss.mean() if loss.numel() > 1 else loss


def _with_observations(report: ModelReport, subject: Subject, optimizer: Optimizer, ignored: list[str]) -> ModelReport:
    """One batch that comes again and again says nothing of the data's order, or of the run's curves."""
    model, checks = subject.model, built_in_checks()
    left_out = [each.kind for each in checks if not each.certain or isinstance(each, Experiment)]
    left_out += [*ignored, "unshuffled"]
    if any(map(is_distributed, model.parameters())):
        return _unobserved(report)
    with (
        tempfile.TemporaryDirectory(prefix="gradlight-check-") as folder,
        replaced(logging.getLogger("gradlight.monitor.live"), "disabled", True),
        Sandbox(model, {}, copies=True) as sandbox,
        Gate(None, lambda *_: None),
    ):
        stand_ins = {parameter: parameter for parameter in model.parameters()} | sandbox.stand_ins
        own = copy.deepcopy(optimizer, {id(tensor): stand_in for tensor, stand_in in stand_ins.items()})
        loop = PlainLoop(model, own, folder, None, 0, alone=True)
        try:
            with Watch(loop, monitor_options(graph=False, ignore=left_out), None):
                for _ in range(UPDATES):
                    own.step(lambda: _backward(subject, own, sandbox))
        except WouldCommunicate:
            return _unobserved(report)
        seen = diagnose(Gradients(Run(folder)))
    order = {each.kind: each.order for each in checks}
    findings = sorted(
        [*report.findings, *(placed(each, subject) for each in seen.findings)], key=lambda each: order[each.kind]
    )
    not_checked = {kind: reason for kind, reason in seen.not_checked.items() if kind not in left_out}
    return ModelReport(findings, [*report.checked, *seen.checked], report.not_checked | not_checked)


def _unobserved(report: ModelReport) -> ModelReport:
    reason = "the step communicates. Run `gradlight check SCRIPT` on all ranks"
    return dataclasses.replace(report, not_checked=report.not_checked | {"the observed kinds": reason})


def _backward(subject: Subject, optimizer: Optimizer, sandbox: Sandbox) -> Any:
    optimizer.zero_grad()
    loss = subject.step(
        subject.model, map_tensors(lambda each: each.detach().clone().requires_grad_(each.requires_grad), subject.batch)
    )
    sandbox.before_backward(loss)
    loss.backward()
    return loss
