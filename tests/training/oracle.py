"""What the event files must hold, from a plain loop in one process that plays each replica in turn."""

import math
from collections import defaultdict

import numpy as np
import torch

from tests.reference import statistics, values_of
from tests.training.harness import Net, loader

TAPS = ["first", "blocks.0", "blocks.1", "out"]


class Expected:
    def __init__(self):
        self.curves = defaultdict(dict)

    def put(self, step, tag, value):
        self.curves[tag][step] = value

    def describe(self, step, family, name, *tensors):
        found = statistics(*tensors)
        found["zero_frac"] = found["zeros"] / max(found["count"], 1)
        for statistic in ("norm", "mean", "std", "abs_mean", "abs_max", "zero_frac", "nonfinite"):
            self.put(step, f"{family}_{statistic}/{name}", found[statistic])

    def assert_in(self, curves, rel, ignore=("train/", "epoch", "comm_", "hp_")):
        assert {tag for tag in curves if not tag.startswith(ignore)} == {
            t for t in self.curves if not t.startswith(ignore)
        }
        overflowed = {step for step, value in self.curves["overview/grad_norm"].items() if math.isnan(value)}
        for tag, points in self.curves.items():
            if tag.startswith(ignore):
                continue
            steps, values = curves[tag]
            assert steps.tolist() == list(points), tag
            for step, value in zip(steps.tolist(), values, strict=True):
                if step in overflowed and tag.startswith(("grad_", "tap_", "rank_")):
                    continue  # which elements overflow depends on the order of the sums
                spread = (
                    self.curves[tag.replace("_mean/", "_abs_mean/")][step]
                    if tag.split("/")[0] in ("grad_mean", "tap_mean")
                    else 0
                )
                margin = 10 * rel if "_frac/" in tag else rel * spread
                np.testing.assert_allclose(value, points[step], rtol=rel, atol=margin, err_msg=f"{tag} at {step}")
        for step in overflowed:
            assert (
                sum(values[steps == step].sum() for tag, (steps, values) in curves.items() if "grad_nonfinite" in tag)
                > 0
            )


def norm(tensors):
    values = values_of(*tensors)
    return math.sqrt((values**2).sum()) if np.isfinite(values).all() else math.nan


def reference(setup):
    """The expected curves, and the final weights."""
    model, scaler, expected = Net(setup), setup.scaler(), Expected()
    model.to(torch.float64 if setup.precision == "64-true" else torch.float32)
    made = model.configure_optimizers()
    optimizer, scheduler = (
        (made["optimizer"], made["lr_scheduler"]["scheduler"]) if isinstance(made, dict) else (made, None)
    )
    named = dict(model.named_parameters())
    half = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.get(setup.precision)
    batches = list(enumerate(loader()))
    windows = [batches[at : at + setup.accumulate] for at in range(0, len(batches), setup.accumulate)]

    def backward(window):
        """Leaves the scaled average in .grad. Returns the taps' and each replica's scaled gradients, and the loss."""
        taps, own, losses = defaultdict(list), [], []
        for replica in range(setup.replicas):
            model.zero_grad()
            for index, batch in window:
                if index == setup.none_at:
                    continue
                x, y = (part[replica :: setup.replicas].to(model.head.weight.dtype) for part in batch)
                kept = {}
                with torch.autocast("cpu", half, enabled=half is not None):
                    for name, tap in zip(model.layers(), TAPS, strict=True):
                        kept[tap] = model.get_submodule(name)(x)
                        kept[tap].retain_grad()
                        x = kept[tap].clone()
                    losses.append((x - y).square().mean())
                scaler.scale(losses[-1] / setup.accumulate).backward()
                for name, tensor in kept.items():
                    taps[name].append(tensor.grad.double())
            own.append({name: p.grad for name, p in named.items() if p.grad is not None})
        for name in own[0]:
            named[name].grad = sum(grads[name] / setup.replicas for grads in own)
        return taps, own, sum(losses) / max(len(losses), 1)

    for step, window in enumerate(windows * setup.epochs):
        taps, own, loss = backward(window)
        scale, start = scaler.get_scale(), {name: p.detach().clone() for name, p in named.items()}
        true = {name: named[name].grad.double() / scale for name in own[0]}
        if true:
            expected.put(step, "train/loss", float(loss.detach()))
            trained = sum(index != setup.none_at for index, _ in window)
            expected.put(step, "overview/loss", float(loss.detach()) * trained / setup.accumulate)
        expected.put(step, "overview/lr", optimizer.param_groups[0]["lr"])
        for name, grad in true.items():
            expected.describe(step, "grad", name, grad)
        for name, grads in taps.items():
            expected.describe(step, "tap", name, *(grad / (scale * setup.replicas) for grad in grads))
            if scaler.is_enabled():
                sizes = np.abs(values_of(*grads))
                expected.put(step, f"tap_underflow_frac/{name}", ((sizes > 0) & (sizes < 2**-14)).mean())
        if true:
            expected.put(step, "overview/grad_norm", norm(true.values()))
        for replica, grads in enumerate(own if setup.replicas > 1 else ()):
            expected.put(step, f"rank_norm/{replica}", norm(grads.values()) / scale)
        if not (scaler.is_enabled() and window[-1][0] == setup.none_at):  # Lightning skips that update
            scaler.unscale_(optimizer)
            if setup.clip and true:
                clip = torch.nn.utils.clip_grad_norm_ if setup.clip == "norm" else torch.nn.utils.clip_grad_value_
                clip(model.parameters(), setup.clip_value)
                if not math.isnan(norm(true.values())):
                    expected.put(step, "overview/grad_norm_clipped", norm(named[name].grad for name in true))
            if scheduler is None:
                optimizer.step(lambda window=window: backward(window)[2])
            else:
                scaler.step(optimizer)
                scaler.update()
        if scheduler:
            scheduler.step()
        for name, parameter in named.items():
            expected.put(step, f"weight_norm/{name}", norm([start[name]]))
            expected.put(step, f"update_ratio/{name}", norm([parameter - start[name]]) / norm([start[name]]))
    return expected, model.state_dict()
