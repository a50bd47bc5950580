"""Turns a bad step into a log message, an entry in TensorBoard, and a folder."""

import dataclasses
import html
import logging
import shlex
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from gradlight.autograd.names import named_modules
from gradlight.autograd.pytree import map_tensors
from gradlight.engine.engine import Engine
from gradlight.engine.host_group import HostGroup, collect
from gradlight.engine.layout import Layout
from gradlight.events import encoding, tags
from gradlight.events.text import listed
from gradlight.guard.buffers import Buffers
from gradlight.guard.evidence import Evidence, RecentNorms, most_involved, nbytes
from gradlight.guard.folder import IncidentFolder
from gradlight.guard.incident import Incident
from gradlight.guard.options import Policy
from gradlight.guard.snapshot import Snapshot
from gradlight.guard.verdict import Verdict
from gradlight.guard.weights import Weights

log = logging.getLogger(__name__)

RECORDING, ANNOUNCING = "the recording of incidents", "the guard's entries in TensorBoard"


@dataclass
class Case:
    """A bad step as one rank knows it."""

    verdict: Verdict
    action: str
    outcome: str  # a sentence on what became of the step
    evidence: Evidence
    ranks: list[int] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)  # where the gradients do not tell
    facts: dict[str, Any] = field(default_factory=dict)

    def incident(self, layers: list[str]) -> Incident:
        step, where = self.evidence.step, f" on rank {listed(self.ranks)}" if self.ranks else ""
        message = f"step {step}: {self.verdict}{where}. {self.outcome}"
        if layers:
            message += f" Most involved: {listed(layers)}."
        return Incident(step, self.verdict.kind, self.action, layers, self.ranks, message)


class _Share(NamedTuple):
    """What rank 0 needs of each rank to decide what is kept."""

    recent: RecentNorms
    layers: list[str]
    batch_bytes: int
    weight_bytes: tuple[int, int] | None  # of all weights, and without the frozen ones
    communicates: bool
    in_eval: list[str]
    signature: list[float]


