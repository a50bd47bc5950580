"""Turns a bad step into a log message, an entry in TensorBoard, and a folder."""

import dataclasses
import html
import logging
import math
import shlex
from typing import Any, NamedTuple

from gradlight.engine.engine import Engine
from gradlight.engine.layout import Layout
from gradlight.events import encoding, tags
from gradlight.events.text import listed
from gradlight.guard.agreement import Agreement
from gradlight.guard.buffers import Buffers
from gradlight.guard.devices import spread_of
from gradlight.guard.evidence import RecentNorms, most_involved, nbytes
from gradlight.guard.folder import IncidentFolder
from gradlight.guard.incident import Incident
from gradlight.guard.options import Policy
from gradlight.guard.snapshot import Snapshot
from gradlight.guard.verdict import Case
from gradlight.guard.weights import Weights
from gradlight.model.names import named_modules
from gradlight.model.pytree import tensors_in

log = logging.getLogger(__name__)

RECORDING, ANNOUNCING = "the recording of incidents", "the guard's entries in TensorBoard"


def _incident(case: Case, layers: list[str]) -> Incident:
    step, where = case.evidence.step, f" on rank {listed(case.ranks)}" if case.ranks else ""
    message = f"step {step}: {case.verdict}{where}. {case.outcome}"
    if layers:
        message += f" Most involved: {listed(layers)}."
    return Incident(step, case.verdict.kind, case.action, layers, case.ranks, message)


class _Share(NamedTuple):
    """What rank 0 needs of each rank to decide what is kept."""

    recent: RecentNorms
    layers: list[str]
    batch_bytes: int
    weight_bytes: tuple[int, int] | None  # of all weights, and without the frozen ones
    communicates: bool
    in_eval: list[str]
    signature: list[float]
    unsaved_weights: list[str]


