"""Runs for the tab: small real ones, and ones whose numbers are written directly."""

import torch
from torch import nn

import gradlight as gl
from gradlight.events import encoding, tags


def write(folder, names, steps, value=lambda step, row: 1.0 + row, statistic="norm", notes=(), second=1, **manifest):
    """`value` gives a parameter's statistic, or None for no gradient. `notes` has (step, tag, content)."""
    facts = {"params": names, "taps": [], "groups": [], "stages": {}, "counts": dict.fromkeys(names, 4)}
    events = [encoding.event(file_version="brain.Event:2")]
    if names:
        events.append(encoding.event(0, encoding.note(tags.MANIFEST, facts | {"loss_scaling": False} | manifest)))
    for step in steps:
        scalars = {f"grad_{statistic}/{name}": value(step, row) for row, name in enumerate(names)}
        scalars = {tag: each for tag, each in scalars.items() if each is not None} | {tags.GRAD_NORM: 2 + step % 2 / 10}
        events.append(encoding.event(step, encoding.scalars(tuple(scalars)).encode(list(scalars.values()))))
    events += [encoding.event(step, encoding.note(tag, content)) for step, tag, content in notes]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"events.out.tfevents.{second}{tags.FILE_SUFFIX}").write_bytes(b"".join(map(encoding.record, events)))


def incident(step, layer):
    content = {"step": step, "kind": "nonfinite_gradient", "message": "It is not finite.", "layers": [layer]}
    return step, tags.INCIDENT, content | {"path": f"incidents/{step}"}


def stack(depth=3, activation=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(
        *(layer for _ in range(depth) for layer in (nn.Linear(16, 16), activation())), nn.Linear(16, 4)
    )


def train(folder, net, steps=range(30), *, optimizer=None, nan_at=None, scale=1.0, zero_grad=True, **options):
    """At step `nan_at`, the gradient becomes NaN on its way back out of `net[4]`."""
    optimizer = optimizer or torch.optim.SGD(net.parameters(), 0.05)
    with gl.watch(net, optimizer, folder, step=steps[0], **{"every_n_steps": 1} | options) as run:
        for step in steps:
            batch = torch.randn(64, 16, generator=torch.Generator().manual_seed(step))
            run.batch(inputs := batch * scale)
            hidden = net[:4](inputs)
            if step == nan_at:
                hidden = gl.rewrite(hidden, lambda grad: grad * torch.nan)
            loss = nn.functional.cross_entropy(net[4:](hidden), batch[:, :4].argmax(1))
            if zero_grad:
                optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log({"train_loss": loss})