class Recorder:
    """`record` is collective. Whatever may fail in it runs inside `HostGroup.combine`, and so fails on all ranks.

    Args:
        buffers: None if the guard learns of a bad step too late to save the weights from before it.
    """

    def __init__(
        self, engine: Engine, host: HostGroup, layout: Layout, policy: Policy, weights: Weights, buffers: Buffers | None
    ) -> None:
        assert policy.dirpath is not None
        self._engine, self._host, self._layout, self._policy = engine, host, layout, policy
        self._weights, self._buffers = weights, buffers
        self.recent = RecentNorms()
        self.folder = IncidentFolder(policy.dirpath, policy.max_incidents)

    def record(self, case: Case) -> Incident:
        self._host.numbers([])  # raises if another rank's guard has given up
        safely = self._engine.safety.call
        incident, notes = safely(RECORDING, self._keep, case) or (case.incident(case.layers), ["It is not kept."])
        if self._host.rank == 0:
            text = " ".join([incident.message, *notes])
            log.warning("gradlight: %s", text)
            safely(ANNOUNCING, self._announce, incident, case, text)
        return incident

    def _keep(self, case: Case) -> tuple[Incident, list[str]]:
        snapshots: list[Snapshot] = []
        files: list[Any] = []
        incident, plan = self._host.combine(lambda: self._share(case, snapshots), lambda ranks: self._plan(case, ranks))
        if incident.path is None:
            return incident, ["It is not kept (max_incidents)."]
        where = f"To find its origin: {self._replay_call(case, str(incident.path))}"
        if plan is None:
            return incident, [f"An earlier attempt had the same one. {where}"]
        with_frozen, first = plan["frozen_weights"], self._layout.first_copy
        weights = snapshots[0].gathered(with_frozen, keep=first) if plan["weights"] else {}

        def copy_to_host() -> str | None:
            self.folder.wait()  # so that only one incident's weights are in memory
            content, note = self._rank_file(case.evidence, plan["batches"])
            content["states"] = snapshots[0].states if snapshots else {}
            files.append((content, map_tensors(_on_host, weights) if first and plan["weights"] else None))
            return note

        notes = self._host.combine(copy_to_host, lambda ranks: [note for note in ranks if note][:1])
        if parts := collect(files[0], self._host.group):
            stages = {self._layout.stage_of(rank): own for rank, (_, own) in enumerate(parts) if own is not None}
            self.folder.write(incident, plan, dict(enumerate(content for content, _ in parts)), stages)
        if not with_frozen:
            notes.append(f"The {'frozen ' if plan['weights'] else ''}weights were left out.")
        return incident, [*notes, where]

    def _share(self, case: Case, snapshots: list[Snapshot]) -> _Share:
        model, evidence, weight_bytes = self._engine.loop.model, case.evidence, None
        if self._buffers and self._policy.max_incidents:
            with self._buffers.as_saved():
                snapshots.append(snapshot := Snapshot(model, self._layout.pieces))
            weight_bytes = (snapshot.nbytes(True), snapshot.nbytes(False)) if self._layout.first_copy else (0, 0)
        in_eval = [name for name, part in named_modules(model) if not part.training]
        signature = [self._weights.norm(), *evidence.signature()]
        return _Share(
            self.recent, case.layers, evidence.nbytes, weight_bytes, evidence.communicates, in_eval, signature
        )

    def _plan(self, case: Case, ranks: list[_Share]) -> tuple[Incident, dict[str, Any] | None]:
        """The incident, and the content of its incident.pt if that is to be written."""
        recent, verdict, layout = RecentNorms.merged([rank.recent for rank in ranks]), case.verdict, self._layout
        layers = list(dict.fromkeys(name for rank in ranks for name in rank.layers))[:5]
        incident = case.incident(layers if layers or verdict.kind == "exception" else most_involved(recent))
        name, signature = f"step_{incident.step:06}_{verdict.kind}", [x for rank in ranks for x in rank.signature]
        if layout.rank != self._engine.loop.layout.rank:
            name += f"_rank_{self._engine.loop.layout.rank}"
        if twin := self.folder.twin(name, signature):
            return dataclasses.replace(incident, path=twin), None
        room = self._policy.max_bytes - nbytes(recent) - sum(rank.batch_bytes for rank in ranks)
        sizes = [rank.weight_bytes for rank in ranks if rank.weight_bytes]
        summary = {
            **dataclasses.asdict(incident),
            **case.evidence.facts,
            **case.facts,
            "norm": verdict.norm,
            "usual_norm": verdict.usual,
            "true_units": case.evidence.true_units,
            "precision": self._engine.loop.precision,
            "device": self._engine.loop.device.type,
            "accumulate": self._engine.loop.accumulate,
            "layout": {"stages": layout.stages, "replicas": layout.replicas, "shards": layout.shards},
            "batches": room >= 0,
            "weights": bool(sizes) and sum(trained for _, trained in sizes) <= room,
            "frozen_weights": bool(sizes) and sum(everything for everything, _ in sizes) <= room,
            "communicates": any(rank.communicates for rank in ranks),
            "in_eval": sorted({name for rank in ranks for name in rank.in_eval}),
            "recent": recent,
            "signature": signature,
        }
        return dataclasses.replace(incident, path=self.folder.reserve(name)), summary

    def _rank_file(self, evidence: Evidence, fits: bool) -> tuple[dict[str, Any], str | None]:
        try:
            if not fits:
                raise TypeError(f"it is larger than max_bytes={self._policy.max_bytes}")
            return evidence.packed(), None
        except (TypeError, RuntimeError) as error:
            return {
                "unsaved": str(error)
            }, f"Rank {self._engine.loop.layout.rank}'s batch could not be saved, as {error}."

    def _replay_call(self, case: Case, path: str) -> str:
        """The command can rebuild a model only from train.py's config."""
        return (
            f"gradlight replay {shlex.quote(path)}" if "config" in case.facts else self._engine.loop.replay_call(path)
        )

    def _announce(self, incident: Incident, case: Case, text: str) -> None:
        # TensorBoard keeps only a sample of each tag's entries, so every incident has a tag of its own.
        entry = encoding.text(f"incidents/step_{incident.step}_{incident.kind}", f"<p>{html.escape(text)}</p>", "text")
        path = incident.path and str(incident.path)
        content = dataclasses.asdict(incident) | {"path": path, "replay": path and self._replay_call(case, path)}
        if case.verdict.usual:
            content |= {"norm": case.verdict.norm, "usual_norm": case.verdict.usual}
        self._engine.events.write(encoding.event(incident.step, entry + encoding.note(tags.INCIDENT, content)))


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)