class Recorder:
    """`record` is collective. Whatever may fail in it runs inside `Agreement.combine`, and so fails on all ranks.

    Args:
        buffers: None if the guard learns of a bad step too late to save the weights from before it.
        facts: more for each incident to carry, with those of `new_attempt`.
    """

    def __init__(
        self,
        engine: Engine,
        host: Agreement,
        layout: Layout,
        policy: Policy,
        weights: Weights,
        buffers: Buffers | None,
        facts: dict[str, Any],
    ) -> None:
        assert policy.dirpath is not None
        self._engine, self._loop, self._host, self._layout, self._policy = engine, engine.loop, host, layout, policy
        self._weights, self._buffers, self._facts = weights, buffers, facts
        disk, resumed = engine.worker("gradlight-incidents"), engine.step > engine.loop.counts_from
        self.folder = IncidentFolder(policy.dirpath, policy.max_incidents, disk, facts, resumed)

    def record(self, case: Case, recent: RecentNorms) -> Incident:
        safety = self._engine.safety
        # Rank 0's last share of the work, handing the files over, may have failed there alone.
        if any(off for (off,) in self._host.numbers([RECORDING in safety.off])):
            safety.switch_off(RECORDING, "it failed on another rank")
        kept = safety.call(RECORDING, self._keep, case, recent)
        incident, notes = kept or (_incident(case, case.layers), ["It is not kept."])
        if self._host.rank == 0:
            text = " ".join([incident.message, *notes])
            log.warning("gradlight: %s", text)
            safety.call(ANNOUNCING, self._announce, incident, case, text)
        return incident

    def _keep(self, case: Case, recent: RecentNorms) -> tuple[Incident, list[str]]:
        snapshots: list[Snapshot] = []
        files: list[Any] = []
        incident, plan = self._host.combine(
            lambda: self._share(case, recent, snapshots), lambda ranks: self._plan(case, ranks)
        )
        if incident.path is None:
            return incident, ["It is not kept (max_incidents)."]
        notes = ["An earlier attempt had the same one."]
        if plan is not None:
            notes = self._host.combine(lambda: self._copy_to_host(case, plan, snapshots, files), _first_note)
            if parts := self._host.collect(files.pop()):
                stages: dict[int, dict[str, Any]] = {}
                for rank, (_, weights) in enumerate(parts) if plan["weights"] else ():
                    stages.setdefault(self._layout.stage_of(rank), {}).update(weights)
                    weights.clear()  # `stages` frees them once they are written
                self.folder.write(incident, plan, dict(enumerate(content for content, _ in parts)), stages)
            if not plan["frozen_weights"]:
                notes.append(f"The {'frozen ' if plan['weights'] else ''}weights were left out.")
        call = self._replay_call(incident, case)
        return incident, [*notes, *([f"To find its origin: {call}"] if call else [])]

    def _share(self, case: Case, recent: RecentNorms, snapshots: list[Snapshot]) -> _Share:
        model, evidence, weight_bytes = self._loop.model, case.evidence, None
        readable = not evidence.facts.get("device_failed")
        if self._buffers and self._policy.max_incidents and readable:
            with self._buffers.as_saved():
                snapshots.append(snapshot := Snapshot(model, self._layout))
            weight_bytes = (snapshot.nbytes(True), snapshot.nbytes(False))
        in_eval = [name for name, part in named_modules(model) if not part.training]
        signature = [self._weights.norm() if readable else math.nan, *evidence.signature()]
        sizes, unsaved = (evidence.nbytes, weight_bytes), snapshots[0].unsaved if snapshots else []
        return _Share(recent, case.layers, *sizes, evidence.communicates, in_eval, signature, unsaved)

    def _plan(self, case: Case, ranks: list[_Share]) -> tuple[Incident, dict[str, Any] | None]:
        """The incident, and the content of its incident.pt if that is to be written."""
        recent, verdict, layout = RecentNorms.merged([rank.recent for rank in ranks]), case.verdict, self._layout
        layers = list(dict.fromkeys(name for rank in ranks for name in rank.layers))[:5]
        incident = _incident(case, layers if layers or verdict.kind == "exception" else most_involved(recent))
        name, signature = f"step_{incident.step:06}_{verdict.kind}", [x for rank in ranks for x in rank.signature]
        if rank := self._loop.layout.rank:  # it records alone
            name += f"_rank_{rank}"
        if twin := self.folder.twin(name, signature):
            return dataclasses.replace(incident, path=twin), None
        room = self._policy.max_bytes - nbytes(recent) - sum(rank.batch_bytes for rank in ranks)
        sizes = [rank.weight_bytes for rank in ranks if rank.weight_bytes]
        summary = {
            **dataclasses.asdict(incident),
            **case.evidence.facts,
            **self._facts,
            "norm": verdict.norm,
            "usual_norm": verdict.usual,
            "after_backward": verdict.after_backward,
            "error": verdict.error,
            "optimizer": case.optimizer,
            "scale": case.scale,
            "true_units": case.evidence.true_units,
            "precision": self._loop.precision,
            "device": self._loop.device.type,
            "accumulate": self._loop.accumulate,
            "layout": {"stages": layout.stages, "replicas": layout.replicas, "shards": layout.shards},
            "first_rank": rank,
            "world_size": self._loop.layout.size,
            "batches": room >= 0,
            "weights": bool(sizes) and sum(trained for _, trained in sizes) <= room,
            "frozen_weights": bool(sizes) and sum(everything for everything, _ in sizes) <= room,
            "unsaved_weights": sorted({name for rank in ranks for name in rank.unsaved_weights}),
            "after_update": case.after_update,
            "communicates": any(rank.communicates for rank in ranks),
            "in_eval": sorted({name for rank in ranks for name in rank.in_eval}),
            "recent": recent,
            "signature": signature,
        }
        return dataclasses.replace(incident, path=self.folder.reserve(name)), summary

    def _copy_to_host(self, case: Case, plan: dict[str, Any], snapshots: list[Snapshot], files: list[Any]) -> str:
        """Puts this rank's file and weights in `files`, and returns a note for the message, if there is one."""
        self.folder.wait()  # so that only one incident's weights are in memory
        weights = snapshots[0].on_host(plan["frozen_weights"]) if plan["weights"] else None
        too_large = {"unsaved": f"it is larger than max_bytes={self._policy.max_bytes}"}
        content = case.evidence.for_disk() if plan["batches"] else too_large
        files.append((content | {"states": snapshots[0].states if snapshots else {}} | self._devices(case), weights))
        reason = content.get("unsaved")
        return f"Rank {self._loop.layout.rank}'s batch could not be saved, as {reason}." if reason else ""

    def _devices(self, case: Case) -> dict[str, Any]:
        """For a model that spans several: the device of each weight, and of each tensor of each batch."""
        layout = self._loop.layout
        if layout.stages > 1 or layout.sharded or layout.pieces or not (weights := spread_of(self._loop.model)):
            return {}
        batches = [[tensor.device for tensor in tensors_in(kept["batch"])] for kept in case.evidence.batches]
        return {"device": self._loop.device, "weight_devices": weights, "batch_devices": batches}

    def _replay_call(self, incident: Incident, case: Case) -> str | None:
        """None without a batch to replay. The command can rebuild a model only from train.py's config."""
        if incident.path is None or not case.evidence.batches:
            return None
        path = str(incident.path)
        return f"gradlight replay {shlex.quote(path)}" if "config" in self._facts else self._loop.replay_call(path)

    def _announce(self, incident: Incident, case: Case, text: str) -> None:
        # TensorBoard keeps only a sample of each tag's entries, so every incident has a tag of its own.
        entry = encoding.text(f"incidents/step_{incident.step}_{incident.kind}", f"<p>{html.escape(text)}</p>", "text")
        path = incident.path and str(incident.path)
        content = dataclasses.asdict(incident) | {"path": path, "replay": self._replay_call(incident, case)}
        if case.verdict.usual and not case.verdict.of_loss:
            content |= {"norm": case.verdict.norm, "usual_norm": case.verdict.usual}
        self._engine.events.write(encoding.event(incident.step, entry + encoding.note(tags.INCIDENT, content)))


def _first_note(notes: list[str]) -> list[str]:
    return [note for note in notes if note][:1]
