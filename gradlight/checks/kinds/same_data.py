from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from gradlight.checks.base import Check
from gradlight.checks.finding import Finding
from gradlight.checks.run_data import RunData, during
from gradlight.events.text import listed
from gradlight.stats.columns import SUMS_AGREE

if TYPE_CHECKING:
    from gradlight.model.operations import Call
    from gradlight.signals.recording import CheckStep, Merged

LEAST_CHECKUPS = 3


class SameData(Check):
    """Two replicas' batches have the same statistics in every check-up, and there have been at least three. Use a
    `DistributedSampler`. It misses equal samples that each rank augments or orders differently.

    Broken:
        forward = DDP(model)
        inputs = torch.randn(45, 32, 8, generator=torch.Generator().manual_seed(0))
    Healthy:
        forward = DDP(model)
    """

    kind, order, certain, needs, calls, single = "same_data", 50, True, (), ("layer",), True
    shows = (("replicas", "norm"), ("checkup:ranks", "norm"))

    def begin_update(self, step: CheckStep) -> None:
        self._seen = False

    def on_batch(self, step: CheckStep, batch: Any) -> None:
        from gradlight.model.pytree import tensors_in

        self._seen = True
        if step.layout.replicas > 1 and step.layout.stage == 0:
            step.summarize("batch", ((str(at), tensor) for at, tensor in enumerate(tensors_in(batch))))

    def on_call(self, step: CheckStep, call: Call) -> None:
        if not self._seen:  # the loop names no batch, so the first layer's input stands for it
            self.on_batch(step, call.input)

    def on_merged(self, merged: Merged) -> None:
        """The largest set of replicas with one batch, a number that tells it from others, and if their losses agree."""
        from gradlight.stats.summary import alike

        ranks = [merged.layout.rank_of(0, each) for each in range(merged.layout.replicas)]
        batches, groups = [merged.table("batch", rank).rows for rank in ranks], defaultdict[int, list[int]](list)
        for replica, rows in enumerate(batches):
            if len(rows):
                equal = (at for at in groups if batches[at].shape == rows.shape and alike(batches[at], rows).all())
                groups[next(equal, replica)].append(replica)
        if same := max(groups.values(), key=len, default=None):
            losses = {merged.ranks[ranks[replica]].finite("loss") for replica in same}
            merged.record("same", same)
            merged.record("mark", math.fsum(merged.table("batch", ranks[same[0]]).norms))
            merged.record("same_loss", len(losses) == 1 and None not in losses)

    def judge(self, run: RunData) -> Iterator[Finding]:
        if run.replicas == 1:
            return
        run.require(len(seen := run.all("same")) >= LEAST_CHECKUPS, "too few batches were seen")
        steps, same = [each.step for each in seen], sorted(set.intersection(*(set(each.value) for each in seen)))
        # A batch that never changes may be a placeholder, in a step that makes its own data.
        marks = [each.value for each in run.all("mark")]
        real = not np.allclose(marks, marks[:1], SUMS_AGREE, 0) or all(each.value for each in run.all("same_loss"))
        if len(same) > 1 and real:
            what = (
                f"Replicas {listed(same)} of {run.replicas} got the same batch in all {len(seen)} check-ups of "
                f"{during(steps)}, so they repeat each other's work."
            )
            remedy = (
                "Give each rank its own share, with a DistributedSampler or by splitting an IterableDataset by rank."
            )
            yield self.finding(what, remedy, steps=steps, replicas=same, checkups=len(seen))

    def is_disproved(self, finding: Finding, run: RunData) -> bool:
        return True
