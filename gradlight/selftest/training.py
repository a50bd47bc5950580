"""Checks the monitor, the guard and replay on a few steps of training."""

import contextlib
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradlight.events.reader import read
from gradlight.events.text import describe
from gradlight.integrations.plain.watch import watch
from gradlight.integrations.replay import replay
from gradlight.selftest.check import Skipped, require

STEPS = 4
PRECISIONS = {  # the weights' dtype, and autocast's
    "32-true": (torch.float32, None),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "16-mixed": (torch.float32, torch.float16),
    "bf16-true": (torch.bfloat16, None),
    "64-true": (torch.float64, None),
}


def exact_norm(tensors: Iterable[Tensor | None]) -> float:
    return math.hypot(*(float(tensor.cpu().double().norm()) for tensor in tensors if tensor is not None))


def copy_weights(model: nn.Module) -> list[Tensor]:
    return [parameter.detach().clone() for parameter in model.parameters()]


def same(one: Iterable[Tensor], other: Iterable[Tensor]) -> bool:
    return all(torch.equal(a, b) for a, b in zip(one, other, strict=True))


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Silences the logs. The guard's warning about a planted NaN, for one, would read like a real fault."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _train(
    device: torch.device, precision: str, fused: bool, logdir: str | None
) -> tuple[list[Tensor], dict[str, list[float]]]:
    """The final weights, and the true values of two tags at each step. With a `logdir` the run is watched."""
    torch.manual_seed(0)
    dtype, autocast = PRECISIONS[precision]
    # Only layers whose kernels are deterministic on every device, so that two runs can be compared bit for bit.
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 8))
    model.to(device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=autocast == torch.float16)
    truth: dict[str, list[float]] = {"overview/grad_norm": [], "tap_norm/4": []}
    with contextlib.ExitStack() as stack:
        if logdir:
            options: dict[str, Any] = {"taps": ["0", "4"], "every_n_steps": 1, "histogram_every_n_steps": 2}
            run = stack.enter_context(watch(model, optimizer, logdir, scaler, guard=True, step=0, **options))
        for _ in range(STEPS):
            inputs, targets = (torch.randn(16, width, device=device, dtype=dtype) for width in (32, 8))
            with torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext():
                outputs = model(inputs)
            outputs.retain_grad()
            scaler.scale((outputs - targets).square().mean()).backward()
            truth["overview/grad_norm"].append(exact_norm(p.grad for p in model.parameters()) / scaler.get_scale())
            truth["tap_norm/4"].append(exact_norm([outputs.grad]) / scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        if logdir:
            require(not run.incidents, f"the guard took a healthy step for a bad one: {run.incidents}")
    return copy_weights(model), truth


@without_warnings()
def check(device: torch.device, precision: str, folder: Path) -> str:
    for fused in (False, True):
        optimizer = "fused AdamW" if fused else "AdamW"
        try:
            expected, _ = _train(device, precision, fused, None)
        except (RuntimeError, TypeError, AssertionError) as error:
            if precision == "32-true" and not fused:  # every device can do that
                raise
            raise Skipped(f"torch itself cannot train this way with {optimizer}: {describe(error)}") from None
        logdir = tempfile.mkdtemp(dir=folder)
        weights, truth = _train(device, precision, fused, logdir)
        if not same(weights, expected):
            repeatable = same(_train(device, precision, fused, None)[0], expected)
            require(repeatable, f"with {optimizer}, even two runs without gradlight give different weights")
            require(False, f"with {optimizer}, watching changed the weights")
        curves = read(logdir)
        for tag, values in truth.items():
            written = curves[tag][1].tolist() if tag in curves else []
            require(
                len(written) == STEPS
                and all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(written, values, strict=True)),
                f"with {optimizer}, {tag} is {written}, and should be {values}",
            )
    return "the same weights with the monitor and the guard, and true norms in the event file"


class _Root(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.sqrt()


class _Model(nn.Module):
    """A negative weight makes a NaN. That comes after attention, whose fused kernels hold a harmless Inf."""

    def __init__(self) -> None:
        super().__init__()
        self.block = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
        self.root = _Root()

    def forward(self, inputs: Tensor, weights: Tensor) -> Tensor:
        loss: Tensor = (self.block(inputs)[:, 0, 0] * self.root(weights)).mean()
        return loss


@without_warnings()
def check_replay(device: torch.device, folder: Path) -> str:
    bad_step, bad_sample = 2, 5
    for fused in (False, True):
        model = _Model().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)
        with watch(model, optimizer, tempfile.mkdtemp(dir=folder), guard=True) as run:
            for step in range(STEPS):
                inputs, weights = torch.randn(8, 10, 32, device=device), torch.ones(8, device=device)
                if step == bad_step:
                    weights[bad_sample] = -1
                before = copy_weights(model)
                model(inputs, weights).backward()
                optimizer.step()
                optimizer.zero_grad()
                skipped = same(before, model.parameters())
                what = "skipped a healthy step" if skipped else "let the NaN through"
                require(skipped == (step == bad_step), f"with {'fused ' * fused}AdamW, the guard {what}")
        saved = [incident.path for incident in run.incidents if incident.step == bad_step and incident.path]
        require(len(saved) == len(run.incidents) == 1, f"step {bad_step} should be the one incident: {run.incidents}")
        report = replay(saved[0], model, step=lambda model, batch: model(*batch))
        origin = report.origin
        found = origin and origin.module == "root" and "sqrt" in str(origin.op) and report.samples == [bad_sample]
        said = " ".join(str(report).split())
        require(report.reproduced and found, f"it should name sqrt in root and sample {bad_sample}, but says: {said}")
    return "the step was skipped, and replay named the operation and the sample"
